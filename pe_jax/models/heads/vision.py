"""An encoder over the patches of an image, with the head that labels it."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, Real

from pe_jax.encodings.coordinates import grid
from pe_jax.encodings.numerics import broadcast_like
from pe_jax.errors import require
from pe_jax.models import assembly, layers, sharding
from pe_jax.models.base import Model
from pe_jax.models.config import ModelConfig
from pe_jax.models.layers import Hidden
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.transformer import Transformer

Size = tuple[int, int]  # height and width, in pixels


class VectorTransformer(Transformer):
    """Reads vectors in the place of tokens."""

    def __init__(self, config: ModelConfig, length: int, key: PRNGKeyArray) -> None:
        for name in ("embedding", "token_types"):
            require(
                getattr(config, name) == getattr(ModelConfig, name), f"model.{name} is for tokens, not images"
            )
        super().__init__(config, assembly.parts(config, length), 0, key)
        del self.embed

    def input(self, tokens: Hidden, info: TokenInfo) -> tuple[Hidden, TokenInfo]:
        x = self.pattern[0].encoding.input(self.encoding.get_value(), tokens, info.positions)
        return sharding.constrain(x, "residual"), info


class ImageClassifier(Model):
    """A Vision Transformer for images of `size`. It takes others too, with patches of the same size.

    A patch's coordinates are its row and column, and its position is its place in reading order. A class token comes
    first and stands at (0, 0). Without one, the head reads the mean of the patches' final states.
    """

    description = "an image classifier"

    def __init__(
        self,
        config: ModelConfig,
        size: Size,
        key: PRNGKeyArray,
        *,
        patch: int,
        classes: int,
        class_token: bool = False,
    ) -> None:
        require(not config.causal, "an image's patches have no order: set model.causal=false")
        body_key, patches_key, token_key = jax.random.split(key, 3)
        self.size, self.patch, self.leading = size, patch, int(class_token)
        self.trained_grid = self.grid(size)
        self.vocab_size, self.length = 0, self.tokens(size)
        self.body = VectorTransformer(config, self.length, body_key)
        require(
            not (self.body.token_inputs or self.body.pattern[0].encoding.stream_width),
            f"model.encoding={config.encoding} is for text, and cannot read images",
        )
        # The kernel's rows are a patch's rows, then its columns, then its colours.
        self.patches = layers.Linear(
            patch * patch * 3, config.width, dtype=jnp.dtype(config.dtype), rngs=nnx.Rngs(patches_key)
        )
        token = config.init_scale * jax.random.normal(token_key, (config.width,))
        self.class_token = nnx.Param(token) if class_token else None
        self.head = nnx.Linear(config.width, classes, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))

    def __call__(
        self,
        images: Real[Array, "B height width 3"],
        key: PRNGKeyArray | None = None,
        *,
        rescale: bool = False,
    ) -> Float[Array, "B classes"]:
        """Bytes are mapped to [-1, 1], and floats are read as they are. `rescale` is as for `states`."""
        config, states = self.body.config, self.states(images, key, rescale=rescale).astype(jnp.float32)
        pooled = states[:, 0] if self.leading else states.mean(axis=1)
        return self.head(layers.dropout(pooled, config.dropout, layers.fold(key, config.layers + 1)))

    def states(
        self,
        images: Real[Array, "B height width 3"],
        key: PRNGKeyArray | None = None,
        *,
        rescale: bool = False,
    ) -> Hidden:
        """The final states. With `rescale`, the coordinates span what they did in training, at any size."""
        is_known = images.dtype == jnp.uint8 or jnp.issubdtype(images.dtype, jnp.floating)
        require(
            is_known and images.ndim == 4 and images.shape[3] == 3,
            f"images must be uint8 or floats, [batch, height, width, 3], not {images.dtype}{list(images.shape)}",
        )
        size: Size = images.shape[1:3]  # type: ignore[assignment]
        rows, columns = self.grid(size)
        pixels = images.astype(jnp.float32) / 127.5 - 1 if images.dtype == jnp.uint8 else images
        cut = pixels.reshape(-1, rows, self.patch, columns, self.patch, 3).swapaxes(2, 3)
        x = self.patches(cut.reshape(len(cut), rows * columns, -1))
        if self.class_token is not None:
            x = jnp.hstack([broadcast_like(self.class_token[...], x[:, :1]), x])

        places = grid(rows, columns)
        if rescale:  # the patches' centres, in units of the patches of training
            places = (places + 0.5) * self.trained_grid / (rows, columns) - 0.5
        info = TokenInfo.from_segments(x)._replace(coordinates=np.pad(places, [(self.leading, 0), (0, 0)]))
        return self.at_size(size).body.run(x, info, key=key)[0]

    def at_size(self, size: Size) -> Self:
        """This model for images of another size. A table of positions is resized bicubically, as ViT's is."""
        if size == self.size:
            self.body.check_length(self.length)
            return self

        def resample(table: Array) -> Array:
            cells = table[self.leading : self.length].reshape(*self.grid(self.size), -1)
            cells = jax.image.resize(
                cells, (*self.grid(size), table.shape[1]), "cubic-pytorch", antialias=False
            )
            return jnp.concatenate([table[: self.leading], cells.reshape(-1, table.shape[1])])

        model, old = jax.tree.map(lambda x: x, self), self.body.pattern[0].encoding
        new, params = old.resampled(self.body.encoding.get_value(), resample)
        model.size, model.length, model.body.encoding = size, self.tokens(size), nnx.Param(params)
        model.body.pattern = tuple(
            x._replace(encoding=new) if x.encoding == old else x for x in self.body.pattern
        )
        model.body.set_length(model.length)
        model.body.check_length(model.length)
        return model

    def suited_to(self, other: Model) -> Self:
        if not isinstance(other, ImageClassifier):
            return self
        require(other.leading == self.leading, "init_from differs from this run in task.class_token")
        return self.at_size(other.size)

    def grid(self, size: Size) -> tuple[int, int]:
        """The rows and columns of patches."""
        require(
            all(side > 0 and side % self.patch == 0 for side in size),
            f"an image of {size[0]} x {size[1]} pixels cannot be cut into patches of {self.patch}",
        )
        return size[0] // self.patch, size[1] // self.patch

    def tokens(self, size: Size) -> int:
        return self.leading + int(np.prod(self.grid(size)))

    @property
    def reads_coordinates(self) -> bool:
        return any(kind.encoding.has("transform") for kind in self.body.pattern)
