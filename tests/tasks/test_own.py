import dataclasses

import jax
import numpy as np
import optax
import pytest
from scipy import special

import pe_jax as pe
from pe_jax.data.config import DataConfig
from pe_jax.errors import UserError
from pe_jax.evaluation import scoring
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.evaluation.measures import loss
from pe_jax.models.config import ModelConfig
from pe_jax.tasks import own
from tests import hugging_face

RNG = np.random.default_rng(0)
TRAIN, HELD = RNG.integers(7, size=(20, 6)), RNG.integers(7, size=(5, 9))


@dataclasses.dataclass(frozen=True)
class Given(pe.Task):
    train: dict
    validation: dict
    vocab_size = 7

    def arrays(self, split):
        return getattr(self, split)

    def losses(self, model, batch, key):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["tokens"], key), batch["targets"])

    def scores(self, model, batch):
        return {"accuracy": model(batch["tokens"]).argmax(-1) == batch["targets"]}


def arrays(tokens, **more):
    return {"tokens": tokens, "targets": np.sort(tokens), "weights": tokens / 2} | more


def bound(train, validation, data=None):
    return own.Bound(Given(train, validation), own.Config("given"), data or DataConfig(), 6)


def test_every_held_out_example_counts_once_with_its_weights(monkeypatch):
    monkeypatch.setattr(scoring, "_TOKENS_AT_ONCE", 18)  # so that the last batch is half full
    task = bound(arrays(TRAIN), held := arrays(HELD))
    model = task.model(
        ModelConfig("rope", layers=1, width=16, heads=2, attention="reference"), jax.random.key(0)
    )
    model.head.kernel[...] = RNG.standard_normal((16, 7), np.float32)
    logits = np.asarray(jax.jit(lambda model: model(HELD))(model), np.float64)
    losses = -np.take_along_axis(special.log_softmax(logits, axis=-1), held["targets"][..., None], -1)[..., 0]
    expected = {"loss": losses, "accuracy": logits.argmax(-1) == held["targets"]}
    rows = loss.evaluate(LoadedModel("run", model, task.dataset.tokenizer, 6), task)
    assert {row["metric"]: row["score"] for row in rows} == pytest.approx(
        {name: np.average(x, weights=held["weights"]) for name, x in expected.items()}, rel=1e-5
    )
    assert {(row["split"], row["length"], row["examples"]) for row in rows} == {("validation", 9, 5)}


def test_a_held_out_row_is_never_one_of_training_and_the_hash_follows_the_arrays():
    other = (TRAIN[:2] + 1) % 7
    task = bound(arrays(TRAIN), arrays(np.concatenate([TRAIN[:3], other])))
    assert [
        task.example("validation", n)["tokens"].tolist() for n in range(task.size("validation"))
    ] == other.tolist()
    changes = [{}, {}, {"weights": TRAIN / 3}]
    hashes = [bound(arrays(TRAIN, **each), arrays(HELD)).dataset.hash for each in changes]
    assert hashes[0] == hashes[1] != hashes[2]
    assert not hasattr(Given({}, {}), "length")


@pytest.mark.parametrize(
    ("train", "held", "message"),
    [
        (arrays(TRAIN + 1), arrays(HELD), "tokens must be from 0 to 6"),
        (arrays(TRAIN / 2), arrays(HELD), "tokens must be integers"),
        (arrays(HELD), arrays(TRAIN), "trains on 9 tokens: set train.length=9"),
        (
            arrays(TRAIN, targets=TRAIN[1:]),
            arrays(HELD),
            "targets must be numbers, with a row for each of 20",
        ),
        (arrays(TRAIN, targets=TRAIN << 40), arrays(HELD), "targets does not fit in 32 bits"),
        (arrays(TRAIN), {"tokens": HELD}, r"has \['tokens'\] for validation"),
        (arrays(TRAIN), arrays(TRAIN[:4]), "the validation split is not held out"),
        (TRAIN, arrays(HELD), "must give a dict with 'tokens'"),
    ],
)
def test_bad_arrays_are_named(train, held, message):
    with pytest.raises(UserError, match=message):
        bound(train, held).size("train")


def test_a_mean_is_not_taken_for_the_losses_and_no_data_key_is_ignored(monkeypatch):
    monkeypatch.setattr(Given, "losses", lambda self, model, batch, key: batch["tokens"].mean())
    with pytest.raises(UserError, match="one for each example or token"):
        bound(arrays(TRAIN), arrays(HELD)).loss(None, arrays(TRAIN), None)
    with pytest.raises(UserError, match=r"data\.path cannot apply"):
        bound(arrays(TRAIN), arrays(HELD), DataConfig("books"))


def test_a_file_names_its_tasks(tmp_path):
    (tmp_path / "mine.py").write_text("import pe_jax as pe\nclass Mine(pe.Task):\n    arrays = len")
    for name, message in {"Mien": "did you mean 'Mine'", "Mine": "cannot make a Mine: .*losses"}.items():
        with pytest.raises(UserError, match=message):
            own.Bound(own.load(f"{tmp_path}/mine.py:{name}"), own.Config(name), DataConfig(), 6)


class Replies(pe.Task):
    vocab_size = 259

    def arrays(self, split):
        tokens = np.random.default_rng(self.splits.index(split)).integers(
            self.vocab_size, size=(8, self.length + 1)
        )
        return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}

    def losses(self, model, batch, key):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["tokens"], key), batch["targets"])


def test_a_task_starts_from_a_public_model_with_its_head_and_its_tokenizer(tmp_path):
    base = hugging_face.write_chat_model(tmp_path / "base")
    settings = {"init_from": base, "train.steps": 1, "train.batch_size": 8, "train.length": 12}
    run = pe.train(
        None, settings | {"model.attention": "reference", "run_dir": tmp_path / "run"}, task=Replies
    )
    task = Replies()
    task.length = 12
    arrays = task.arrays("validation")
    logits = pe.runs.load(base).logits(arrays["tokens"])
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, arrays["targets"]).mean()
    assert run.metrics[0]["validation/loss"] == pytest.approx(float(expected), rel=1e-5)
    exported = pe.runs.load(run.export(tmp_path / "export"))
    assert exported.decode(run.encode("tide")) == "tide"
    with pytest.raises(UserError, match="has no held-out text"):
        pe.evaluate("length", run)

    class Narrow(Replies):
        vocab_size = 100

    with pytest.raises(UserError, match="give it the same vocabulary"):
        pe.train(None, settings | {"run_dir": tmp_path / "narrow"}, task=Narrow)
