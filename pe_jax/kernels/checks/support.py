"""What each implementation can serve on a chip that suits it, whatever this machine and its jax are."""

import jax

from pe_jax.kernels import chips, cudnn, gpu, tpu
from pe_jax.kernels.call import Operands, Options
from pe_jax.kernels.gpu import cards


def refusals(options: Options, operands: Operands) -> dict[str, str | None]:
    """Why each fused implementation could not serve the call on a v5e or an H100, or None where it could.

    The operands may be shapes.
    """
    operands = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    h100 = cards.Card(chips.CARDS["h100"].kinds[0], cards.HOPPER, present=False)
    return {
        "xla": None,
        "tpu": tpu.obstacle("v5e", options, operands),
        "gpu": gpu.obstacle(options, operands),
        "cudnn": cudnn.obstacle(h100, options, operands),
    }
