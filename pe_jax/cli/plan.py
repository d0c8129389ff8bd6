"""Compiles a config's training step with the real compiler, for chips that this machine need not have."""

from typing import Any

import jax

from pe_jax.cli import commands, common
from pe_jax.config import loading
from pe_jax.console import stdout
from pe_jax.models import sharding
from pe_jax.training import planning

_LARGEST = 8  # collectives in the table; the JSON has them all


def main(arguments: commands.Plan) -> None:
    configs = loading.load(arguments.settings).runs
    jax.config.update("jax_platforms", "cpu")  # so that the accelerator's library does not look for a chip
    if len(configs) == 1:
        report = planning.plan(configs[0], arguments.topology)
        return common.print_json(report) if arguments.json else _print_run(report)

    reports = []
    for report in planning.plan_sweep(configs, arguments.topology):
        reports.append(report)
        if not arguments.json:
            stdout.print(report["run"], style="bold")
            _print_run(report)
            stdout.print()
    if arguments.json:
        common.print_json(reports)


def _print_run(report: dict[str, Any]) -> None:
    for number, stage in enumerate(report.get("stages", [report])):
        if "stages" in report:
            stdout.print(
                "\n" * bool(number)
                + f"{'length':<15}{stage['length']:,}, in batches of {stage['batch_size']:,}"
            )
        _print(stage)


def _print(report: dict[str, Any]) -> None:
    needed = (
        "too much" if report["memory_per_chip"] is None else f"{report['memory_per_chip'] / 2**30:.2f} GiB"
    )
    facts = {
        "chips": f"{report['chips']} x {report['chip']}, as {sharding.describe(report['mesh'])}",
        "parameters": f"{report['parameters']:,}",
        "a step": f"{report['tokens_per_step']:,} tokens, {report['flops_per_step']:.3g} model FLOPs",
        "attention": "; ".join(report["attention"]),
        "memory a chip": f"{needed} of {report['memory_limit'] / 2**30:.0f} GiB",
        "fits": "yes"
        if report["fits"]
        else "no: try model.remat=true or save_input, train.accumulate or more chips",
    }
    for name, fact in facts.items():
        stdout.print(f"{name:<15}{fact}")
    if "least_seconds" in report:
        _print_counts(report)
    if rows := [row | {"MiB": row["bytes"] / 2**20} for row in report["collectives"]]:
        title = f"\nThe largest of {sum(row['count'] for row in rows)} arrays in collectives"
        common.print_table(rows[:_LARGEST], {"kind": "", "array": "", "MiB": ".1f", "count": "d"}, title)


def _print_counts(report: dict[str, Any]) -> None:
    flops = report["executed_flops"] / report["chips"]
    ratio = report["executed_flops"] / report["model_flops_outside_attention"]
    sent, traffic = report["bytes_sent"] / 1e9, report["memory_traffic"] / 1e9
    rows = {
        "executed_flops": ("products outside attention", f"{flops:.3g} FLOPs, {ratio:.2f} of the model's"),
        "bytes_sent": ("sent to other chips", f"{sent:.3g} GB"),
        "memory_traffic": ("memory traffic outside products and attention", f"{traffic:.3g} GB"),
    }
    cells = [[*row, f"{1000 * report['least_seconds'][key]:.3g} ms"] for key, row in rows.items()]
    title = (
        "\nOne chip's step. Each bound is the least time that the chip's peak allows, and is not a timing."
    )
    common.print_grid(["", "count", "bound"], cells, [0, 1], title)
