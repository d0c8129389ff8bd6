"""The checkpoint names of what attention's backward pass needs from its forward pass.

A `jax.checkpoint` policy that saves `OUTPUT` and `LOG_SUM_EXP` keeps the forward kernel from running twice.
"""

from typing import TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

OUTPUT, LOG_SUM_EXP = "attention_out", "attention_lse"
INPUTS = "attention_inputs"  # on a GPU: the queries and keys once encoded, and the values

Tree = TypeVar("Tree")


def named(out: Tree, lse: Tree) -> tuple[Tree, Tree]:
    """Names a kernel's results. Call it in the forward rule of the kernel's VJP, where they are residuals."""
    out = jax.tree.map(lambda x: checkpoint_name(x, OUTPUT), out)
    lse = jax.tree.map(lambda x: checkpoint_name(x, LOG_SUM_EXP), lse)
    return out, lse
