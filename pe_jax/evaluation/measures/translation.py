"""BLEU and chrF++, by sacrebleu, and a paired bootstrap between runs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pe_jax import options
from pe_jax.data.tokenizers import Tokens
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import optional
from pe_jax.evaluation import base, plots
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.models.decoding import beam
from pe_jax.models.heads import translator
from pe_jax.rows import Metric, Rows, Summary
from pe_jax.tasks import translation as aligned

_RESAMPLES = 1000


def metrics() -> dict[str, Any]:
    sacrebleu = optional("sacrebleu", "translation")
    return {"BLEU": sacrebleu.BLEU(), "chrF++": sacrebleu.CHRF(word_order=2)}


def evaluate(
    loaded: Any,
    sources: list[Tokens],
    references: list[str],
    search: beam.Search,
    progress: Progress = no_progress,
) -> Rows:
    """One row for each metric. The first row has the translations. References past the last source are left out."""
    found = beam.translate(loaded.model, sources, loaded.tokenizer.separator, search, progress)
    counts = {
        "cut": beam.count_cut(loaded.model, sources, found),
        "left_out": len(references) - len(sources),
    }
    rows = score(list(map(loaded.tokenizer.decode, found)), references[: len(sources)])
    return [{"run": loaded.name} | row | counts for row in rows]


def score(translations: list[str], references: list[str]) -> Rows:
    rows = []
    for name, metric in metrics().items():
        row = {"metric": name, "score": metric.corpus_score(translations, [references]).score}
        row |= {"signature": str(metric.get_signature()), "sentences": len(references)}
        rows.append(row | {"by_sentence": metric._extract_corpus_statistics(translations, [references])})
    return [rows[0] | {"translations": translations, "references": references}, *rows[1:]]


def compare(rows: Rows) -> Rows:
    """Adds half of a 95% interval, from resampled sentences; and the score less the first run's, with its own."""
    same = {row["run"] for row in rows if row.get("references") == rows[0]["references"]}
    first: dict[str, tuple[float, np.ndarray]] = {}
    scorers, found = metrics(), []
    for row in rows:
        resampled = _resampled(np.array(row["by_sentence"]), scorers[row["metric"]]._compute_score_from_stats)
        own = {key: value for key, value in row.items() if key not in ("by_sentence", "references")}
        own["score_margin"] = _margin(resampled)
        score, others = first.setdefault(row["metric"], (row["score"], resampled))
        if others is not resampled and row["run"] in same:
            own |= {"difference": row["score"] - score, "difference_margin": _margin(resampled - others)}
        found.append(own)
    return found


def _resampled(statistics: np.ndarray, compute: Callable[[list], Any]) -> np.ndarray:
    """The scores of corpora drawn with replacement. Equally many sentences get the same draws."""
    count = len(statistics)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    return np.array([compute(sums).score for sums in (draws @ statistics).tolist()])


def _margin(samples: np.ndarray) -> float:
    return float(np.diff(np.quantile(samples, [0.025, 0.975]))[0] / 2)


class Translation(base.ScaledModelEvaluation):
    model_kind = translator.Translator
    config_keys = ("tokens",)

    data: str | None = options.path(
        "of two aligned files (default: each run's validation split)", metavar="PREFIX"
    )
    limit: int | None = options.limit("sentences")
    beams: int = options.count("unfinished translations to keep", 4)
    length_penalty: float = options.option("on short translations", 0.6)

    view = View(
        {"run": "", "metric": "", "score": ".2f", "score_margin": ".2f", "difference": "+.2f"}
        | {"difference_margin": ".2f", "sentences": ",", "left_out": ",", "cut": ","},
        plots.of_dots("metric", "score", "score_margin"),
        Summary(("metric",), (Metric("score"),)),
        compare=compare,
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        search = beam.Search(self.beams, self.length_penalty)
        metrics()  # which raises now, if its package is missing
        for source in models:
            split, decode = source.text(self.data), source.tokenizer().decode
            references = aligned.references(split, source.tokenizer())
            sources = [split.record(n).astype(np.int32) for n in range(0, len(split), 2)[: self.limit]]
            longest = max(map(len, sources))
            source.abstract_model().at_length(longest).body.check_length(longest)
            measure = functools.partial(evaluate, sources=sources, references=references, search=search)
            targets = sha256_of_examples(list(map(decode, sources)), references[: self.limit])
            yield Job(source, targets, measure)

    @classmethod
    def in_training(cls, source: ModelSource, config: dict[str, Any]) -> list[dict[str, Any]]:
        """The pairs that make up about `eval.tokens` on each side."""
        ends = source.text(None).offsets[2::2]
        return [{"limit": max(int(np.searchsorted(ends, 2 * config["tokens"], "right")), 1)}]

    @staticmethod
    def scalars(rows: Rows) -> dict[str, float]:
        return {f"validation/{row['metric']}": row["score"] for row in rows}
