"""Exports of our own models."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest

import pe_jax as pe
from pe_jax.cli import main
from pe_jax.data.tokenizers import Bytes, SentencePiece, Symbols, portable
from pe_jax.data.tokenizers.base import PROBE
from pe_jax.errors import UserError
from pe_jax.runs import Trained, export, sources
from tests import hugging_face, toys
from tests.hugging_face import TOKENS
from tests.processes import ROOT, no_room

safetensors, _ = pytest.importorskip("safetensors.numpy"), pytest.importorskip("tokenizers")

STORED = ROOT / "tests/stored/format-1/run"
LLAMA = {"mlp": "swiglu", "layers": 2, "head_dim": 8, "length": 16}

# Each model, beside the type that it becomes.
MODELS = [
    ("arcee", {"encoding": "rope(layout=interleaved)", "bias": True}),
    ("llama", LLAMA | {"encoding": "rope(base=50, scaling=ntk(factor=4))", "tie_embeddings": False}),
    ("llama", LLAMA | {"encoding": "rope(base=50, scaling=yarn(factor=4, original_length=8))"}),
    ("llama", LLAMA | {"encoding": "rope(base=50, scaling=llama3(factor=4, original_length=16))"}),
    ("llama", LLAMA | {"encoding": "rope(base=50, scaling=dynamic(original_length=32))"}),
    ("llama", LLAMA | {"encoding": "rope(base=50, scaling=proportional(keep=0.5))"}),
    ("mistral", LLAMA | {"encoding": "rope(scaling=linear(factor=2, original_length=16))+window(5)"}),
    ("qwen3", LLAMA | {"encoding": "rope(layout=half_swapped)", "qk_norm": True}),
    ("phi3", LLAMA | {"encoding": "rope(fraction=0.5, layout=interleaved)"}),
    ("smollm3", LLAMA | {"encoding": "rope+window(5), nope"}),
    ("smollm3", LLAMA | {"encoding": "nope"}),
    ("gpt2", {"encoding": "learned", "norm": "layer", "kv_heads": None}),
    (
        "pe_jax",
        LLAMA | {"encoding": "pope+window(5), nope", "qk_norm": True},
    ),  # test_export_hooks.py has the others
]

IN_TRANSFORMERS = """
import sys
sys.modules.update(pe_jax=None, jax=None)
import numpy as np, torch, transformers
torch.set_grad_enabled(False)
for folder in sys.argv[1:]:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    module = sys.modules[type(model).__module__]
    module.QUERIES_AT_ONCE = 7
    tokens = torch.tensor(np.load(f"{folder}/tokens.npy"))
    first = model(tokens[:, :7], use_cache=True)
    steps = [model(part, cache=first.cache).logits for part in tokens[:, 7:].split([3] + [1] * 9, 1)]
    mask = torch.arange(23).expand(2, -1) >= 4
    padded = dict(input_ids=torch.nn.functional.pad(tokens, (4, 0)), attention_mask=mask.long())
    made = model.generate(**padded, max_new_tokens=1 + 2, min_new_tokens=3, do_sample=False, pad_token_id=0,
                          output_logits=True, return_dict_in_generate=True)
    np.savez(f"{folder}/logits.npz", whole=model(tokens).logits, cached=torch.cat([first.logits, *steps], 1),
             generated=torch.stack(made.logits, 1), continued=model(made.sequences[:, 4:-1]).logits[:, -3:],
             encoded=transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)("a tide").input_ids)
