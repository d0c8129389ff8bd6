"""Positional encodings, one to a file. `ENCODINGS` names them for configs and for the contract tests."""

from pe_jax.encodings.alibi import ALiBi
from pe_jax.encodings.base import Encoding
from pe_jax.encodings.fire import FIRE
from pe_jax.encodings.fox import FoX
from pe_jax.encodings.kerple import KERPLE
from pe_jax.encodings.learned import Learned
from pe_jax.encodings.logit_scales import ConstantScale, Llama4Scale, SwanScale, Temperature
from pe_jax.encodings.nope import NoPE
from pe_jax.encodings.penorm import PeNorm
from pe_jax.encodings.pope import PoPE
from pe_jax.encodings.rope import RoPE
from pe_jax.encodings.shaw import Shaw
from pe_jax.encodings.sinusoidal import Sinusoidal
from pe_jax.encodings.sipe import SiPE
from pe_jax.encodings.streams import Streams
from pe_jax.encodings.t5 import T5Bias
from pe_jax.encodings.xl import TransformerXL
from pe_jax.encodings.xpos import XPos

ENCODINGS: dict[str, type[Encoding]] = {
    "nope": NoPE,
    "sinusoidal": Sinusoidal,
    "learned": Learned,
    "penorm": PeNorm,
    "rope": RoPE,
    "pope": PoPE,
    "alibi": ALiBi,
    "t5": T5Bias,
    "kerple": KERPLE,
    "fox": FoX,
    "xpos": XPos,
    "fire": FIRE,
    "shaw": Shaw,
    "xl": TransformerXL,
    "sipe": SiPE,
    "scale": ConstantScale,
    "swan": SwanScale,
    "llama4": Llama4Scale,
    "temperature": Temperature,
}

# These work only inside a kind of block of their own, which `models.transformer.BLOCKS` gives.
BLOCK_ENCODINGS: dict[str, type[Encoding]] = {"streams": Streams}
