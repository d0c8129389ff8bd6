"""Trains a model, or each run of a sweep, and compares them. The same command resumes."""

import argparse
import importlib
import json

from pe_jax import storage
from pe_jax.cli import common
from pe_jax.cli.eval import COMMANDS as EVALUATIONS
from pe_jax.models import cpu
from pe_jax.training import hosts, loading, run
from pe_jax.training.loop import Trainer


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_config(parser)
    common.add_hosts(parser)


def main(arguments: argparse.Namespace) -> None:
    experiment = loading.load(arguments.settings)
    common.connect(arguments)
    cpu.keep_freed_memory()
    trainers = [
        Trainer(config) for config in experiment.runs
    ]  # a mistake in any shows before the first trains
    for trainer in trainers:
        trainer.train()
    if not hosts.is_leader():
        return

    results: dict[str, list] = {}
    for config in experiment.runs:
        for path in sorted(storage.path(config.run_dir).glob(f"{run.RESULTS}/*.json")):
            results.setdefault(path.stem, []).extend(json.loads(path.read_text()))
    for name in results.keys() & EVALUATIONS.keys():
        importlib.import_module(f"pe_jax.cli.eval.{name}").show(
            results[name], experiment.folder / f"{name}.png"
        )
