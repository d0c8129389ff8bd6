"""The weights that an encoding freezes, by reading them only under `stop_gradient`."""

from flax import nnx

from pe_jax.encodings.compose import users_own
from pe_jax.kernels.checks import contract
from pe_jax.models import weights
from pe_jax.models.transformer import Transformer


def frozen_weights(model: nnx.Module, length: int) -> set[str]:
    """Their names, as `weights.split` gives them. No built-in encoding has any."""
    names = set()
    for path, body in nnx.iter_modules(model):
        if not isinstance(body, Transformer):
            continue
        prefix = "".join(f"{part}." for part in path)
        for place, kind in enumerate(body.pattern):
            if not users_own(kind.encoding):
                continue
            of_input, of_layer = contract.frozen_parameters(kind.encoding, body.config.layer_sizes(length))
            masks = {f"{prefix}stacks.{place}.attention.encoding": of_layer}
            if place == 0:
                masks[f"{prefix}encoding"] = of_input
            names |= {name for name, is_frozen in weights.split(masks)[1].items() if is_frozen}
    return names
