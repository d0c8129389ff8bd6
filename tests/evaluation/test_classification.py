import jax
import numpy as np
import pytest

from pe_jax.errors import UserError
from pe_jax.evaluation.measures import classification
from pe_jax.models.config import ModelConfig
from tests import toys

TEXTS = "ab", "cd" * 3, "efg" * 4, "hijk" * 2, "xy" * 6 + "z"


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("items")
    (folder / "train.csv").write_text("text,label\n" + "".join(f"t{n},{n}\n" for n in range(12)))
    (folder / "dev.csv").write_text("text,label\n" + "".join(f"{x},{n}\n" for n, x in enumerate(TEXTS)))
    return toys.task("task=classify", f"data.path={folder}", "data.tokenizer=bytes", "train.length=8")


def classifier(task, encoding):
    config = ModelConfig(encoding=encoding, layers=1, width=16, init_scale=0.5, attention="reference")
    return task.model(config, jax.random.key(0))


@pytest.mark.parametrize(("context", "longer", "cut"), [(None, 3, 0), (8, 0, 3)])
def test_items_are_read_whole_unless_a_context_cuts_them(task, monkeypatch, context, longer, cut):
    """A model that gives the sum of its text's bytes shows what it was given."""

    def total(model, batch):
        return (batch["tokens"] * ~batch["is_separator"]).sum(axis=1, keepdims=True)

    monkeypatch.setattr(classification, "_apply", total)
    model = jax.eval_shape(lambda: classifier(task, "rope"))
    rows = classification.evaluate(toys.subject(model), task, context=context)
    (row,) = (row for row in rows if (row["split"], row["metric"]) == ("dev", "pearson"))
    sums = [sum(text[: context and context - 2].encode()) for text in TEXTS]
    assert row["score"] == pytest.approx(np.corrcoef(range(5), sums)[0, 1])
    assert (row["items"], row["longer"], row["cut"]) == (5, longer, cut)


def test_an_item_that_the_encoding_cannot_hold_is_refused(task):
    model = jax.eval_shape(lambda: classifier(task, "learned"))
    with pytest.raises(UserError, match=r"3 of 5 items of dev have up to 15 tokens.*eval\.context=8"):
        classification.check(model, task, None)
    classification.check(model, task, 8)
