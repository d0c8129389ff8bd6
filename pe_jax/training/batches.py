"""The training batches. Each is a function of the seed and the step, whatever the hosts and the mesh."""

import contextlib
from collections.abc import Iterator
from typing import Any

import grain
import jax
import numpy as np

from pe_jax.tasks.base import Batch, Example, Task


@contextlib.contextmanager
def stream(
    task: Task, seed: int, shapes: dict[str, jax.ShapeDtypeStruct], steps: range
) -> Iterator[Iterator[Batch]]:
    """The global batch of each of `steps`, read ahead. A host reads only the rows that its devices hold."""
    examples = (
        grain.MapDataset.range(task.size("train"))
        .seed(seed)
        .shuffle()
        .repeat()
        .map_with_index(
            lambda place, index: task.example("train", index, np.random.default_rng([seed, place]))
        )
    )
    like = next(iter(shapes.values()))
    size = like.shape[0]
    shards = like.sharding.addressable_devices_indices_map(like.shape).values()
    rows = sorted({row for index in shards for row in range(size)[index[0]]})

    def local_rows(step: int) -> dict[int, Example]:
        return {row: examples[step * size + row] for row in rows}

    def on_devices(local: dict[int, Example]) -> Batch:
        def array(name: str) -> jax.Array:
            def shard(index: Any) -> np.ndarray:
                return np.stack([local[row][name][index[1:]] for row in range(size)[index[0]]])

            return jax.make_array_from_callback(shapes[name].shape, shapes[name].sharding, shard)

        return {name: array(name) for name in shapes}

    ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    batches = iter(grain.MapDataset.range(steps.start, steps.stop).map(local_rows).to_iter_dataset(ahead))
    with contextlib.closing(batches):
        yield map(on_devices, batches)
