"""The training batches. Each is a function of the seed and the step, whatever the hosts and the mesh."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np

from pe_jax.config.sections import Stage
from pe_jax.tasks.base import Batch, Example, Task
from pe_jax.training import fetching, keys

_SEEDS = 2**32
_AT_ONCE, _MOST_STEPS = 2**17, 16  # small batches are made together, up to so many tokens and steps


class _Numbers(grain.MapDataset[int]):
    """`MapDataset.range`, but that it gives many at once without keeping statistics of each."""

    def __init__(self, start: int, stop: int, step: int) -> None:
        super().__init__()
        self._numbers = range(start, stop, step)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._numbers[index % len(self._numbers)]


@contextlib.contextmanager
def stream(
    task: Task, seed: int, shapes: dict[str, jax.ShapeDtypeStruct], steps: range, stage: Stage | None = None
) -> Iterator[Iterator[Batch]]:
    """The global batch of each of `steps`, read ahead. A host reads only the rows that its devices hold.

    Args:
        task: At the run's longest length.
        stage: The part of a schedule of lengths that the steps are in.
    """
    like = next(iter(shapes.values()))
    size = like.shape[0]
    shards = like.sharding.addressable_devices_indices_map(like.shape).values()
    rows = np.unique([row for index in shards for row in range(size)[index[0]]])
    order, first, corpora = _order(task, seed), 0, list(task.corpora().values())
    if stage is not None and stage.length < task.length:
        order, first = _cut(order, seed, stage, task.length // stage.length, len(corpora)), stage.steps.start
        corpora = [corpus.at_length(stage.length) for corpus in corpora]

    count = min(
        max(_AT_ONCE // (len(rows) * max(math.prod(x.shape[1:]) for x in shapes.values())), 1), _MOST_STEPS
    )
    groups = [steps[start : start + count] for start in range(0, len(steps), count)]

    def examples(sources: Sequence[Task], number: int) -> Example:
        """This host's rows in that group of steps."""
        places = (np.array(groups[number])[:, None] * size + rows).ravel()
        # Grain's own way to look up many at once. One at a time, its bookkeeping takes longer than an example does.
        drawn = np.array(order._getitems((places - first * size).tolist()))
        return _examples(sources, drawn, seed, places)

    def made(number: int) -> list[Batch]:
        wait_for(number)
        local, group = examples(corpora, number), groups[number]
        return [{x: array(local[x][n * len(rows) :], shapes[x]) for x in shapes} for n in range(len(group))]

    def array(local: np.ndarray, shape: jax.ShapeDtypeStruct) -> jax.Array:
        def shard(index: Any) -> np.ndarray:
            own = range(size)[index[0]]
            start = rows.searchsorted(own.start)
            return local[start : start + len(own), *index[1:]]

        return jax.make_array_from_callback(shape.shape, shape.sharding, shard)

    ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    dataset = grain.MapDataset.range(len(groups)).map(made).to_iter_dataset(ahead)
    with (
        contextlib.closing(iter(dataset)) as found,
        fetching.ahead(corpora, len(groups), examples) as wait_for,
    ):
        yield itertools.chain.from_iterable(found)


def epochs(task: Task, examples: int) -> dict[str, float]:
    """How often each corpus has been read after so many examples of the longest length, as metrics."""
    corpora, proportions = task.corpora(), _proportions(task)
    return {
        "/".join(filter(None, ["epochs", name])): examples * own / sum(proportions) / corpus.size("train")
        for (name, corpus), own in zip(corpora.items(), proportions, strict=True)
    }


def _proportions(task: Task) -> list[int]:
    """The weights as whole numbers, of which the least is 100. Grain would round them down to that."""
    weights = task.data.weights or [corpus.size("train") for corpus in task.corpora().values()]
    return [round(100 * weight / min(weights)) for weight in weights]


def _order(task: Task, seed: int) -> grain.MapDataset:
    """The examples of a run, without end. With C corpora, example i of corpus c is the number i * C + c."""
    sizes = [corpus.size("train") for corpus in task.corpora().values()]
    orders = [
        _Numbers(number, size * len(sizes), len(sizes))
        .seed((seed + number * 1_000_003) % _SEEDS)
        .shuffle()
        .repeat()
        for number, size in enumerate(sizes)
    ]
    return grain.MapDataset.mix(orders, _proportions(task)) if orders[1:] else orders[0]


def _cut(order: grain.MapDataset, seed: int, stage: Stage, parts: int, corpora: int) -> grain.MapDataset:
    """The examples of a short stage: those that its steps would have at full length, cut up and shuffled.

    So a change of length repeats no text, and skips none.
    """
    first = stage.steps.start * stage.batch_size

    def part(place: int) -> int:
        index, corpus = divmod(order[place // parts], corpora)  # type: ignore[operator]
        return (index * parts + place % parts) * corpora + corpus

    places = grain.MapDataset.range(first, stage.steps.stop * stage.batch_size)
    return places.seed((seed + 2**31 + stage.steps.start) % _SEEDS).shuffle().map(part)


def _examples(corpora: Sequence[Task], drawn: np.ndarray, seed: int, places: np.ndarray) -> Example:
    """Those numbers of `_order`, stacked. Each has a generator that is seeded by its place in the run."""
    indices, owners = np.divmod(drawn, len(corpora))
    found: Example = {}
    for number, corpus in enumerate(corpora):
        if (own := owners == number).any():
            made = corpus.examples("train", indices[own].tolist(), keys.generators(seed, places[own]))
            if own.all():
                return made
            for name, x in made.items():
                found.setdefault(name, np.empty((len(drawn), *x.shape[1:]), x.dtype))[own] = x
    return found
