"""Exports whose encodings are written in torch from their hooks."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.encodings.parse import text_of
from pe_jax.errors import UserError
from tests import test_padding_and_packing as rows
from tests import toys
from tests.encodings.test_examples import FOPE, ROTATION
from tests.processes import ROOT
from tests.runs.test_export import exported

TRAINED, LONG = 16, 160
DOCUMENT = np.random.default_rng(0).integers(256, size=(1, LONG), dtype=np.int32)

# Every other name in the table of encodings must be exported.
REFUSED = {
    **dict.fromkeys(["path", "cope", "stick_breaking"], "has the hook visit"),
    **dict.fromkeys(["selective_rope", *rows.AXIAL_ENCODINGS], "has the hook transform"),
    **dict.fromkeys(rows.EXTENSIONS, "has the hook attend"),
    "sipe": "SiPE",
    "drope": "changes with the length",
    "streams": "[sS]treams",
}
TEXTS = rows.TEXTS | {"learned": f"learned(length={LONG})"}
EXPORTED = [TEXTS[name] for name in rows.NAMES if name not in REFUSED]


@dataclasses.dataclass(frozen=True)
class Awkward(pe.Encoding):
    """Its score is no bias, its side values have KV heads, and its parameters are named as those of other layers."""

    def init(self, key, *, num_heads, head_dim, model_dim=None):
        return {"kernel": jnp.ones((num_heads, 2)), "gamma": jnp.ones(()), "weight": jnp.ones(num_heads)}

    def prepare(self, params, layer, carry=None):
        sizes = jnp.tanh(layer.k.mean(axis=3)) / layer.number
        return pe.Prepared({}, {"sizes": sizes * params["gamma"]})

    def key(self, params, k, positions, context):
        return k * (1 + params["weight"][context.head])

    def score(self, params, logits, rows, cols, context):
        near, far = params["kernel"][context.head]
        return (
            jnp.tanh(logits) * jnp.where(rows.positions - cols.positions < 3, near, far) + cols.side["sizes"]
        )


def mixed_models():
    """Few models, whose layers have every kind of hook between them, in every kind of block."""
    yield {"encoding": f"t5+rope+{ROTATION}+window(5), fox+window(4), {text_of(Awkward())}", "layers": 3}
    yield {
        "encoding": f"pope+window(5), {FOPE}",
        "layers": 2,
        "head_dim": 8,
        "qk_norm": True,
        "mlp": "swiglu",
    }
    yield {"encoding": "penorm+alibi", "heads": 6, "norm": "layer", "bias": True, "tie_embeddings": False}


def other_models():
    yield from ({"encoding": text, "bias": True, "norm": "layer", "mlp": "swiglu"} for text in EXPORTED)
    gemma = {"block": "sandwich", "norm": "offset_rms", "embedding": "scaled", "mlp": "geglu"}
    yield gemma | {"encoding": "t5", "attention_soft_cap": 2.0, "logit_soft_cap": 3.0, "attention_scale": 0.3}
    yield {"encoding": "pope", "block": "output_norm", "qk_norm": "whole", "mlp": "squared_relu"}
    yield {"encoding": "alibi", "block": "parallel", "mlp": "exact_gelu", "embedding": "normed"}
    yield {"encoding": "hope+alibi", "head_dim": 16}
    yield {"encoding": "kerple(form=power)", "block": "post_norm"}
    scaled = "rope(fraction=0.5, layout=interleaved, scaling=yarn(factor=4, original_length=8))"
    yield {
        "encoding": f"pope(magnitude=relu, phase=false), {scaled}, {scaled}+swan",
        "layers": 3,
        "head_dim": 8,
    }


def write_inputs(folder, model):
    arrangements = rows.PADDED + rows.PACKED + rows.INTERRUPTED
    ids, segments = rows.arranged(np.random.default_rng(0), DOCUMENT[0, : rows.LENGTH], arrangements)
    positions = np.choose(segments, [1, *(np.cumsum(segments == number, axis=1) - 1 for number in (1, 2, 3))])
    encodings = [kind.encoding for kind in model.body.pattern]
    shift = 2**24 * all(encoding.shift_invariant and not encoding.max_length for encoding in encodings)
    np.savez(
        folder / "inputs.npz", document=DOCUMENT, ids=ids, segments=segments, positions=positions, shift=shift
    )


@pytest.mark.parametrize(
    "chosen",
    [pytest.param(mixed_models, marks=pytest.mark.peer), pytest.param(other_models, marks=pytest.mark.slow)],
)
def test_torch_gives_our_logits_whole_cached_padded_packed_and_far_out(tmp_path, monkeypatch, chosen):
    pytest.importorskip("transformers")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    models = {}
    for number, options in enumerate(chosen()):
        model = toys.model(length=TRAINED, **options)
        model.project()
        folder = exported(tmp_path / f"model{number}", model)
        write_inputs(folder, model)
        assert not any(str(ROOT).encode() in path.read_bytes() for path in folder.iterdir())
        models[folder] = model
    subprocess.run([sys.executable, "-P", ROOT / "tests/runs/in_transformers.py", *models], check=True)
    for folder, model in models.items():
        ours, text = np.asarray(toys.logits(model.at_length(LONG), DOCUMENT)), model.body.config.encoding
        for way, theirs in np.load(folder / "logits.npz").items():
            expected = np.broadcast_to(ours[:, : theirs.shape[1]], theirs.shape)
            np.testing.assert_allclose(
                theirs, expected, atol=1e-4, rtol=0, equal_nan=False, err_msg=f"{way}: {text}"
            )
    if chosen is mixed_models:
        trained = {name.rpartition(".")[2] for name in np.load(tmp_path / "model1/gradients.npz")}
        assert "encoding_phase" in trained
        assert "encoding_cos" not in trained  # FoPE's, which are frozen


@pytest.mark.parametrize("name", REFUSED)
def test_what_exports_lack_is_refused_by_name(tmp_path, name):
    make = toys.encoder if name in rows.BLOCK_ENCODINGS else toys.model
    model = make(encoding=TEXTS[name], heads=6, kv_heads=6)
    with pytest.raises(UserError, match=f"cannot be exported: .*{REFUSED[name]}"):
        exported(tmp_path / "out", model)
    assert not list(tmp_path.iterdir())


@dataclasses.dataclass(frozen=True)
class Sorted(pe.Encoding):
    def query(self, params, q, positions, context):
        return jnp.sort(q)


@dataclasses.dataclass(frozen=True)
class ByToken(pe.Encoding):
    def key(self, params, k, positions, context):
        return jnp.stack([k[index] for index in range(k.shape[0])])


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        (Sorted(), r"query hook of Sorted\(\) uses the primitive sort"),
        (ByToken(), "key hook of ByToken.* any number"),
    ],
)
def test_a_hook_that_cannot_be_translated_is_named(tmp_path, encoding, message):
    with pytest.raises(UserError, match=message):
        exported(tmp_path, toys.model(encoding=text_of(encoding)))


def test_an_export_of_a_users_encoding_opens_with_its_object(tmp_path):
    model = toys.model(encoding=text_of(Awkward()))
    again = pe.runs.load(exported(tmp_path, model), encoding=Awkward())
    jax.tree.map(
        np.testing.assert_array_equal, *(jax.tree.leaves(x.body.stacks) for x in (again.module, model))
    )


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_export_opens(version):
    folder = ROOT / f"tests/stored/export-{version}"
    logits = pe.runs.load(folder).logits(np.arange(12)[None])
    np.testing.assert_allclose(logits[0, -1], np.loadtxt(folder / "logits.txt"), atol=1e-4)
