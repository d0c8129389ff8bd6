"""Can a token's position be read from a layer's state? The probe follows Haviv et al. (arXiv 2203.16634)."""

import collections
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy import fft

from pe_jax.digests import sha256_of_examples
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary

_CLASSES = 128  # at most; a longer range of positions has that many evenly spaced ones probed
_STAGES, _STEPS, _BATCH, _RATE, _WIDEST = 15, 20, 256, 3e-3, 512


def evaluate(loaded: LoadedModel, sample: Sample, progress: Progress = no_progress) -> Rows:
    """One row for each layer's output, with the input as layer 0, inside and beyond the training length.

    Each has a probe of its own. The error is its mean distance from the true position, on documents that it
    was not fitted to, and `chance` is that of a uniform guess.
    """
    is_test = samples.is_test(sample.documents)
    length = sample.tokens.shape[1]
    edge = min(loaded.train_length, length)
    ranges = {
        name: np.linspace(start, stop - 1, min(stop - start, _CLASSES)).round().astype(int)
        for name, start, stop in [("inside", 0, edge), ("beyond", edge, length)]
        if stop - start > 1
    }
    states = collections.defaultdict(list)
    for layer in samples.captured(loaded, sample.tokens, progress):
        for number, stream, x in layer.streams():
            for name, positions in ranges.items():
                states[name, stream, number].append(x[:, positions])

    rows = []
    for (name, stream, number), parts in sorted(
        states.items(), key=lambda item: (item[0][0] == "beyond", item[0][1])
    ):
        positions, found = ranges[name], np.concatenate(parts)
        error = np.abs(positions[guess(found[~is_test], found[is_test])] - positions).mean()
        chance = np.abs(positions[:, None] - positions).mean()
        row = {"run": loaded.name, "positions": name, "stream": stream, "layer": number}
        rows.append(
            row
            | {
                "error": error,
                "chance": chance,
                "relative_error": error / chance,
                "sequences": int(is_test.sum()),
            }
        )
    return rows


def guess(known: Float[np.ndarray, "N C D"], unknown: Float[np.ndarray, "M C D"]) -> Int[np.ndarray, "M C"]:
    """Fits an MLP to tell each state's place along C, and gives its guess for each of the other states.

    A guess is the median of the probe's distribution, as that has the least absolute error. The likeliest place is
    little more than noise when the signal is weak.
    """
    mean, spread = known.mean(axis=(0, 1)), known.std(axis=(0, 1)) + 1e-6
    return np.asarray(jax.jit(_fit_and_guess)((known - mean) / spread, (unknown - mean) / spread))


def _fit_and_guess(known: Array, unknown: Array) -> Array:
    """The last fifth of the known sequences is not fitted to: it picks the stage at which to stop."""
    count, classes, width = len(known) * 4 // 5 or 1, *known.shape[1:]
    hidden, (first, rest) = min(2 * width, _WIDEST), jax.random.split(jax.random.key(0))
    start = jax.random.normal(first, (width, hidden)) / width**0.5, jnp.zeros((hidden, classes))
    adam = optax.adam(optax.cosine_decay_schedule(_RATE, _STAGES * _STEPS))
    # The logits are sums of waves along the positions, the slow ones largest, so that neighbours share evidence.
    waves = (
        fft.dct(np.eye(classes), axis=0, norm="ortho") * (classes / np.arange(1, classes + 1)[:, None]) ** 0.5
    )

    def logits(weights: tuple, x: Array) -> Array:
        return jax.nn.relu(x @ weights[0]) @ weights[1] @ waves

    def median(weights: tuple, x: Array) -> Array:
        return (jax.nn.softmax(logits(weights, x)).cumsum(axis=-1) < 0.5).sum(axis=-1)

    def loss(weights: tuple, key: Array) -> Array:
        sequences, places = jnp.divmod(jax.random.randint(key, (_BATCH,), 0, count * classes), classes)
        found = logits(weights, known[sequences, places])
        return optax.softmax_cross_entropy_with_integer_labels(found, places).mean()

    def step(state: tuple, key: Array) -> tuple[tuple, None]:
        updates, moments = adam.update(jax.grad(loss)(state[0], key), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    def stage(state: tuple, keys: Array) -> tuple[tuple, tuple]:
        state, _ = jax.lax.scan(step, state, keys)
        errors = median(state[0], known[min(count, len(known) - 1) :]) - jnp.arange(classes)[None]
        return state, (state[0], jnp.abs(errors).mean())

    _, (fits, errors) = jax.lax.scan(
        stage, (start, adam.init(start)), jax.random.split(rest, (_STAGES, _STEPS))
    )
    return median(jax.tree.map(lambda x: x[errors.argmin()], fits), unknown)


class Probes(Analysis):
    multiple = 2

    length: int | None = samples.length_option(multiple)
    sequences: int = samples.sequences_option(192)

    measure = staticmethod(evaluate)
    view = View(
        {"run": "", "positions": "", "stream": "", "layer": "d", "error": ".1f", "chance": ".1f"}
        | {"relative_error": ".2f"},
        samples.by_stream(
            plots.of_panels("positions", "run", "layer", {"relative_error": "probe's error / chance"})
        ),
        Summary(("positions", "stream", "layer"), (Metric("relative_error", "error over chance"),)),
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        """Stored results that scored the likeliest place have another digest, and are never averaged with these."""
        for job in super().jobs(models):
            yield job._replace(targets=sha256_of_examples(job.targets, "median"))
