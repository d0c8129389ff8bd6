"""Llama-like models whose encodings transformers lacks. An export of one brings `modeling_pe_jax.py` along."""

from pathlib import Path
from typing import Any

import numpy as np

from pe_jax import values
from pe_jax.encodings import angles, parse
from pe_jax.encodings.alibi import ALiBi, slopes
from pe_jax.encodings.base import Encoding
from pe_jax.encodings.pope import PoPE
from pe_jax.encodings.rope import RoPE
from pe_jax.errors import require
from pe_jax.models.hf.families.base import Family, Options, Ours
from pe_jax.models.hf.families.llama import Llama
from pe_jax.models.pattern import period

_CODE = {
    "AutoConfig": "modeling_pe_jax.PeJaxConfig",
    "AutoModelForCausalLM": "modeling_pe_jax.PeJaxForCausalLM",
}


class Own(Family):
    """`pattern` is the run of layers that repeats. It has each encoding as text for us, and as numbers for torch."""

    model_type, architectures = "pe_jax", ("PeJaxForCausalLM",)
    files = (Path(__file__).with_name("modeling_pe_jax.py"),)
    names = Llama.names | {"attention.encoding.phase": "model.layers.{}.self_attn.phase"}
    keys = (
        Llama.keys | {"norm_epsilon": "norm_eps"} | {key: key for key in ("mlp", "norm", "bias", "qk_norm")}
    )
    defaults = {"auto_map": _CODE}
    only = {
        "format": [1],
        "auto_map": [_CODE],
        "mlp": ["swiglu", "gelu"],
        "norm": ["rms", "layer"],
        "qk_norm": [False, True],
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
            meant = _described(parse.parse(text), heads, width)
            require(
                layer.keys() - {"window"} == meant.keys()
                and all(_is_same(layer[k], meant[k]) for k in meant),
                f"a layer of the pattern has other settings than {text} implies",
            )
        return {
            "encoding": ", ".join(period(tuple(layer["encoding"] for layer in pattern))),
            "window": period(
                values.convert(tuple[int | None, ...], [x.get("window") for x in pattern], "window")
            ),
        }

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        config = ours.config
        return {
            "vocab_size": ours.model.vocab_size,
            "max_position_embeddings": ours.model.length,
            "pattern": [
                _described(kind.encoding, config.heads, config.head_width) | {"window": kind.window}
                for kind in period(tuple(ours.layers))
            ],
        }


def _described(encoding: Encoding, heads: int, head_width: int) -> dict[str, Any]:
    """What the file cannot compute becomes NoPE, which reading back then tells from it."""
    numbers: dict[str, Any]
    match encoding:
        case PoPE(base=base, magnitude=magnitude, phase=phase) if type(encoding) is PoPE:
            frequencies = angles.geometric(base, head_width)
            numbers = {
                "type": "pope",
                "frequencies": frequencies.tolist(),
                "magnitude": magnitude,
                "phase": phase,
            }
        case RoPE(base=base, scaling=scaling, layout="half", max_length=None) if type(encoding) is RoPE:
            pairs = int(head_width * encoding.fraction) // 2
            frequencies = (scaling.frequencies if scaling else angles.geometric)(base, pairs)
            amplitude = scaling.amplitude if scaling else 1.0
            numbers = {"type": "rope", "frequencies": frequencies.tolist(), "amplitude": amplitude}
        case ALiBi() if type(encoding) is ALiBi:
            numbers = {"type": "alibi", "slopes": slopes(heads).tolist()}
        case _:
            return {"encoding": "nope", "type": "nope"}
    return {"encoding": parse.unparse(encoding)} | numbers


def _is_same(given: Any, meant: Any) -> bool:
    """Another machine may round a power otherwise."""
    if not isinstance(meant, list | float):
        return given == meant
    numbers = values.convert(tuple[float, ...], given, "each number of the pattern")
    return len(numbers) == np.size(meant) and np.allclose(numbers, meant, rtol=1e-9, atol=0)