"""


class Toy(sources.ModelSource):
    name, folder = "toy", "as a run has"

    def __init__(self, model):
        self._model, self.train_length = model, model.length

    def tokenizer(self):
        return Bytes()

    def abstract_model(self):
        return self._model

    def model(self, mesh):
        return self._model


def exported(folder, model, **options):
    return Trained(Toy(model)).export(folder, **options)


@pytest.mark.peer
def test_transformers_gives_our_logits_without_us(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    models = {
        tmp_path / f"model{number}": toys.model(**options) for number, (_, options) in enumerate(MODELS)
    }
    for folder, model in models.items():
        np.save(exported(folder, model) / "tokens.npy", TOKENS)
    subprocess.run([sys.executable, "-c", IN_TRANSFORMERS, *models], check=True, cwd=tmp_path)
    for (folder, model), (kind, options) in zip(models.items(), MODELS, strict=True):
        assert json.loads((folder / "config.json").read_text())["model_type"] == kind
        theirs, ours = np.load(folder / "logits.npz"), toys.logits(model, TOKENS)
        for name in ("whole", "cached"):
            np.testing.assert_allclose(theirs[name], ours, atol=1e-4, rtol=0, err_msg=f"{name} {options}")
        np.testing.assert_allclose(theirs["generated"], theirs["continued"], atol=1e-4, err_msg=str(options))
        assert theirs["encoded"].tolist() == toys.document("a tide").tolist()


def test_an_export_onto_a_full_disk_says_so_and_can_be_tried_again(tmp_path):
    model, folder = toys.model(**MODELS[1][1]), tmp_path / "out"
    with no_room(30_000), pytest.raises(OSError, match=f"^cannot write {folder}: File too large") as raised:
        exported(folder, model)
    assert isinstance(raised.value.__cause__.__cause__, pytest.importorskip("safetensors").SafetensorError)
    assert not list(tmp_path.iterdir())
    assert (exported(folder, model) / "model.safetensors").exists()


def test_a_cast_that_overflows_is_refused(tmp_path):
    model = toys.model()
    model.body.norm.scale[...] = model.body.norm.scale[...].at[3].set(-7e4)
    with pytest.raises(
        UserError, match=r"model.norm.weight reaches 7e\+04, and float16 holds at most 6.55e\+04"
    ):
        exported(tmp_path / "half", model, dtype="float16")
    assert not list(tmp_path.rglob("*.*"))
    exported(tmp_path / "wide", model, dtype="bfloat16")

    model.body.norm.scale[...] = model.body.norm.scale[...].at[3].set(np.finfo(np.float32).max)
    with pytest.raises(UserError, match="bfloat16 holds at most"):
        Toy(model).in_dtype("bfloat16").load()
    with pytest.raises(UserError, match="bfloat16 holds at most"):
        pe.runs.load(exported(tmp_path / "whole", model), dtype="bfloat16")


def test_an_export_with_our_own_file_opens_again(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_SHARD", 30_000)
    model = toys.model(encoding="sinusoidal+fire+fox, sinusoidal+fire+fox+window(5), pope, xpos", layers=4)
    again = pe.runs.load(exported(tmp_path, model))
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 1
    assert again.module.body.pattern == model.body.pattern
    for name, x in Trained(Toy(model)).params.items():
        np.testing.assert_array_equal(again.params[name][: toys.VOCAB], x[: toys.VOCAB])

    settings = json.loads((tmp_path / "config.json").read_text())
    for change, message in [
        ({"frequencies": [1.0] * 8}, "other settings"),
        ({"encoding": "a.py:B"}, "a.py:B"),
    ]:
        pattern = [settings["pattern"][0] | change, *settings["pattern"][1:]]
        (tmp_path / "config.json").write_text(json.dumps(settings | {"pattern": pattern}))
        with pytest.raises(UserError, match=message):
            pe.runs.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "t5+rope(scaling=dynamic(original_length=8))"}, "RoPE changes with the length"),
        ({"encoding": "rope+chunk(4)"}, r"model.encoding=rope\+chunk\(4\) in"),
        ({"encoding": "rope(scaling=yarn(original_length=8))"}, "needs its factor"),
        ({"encoding": "pope+canon"}, r"model.encoding=pope\+canon"),
        ({"encoding": "delta, pope", "layers": 2}, "model.encoding=.*delta"),
        ({"encoding": "kda, pope", "layers": 2}, "model.encoding=.*kda"),
        ({"encoding": "pope", "sinks": True}, "model.sinks=True in"),
    ],
)
def test_what_nothing_computes_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        exported(tmp_path / "out", toys.model(**options))
    assert not list(tmp_path.iterdir())


def test_biases_that_training_moved_are_never_dropped(tmp_path):
    """Qwen2 has none in its MLP, so it is that family's only while they are zero."""
    model, source = toys.model(**LLAMA, bias=True), Toy(toys.model(**LLAMA, bias=True))
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    source.origin = lambda: str(tmp_path)
    block, kinds = model.body.stacks[0], []
    for moved in ([], [block.mlp.gate, block.mlp.up, block.mlp.down, block.attention.out]):
        for linear in moved:
            linear.bias[...] *= 0
        folder = export.write(source, str(tmp_path / str(len(kinds))), None, lambda: model)
        kinds.append(json.loads((folder / "config.json").read_text())["model_type"])
    assert kinds == ["llama", "qwen2"]


