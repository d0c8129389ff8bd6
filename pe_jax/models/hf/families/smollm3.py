"""SmolLM3: Llama with no encoding in some layers, and perhaps with a window in some."""

from typing import Any

from pe_jax.encodings.base import Encoding
from pe_jax.encodings.nope import NoPE
from pe_jax.encodings.rope import RoPE
from pe_jax.errors import require
from pe_jax.models.hf.families.base import Ours
from pe_jax.models.hf.families.llama import Llama, window_settings


class SmolLM3(Llama):
    model_type, architectures = "smollm3", ("SmolLM3ForCausalLM",)
    defaults = Llama.defaults | {
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "sliding_window": None,
    }

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        windows = window_settings(ours)
        rotates = {"no_rope_layers": [int(isinstance(kind.encoding, RoPE)) for kind in ours.layers]}
        return (
            super().write(ours) | rotates | windows | {"use_sliding_window": bool(windows["sliding_window"])}
        )

    def encodings(self) -> list[Encoding]:
        return [self.rope() if rotates else NoPE() for rotates in self._rotates()]

    def windows(self) -> list[int | None]:
        return self.windows_if_used(lambda layer: not self._rotates()[layer])

    def _rotates(self) -> tuple[int, ...]:
        """Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
        given = self.get(tuple[int, ...] | None, "no_rope_layers")
        rotates = self.all_but_every("no_rope_layer_interval") if given is None else given
        require(
            len(rotates) == self.layers, f"no_rope_layers must have {self.layers} entries, not {len(rotates)}"
        )
        return rotates
