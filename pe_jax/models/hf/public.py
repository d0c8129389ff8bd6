"""Public models in Hugging Face's format, read from safetensors without torch."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from pe_jax import storage
from pe_jax.data import hub, tokenizers
from pe_jax.data.hub import CONFIG, PREFIX
from pe_jax.data.tokenizers import classes, published
from pe_jax.errors import UserError, require
from pe_jax.models import precision, sharding, weights
from pe_jax.models.hf import families
from pe_jax.models.hf.families import places, vit
from pe_jax.models.hf.families.base import Family, Place
from pe_jax.models.hf.families.places import Part
from pe_jax.models.hf.tensors import Tensors

_ALIGNMENT = 64  # bytes. A CPU device takes such an array as it is, and copies any other.


def is_public(name: str) -> bool:
    """Whether `name` is `hf:NAME`, or a folder in Hugging Face's format."""
    folder = storage.path(name)
    return name.startswith(PREFIX) or (folder.is_dir() and (folder / CONFIG).exists())


class PublicModel:
    """`hf:NAME`, or a local folder. The config is read first, so that a refusal comes before the weights' download.

    With a `dtype`, the weights are held in it and the model computes in it.
    """

    def __init__(self, name: str, dtype: str | None = None) -> None:
        require(storage.is_local(name), f"{name} is not a local folder: copy the model to this machine")
        self.name, self._dtype = name, dtype or "float32"
        stops = {"eos_token_id": hub.generation_settings(name).get("eos_token_id")}
        self.config_file = hub.file(name, CONFIG)
        settings = hub.settings(self.config_file) | stops
        self.family = self._family(settings)
        if self.family.config.tie_embeddings and self._has_own_head():
            self.family = self._family(settings | {"tie_word_embeddings": False})

    @property
    def tokenizer_name(self) -> str:
        """The tokenizer, as `data.tokenizer` names it."""
        return f"{self.name}/{CONFIG}" if self.name.startswith(PREFIX) else str(self.config_file.absolute())

    @property
    def stored_dtype(self) -> str:
        """The narrowest that holds every weight of the files exactly."""
        dtypes = {self._tensors.dtype(place.tensor) for place in self._places.values()}
        return dtypes.pop() if len(dtypes) == 1 else "float32"

    def tokenizer(self) -> tokenizers.Tokenizer:
        if not self.family.reads_text:
            return tokenizers.Bytes()  # as the runs on images have
        tokenizer = tokenizers.supplied(self.tokenizer_name)
        require(
            tokenizer.text_tokens <= self.family.vocab_size,
            f"{self.name}: the tokenizer has {tokenizer.vocab_size} tokens, and the model {self.family.vocab_size}",
        )
        return tokenizer

    def abstract_model(self) -> Any:
        """The model, with shapes in place of its weights."""
        return nnx.clone(self._traced)

    def model(self, mesh: Mesh) -> Any:
        """The model on `mesh`. Each host reads only its own shards, and holds those of one weight at a time."""
        model = self.abstract_model()
        structure, shapes = weights.split(model)
        parts = list(places.parts(model))

        def loaded(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
            layers = [part for part in parts if part.array == name]
            shards = {}

            def shard(index: Any) -> np.ndarray:
                if str(index) not in shards:  # which its replicas then share
                    shards[str(index)] = self._shard(layers, index, like)
                return shards[str(index)]

            return jax.make_array_from_callback(like.shape, like.sharding, shard).block_until_ready()

        return structure.merge({name: loaded(name, x) for name, x in sharding.placed(shapes, mesh).items()})

    def _shard(self, parts: Sequence[Part], index: Sequence[slice], like: jax.ShapeDtypeStruct) -> np.ndarray:
        """What the files lack stays zero: some biases, and a table's spare rows."""
        shard = _zeros(like.sharding.shard_shape(like.shape), like.dtype)
        for part in parts:
            if (place := self._places.get(part)) is not None:
                target = np.atleast_1d(shard[part.at[0], ...] if part.at else shard)
                target = target.T if part.order < 0 else target
                rows, *others = index[len(part.at) :][:: part.order] or [slice(None)]
                for span, piece in self._tensors.pieces(place._replace(rows=place.rows[rows])):
                    stored = piece.reshape(len(piece), *part.shape[:: part.order][1:])[:, *others]
                    target[span] = precision.cast(stored, like.dtype, place.tensor)
        return shard

    @functools.cached_property
    def _traced(self) -> Any:
        return precision.held_in(jax.eval_shape(self.family.new_model), self._dtype)

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.name, self.family)

    @functools.cached_property
    def _places(self) -> dict[Part, Place]:
        """Checked against the files. Of two tensors that are tied, those may hold either."""
        tensors = self._tensors
        by_part = places.of(self.family, self.abstract_model())
        table, head = self._tables
        if self.family.config.tie_embeddings and table not in tensors and head in tensors:
            by_part = {
                part: x._replace(tensor=head) if x.tensor == table else x for part, x in by_part.items()
            }
        for place in by_part.values():
            tensors.check(place)
        used = {tensors.key(name) for name in (head, *(place.tensor for place in by_part.values()))}
        unused = sorted(x for x in set(tensors) - used if not re.fullmatch("|".join(self.family.unused), x))
        require(not unused, f"{self.name} has weights that are not supported: {', '.join(unused[:3])}")
        return by_part

    @property
    def _tables(self) -> list[str]:
        """The tensors of the embeddings and of the head."""
        return [f"{self.family.names.get(module)}.weight" for module in ("body.embed", "unembed")]

    def _has_own_head(self) -> bool:
        """Whether the files hold a head that is not the embeddings. transformers then ignores the config's tying."""
        if not all(name in self._tensors for name in self._tables):
            return False
        shape = self.family.vocab_size, self.family.config.width
        both = [Place(name, shape, np.arange(shape[0])) for name in self._tables]
        for place in both:
            self._tensors.check(place)
        pairs = zip(*map(self._tensors.pieces, both), strict=True)
        return not all(np.array_equal(np.float32(table), np.float32(head)) for (_, table), (_, head) in pairs)

    def _family(self, settings: dict[str, Any]) -> Family:
        try:
            family = families.of(settings)(settings)
            if not family.reads_text:
                pixels = hub.settings(hub.find(self.name, vit.PREPROCESSOR))
                for key, usual in vit.PIXELS.items():
                    stated = pixels.get(key, usual)
                    require(stated == usual, f"{vit.PREPROCESSOR} has another {key} than {usual}")
            if family.special_tokens:
                family = type(family)(settings, special_tokens=self._special_tokens(family))
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None
        return family

    def _special_tokens(self, family: Family) -> tuple[int, ...]:
        """The numbers of an encoder's, if it has a tokenizer."""
        if hub.find(self.name, tokenizers.HuggingFace.filename) is None:
            return ()
        tokenizer, settings = tokenizers.of_model(self.name), published.stated_settings(self.name)
        numbers = []
        for key, usual in family.special_tokens.items():
            if (number := tokenizer.first([classes.text_of(settings.get(key)), usual])) is None:
                raise UserError(f"the tokenizer has no {key}, such as {usual}")
            numbers.append(number)
        return tuple(numbers)


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    room = np.zeros(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
