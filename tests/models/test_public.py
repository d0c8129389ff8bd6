import json
import os
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.cli import main
from pe_jax.config import loading
from pe_jax.errors import UserError
from pe_jax.evaluation import scoring
from pe_jax.models import weights
from pe_jax.models.generation import generate
from pe_jax.models.hf.public import PublicModel
from pe_jax.runs import sources
from pe_jax.training import warm_start
from pe_jax.training.trainer import Trainer
from tests import hugging_face, toys
from tests.hugging_face import CONFIGS, TOKENS, load
from tests.processes import ROOT

safetensors = pytest.importorskip("safetensors.numpy")

LLAMA = {
    "model_type": "llama",
    **{"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"num_hidden_layers": 2, "vocab_size": 50, "max_position_embeddings": 32, "rope_theta": 50.0},
    **{"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None},
}
GPT2 = {"model_type": "gpt2", "n_embd": 24, "n_head": 4, "n_layer": 2, "n_positions": 32, "vocab_size": 50}
SHAPES = {
    **{"input_layernorm": (24,), "post_attention_layernorm": (24,), "mlp.down_proj": (24, 20)},
    **{"self_attn.q_proj": (24, 24), "self_attn.k_proj": (12, 24), "self_attn.v_proj": (12, 24)},
    **{"self_attn.o_proj": (24, 24), "mlp.gate_proj": (20, 24), "mlp.up_proj": (20, 24)},
}


@pytest.fixture
def tensors(tmp_path):
    """The weights for the config that `tmp_path` now holds, not yet saved."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    shapes = {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in SHAPES.items()}
    shapes |= {"model.embed_tokens": (50, 24), "model.norm": (24,), "lm_head": (50, 24)}
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": rng.standard_normal(shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }


def test_shards_of_bfloat16_land_in_the_right_places(tmp_path, tensors):
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(shards.values()):
        safetensors.save_file(
            {name: x for name, x in tensors.items() if shards[name] == file}, tmp_path / file
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    model = load(tmp_path)
    key = model.body.stacks[0].attention.key.kernel[...]
    np.testing.assert_array_equal(
        key[1], tensors["model.layers.1.self_attn.k_proj.weight"].astype(np.float32).T
    )
    np.testing.assert_array_equal(model.unembed.embedding[:50], tensors["lm_head.weight"].astype(np.float32))


def test_bfloat16_keeps_two_bytes_a_weight(tmp_path, strict):
    folder = hugging_face.write(tmp_path, "gemma3_text")
    whole, half = pe.runs.load(folder), pe.runs.load(folder, dtype="bfloat16")
    assert {x.dtype.itemsize for x in half.params.values()} == {2}
    assert 0 < np.abs(half.logits(TOKENS) - whole.logits(TOKENS)).mean() < 0.03
    with pytest.raises(UserError, match="unknown dtype 'int8'"):
        pe.runs.load(folder, dtype="int8")


def test_a_run_in_bfloat16_keeps_its_phases_and_is_named_apart(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/format-1/run", tmp_path / "run")
    source = sources.one(str(stored))
    half = source.in_dtype("bfloat16")
    assert (source.in_dtype("float32"), half.variant) == (source, "bfloat16")
    for name, x in weights.split(half.load().model)[1].items():
        assert x.dtype == ("float32" if "attention.encoding" in name else "bfloat16")


LOADING = """
import sys, jax
from pe_jax.models.hf import public
from pe_jax.models import sharding
def peak():
    return 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
whole, mesh = public.PublicModel(sys.argv[1], "bfloat16"), sharding.make_mesh(sharding.MeshConfig(fsdp=2, tensor=2))
small = public.PublicModel(sys.argv[2])
split, one = small.model(mesh), small.model(sharding.make_mesh(sharding.MeshConfig()))
assert split.body.stacks[0].attention.key.kernel[...].addressable_shards[0].data.shape[1:] == (16, 16)
assert all((a == b).all() for a, b in zip(*map(jax.device_get, map(jax.tree.leaves, (split, one)))))
whole.abstract_model()
before = peak()
size = sum(x.nbytes for x in jax.tree.leaves(whole.model(mesh)))
print((peak() - before) / size)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_streams_to_the_shards(tmp_path):
    """Nearly all of this model is one tensor, which the file has in a wider dtype."""
    wide = hugging_face.write(tmp_path / "wide", "qwen3", vocab_size=2**17, hidden_size=256)
    command = [sys.executable, "-c", LOADING, wide, hugging_face.write(tmp_path / "fused", "gpt_neox")]
    done = subprocess.run(
        command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 1.3


def test_a_folder_stands_wherever_a_run_does(tmp_path, tensors, tiny, capsys):
    pytest.importorskip("tokenizers")
    words = {"type": "WordLevel", "vocab": {"<s>": 0, "?": 1, "tide": 2, "salt": 3}, "unk_token": "?"}
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "text.txt").write_text("tide salt gull")

    command = ["eval", "perplexity", str(tmp_path), f"--plot={tmp_path}/plot.svg", "--json"]
    assert main(command) == 2
    assert "give some with --data" in capsys.readouterr().err
    assert main([*command, f"--data={tmp_path}/text.txt"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["loss"] == pytest.approx(toys.losses(load(tmp_path), [0, 2, 3, 1]).mean(), rel=1e-4)

    settings = [
        f"init_from={tmp_path}",
        tiny[0],
        "train.length=8",
        "eval.lengths=8",
        f"run_dir={tmp_path}/new",
    ]
    state = warm_start.plan(Trainer(loading.load(settings).runs[0]).program)()
    np.testing.assert_array_equal(
        state.weights["unembed.embedding"][:50], tensors["lm_head.weight"].astype(np.float32)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "lacks the weight norm.weight"),
        ({"model.norm.weight": np.ones(25, np.float32)}, r"are \(25,\), but config.json implies \(24,\)"),
        ({"model.norm.weight": np.ones(24, np.int8)}, "is I8"),
        (
            {"model.layers.0.self_attn.q_norm.weight": np.ones(6, np.float32)},
            "not supported: layers.0.self_attn.q_norm",
        ),
    ],
)
def test_weights_that_do_not_fit(tmp_path, tensors, change, message):
    safetensors.save_file(
        {n: x for n, x in (tensors | change).items() if x is not None}, tmp_path / "model.safetensors"
    )
    with pytest.raises(UserError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("pytorch_model.bin", "", "pickled weights"),
        ("model.safetensors", "version https://git-lfs", "is damaged"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "a file beside it"),
        ("config.json", "{\n,", "line 2: not valid JSON"),
    ],
)
def test_files_that_cannot_be_used(tmp_path, tensors, file, content, message):
    (tmp_path / file).write_text(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"model_type": "falcon"}, "'falcon' is not supported"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        (LLAMA | {"is_causal": False}, "is_causal=False"),
        (GPT2 | {"is_causal": False}, "is_causal=False"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        (LLAMA | {"rope_scaling": {"rope_type": "axial"}}, "axial"),
        (LLAMA | {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantization_config"),
        (LLAMA | {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        (LLAMA | {"hidden_size": None}, "has no hidden_size"),
        (LLAMA | {"sliding_window": 4}, "sliding_window=4"),
        (LLAMA | {"per_layer_config": {"0": {}}}, "per_layer_config"),
        (CONFIGS["gemma3_text"] | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (CONFIGS["bloom"] | {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        (CONFIGS["bert"] | {"position_embedding_type": "relative_key"}, "relative_key"),
        (CONFIGS["roberta"] | {"is_decoder": True}, "is_decoder"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        PublicModel(str(tmp_path))


@pytest.mark.peer
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_published_model_matches_transformers(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    try:
        subject = sources.one(f"hf:{name}").load()
    except UserError as error:
        if "cannot fetch" not in str(error):
            raise
        pytest.skip(str(error))
    text = " ".join(f"On day {n} the tide rose {n * 7 % 13} feet, and the gulls left." for n in range(40))
    tokens = subject.tokenizer.encode(text)[:512]
    assert tokens.tolist() == transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"][:512]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens[None]).long()).logits
        continued = theirs.generate(torch.tensor(tokens[None, :20]).long(), max_new_tokens=4, do_sample=False)
    actual = torch.tensor(np.asarray(toys.logits(subject.model, tokens[None])))
    if "gpt2" in name:  # whose logits, in transformers itself, are 8e-3 from their float64 values
        actual, expected = actual.double().log_softmax(-1), expected.double().log_softmax(-1)
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)
    assert generate(subject.model, [tokens[:20]], 4) == continued[:, 20:].tolist()
    (scored,) = scoring.score(subject.model, [scoring.Request(tokens[:30], 25)])
    np.testing.assert_allclose(
        scored.losses, -expected[0].log_softmax(-1)[range(24, 29), tokens[25:30]], atol=1e-3
    )
