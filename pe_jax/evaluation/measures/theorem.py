"""Checks the written-down encoder for Parity-Odd, and measures its margin by length."""

import numpy as np
from matplotlib.figure import Figure

from pe_jax import options
from pe_jax.digests import sha256_of_examples
from pe_jax.evaluation import plots
from pe_jax.evaluation.base import Evaluation, Job, Runs, View
from pe_jax.models import parity_odd
from pe_jax.rows import Metric, Rows, Summary

EXHAUSTIVE = 14


def evaluate(lengths: list[int], samples: int) -> Rows:
    """One row for each length: of every string up to `EXHAUSTIVE`, and past that of random ones."""
    rng, rows = np.random.default_rng(0), []
    for length in lengths:
        if length <= EXHAUSTIVE:
            bits = np.arange(2**length)[:, None] >> np.arange(EXHAUSTIVE) & 1
        else:
            bits = (rng.random((samples, length)) < rng.random((samples, 1))).astype(int)
        size = 1024 if length <= EXHAUSTIVE else 1  # few shapes, to compile
        batches = np.resize(bits, (-(-len(bits) // size), size, bits.shape[1]))
        logits = np.concatenate([parity_odd.logits(batch, np.full(size, length)) for batch in batches])[
            : len(bits)
        ]
        is_member = bits[:, :length:2].sum(axis=1) % 2 == 0
        row = {"run": "Parity-Odd", "length": length, "strings": len(bits)}
        margin = np.where(is_member, logits, -logits).min()
        rows.append(row | {"accuracy": np.mean((logits >= 0) == is_member), "margin": float(margin)})
    return rows


def plot(rows: Rows) -> Figure:
    figure, lengths = (
        plots.new(6, 3.6),
        np.array([row["length"] for row in rows]),
    )
    axes = figure.subplots()
    axes.loglog(lengths, [row["margin"] for row in rows], "o", ms=4, label="the least margin")
    axes.loglog(
        lengths,
        2 * np.tanh(1) / (lengths + 1) ** 2,
        color="grey",
        lw=1,
        label="2 tanh(1) / (length + 1)\u00b2",
    )
    axes.set(xlabel="length", ylabel="logit, with the right answer's sign")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", frameon=False, ncols=2)
    return figure


class Theorem(Evaluation):
    takes_runs = False

    lengths: tuple[int, ...] = options.option(
        f"to sample, after every string up to {EXHAUSTIVE}",
        (30, 100, 300, 1000, 3000, 10_000),
        bounds=(1, 2**17),
    )
    samples: int = options.count("at each of those", 10, most=10_000)

    view = View(
        {"length": ",", "strings": ",", "accuracy": ".3f", "margin": ".2e"},
        plot,
        Summary(("length",), (Metric("accuracy"),)),
    )

    def plan(self, runs: Runs) -> list[Job]:
        lengths = sorted({*range(1, EXHAUSTIVE + 1), *self.lengths})
        options.require_room(self.samples * max(lengths), f"{self.samples:,} such strings")
        targets = sha256_of_examples(lengths, self.samples)
        return [Job(None, targets, lambda loaded, progress: evaluate(lengths, self.samples))]
