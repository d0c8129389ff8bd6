"""Continues a prompt with a trained run or a public model, or translates it line by line."""

import logging
from collections.abc import Callable
from typing import Any

from pe_jax.api.models import Runs
from pe_jax.errors import require
from pe_jax.evaluation.completion import complete
from pe_jax.models import generation
from pe_jax.models.decoding import beam
from pe_jax.models.heads.translator import Translator
from pe_jax.models.language import TokenModel
from pe_jax.rows import Rows
from pe_jax.runs import chatting
from pe_jax.runs.sources import ModelSource

log = logging.getLogger(__name__)

# The options that only one kind of model has.
TRANSLATING = "beams", "length_penalty"
CONTINUING = "tokens", "samples", "chunk", "stop", "temperature", "top_k", "top_p", "seed", "chat"


def generate(runs: Runs, prompt: str, show: Callable[[str], None] | None = None, **options: Any) -> Rows:
    """Continues the prompt or, with a translator, translates each of its lines.

    Args:
        runs: Names one model.
        prompt: The start of a document, or the sentences to translate.
        show: Is called with the text so far, while a single sample is made, and last with a newline after it.
        **options: Those of `pe-jax generate` that are in `CONTINUING` or in `TRANSLATING`.

    Returns:
        A row for each sample or line, with its `prompt` and its `text`. A sample's also has its `tokens`.

    Example:
        (row,) = generate(Runs(["runs/mine"]), "Once upon a time", tokens=20)
    """
    with runs.on_mesh():
        source = runs.one(TokenModel)
        translates = isinstance(source.abstract_model(), Translator)
        for key in options:
            is_read = key in (TRANSLATING if translates else CONTINUING)
            require(is_read, f"--{key.replace('_', '-')} cannot apply to {source.name}")
        return (
            _translate(source, prompt, **options)
            if translates
            else _continue(source, prompt, show, **options)
        )


def _translate(source: ModelSource, prompt: str, **options: Any) -> Rows:
    """Line by line. A blank line stays blank."""
    require(prompt.strip(), "give the sentences to translate, with --prompt or --prompt-file")
    search = beam.Search(**{key.removeprefix("length_"): value for key, value in options.items()})
    loaded, lines = source.load(), prompt.rstrip("\n").split("\n")
    tokenizer, sentences = (
        loaded.tokenizer,
        loaded.documents([line.strip() for line in lines if line.strip()]),
    )
    found = map(tokenizer.decode, beam.translate(loaded.model, sentences, tokenizer.separator, search))  # type: ignore[arg-type]
    return [
        {"run": loaded.name, "prompt": line, "text": next(found) if line.strip() else ""} for line in lines
    ]


def _continue(
    source: ModelSource,
    prompt: str,
    show: Callable[[str], None] | None,
    tokens: int = 64,
    samples: int = 1,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    chat: bool = False,
    **options: Any,
) -> Rows:
    sampling = generation.Sampling(temperature, top_k, top_p)
    require(samples == 1 or temperature, "greedy samples are all alike: give a --temperature")
    generation.check_size(samples, tokens)
    loaded = source.load()
    loaded, (start,) = (
        chatting.asked(source, loaded, [prompt]) if chat else (loaded, loaded.documents([prompt]))
    )
    show = show if show and samples == 1 else lambda _: None
    results = complete(loaded, [start] * samples, tokens, sampling=sampling, show=show, **options)
    show(results[0].text + "\n")
    if (length := len(start) + max(len(each.tokens) for each in results) - 1) > loaded.train_length:
        log.info("That is %d tokens, and the model was trained at %d.", length, loaded.train_length)
    return [{"run": loaded.name, "prompt": prompt, **each._asdict()} for each in results]
