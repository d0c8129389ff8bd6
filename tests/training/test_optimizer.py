import dataclasses
import json
import shutil

import chex
import jax
import numpy as np
import optax
import pytest

from pe_jax import storage
from pe_jax.api import training
from pe_jax.config import loading
from pe_jax.config.sections import Config, TrainConfig
from pe_jax.errors import UserError
from pe_jax.models import sharding, weights
from pe_jax.runs import checkpoints
from pe_jax.training import optimizer, trackers
from pe_jax.training.step import Program
from pe_jax.training.trainer import Trainer
from tests import processes

UP, NORM, PHASE = (
    f"body.stacks.0.{x}" for x in ("mlp.up.kernel", "mlp_norm.scale", "attention.encoding.phase")
)
EMBED = "body.embed.embedding"
SHAPES = {UP: (2, 128, 136), NORM: (2, 128), PHASE: (2, 3, 4), EMBED: (5, 128)}
PLAIN = TrainConfig(learning_rate=1.0, warmup_steps=0, clip=None, weight_decay=0.0)


def arrays(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def first_update(transformation, gradients):
    return jax.jit(lambda g, w: transformation.update(g, transformation.init(w), w)[0])(gradients, arrays(1))


def built_in(gradients, **settings):
    return first_update(optimizer.make(dataclasses.replace(PLAIN, **settings)), gradients)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "linear"}, [0.2, 2, 1.55, 0.596, 0.398, 0.2]),
        ({"schedule": "constant"}, [0.2, 2, 2, 2, 2, 2]),
        ({"schedule": "wsd"}, [0.2, 2, 2, 2, 1.1, 0.2]),
        ({"schedule": "wsd", "decay_share": 1.0}, [0.2, 2, 1.55, 0.596, 0.398, 0.2]),
    ],
)
def test_schedules(settings, rates):
    rate = optimizer.schedule(TrainConfig(steps=110, warmup_steps=10, learning_rate=2.0, **settings))
    np.testing.assert_allclose([rate(step) for step in (0, 10, 35, 88, 99, 110)], rates, rtol=1e-5)


def test_epsilon_and_the_encodings_rate():
    gradients = arrays(0)
    for name, update in built_in(gradients, epsilon=0.5, encoding_rate=3.0).items():
        expected = -gradients[name] / (abs(gradients[name]) + 0.5) * (3 if name == PHASE else 1)
        np.testing.assert_allclose(update, expected, atol=1e-4, err_msg=name)


def test_an_encoding_has_a_weight_decay_of_its_own():
    still = jax.tree.map(np.zeros_like, arrays(0))
    decays = {UP: 0.25, EMBED: 0.25, PHASE: 0.5, NORM: 0}
    for name, update in built_in(still, weight_decay=0.25, encoding_decay=0.5).items():
        np.testing.assert_allclose(update, -decays[name] * arrays(1)[name], err_msg=name)


def test_muon_orthogonalises_each_layers_matrix_and_gives_the_rest_to_adam():
    gradients = arrays(0)
    gradients[UP][1] *= 100
    updates = built_in(gradients, optimizer="muon")
    for gradient, update in zip(gradients[UP], updates[UP], strict=True):
        left, sizes, right = np.linalg.svd(gradient.astype(float), full_matrices=False)
        sizes /= np.linalg.norm(sizes)
        for _ in range(5):
            sizes = 3.4445 * sizes - 4.7750 * sizes**3 + 2.0315 * sizes**5
        np.testing.assert_allclose(update, -0.2 * 136**0.5 * (left * sizes) @ right, atol=1e-3)
    for name in (NORM, PHASE, EMBED):
        np.testing.assert_allclose(updates[name], -np.sign(gradients[name]), atol=1e-3)


def test_adafactor_factors_each_layers_matrix():
    gradients = arrays(0)
    gradients[UP][1] **= 3
    for gradient, update in zip(gradients[UP], built_in(gradients, optimizer="adafactor")[UP], strict=True):
        squares = gradient.astype(float) ** 2
        scaled = gradient / np.sqrt(np.outer(squares.mean(1), squares.mean(0)) / squares.mean())
        np.testing.assert_allclose(update, -scaled / max(1, np.sqrt(np.mean(scaled**2))), atol=1e-4)


