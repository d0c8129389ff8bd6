"""LongPPL (Fang et al. 2024, arXiv 2410.23771): the perplexity of the tokens that far context makes easy."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pe_jax import options
from pe_jax.data import per_token
from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import base, plots, scoring
from pe_jax.evaluation.base import Job, ModelSource, Progress, Runs, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import language
from pe_jax.rows import Metric, Rows, Summary


def evaluate(
    loaded: LoadedModel,
    texts: Sequence[str],
    keys: Sequence[np.ndarray],
    progress: Progress = no_progress,
) -> Rows:
    """One row. `keys` says which bytes of each text are key, and a token counts if all of its bytes are."""
    loaded.require_causal()
    documents = loaded.documents(texts)
    scored = scoring.score(loaded.model, [scoring.Request(tokens, 1) for tokens in documents], progress)
    chosen = []
    for text, tokens, is_key in zip(texts, documents, keys, strict=True):
        edges = _edges(loaded.tokenizer, per_token.ids(tokens)[1:], text)
        counts = np.diff(np.append(0, np.cumsum(is_key))[edges])
        chosen.append((counts > 0) & (counts == np.diff(edges)))
    losses, is_chosen = np.concatenate([each.losses for each in scored]), np.concatenate(chosen)
    row = {
        "run": loaded.name,
        "longppl": math.exp(losses[is_chosen].mean()) if is_chosen.any() else math.nan,
        "perplexity": math.exp(losses.mean()),
        "key_tokens": int(is_chosen.sum()),
        "tokens": len(losses),
        "documents": len(texts),
    }
    return [row]


def short_requests(tokens: Tokens, short: int, block: int) -> list[scoring.Request]:
    """For `tokens[short + 1 :]`, a block at a time, each after only `short` tokens."""
    starts = range(short + 1, len(tokens), block)
    return [scoring.Request(tokens[start - short : start + block], short) for start in starts]


def _edges(tokenizer: Tokenizer, tokens: Tokens, text: str) -> np.ndarray:
    """The byte of the text at which each token starts, and its end. A tokenizer may add a space before it."""
    edges = np.append(0, np.cumsum(tokenizer.byte_lengths[tokens]))
    added = edges[-1] - len(text.encode())
    require(added in (0, 1), "longppl lines tokens up by their bytes, and a tokenizer changes this text")
    return np.maximum(edges - added, 0)


class LongPPL(base.ScaledModelEvaluation):
    evaluator: str = options.option("the model that picks the key tokens", options.REQUIRED, metavar="RUN")
    data: str | None = options.held_out()
    length: int | None = options.count(
        "of the evaluator's tokens in each text (default: its training length)", most=options.LONGEST
    )
    documents: int = options.count("the most texts, each the start of a document that is long enough", 50)
    short: int | None = options.count("the short context (default: an eighth of the length)")
    block: int | None = options.count("targets that share a short context (default: a quarter of it)")
    gain: float = options.option("nats by which far context must lower a key token's loss", 2.0)
    loss: float = options.option("nats that a key token's loss must then be under", 2.0)

    view = View(
        {
            "run": "",
            "longppl": ".2f",
            "perplexity": ".2f",
            "key_tokens": ",",
            "tokens": ",",
            "documents": ",",
        },
        plots.of_dots(None, "longppl", None),
        Summary((), (Metric("longppl"), Metric("perplexity")), title="LongPPL"),
    )

    def plan(self, runs: Runs) -> Iterator[Job]:
        models, evaluator = runs.models(language.LanguageModel), runs.other(self.evaluator)
        length = self.length or evaluator.train_length
        short = self.short or max(length // 8, 1)
        require(short < length, f"--short must be under the length, {length}")
        evaluator.abstract_model().at_length(length).body.check_length(length)
        chosen = [self._texts(source, evaluator, length) for source in models]
        loaded = evaluator.load()
        loaded.require_causal()
        keys = functools.cache(functools.partial(self.keys, loaded, short))
        for source, texts in zip(models, chosen, strict=True):
            own = list(map(keys, texts))
            require(
                any(each.any() for each in own),
                f"{evaluator.name} finds no key token, as far context does not help it enough: "
                "give more text, a smaller --gain or a larger --loss",
            )
            targets = sha256_of_examples(texts, own)
            yield Job(source, targets, functools.partial(evaluate, texts=texts, keys=own))

    def keys(self, evaluator: LoadedModel, short: int, text: str) -> np.ndarray:
        """Which bytes of the text lie in a key token. The first `short` tokens are never key."""
        (tokens,), block = evaluator.documents([text]), self.block or max(short // 4, 1)
        requests = short_requests(tokens, short, block)
        whole, *parts = scoring.score(evaluator.model, [scoring.Request(tokens, short + 1), *requests])
        gains = np.concatenate([[], *(each.losses for each in parts)]) - whole.losses
        is_key = np.append(np.zeros(short, bool), (gains > self.gain) & (whole.losses < self.loss))
        sizes = np.diff(_edges(evaluator.tokenizer, per_token.ids(tokens)[1:], text))
        return np.repeat(is_key[: len(sizes)], sizes)

    def _texts(self, source: ModelSource, evaluator: Any, length: int) -> list[str]:
        split, ours, theirs = source.text(self.data), source.tokenizer(), evaluator.tokenizer()
        # A token is at least a byte, so this many of ours surely hold `length` of the evaluator's.
        enough = 1 + length * (1 if ours == theirs else int(theirs.byte_lengths.max()))
        starts = (per_token.ids(split.record(n)[:enough]) for n in range(len(split)))
        encoded = (theirs.encode(ours.decode(tokens)) for tokens in starts)
        cut = (theirs.decode(x[:length]).rstrip("\ufffd") for x in encoded if len(x) >= length)
        texts = list(itertools.islice(cut, self.documents))
        require(texts, f"no document has {length} tokens: give a smaller --length, or other --data")
        return texts
