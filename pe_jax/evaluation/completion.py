"""Generation as text: decoding the new tokens, and stopping at a string."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pe_jax.data.tokenizers import Tokens
from pe_jax.errors import require
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import generation, precision

_PROMPTS_AT_ONCE = 8
_PROMPT_TOKENS_AT_ONCE = 2**14
_LEAD = 8  # tokens of the prompt that are decoded too, as a tokenizer may drop the space that opens a text


class Completion(NamedTuple):
    text: str  # without the prompt, and without the string that stopped it
    tokens: list[int]


def batches(prompts: Sequence[Tokens]) -> Iterator[list[int]]:
    """The prompts' indices, longest first."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    size = min(max(_PROMPT_TOKENS_AT_ONCE // len(prompts[order[0]]), 1), _PROMPTS_AT_ONCE)
    return (order[first : first + size] for first in range(0, len(order), size))


def complete(
    subject: LoadedModel,
    prompts: Sequence[Tokens],
    steps: int,
    *,
    stop: Sequence[str] = (),
    show: Callable[[str], None] = lambda so_far: None,
    alone: bool = False,
    **options: Any,
) -> list[Completion]:
    """Continues each prompt until the document ends, one of the strings in `stop` appears, or `steps` are done.

    A public model's documents end where its files say. Any other's end at the separator.

    Args:
        stop: Each may be, or hold, the text of a special token, such as "</s>".
        show: Is given a row's text so far, less any end that could yet change.
        alone: Whether to decode the new tokens as a text of their own, which may drop a space that opens it.
        options: Those of `generate`.
    """
    require(all(stop), "a string to stop at cannot be empty")
    tokenizer, stop = subject.tokenizer, (*stop, *subject.tokenizer.stop_strings)
    unsettled = max(map(len, stop), default=1) - 1

    def new(decode: Callable[[list[int]], str], row: int, tokens: list[int]) -> str:
        lead = [] if alone else list(prompts[row][-_LEAD:])
        return decode([*lead, *tokens])[len(decode(lead)) :]

    def text(row: int, tokens: list[int]) -> tuple[str, bool]:
        kept = whole = new(tokenizer.decode, row, tokens)
        for string in stop:
            kept = kept.partition(string)[0]
        spelt = new(tokenizer.spell, row, tokens) if stop else ""
        return kept, kept != whole or any(string in spelt for string in stop)

    def watch(row: int, tokens: list[int]) -> bool:
        so_far, stopped = text(row, tokens)
        settled = so_far.rstrip("\ufffd")  # which stands for a character whose last bytes are still to come
        show(so_far if stopped else settled[: max(len(settled) - unsettled, 0)])
        return stopped

    ends = subject.stop_tokens or (tokenizer.separator,)
    with precision.full(subject.model):
        results = generation.generate(subject.model, prompts, steps, stop_tokens=ends, watch=watch, **options)
    return [Completion(text(row, tokens)[0], tokens) for row, tokens in enumerate(results)]
