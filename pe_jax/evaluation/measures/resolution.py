"""An image classifier's accuracy at sizes that it was not trained at, with patches of the same size."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from matplotlib.figure import Figure
from scipy import special

from pe_jax import options
from pe_jax.data.images import Size
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import base, plots, scoring, statistics
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.models import precision, sharding
from pe_jax.models.heads import vision
from pe_jax.rows import Metric, Rows, Summary
from pe_jax.tasks.images import Images

EXTENDED, RESCALED = "extended", "rescaled"


def evaluate(
    loaded: Any,
    task: Images,
    split: str,
    indices: np.ndarray,
    cases: Sequence[tuple[str, Size]],
    progress: Progress = no_progress,
) -> Rows:
    """One row for each kind of coordinates and size, all on the same images."""
    model, rows = loaded.model, []
    stages = base.split_progress(progress, [model.tokens(size) for _, size in cases])
    for (coordinates, size), advance in zip(cases, stages, strict=True):
        count = scoring.batch_size(model.tokens(size), len(indices))
        right, losses = [], []
        for own in np.split(indices, range(count, len(indices), count)):
            pixels, labels = task.batch(split, own.tolist(), size)
            pixels = np.resize(pixels, (count, *pixels.shape[1:]))
            logits = jax.jit(_logits, static_argnums=2)(model, pixels, coordinates == RESCALED)
            scores = special.log_softmax(np.asarray(logits, np.float64)[: len(own)], axis=1)
            losses += (-scores[np.arange(len(own)), labels]).tolist()
            right += ((scores.argmax(axis=1) == labels) & np.isfinite(scores).all(axis=1)).tolist()
            advance(len(right) / len(indices))
        row = {
            "run": loaded.name,
            "split": split,
            "coordinates": coordinates,
            "size": size[0],
            "width": size[1],
        }
        row |= {"train_size": model.size[0], "loss": float(np.mean(losses)), "chance": 1 / len(task.classes)}
        rows.append(row | statistics.accuracy(right))
    return rows


def _logits(model: vision.ImageClassifier, pixels: Array, rescale: bool) -> Array:
    with precision.full(model):
        return sharding.constrain(model(sharding.constrain(pixels, "images"), rescale=rescale), "everywhere")


def plot(rows: Rows) -> Figure:
    """Accuracy, as a mean over a sweep's seeds."""
    rows = [row | {"run": re.sub(r"\bseed=\w+,?", "", row["run"]).strip(",/") or row["run"]} for row in rows]
    means = statistics.means(rows, ("coordinates", "size"), "accuracy")
    figure = plots.panels(means, "coordinates", "run", "size", {"accuracy": f"accuracy ({rows[0]['split']})"})
    for axes in figure.axes:
        axes.set(ylim=(-0.03, 1.03), xlabel="height in pixels", xticks=plots.distinct(rows, "size"))
        axes.axhline(rows[0]["chance"], color="grey", linestyle=":", zorder=0)
        for size in plots.distinct(rows, "train_size"):
            axes.axvline(size, color="lightgrey", zorder=0)
    return figure


class Resolution(base.ModelEvaluation):
    model_kind = vision.ImageClassifier

    sizes: tuple[int, ...] | None = options.option(
        "heights in pixels (default: 1, 1.5, 2 and 3 x the training size)", metavar="N,...", bounds=(1, 2**13)
    )
    coordinates: tuple[str, ...] = options.option(
        "extended past those of training, or rescaled to their range",
        (EXTENDED, RESCALED),
        metavar="KIND,...",
        choices=(EXTENDED, RESCALED),
    )
    split: str = options.split("to score", "validation")
    limit: int | None = options.count("score only a seeded sample of N images (default: all)")
    dtype: str | None = options.dtype()

    view = View(
        {"run": "", "coordinates": "", "size": ",", "accuracy": ".3f", "standard_error": ".3f"}
        | {"loss": ".3f", "items": ","},
        plot,
        Summary(("coordinates", "size"), (Metric("accuracy"), Metric("loss"))),
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        for source in models:
            task, model = source.task(), source.abstract_model()
            require(task is not None, f"{source.name} has no images of its own: fine-tune it with task=image")
            require(self.split in task.dataset.splits, f"the data of {source.name} has no {self.split} split")
            sizes = self._sizes(model)
            for size in sizes:
                task.check_size(size)
                jax.eval_shape(lambda model, size=size: model.at_size(size), model)
            if sizes != [model.size]:
                task.require_source()
            kinds = [kind for kind in self.coordinates if kind == EXTENDED or model.reads_coordinates]
            require(kinds, f"--coordinates {RESCALED} cannot apply: {source.name} does not read coordinates")
            total = task.size(self.split)
            # A seeded sample, since a stride could fall in step with the order of the classes.
            indices = np.sort(np.random.default_rng(0).permutation(total)[: self.limit])
            cases = [(kind, size) for kind in kinds for size in sizes]
            measure = functools.partial(evaluate, task=task, split=self.split, indices=indices, cases=cases)
            yield Job(source, sha256_of_examples(task.dataset.hash, self.split, total, indices), measure)

    def _sizes(self, model: vision.ImageClassifier) -> list[Size]:
        """The width keeps its share of the height, to the nearest patch."""
        (rows, columns), patch = model.grid(model.size), model.patch
        heights = self.sizes or sorted({round(times * rows) * patch for times in (1, 1.5, 2, 3)})
        return [(height, max(round(height / patch * columns / rows), 1) * patch) for height in heights]

    @classmethod
    def in_training(cls, source: ModelSource, config: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"sizes": source.abstract_model().size[0], "coordinates": EXTENDED}]

    @staticmethod
    def scalars(rows: Rows) -> dict[str, float]:
        return {f"validation_{key}": rows[0][key] for key in ("loss", "accuracy")}
