"""Arcee: Llama with no gate in its MLP. That is also our own default model, when it has RoPE."""

from pe_jax.models.hf.families.base import PLAIN_MLPS
from pe_jax.models.hf.families.llama import Llama


class Arcee(Llama):
    model_type, architectures = "arcee", ("ArceeForCausalLM",)
    defaults = Llama.defaults | {"hidden_act": "relu2", "rms_norm_eps": 1e-5}
    mlps = PLAIN_MLPS