def test_the_users_own_sees_each_layer_in_its_place_and_no_frozen_weight():
    stacks = {f"body.stacks.{n}.mlp.up.kernel": np.float32([n, n + 2]).reshape(2, 1, 1) for n in (0, 1)}
    given, seen = stacks | {EMBED: np.ones((5, 1), np.float32)}, {}
    decay = optax.chain(optax.stateless(lambda g, w: seen.update(w) or g), optax.add_decayed_weights(-0.5))
    own = optimizer.by_layer(decay, TrainConfig(only="mlp"))
    updates, _ = own.update(optax.tree.zeros_like(given), own.init(given), given)
    np.testing.assert_equal(seen, {f"body.layers.{n}.mlp.up.kernel": np.float32([[n]]) for n in range(4)})
    chex.assert_trees_all_equal(updates, {name: -0.5 * x * (name != EMBED) for name, x in given.items()})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "muom"}, "did you mean 'muon'"),
        ({"optimizer": "adafactor", "beta2": 0.9}, "train.beta2 cannot apply to train.optimizer=adafactor"),
        ({"schedule": "constant", "decay_to": 0.0}, "train.decay_to cannot apply to train.schedule=constant"),
        ({"schedule": "wsd", "decay_share": 1.5}, "train.decay_share may be at most 1"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        TrainConfig(**settings)


def test_so_is_one_that_the_users_own_replaces():
    kept = {"train.steps": 5, "train.only": "norm", "model.norm_epsilon": 1e-5}
    training._experiment(None, kept, None, optax.sgd(0.1))
    with pytest.raises(UserError, match=r"sweep.train.clip cannot apply: optimizer= replaces it"):
        training._experiment(None, {"sweep.train.clip": [1, 2]}, None, optax.sgd(0.1))


def test_a_line_search_is_given_the_loss(tiny):
    (config,) = loading.load([*tiny, "model.attention=reference", "model.encoding=nope"]).runs
    own = Program(config, config.make_task(), sharding.make_mesh(config.mesh), optax.lbfgs())
    state, metrics = jax.eval_shape(own._step, own.state, own.batch, own.seed_and_step(0))
    chex.assert_trees_all_equal_shapes(state, own.state)
    assert "learning_rate" not in metrics


AWKWARD = optax.apply_if_finite(
    optax.chain(optax.add_noise(1e-6, 0.5, key=0), optax.adamw(1e-2, mu_dtype="bfloat16")), 3
)


@pytest.mark.parametrize(
    ("setting", "own"),
    [
        pytest.param("train.only=mlp", AWKWARD, id="bfloat16, flags and a key"),
        pytest.param("train.only=mlp", optax.sgd(0.1), id="no state", marks=pytest.mark.slow),
        pytest.param("train.optimizer=muon", None, marks=pytest.mark.slow),
        pytest.param(
            "train.optimizer=adafactor model.width=128 train.schedule=wsd", None, marks=pytest.mark.slow
        ),
    ],
)
def test_it_resumes_exactly_and_reports_every_row(tiny, tmp_path, setting, own):
    settings = [*tiny, "model.attention=reference", "model.encoding=nope", "train.steps=8", *setting.split()]
    (config,), rows = loading.load([*settings, f"run_dir={tmp_path}/run"]).runs, []
    (trainer := Trainer(config, own, rows.append)).train()
    assert rows == processes.rows(config.run_dir)
    assert ("learning_rate" in rows[0]) == (own is None)
    assert rows[-1]["loss"] < rows[0]["loss"]

    def state():
        step, items = checkpoints.load_newest(
            storage.path(tmp_path / "run/checkpoints"), trainer.program.state._asdict()
        )
        return step, checkpoints._checksums(items), jax.device_get(items["weights"])

    whole = state()
    shutil.rmtree(tmp_path / "run/checkpoints/8")
    trainer.train()
    assert [row["step"] for row in rows[8:]] == [5, 6, 7, 8]
    np.testing.assert_equal(state(), whole)
    initial = trainer.program.initial_state().weights
    assert {name for name in initial if (initial[name] != whole[2][name]).any()} == {
        name for name in initial if own is None or ".mlp." in name
    }


def test_the_checksum_sees_one_bit_of_a_narrow_array():
    values = [jax.numpy.array([1, x], "bfloat16") for x in (1, 1 + 2**-7)]
    assert len({int(checkpoints.sum_of_bits(x)) for x in values}) == 2


def test_adafactors_rows_and_columns_are_replicated():
    state = jax.eval_shape(optimizer.make(TrainConfig(optimizer="adafactor")).init, arrays(0))
    placed = weights.split(sharding.placed(state, sharding.make_mesh(sharding.MeshConfig())))[1]
    found = [
        (x.shape, x.sharding.spec) for name, x in placed.items() if name.endswith("layers.1.mlp.up.kernel")
    ]
    assert sorted(found) == [((size,), jax.P(None)) for size in (1, 128, 136)]


def test_wandb_gets_the_rows_and_a_resumed_run_keeps_its_name(tmp_path, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    wandb, names = pytest.importorskip("wandb"), []
    config, folder = Config(train=TrainConfig(wandb="project")), storage.path(tmp_path / "run")
    try:
        for start in (0, 4, 0):
            with trackers.wandb(config, folder, start) as log:
                log({"step": start + 1, "loss": 1.25 + len(names)})
            names.append((folder / "wandb.id").read_text())
    finally:
        wandb.teardown()
    assert names[0] == names[1] != names[2]
    (record,) = (tmp_path / "run").glob(f"wandb/offline-run-*/run-{names[2]}.wandb")
    assert all(text.encode() in record.read_bytes() for text in ("train.learning_rate", json.dumps(3.25)))
