"""Runs the study of docs/results/extension.md, and writes its figures to studies/results/. Run it again to resume.

    python studies/extension.py [DATA]

DATA, or else $PE_JAX_DATA, holds books/. `eval.py` would take 11 passes at each length for what one pass gives here:
the passkeys of all three lengths are hidden in one text, and its other tokens give the loss and LongPPL.
"""

import csv
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.evaluation import scoring
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.evaluation.measures import longppl
from pe_jax.runs import sources

ROOT = Path(__file__).parents[1]
MODEL = "hf:HuggingFaceTB/SmolLM2-135M"
METHODS = "none", "yarn(factor=4)", "self_extend", "rerope", "dual_chunk", "streaming"
BOOK, FRONT_MATTER = "books/2600-0.txt.gz", 8192  # War and Peace, and the tokens that are passed over
LENGTHS, DEPTHS, TRIALS = (8192, 16384, 32768), (0.1, 0.5, 0.9), 3
SHORT = 1024  # LongPPL's short context, and its block
NAMES = (  # noqa: SIM905
    "tiger violin cactus rocket lemon penguin hammer volcano pizza dolphin guitar tractor banana robot camel "
    "laptop walnut zebra trumpet bicycle onion falcon magnet turtle canoe garlic spider"
).split()


class Haystack(NamedTuple):
    tokens: Tokens
    is_book: np.ndarray
    answers: dict[tuple[int, float], list[slice]]  # by length and depth


def haystack(tokenizer: Tokenizer, book: Tokens, lengths: tuple[int, ...]) -> Haystack:
    """Each length has its own keys at each depth, and ends with the questions for them, in a random order."""
    rng, taken = np.random.default_rng(0), np.zeros(lengths[-1] + 1, bool)
    tokens, names = np.full(len(taken), tokenizer.separator), iter(rng.permutation(NAMES))
    taken[0] = True
    answers: dict[tuple[int, float], list[slice]] = {(n, depth): [] for n in lengths for depth in DEPTHS}

    def put(part: Tokens, start: int) -> slice:
        place = slice(start, start + len(part))
        assert not taken[place].any()
        tokens[place], taken[place] = part, True
        return place

    for length in lengths:
        cells, end = [(depth, trial) for depth in DEPTHS for trial in range(TRIALS)], length + 1
        for depth, trial in (cells[n] for n in rng.permutation(len(cells))):
            opening = tokenizer.encode_within(f" The pass key is {next(names)}-{rng.integers(100, 1000)}")
            answer = tokenizer.encode_within(f"{rng.integers(10_000, 100_000)}")
            whole = np.concatenate([opening, answer, tokenizer.encode_within(".")])
            # Half of one length is where the questions of the length before it stand, so needles start after.
            put(whole, round(length * (depth + 0.005 + 0.015 * trial)))
            end = put(whole, end - len(whole)).start
            answers[length, depth].append(slice(end + len(opening), end + len(opening) + len(answer)))
    tokens[~taken] = book[: np.count_nonzero(~taken)]
    return Haystack(tokens, ~taken, answers)


def short_losses(loaded: LoadedModel, tokens: Tokens) -> np.ndarray:
    """Each token's loss after only SHORT to 2 x SHORT tokens."""
    requests = longppl.short_requests(tokens, SHORT, SHORT)
    return np.concatenate([np.zeros(SHORT + 1), *(x.losses for x in scoring.score(loaded.model, requests))])


def scores(loaded: LoadedModel, tokens: Tokens) -> np.ndarray:
    """Each token's loss, and whether it is the model's first choice."""
    (scored,) = scoring.score(loaded.model, [scoring.Request(tokens, 1)])
    return np.pad(scored, [(0, 0), (1, 0)])


def row(stack: Haystack, length: int, is_key: np.ndarray, scored: np.ndarray) -> dict[str, float]:
    """Loss and LongPPL are over the book's tokens in the second half of the length."""
    (losses, is_greedy), places = scored, np.arange(len(stack.tokens))
    targets = stack.is_book & (length // 2 < places) & (places <= length)
    return {
        "length": length,
        "loss": losses[targets].mean(),
        "tokens": targets.sum(),
        "longppl": np.exp(losses[targets & is_key].mean()),
        "key_tokens": (targets & is_key).sum(),
        **{f"found_at_{x}": sum(is_greedy[y].all() for y in stack.answers[length, x]) for x in DEPTHS},
        "trials": TRIALS,
    }


def kept(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    file = ROOT / f"runs/studies/extension/{name}.npy"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, compute())
    return np.load(file)


def main(data: str) -> None:
    source, scored = sources.one(MODEL), {}
    stack = haystack(source.tokenizer(), source.held_out(f"{data}/{BOOK}").tokens[FRONT_MATTER:], LENGTHS)
    for method in METHODS:
        model = source if method == "none" else sources.Scaled(source, method)
        scored[method] = kept(method, lambda model=model: scores(model.load(), stack.tokens))
    # LongPPL's evaluator is the even mixture of all the methods, so that it favours none.
    mixed = -np.log(np.mean([np.exp(-losses) for losses, _ in scored.values()], axis=0))
    short = kept("short", lambda: short_losses(source.load(), stack.tokens))
    is_key = (short - mixed > longppl.LongPPL.gain) & (mixed < longppl.LongPPL.loss)
    rows = [{"method": name} | row(stack, n, is_key, x) for name, x in scored.items() for n in LENGTHS]
    with (ROOT / "studies/results/extension.csv").open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else os.environ["PE_JAX_DATA"])
