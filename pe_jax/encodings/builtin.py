"""The built-in encodings. One line here makes a class `pe.NAME`, and gives it its file's name in configs.

The commands and the tests list them in this order. `X as X` tells type checkers that X is exported.
"""

# isort: skip_file
from pe_jax.encodings.nope import NoPE as NoPE
from pe_jax.encodings.sinusoidal import Sinusoidal as Sinusoidal
from pe_jax.encodings.learned import Learned as Learned
from pe_jax.encodings.penorm import PeNorm as PeNorm
from pe_jax.encodings.rope import RoPE as RoPE
from pe_jax.encodings.hope import HoPE as HoPE
from pe_jax.encodings.pope import PoPE as PoPE
from pe_jax.encodings.alibi import ALiBi as ALiBi
from pe_jax.encodings.t5 import T5Bias as T5Bias
from pe_jax.encodings.kerple import KERPLE as KERPLE
from pe_jax.encodings.fox import FoX as FoX
from pe_jax.encodings.path import PaTH as PaTH
from pe_jax.encodings.cope import CoPE as CoPE
from pe_jax.encodings.stick_breaking import StickBreaking as StickBreaking
from pe_jax.encodings.selective_rope import SelectiveRoPE as SelectiveRoPE
from pe_jax.encodings.xpos import XPos as XPos
from pe_jax.encodings.fire import FIRE as FIRE
from pe_jax.encodings.shaw import Shaw as Shaw
from pe_jax.encodings.lag_profile import LagProfile as LagProfile
from pe_jax.encodings.xl import TransformerXL as TransformerXL
from pe_jax.encodings.sipe import SiPE as SiPE

# Those in files named axial_* read coordinates.
from pe_jax.encodings.axial_rope import AxialRoPE as AxialRoPE, MixedRoPE as MixedRoPE, MRoPE as MRoPE
from pe_jax.encodings.axial_pope import AxialPoPE as AxialPoPE
from pe_jax.encodings.axial_alibi import AxialALiBi as AxialALiBi

# Those in extensions/ wrap another encoding, and are mostly applied after training.
from pe_jax.encodings.extensions.self_extend import SelfExtend as SelfExtend
from pe_jax.encodings.extensions.rerope import ReRoPE as ReRoPE
from pe_jax.encodings.extensions.dual_chunk import DualChunk as DualChunk
from pe_jax.encodings.extensions.streaming import Streaming as Streaming
