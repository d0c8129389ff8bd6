"""Tiny public models, as transformers saves them."""

import json

import jax
import numpy as np
import pytest

from pe_jax.models import sharding
from pe_jax.models.hf import families
from pe_jax.models.hf.families import places
from pe_jax.models.hf.public import PublicModel

WORDS = "tide", "rock", "gull", "salt", "wind", "boat", "rope", "knot", "mast", "dune"
PIECES = "<s>", "<pad>", "</s>", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<mask>", *WORDS
TOKENS = np.random.default_rng(0).integers(2, 50, (2, 19))  # none is RoBERTa's padding

_IDS = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
_SIZES = _IDS | {"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 4, "num_hidden_layers": 2}
_PLAIN = _SIZES | {"max_position_embeddings": 32}
_LLAMA = _PLAIN | {"num_key_value_heads": 2, "head_dim": 10, "rope_theta": 50.0, "rms_norm_eps": 0.1}
_GEMMA = _LLAMA | {"sliding_window": 5, "query_pre_attn_scalar": 3, "final_logit_softcapping": 2.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
_LONG = {
    "type": "yarn",
    "short_factor": [1.0, 1.5],
    "long_factor": [2.0, 5.0],
}  # as Phi-3 once wrote LongRoPE

VIT = {key: _SIZES[key] for key in _SIZES.keys() - _IDS.keys()}
VIT |= {"model_type": "vit", "image_size": [8, 12], "patch_size": 4, "num_labels": 3}
CONFIGS = {
    "llama": _LLAMA | {"attention_bias": True, "mlp_bias": True, "rope_scaling": _YARN},
    "mistral": _LLAMA | {"sliding_window": 5},
    "qwen2": _LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": _LLAMA | {"attention_bias": True, "tie_word_embeddings": True},
    "smollm3": _LLAMA | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    "phi3": _LLAMA
    | {"hidden_size": 32, "head_dim": 8, "partial_rotary_factor": 0.5, "sliding_window": 5}
    | {"original_max_position_embeddings": 8, "rope_scaling": _LONG},
    "arcee": _LLAMA,
    "olmo2": _LLAMA,
    "olmo3": _LLAMA | {"num_hidden_layers": 4, "sliding_window": 5, "rope_scaling": _YARN},
    "olmo_hybrid": _LLAMA
    | {"linear_num_key_heads": 2, "linear_key_head_dim": 5, "attention_bias": True, "rope_theta": None},
    "lfm2": _PLAIN
    | {"num_key_value_heads": 2, "num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 8},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5},
    "gemma3_text": _GEMMA
    | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "attn_logit_softcapping": 1.5}
    | {"rope_local_base_freq": 7.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt_neox": _PLAIN | {"hidden_size": 32, "rotary_pct": 0.5, "rotary_emb_base": 50},
    "gpt2": _IDS
    | {
        "n_embd": 24,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": 32,
        "n_inner": 20,
        "tie_word_embeddings": False,
    },
    "bloom": _IDS | {"hidden_size": 24, "n_head": 12, "n_layer": 2},
    "bert": _PLAIN,
    "roberta": _PLAIN | {"type_vocab_size": 1},
    "modernbert": _PLAIN
    | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 7, "norm_eps": 0.1}
    | {"global_rope_theta": 50.0, "local_rope_theta": 7.0, "cls_token_id": 4, "sep_token_id": 5},
}
CONFIGS = {name: config | {"model_type": name} for name, config in CONFIGS.items()}
ENCODERS = "bert", "roberta", "modernbert"


def load(folder):
    return PublicModel(str(folder)).model(sharding.make_mesh(sharding.MeshConfig()))


def write_tokenizer(folder):
    words = {"type": "WordLevel", "vocab": {piece: n for n, piece in enumerate(PIECES)}, "unk_token": "[UNK]"}
    spec = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": words,
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))


def write(folder, name, **changes):
    """A random model of this family, made without torch."""
    folder.mkdir(exist_ok=True)
    settings, rng = (CONFIGS | {"vit": VIT})[name] | changes, np.random.default_rng(0)
    family = families.of(settings)(settings)
    shapes = {x.tensor: x.shape for x in places.of(family, jax.eval_shape(family.new_model)).values()}
    tensors = {name: rng.random(shape, np.float32) - 0.5 for name, shape in shapes.items()}
    pytest.importorskip("safetensors.numpy").save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    write_tokenizer(folder)
    return folder


def auto(config):
    transformers = pytest.importorskip("transformers")
    if config["model_type"] == "vit":
        return transformers.AutoModelForImageClassification
    is_encoder = config["model_type"] in ENCODERS
    return transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM


def theirs(config):
    """With every weight random: gains of 1 and biases of 0 would hide a norm that is out of place."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = auto(config).from_config(settings, attn_implementation="eager").eval().requires_grad_(False)
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model


def their_logits(model, tokens=TOKENS, **inputs):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return model(
            torch.tensor(tokens).long(), **{k: torch.tensor(x) for k, x in inputs.items()}
        ).logits.numpy()


CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_chat_model(folder, dtype="float32", **changes):
    """A random Llama with a token for each byte, and a chat template."""
    library, files = pytest.importorskip("tokenizers"), pytest.importorskip("safetensors.numpy")
    sizes = {"vocab_size": 259, "hidden_size": 16, "head_dim": 4, "rms_norm_eps": 1e-5, "rope_scaling": None}
    write(folder, "llama", **sizes | {"attention_bias": False, "mlp_bias": False} | changes)
    tensors = files.load_file(folder / "model.safetensors")
    files.save_file({name: x.astype(dtype) for name, x in tensors.items()}, folder / "model.safetensors")
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces = special + sorted(library.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = library.Tokenizer(library.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = library.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": CHATML,
        "eos_token": "<|im_end|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
