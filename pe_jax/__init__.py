"""Positional encodings for JAX, and one fused attention function that runs them all."""

from pe_jax.encodings import (
    FIRE,
    KERPLE,
    ALiBi,
    FoX,
    Learned,
    NoPE,
    PeNorm,
    PoPE,
    RoPE,
    Shaw,
    Sinusoidal,
    SiPE,
    T5Bias,
    TransformerXL,
    XPos,
    logit_scales,
    scalings,
)
from pe_jax.encodings.base import Context, Encoding, Layer, Prepared, Tokens
from pe_jax.encodings.compose import Compose
from pe_jax.encodings.pope import pope
from pe_jax.encodings.rope import rope
from pe_jax.kernels.attention import attention

__version__ = "0.1.0"

__all__ = [
    "FIRE",
    "KERPLE",
    "ALiBi",
    "Compose",
    "Context",
    "Encoding",
    "FoX",
    "Layer",
    "Learned",
    "NoPE",
    "PeNorm",
    "PoPE",
    "Prepared",
    "RoPE",
    "Shaw",
    "SiPE",
    "Sinusoidal",
    "T5Bias",
    "Tokens",
    "TransformerXL",
    "XPos",
    "attention",
    "logit_scales",
    "pope",
    "rope",
    "scalings",
]
