"""Generation as text: decoding the new tokens, and stopping at a string."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pe_jax.data.tokenizers import Tokens
from pe_jax.errors import require
from pe_jax.evaluation.subject import Subject
from pe_jax.models import generation

_LEAD = 8  # tokens of the prompt that are decoded too, as a tokenizer may drop the space that opens a text


class Completion(NamedTuple):
    text: str  # without the prompt, and without the string that stopped it
    tokens: list[int]


def complete(
    subject: Subject,
    prompts: Sequence[Tokens],
    steps: int,
    *,
    stop: Sequence[str] = (),
    show: Callable[[str], None] = lambda so_far: None,
    **options: Any,
) -> list[Completion]:
    """Continues each prompt until the document ends, one of the strings in `stop` appears, or `steps` are done.

    `show` is given a row's text so far, less any end that could yet change. `options` are `generate`'s.
    """
    require(all(stop), "a string to stop at cannot be empty")
    decode, unsettled = subject.tokenizer.decode, max(map(len, stop), default=1) - 1

    def text(row: int, tokens: list[int]) -> tuple[str, bool]:
        lead = list(prompts[row][-_LEAD:])
        whole = decode([*lead, *tokens])[len(decode(lead)) :]
        end = min((whole.index(string) for string in stop if string in whole), default=None)
        return whole[:end], end is not None

    def watch(row: int, tokens: list[int]) -> bool:
        so_far, stopped = text(row, tokens)
        settled = so_far.rstrip("\ufffd")  # which stands for a character whose last bytes are still to come
        show(so_far if stopped else settled[: max(len(settled) - unsettled, 0)])
        return stopped

    ends = {subject.tokenizer.separator, *subject.stop_tokens}
    results = generation.generate(subject.model, prompts, steps, stop_tokens=ends, watch=watch, **options)
    return [Completion(text(row, tokens)[0], tokens) for row, tokens in enumerate(results)]
