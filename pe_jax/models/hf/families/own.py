"""Decoders that transformers lacks. An export of one brings a modelling file, with its encodings in torch."""

import dataclasses
import re
from typing import Any

import numpy as np

from pe_jax import objects, values
from pe_jax.encodings import angles, parse
from pe_jax.encodings.alibi import ALiBi, slopes
from pe_jax.encodings.base import Encoding
from pe_jax.encodings.compose import Compose
from pe_jax.encodings.pope import PoPE
from pe_jax.encodings.rope import RoPE
from pe_jax.encodings.xpos import XPos
from pe_jax.errors import require
from pe_jax.models.hf.families.base import Family, Options, Ours
from pe_jax.models.hf.families.llama import Llama
from pe_jax.models.hf.to_torch import hooks, modeling
from pe_jax.models.pattern import period

_CODE = {
    "AutoConfig": "modeling_pe_jax.PeJaxConfig",
    "AutoModelForCausalLM": "modeling_pe_jax.PeJaxForCausalLM",
}
_SAME_KEYS = (
    *("mlp", "norm", "bias", "qk_norm", "block", "embedding"),
    *("attention_scale", "attention_soft_cap", "logit_soft_cap"),
)


class Own(Family):
    """`pattern` is the run of layers that repeats. It has each encoding as text for us. Torch reads the code."""

    model_type, architectures = "pe_jax", ("PeJaxForCausalLM",)
    names = Llama.names | {
        "body.embed_norm": "model.embed_norm",
        "attention_norm.before": Llama.names["attention_norm"],
        "attention_norm.after": "model.layers.{}.attention_output_norm",
        "mlp_norm.before": Llama.names["mlp_norm"],
        "mlp_norm.after": "model.layers.{}.mlp_output_norm",
    }
    keys = Llama.keys | {"norm_epsilon": "norm_eps"} | {key: key for key in _SAME_KEYS}
    defaults = {"auto_map": _CODE, "format": 1, "block": "pre_norm", "embedding": "plain"}
    only = {
        "format": [2, 1],
        "auto_map": [_CODE],
        "mlp": ["swiglu", "geglu", "gelu", "exact_gelu", "squared_relu"],
        "norm": ["rms", "layer", "offset_rms"],
        "qk_norm": [False, True, "whole"],
        "block": ["pre_norm", "post_norm", "output_norm", "sandwich", "parallel"],
        "embedding": ["plain", "scaled", "normed"],
    }

    def read(self) -> Options:
        pattern: Any = self.settings.get("pattern")
        is_list = isinstance(pattern, list) and pattern and all(isinstance(layer, dict) for layer in pattern)
        require(is_list, "config.json needs a pattern, which is a list of layers")
        heads, width = self.get(int, "num_attention_heads"), self.get(int, "head_dim")
        require(
            0 < heads <= 2**10 and 0 < width <= 2**12, f"{heads} heads of width {width} are not supported"
        )
        for layer in pattern:
            text = layer.get("encoding")
            require(
                isinstance(text, str) and not parse.files(text), f"the encoding {text!r} is not supported"
            )
            encoding = parse.parse(text)
            numbers = _numbers_of_format_1(encoding, heads, width) if self.settings["format"] == 1 else {}
            require(
                layer.keys() - {"encoding", "window"} == numbers.keys()
                and all(_is_same(layer[key], numbers[key]) for key in numbers),
                f"a layer of the pattern has other settings than {text} implies",
            )
        windows = values.convert(tuple[int | None, ...], [layer.get("window") for layer in pattern], "window")
        return {
            "encoding": ", ".join(period(tuple(layer["encoding"] for layer in pattern))),
            "window": period(windows),
        }

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        length = ours.model.length
        return {
            "vocab_size": ours.model.vocab_size,
            "max_position_embeddings": length,
            "pattern": [
                {"encoding": _text(kind.encoding, length), "window": kind.window}
                for kind in period(tuple(ours.layers))
            ],
        }

    def tensor_name(self, weight: str) -> str | None:
        parameter = re.fullmatch(r"(attention|body)\.encoding\.(.*)", weight)
        if parameter is None:
            return super().tensor_name(weight)
        owner = "model.layers.{}.self_attn" if parameter[1] == "attention" else "model"
        prefix = "" if self.settings["format"] == 1 else "encoding_"
        return f"{owner}.{prefix}{hooks.flat_name(parameter[2])}"

    def code(self) -> dict[str, bytes]:
        pattern = self.config.pattern(self.train_length)
        return {modeling.FILENAME: modeling.source(self.config, pattern).encode()}


def _text(encoding: Encoding, length: int) -> str:
    """Text that gives the encoding again. A class of the user's own stands as its name and a fingerprint."""
    parts = encoding.parts if type(encoding) is Compose else (encoding,)
    unfixed = [dataclasses.replace(part, centre=0) if type(part) is XPos else part for part in parts]
    text = "+".join(map(parse.text_of, unfixed))
    return text if parse.parse(text).at_length(length) == encoding else objects.name(encoding)


def _numbers_of_format_1(encoding: Encoding, heads: int, head_width: int) -> dict[str, Any]:
    """In format 1 the modelling file read each encoding from numbers beside its text, which must agree with that."""
    match encoding:
        case PoPE(base=base, magnitude=magnitude, phase=phase):
            frequencies = angles.geometric(base, head_width)
            return {
                "type": "pope",
                "frequencies": frequencies.tolist(),
                "magnitude": magnitude,
                "phase": phase,
            }
        case RoPE(base=base, scaling=scaling, layout="half", max_length=None):
            pairs = int(head_width * encoding.fraction) // 2
            frequencies = (scaling.frequencies if scaling else angles.geometric)(base, pairs)
            amplitude = scaling.amplitude if scaling else 1.0
            return {"type": "rope", "frequencies": frequencies.tolist(), "amplitude": amplitude}
        case ALiBi():
            return {"type": "alibi", "slopes": slopes(heads).tolist()}
    require(parse.text_of(encoding) == "nope", f"format 1 has no {encoding}")
    return {"type": "nope"}


def _is_same(given: Any, meant: Any) -> bool:
    """Another machine may round a power otherwise."""
    if not isinstance(meant, list | float):
        return given == meant
    numbers = values.convert(tuple[float, ...], given, "each number of the pattern")
    return len(numbers) == np.size(meant) and np.allclose(numbers, meant, rtol=1e-9, atol=0)
