"""Linear probes of frozen final states for linguistic phenomena, each beside a control task."""

import collections
import itertools
import logging
import zlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from pe_jax import options
from pe_jax.data.readers import phenomena as readers
from pe_jax.data.readers.phenomena import Phenomena
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import base, packing, plots, statistics
from pe_jax.evaluation.analyses import ridge
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary

log = logging.getLogger(__name__)

_FOLDS = 5
_RAREST = 20  # the fewest items of a class that is probed


def without_long_texts(phenomena: Phenomena, limits: Sequence[tuple[Tokenizer, int]]) -> Phenomena:
    """Without the texts that are longer than any model's training length, with room for special tokens."""
    texts = list({item.text for items in phenomena.values() for item in items})
    long = {
        text
        for tokenizer, length in limits
        for text, tokens in zip(texts, tokenizer.encode_batch(texts), strict=True)
        if len(tokens) + 2 > length
    }
    if long:
        log.warning(
            "%d of %d texts are longer than a model was trained at, and are left out.", len(long), len(texts)
        )
    return {name: [item for item in items if item.text not in long] for name, items in phenomena.items()}


def without_rare_classes(phenomena: Phenomena) -> Phenomena:
    """Those with two classes or more, and enough groups to fold, once their rare classes are left out."""
    kept = {}
    for name, items in phenomena.items():
        common = {
            label for label, n in collections.Counter(item.label for item in items).items() if n >= _RAREST
        }
        items = [item for item in items if item.label in common]
        if len(common) > 1 and len({item.group for item in items}) >= _FOLDS:
            kept[name] = items
    require(kept, f"no phenomenon has two classes with {_RAREST} items each, in {_FOLDS} texts or more")
    if skipped := [name for name in phenomena if name not in kept]:
        log.info("Too rare to probe, with under two classes of %d items: %s.", _RAREST, ", ".join(skipped))
    return kept


def evaluate(loaded: LoadedModel, phenomena: Phenomena, progress: Progress = no_progress) -> Rows:
    """One row for each phenomenon, with the macro F1 of five folds.

    In the control, each distinct span of text has one label, drawn at random from the real ones (Hewitt and Liang,
    arXiv 1909.03368). A probe that does well there is only remembering words.
    """
    found, rows = _features(loaded, phenomena, progress), []
    for name, items in phenomena.items():
        x = np.stack([np.concatenate([found[item.text, span] for span in item.spans]) for item in items])
        classes, labels = np.unique([item.label for item in items], return_inverse=True)
        control = np.sort(labels)[
            [zlib.crc32(item.text[slice(*item.spans[0])].encode()) % len(items) for item in items]
        ]
        groups = np.unique([item.group for item in items], return_inverse=True)[1]
        folds = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % _FOLDS
        real, random = scores(x, np.stack([labels, control]), folds)
        row = {"run": loaded.name, "phenomenon": name, "f1": np.mean(real), "control": np.mean(random)}
        row |= {"selectivity": np.mean(real) - np.mean(random), "classes": len(classes), "items": len(items)}
        rows.append(
            row | {"f1_margin": statistics.clustered_margin(np.array(real), np.ones(_FOLDS)), "by_fold": real}
        )
    return rows


def scores(
    x: Float[np.ndarray, "N D"], labellings: Int[np.ndarray, "L N"], folds: Int[np.ndarray, "N"]
) -> list[list[float]]:
    """For each labelling and each fold, the macro F1 of a ridge classifier that was fitted to the other folds."""
    one_hot = np.eye(labellings.max() + 1)
    predictions = ridge.cross_validated(x, np.hstack(one_hot[labellings]), folds)
    guesses = predictions.reshape(len(x), len(labellings), -1).argmax(axis=-1).T
    return [
        [
            _macro_f1(one_hot[guess[folds == fold]], one_hot[labels[folds == fold]])
            for fold in np.unique(folds)
        ]
        for guess, labels in zip(guesses, labellings, strict=True)
    ]


def _macro_f1(guesses: Float[np.ndarray, "N classes"], labels: Float[np.ndarray, "N classes"]) -> float:
    both, either = (guesses * labels).sum(axis=0), (guesses + labels).sum(axis=0)
    return float(np.mean(2 * both[either > 0] / either[either > 0]))


