"""The names of `pe_jax.__all__`. They need JAX, so `pe_jax` loads them on first use."""

# isort: skip_file
from pe_jax.encodings import logit_scales as logit_scales, scalings as scalings
from pe_jax.encodings.base import Encoding as Encoding
from pe_jax.encodings.builtin import *  # noqa: F403
from pe_jax.encodings.compose import Compose as Compose
from pe_jax.encodings.coordinates import Coordinates as Coordinates, grid as grid
from pe_jax.encodings.pope import pope as pope
from pe_jax.encodings.records import Call as Call, Context as Context, Layer as Layer
from pe_jax.encodings.records import Prepared as Prepared, Tokens as Tokens, Vectors as Vectors
from pe_jax.encodings.rope import rope as rope
from pe_jax.errors import UserError as UserError
from pe_jax.kernels.attention import attention as attention
from pe_jax.kernels.attention_fn import attention_fn as attention_fn
from pe_jax.kernels.dot_product import dot_product_attention as dot_product_attention
