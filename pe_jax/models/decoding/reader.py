"""Reading tokens through the layers' caches, a chunk at a time."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from pe_jax import waiting
from pe_jax.data.tokenizers import Tokens
from pe_jax.errors import require
from pe_jax.kernels.sharded import BATCH
from pe_jax.models import cpu, sharding
from pe_jax.models.blocks import LayerCache
from pe_jax.models.language import LanguageModel
from pe_jax.models.layers import Hidden
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.transformer import Transformer, run_stacks

empty_caches = jax.jit(Transformer.empty_caches, static_argnums=(1, 2, 3))


class Reader:
    """A model partway through a batch of sequences. It gives what a pass over each whole sequence would."""

    def __init__(self, body: Transformer, batch: int, capacity: int) -> None:
        self.body, self.capacity = body, capacity
        self.stages = [jax.tree.flatten(stacks) for stacks in cpu.stages(list(body.stacks))]
        self.caches = [empty_caches(body, batch, capacity, len(self.stages)) for _ in self.stages]
        self.filled, self.lengths = 0, np.zeros(batch, np.int32)
        self.has_ended = np.zeros(batch, bool)

    def read(self, tokens: Int[np.ndarray, "B T"], is_real: Bool[np.ndarray, "B T"] | None = None) -> Hidden:
        """The final states of the next tokens. Padding, where `is_real` is false, may open or end a row."""
        is_real = np.ones(tokens.shape, bool) if is_real is None else is_real
        lengths = self.lengths[:, None] + np.cumsum(is_real, axis=1, dtype=np.int32)
        is_ending = ~is_real & (lengths > 0)
        has_ended = self.has_ended[:, None] | np.logical_or.accumulate(is_ending, axis=1)
        require(
            not (is_real & has_ended).any(), "padding must come before a row's first token or after its last"
        )
        filled = self.filled + tokens.shape[1]
        require(filled <= self.capacity, f"the cache holds {self.capacity} tokens, and this makes {filled}")
        self.body.check_length(int(lengths.max()))
        positions = np.maximum(lengths - 1, 0)
        x, token_arrays = enter(self.body, tokens.astype(np.int32), positions, is_real.astype(np.int32))
        layout = self.body.config, self.body.pattern, self.stages[0][1]
        for number, (arrays, _) in enumerate(self.stages):
            x, self.caches[number] = run_stage(layout, arrays, self.caches[number], x, token_arrays, number)
        self.filled, self.lengths, self.has_ended = filled, lengths[:, -1], has_ended[:, -1]
        return _leave(self.body.norm, x)


def read_texts(model: LanguageModel, texts: list[Tokens], room: int, chunk: int) -> tuple[Reader, Hidden]:
    """A reader that has read the texts and has `room` for more tokens, and the states of its last chunk.

    Texts are padded on the left, so that all rows write to the same slots and every chunk has one shape.
    """
    longest = max(map(len, texts))
    chunks = -(-longest // chunk)
    width = longest + -longest % chunks
    batch = len(texts) + -len(texts) % sharding.ways(*BATCH)
    padded = np.full((batch, width), -1, np.int32)
    for row, text in enumerate(texts):
        padded[row, width - len(text) :] = text
    is_real = padded >= 0
    tokens = np.asarray(_inputs(model, np.maximum(padded, 0), is_real.astype(np.int32)))
    reader = Reader(model.body, batch, width + room)
    with waiting.on("reading the prompt") as wait:
        for done, part in enumerate(np.split(np.arange(width), chunks), 1):
            hidden = reader.read(tokens[:, part], is_real[:, part]).block_until_ready()
            wait.advance(done / chunks)
    return reader, hidden


@jax.jit
def _inputs(model: LanguageModel, tokens: Array, segment_ids: Array) -> Array:
    return sharding.constrain(model.inputs(tokens, segment_ids), "everywhere")


@jax.jit
def enter(body: Transformer, tokens: Array, positions: Array, segment_ids: Array) -> tuple[Hidden, dict]:
    """What the first layer reads, and the arrays of its `TokenInfo`."""
    x, info = body.input(tokens, TokenInfo(positions, segment_ids, consecutive=False))
    return x, {"positions": info.positions, "segment_ids": segment_ids, "tags": info.tags}


@jax.jit(static_argnums=0, donate_argnums=2)
def run_stage(
    layout: tuple, arrays: list[Array], caches: list[LayerCache], x: Hidden, token_arrays: dict, number: int
) -> tuple[Hidden, list[LayerCache]]:
    """Runs one stage's layers. Its weights come flattened, since flattening them would outlast a small layer."""
    config, pattern, structure = layout
    stacks = jax.tree.unflatten(structure, arrays)
    info = TokenInfo(**token_arrays, consecutive=False)
    return run_stacks(config, pattern, stacks, x, info, caches, first=number * len(arrays[0]))


@jax.jit
def _leave(norm: Callable[[Hidden], Hidden], x: Hidden) -> Hidden:
    return norm(x)
