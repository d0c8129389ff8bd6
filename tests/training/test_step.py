import collections

import jax
import numpy as np

from pe_jax.config import loading
from pe_jax.config.sections import TrainConfig
from pe_jax.models import sharding
from pe_jax.training import batches, optimizer
from pe_jax.training.step import Program


def program(tiny, *settings):
    (config,) = loading.load([*tiny, *settings]).runs
    return Program(config, config.make_task(), sharding.make_mesh(config.mesh))


def stream(program, steps):
    with batches.stream(program.task, program.config.seed, program.batch, steps) as found:
        return [jax.device_get(batch) for batch in found]


def test_an_epoch_has_every_target_once_and_the_next_is_shuffled_anew(tiny):
    single = program(tiny, "train.batch_size=1")
    size, tokens = single.task.size("train"), single.task.dataset.splits["train"].tokens
    windows = [tuple(batch["targets"][0]) for batch in stream(single, range(2 * size))]
    expected = collections.Counter(map(tuple, np.reshape(tokens[1 : 1 + 16 * size], (size, 16))))
    assert collections.Counter(windows[:size]) == collections.Counter(windows[size:]) == expected
    assert windows[:size] != windows[size:]


def test_batches_depend_on_the_seed_and_the_step_alone(tiny):
    whole = stream(program(tiny), range(12))  # several epochs
    for start in range(1, 12):
        np.testing.assert_equal(
            stream(program(tiny, "model.encoding=alibi"), range(start, start + 1)), [whole[start]]
        )
    assert not np.array_equal(stream(program(tiny, "seed=1"), range(1))[0]["tokens"], whole[0]["tokens"])
    for batch in whole:
        np.testing.assert_array_equal(np.diff(batch["segment_ids"]), batch["tokens"][:, 1:] == 256)


def test_accumulation_changes_nothing_and_phases_stay_in_range(tiny):
    whole, parts = program(tiny), program(tiny, "train.accumulate=4")
    initial, (batch,) = jax.device_get(whole.initial_state()), stream(whole, range(1))
    (state, metrics), (other_state, other_metrics) = (
        p.lower()[0].compile()(initial, batch, p.seed_and_step(0)) for p in (whole, parts)
    )
    np.testing.assert_allclose(jax.tree.leaves(other_metrics), jax.tree.leaves(metrics), rtol=1e-5)
    for got, want in zip(*(jax.tree.leaves(s.optimizer) for s in (other_state, state)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-7)
    phase = state.weights["body.stacks.0.attention.encoding.phase"]
    assert phase.min() < 0 == phase.max()


def test_the_schedule_warms_up_and_decays():
    rate = optimizer.schedule(TrainConfig(steps=110, warmup_steps=10, learning_rate=2.0, decay_to=0.1))
    np.testing.assert_allclose([rate(step) for step in (0, 9, 10, 60, 110)], [0.2, 2, 2, 1.1, 0.2], rtol=1e-5)


def test_weight_decay_spares_norms_and_encodings(tiny):
    ones = {
        name: np.ones(x.shape, np.float32)
        for name, x in program(tiny, "model.encoding=learned+fox+t5").state.weights.items()
    }
    adamw = optimizer.make(TrainConfig())
    updates, _ = jax.jit(adamw.update)(jax.tree.map(np.zeros_like, ones), adamw.init(ones), ones)
    decayed = {name.split(".")[-2] for name, update in updates.items() if np.any(update)}
    assert decayed == {"embed", "query", "key", "value", "out", "up", "down"}


def test_each_step_and_each_seed_has_its_own_dropout(tiny, monkeypatch):
    own = program(tiny, "model.encoding=nope", "model.attention=reference")
    monkeypatch.setattr(own, "_gradients", lambda current, batch, key: (jax.random.uniform(key), current))
    state = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), own.state)
    draw = jax.jit(lambda seed_and_step: own._step(state, {}, seed_and_step)[1]["loss"])
    assert len({float(draw(np.int32(each))) for each in [(0, 0), (0, 1), (1, 0), (1, 1)]}) == 4