def test_the_command_writes_no_path_and_over_nothing(tmp_path, capsys):
    source = exported(tmp_path / "source", toys.model(), dtype="bfloat16")
    named = json.loads((source / "tokenizer_config.json").read_text())
    named |= {"name_or_path": str(tmp_path), "chat_template": "{{ messages }}"}
    (source / "tokenizer_config.json").write_text(json.dumps(named))
    command = ["export", str(source), str(tmp_path / "out"), "--scaling=yarn(factor=2)"]
    assert main(command) == 0
    files = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert not any(str(tmp_path).encode() in content for content in files.values())
    assert files["model.safetensors"] == (source / "model.safetensors").read_bytes()
    assert b"chat_template" in files["tokenizer_config.json"]
    settings = json.loads(files["config.json"])
    assert settings["rope_scaling"]["original_max_position_embeddings"] == 64
    assert (settings["max_position_embeddings"], settings["dtype"]) == (128, "bfloat16")
    assert main(command) == 2
    assert "not an empty folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("scaling", "length"), [("llama3(factor=2, original_length=8)", 99), ("dynamic(original_length=8)", 8)]
)
def test_the_stated_length_is_no_less_than_the_origins_unless_it_changes_the_logits(
    tmp_path, scaling, length
):
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 99}')
    source = Toy(toys.model(encoding=f"rope(scaling={scaling})"))
    source.origin = lambda: str(tmp_path)
    folder = Trained(source).export(tmp_path / "out")
    assert json.loads((folder / "config.json").read_text())["max_position_embeddings"] == length


def test_a_failure_leaves_no_file(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors, "save_file", full)
    with pytest.raises(OSError, match="No space"):
        exported(tmp_path, toys.model())
    assert not list(tmp_path.iterdir())


def test_a_model_is_not_written_as_a_family_that_would_replace_its_tokenizer(tmp_path):
    folder = exported(tmp_path, toys.model(**LLAMA, encoding="rope, rope+window(5)"))
    assert json.loads((folder / "config.json").read_text())["model_type"] == "smollm3"


def test_each_kind_of_tokenizer_keeps_its_numbers():
    rng, words = random.Random(0), [*hugging_face.WORDS, " ", " ", "  ", "\n", "\u2581", "\u4e2d"]
    texts = [PROBE, *("".join(rng.choices(words, k=30)) for _ in range(200))]
    cases = [
        (Bytes(), texts),
        (SentencePiece.train(texts[:100], 340), texts),
        (SentencePiece((STORED / "tokenizer.model").read_bytes()), texts),
        (Symbols.of(["a", "ab", "(", "b"]), ["abab(ba"]),
        (Symbols.of(["60", "6", "rest"], spaced=True), ["6 60 rest"]),
    ]
    for ours, own in cases:
        made = portable.converted(ours, opens=True)
        for text in own:
            assert made.encode(text).tolist() == ours.encode(text).tolist()
            assert made.decode(ours.encode(text)) == text
