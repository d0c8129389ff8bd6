"""BERT, RoBERTa and ViT, as the start of a run and under the analyses."""

import json

import jax
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.config import loading
from pe_jax.errors import UserError
from pe_jax.models.heads.classifier import Classifier
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.transformer import Transformer
from tests import hugging_face
from tests.hugging_face import PIECES

pytest.importorskip("tokenizers")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return hugging_face.write(tmp_path_factory.mktemp("bert"), "bert")


def spelled(tokens):
    return " ".join(PIECES[token] for token in tokens)


@pytest.fixture
def read(monkeypatch):
    """The tokens and the types that a transformer is given, in place of its work."""
    given = []

    def run(self, tokens, info: TokenInfo, caches=None, key=None):
        given.append((np.asarray(tokens), info.types))
        return np.zeros((*tokens.shape, self.width), np.float32), []

    monkeypatch.setattr(Transformer, "run", run)
    return given


def test_an_encoder_has_its_own_special_tokens(bert, tmp_path):
    roberta = hugging_face.write(tmp_path, "roberta")
    assert spelled(pe.runs.load(roberta).encode("tide salt")) == "<s> tide salt </s>"
    assert spelled(pe.runs.load(bert).module.body.specials) == "[MASK] [CLS] [SEP]"
    spec = (roberta / "tokenizer.json").read_text()
    (roberta / "tokenizer.json").write_text(spec.replace("<mask>", "<blank>"))
    with pytest.raises(UserError, match="no mask_token"):
        pe.runs.load(roberta)
    (roberta / "special_tokens_map.json").write_text(json.dumps({"mask_token": {"content": "<blank>"}}))
    assert pe.runs.load(roberta).module.body.specials.mask == PIECES.index("<mask>")


def test_masked_modelling_gives_it_those_tokens(bert, tiny, read):
    settings = [
        f"init_from={bert}",
        tiny[0],
        "train.length=8",
        "task.rate=1",
        "task.mask_all=true",
        "task.cut=0",
    ]
    (config,) = loading.load([*settings, "task.isolate_documents=false"]).runs
    task = config.make_task()
    model = jax.eval_shape(lambda: task.model(config.model, jax.random.key(0)))
    object.__setattr__(model, "objective", lambda hidden, targets, weights: 0)
    task.loss(
        model, {k: x[None] for k, x in task.example("train", 0, np.random.default_rng(0)).items()}, None
    )
    assert spelled(read[0][0][0]) == "[CLS] " + "[MASK] " * 6 + "[SEP]"


def test_the_second_text_of_a_pair_has_the_second_type(bert, read):
    (config,) = loading.load([f"init_from={bert}", "task=glue"]).runs
    model = jax.eval_shape(lambda: Classifier(config.model, len(PIECES), 8, jax.random.key(0), 2))
    object.__setattr__(model, "head", lambda state: state)
    tokens = np.array([[4, 8, 9, 4, 10, 4]])
    model(tokens, tokens == 4, np.ones_like(tokens))
    assert (spelled(read[0][0][0]), read[0][1].tolist()) == (
        "[CLS] tide rock [SEP] gull [SEP]",
        [[0, 0, 0, 0, 1, 1]],
    )


def test_a_vit_that_reads_pixels_otherwise_is_refused(tmp_path):
    vit = hugging_face.write(tmp_path, "vit")
    (config,) = loading.load([f"init_from={vit}"]).runs
    assert (config.task.shape, config.task.class_token, config.train.length) == ((8, 12), True, 6)
    (vit / "preprocessor_config.json").write_text('{"image_mean": [0.485, 0.456, 0.406]}')
    with pytest.raises(UserError, match="another image_mean"):
        pe.runs.load(vit)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["length", "probes", "similarity", "readout", "entropy", "distance", "spectrum", "subspaces"]
)
def test_the_analyses_run(bert, tmp_path, name):
    for n in range(6):
        (tmp_path / f"{n}.txt").write_text(" ".join(np.random.default_rng(n).choice(hugging_face.WORDS, 70)))
    options = {"lengths": [16], "tokens": 16} if name == "length" else {"length": 16, "sequences": 12}
    assert pe.evaluate(name, bert, data=str(tmp_path), **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["masked", "sipe", "glue"])
def test_a_run_starts_from_its_weights(bert, tmp_path, data_dir, kind):
    treebank = next(data_dir.glob("ud/**/*dev.conllu"))
    own = {
        "masked": {"data.path": str(treebank), "eval.lengths": 16, "eval.tokens": 16},
        "glue": {
            "task": "glue",
            "task.subset": "rte",
            "data.path": str(data_dir / "glue/RTE"),
            "eval.context": 16,
        },
    }
    own["sipe"] = own["masked"] | {"model.encoding": "sipe(of=learned)"}
    folder = hugging_face.write(tmp_path / "bert", "bert")
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {f"##{c}": len(PIECES) + n for n, c in enumerate("aeiourstnlhdcmgy")}
    spec["model"]["vocab"] |= {c: len(PIECES) + 16 + n for n, c in enumerate("aeiourstnlhdcmwb")}
    spec["model"] |= {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    settings = {"init_from": str(folder), "train.steps": 2, "train.length": 16, "train.learning_rate": 1e-4}
    run = pe.train(None, settings | own[kind] | {"run_dir": str(tmp_path / "run")})
    for name in ("body.types.embedding", "body.stacks.0.mlp_norm.scale"):
        assert 0 < np.abs(run.params[name] - pe.runs.load(folder).params[name]).max() < 1e-3
    if kind == "masked":
        tokens = run.encode("tide salt gull")[None]
        np.testing.assert_array_equal(
            pe.runs.load(run.export(tmp_path / "out")).logits(tokens), run.logits(tokens)
        )
    else:
        with pytest.raises(UserError, match={"sipe": "head for its tags", "glue": "is a classifier"}[kind]):
            run.export(tmp_path / "out")
