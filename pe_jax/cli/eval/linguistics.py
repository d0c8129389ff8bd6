"""Fits linear probes to frozen states for linguistic phenomena, and counts each model's wins over the first."""

import argparse
import functools

from pe_jax.cli.eval import subjects, views
from pe_jax.data import phenomena
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import linguistics
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "linguistics",
    columns={
        "run": "",
        "phenomenon": "",
        "f1": ".3f",
        "f1_margin": ".3f",
        "control": ".3f",
        "selectivity": "+.3f",
        "difference": "+.3f",
        "verdict": "",
        "items": ",",
    },
    plot=functools.partial(plots.dots, key="phenomenon", value="f1", error="f1_margin"),
    summary=Summary(("phenomenon",), (Metric("f1"), Metric("selectivity"))),
    compare=linguistics.compare,
    condense=linguistics.with_totals,
)

_READERS = {"treebank": phenomena.from_treebank, "blimp": phenomena.from_blimp, "sets": phenomena.from_files}


def main(arguments: argparse.Namespace) -> None:
    found: phenomena.Phenomena = {}
    for name, read in _READERS.items():
        own = read(path, arguments.limit) if (path := getattr(arguments, name)) else {}
        require(not found.keys() & own, f"two phenomena are named {', '.join(found.keys() & own)}")
        found |= own
    require(found, "name something to probe for, with --treebank, --blimp or --sets")
    with subjects.opened(arguments) as models:
        limits = [(source.tokenizer(), source.train_length) for source in models]
        found = linguistics.usable(linguistics.fitting(found, limits))
        subjects.measure(
            arguments, VIEW, models, lambda _, subject, shown: linguistics.evaluate(subject, found, shown)
        )
