"""The speeds that we aim for on an H100, each as the ratio of two jobs' figures."""

from typing import NamedTuple

from benchmarks.card.runner import Outcome
from benchmarks.tables import Row


class Target(NamedTuple):
    title: str
    stage: str
    job: str
    peer: str  # another job of that stage
    limit: float

    @property
    def is_rate(self) -> bool:
        """Whether the figure is tokens a second, of which more is better, or else a time."""
        return self.stage == "training"


TARGETS = [
    Target(
        "`lm_124m` with RoPE: tokens a second over `torch.compile`'s",
        "training",
        "RoPE",
        "RoPE in torch",
        1.2,
    ),
    Target("`lm_124m` with PoPE: tokens a second over RoPE's", "training", "PoPE", "RoPE", 0.95),
    Target("Attention with RoPE: time over cuDNN's", "attention", "rope, pe_jax", "rope, cudnn", 1.1),
    Target(
        "Attention with ALiBi: time over FlexAttention's", "attention", "alibi, pe_jax", "alibi, flex", 0.5
    ),
    Target("Attention with T5: time over FlexAttention's", "attention", "t5, pe_jax", "t5, flex", 0.5),
]


def rows(stages: dict[str, dict[str, Outcome]]) -> list[Row]:
    """Each target beside what one card's outcomes give for it."""
    table = []
    for target in TARGETS:
        ratios = _ratios(target, stages.get(target.stage, {}))
        cells = [f"{x:.2f}" + (f" at {length:,} tokens" if length else "") for length, x in ratios.items()]
        is_met = all(x >= target.limit if target.is_rate else x <= target.limit for x in ratios.values())
        table.append(
            {
                "Ratio": target.title,
                "Target on an H100": f"{'at least' if target.is_rate else 'at most'} {target.limit}",
                "Measured": f"{'met' if is_met else 'missed'}: {'; '.join(cells)}" if ratios else "not run",
            }
        )
    return table


def _ratios(target: Target, outcomes: dict[str, Outcome]) -> dict[int | None, float]:
    """At each length that both jobs reached. Figures from different code or versions are not compared."""
    ours, theirs = outcomes.get(target.job), outcomes.get(target.peer)
    if not ours or not theirs or any(ours[key] != theirs[key] for key in ("code", "versions")):
        return {}
    column = "Tokens/s" if target.is_rate else "ms"
    our_figures, their_figures = (
        {row.get("Length"): row[column] for row in outcome["rows"] if column in row}
        for outcome in (ours, theirs)
    )
    return {length: x / their_figures[length] for length, x in our_figures.items() if length in their_figures}