def compare(rows: Rows) -> Rows:
    """Adds each row's F1 less the first run's. It is a win or a loss if a 95% interval over folds leaves out 0."""
    first = {row["phenomenon"]: row for row in rows if row["run"] == rows[0]["run"]}

    def verdict(row: dict) -> dict:
        gaps = np.subtract(row["by_fold"], first[row["phenomenon"]]["by_fold"])
        is_clear = abs(gaps.mean()) > (statistics.clustered_margin(gaps, np.ones_like(gaps)) or 0)
        return {
            "difference": gaps.mean(),
            "verdict": ("win" if gaps.mean() > 0 else "loss") if is_clear else "tie",
        }

    return [row if row["run"] == rows[0]["run"] else row | verdict(row) for row in rows]


def with_totals(rows: Rows) -> Rows:
    """The rows, and then each run's means, wins and losses."""
    totals = statistics.means(rows, (), "f1", "control", "selectivity", "difference")
    for total in totals:
        counts = collections.Counter(row.get("verdict") for row in rows if row["run"] == total["run"])
        tally = f"{counts['win']} wins, {counts['loss']} losses, {counts['tie']} ties"
        total |= {"phenomenon": "mean", "verdict": None if counts[None] else tally}
    return rows + totals


def _features(loaded: LoadedModel, phenomena: Phenomena, progress: Progress) -> dict[tuple, np.ndarray]:
    """The mean final state of each span of each text."""
    spans: dict[str, set[tuple[int, int]]] = collections.defaultdict(set)
    for item in itertools.chain(*phenomena.values()):
        spans[item.text] |= set(item.spans)
    texts, tokenizer, found = list(spans), loaded.tokenizer, {}
    encoded = tokenizer.encode_batch(texts)
    inputs = list(map(loaded.model.opened, loaded.documents(texts)))
    for hidden, starts in packing.states(loaded.model, inputs, progress):
        flat = np.asarray(hidden, np.float32).reshape(-1, hidden.shape[-1])
        for index, start in starts.items():
            text, own = texts[index], flat[start + 1 : start + 1 + len(encoded[index])]
            for span, part in zip(
                spans[text], tokenizer.spans(text, encoded[index], spans[text]), strict=True
            ):
                found[text, span] = own[part].mean(axis=0)
    return found


class Linguistics(base.ScaledModelEvaluation):
    treebank: str | None = options.path("CoNLL-U files, for parts of speech, features, relations and depth")
    blimp: str | None = options.path("BLiMP's folder, for each of its paradigms")
    sets: str | None = options.path("your own .jsonl files")
    limit: int | None = options.limit("sentences, pairs or lines of each file")
    untrained: bool = options.untrained()
    parser: str | None = options.parser()

    view = View(
        {
            "run": "",
            "phenomenon": "",
            "f1": ".3f",
            "f1_margin": ".3f",
            "control": ".3f",
            "selectivity": "+.3f",
        }
        | {"difference": "+.3f", "verdict": "", "items": ",", "left_out": ","},
        plots.of_dots("phenomenon", "f1", "f1_margin"),
        Summary(("phenomenon",), (Metric("f1"), Metric("selectivity"))),
        compare=compare,
        table_rows=with_totals,
    )

    def jobs(self, models: Sequence[ModelSource]) -> list[Job]:
        found: Phenomena = {}
        given = [
            (self.treebank, readers.from_treebank),
            (self.blimp, readers.from_blimp),
            (self.sets, readers.from_files),
        ]
        for own in (read(path, self.limit) for path, read in given if path):
            require(not found.keys() & own, f"two phenomena are named {', '.join(found.keys() & own)}")
            found |= own
        require(found, "name something to probe for, with --treebank, --blimp or --sets")
        kept = without_rare_classes(
            without_long_texts(found, [(source.tokenizer(), source.train_length) for source in models])
        )

        def measure(loaded: LoadedModel, progress: Progress) -> Rows:
            rows = evaluate(loaded, kept, progress)
            return [row | {"left_out": len(found[row["phenomenon"]]) - row["items"]} for row in rows]

        targets = sha256_of_examples({name: [item[:3] for item in items] for name, items in kept.items()})
        return [Job(source, targets, measure) for source in models]
