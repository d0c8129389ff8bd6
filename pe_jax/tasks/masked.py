"""Masked language modelling."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from pe_jax.data import per_token
from pe_jax.errors import require
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.masked import MaskedModel
from pe_jax.models.heads.tagged import TaggedEncoder
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.transformer import Specials
from pe_jax.tasks.base import Batch, Example
from pe_jax.tasks.language import Language, LanguageConfig


@dataclasses.dataclass(frozen=True)
class MaskedConfig(LanguageConfig):
    rate: float = 0.15  # of the tokens, that are targets
    mask_all: bool = False  # or else, as in BERT, a tenth of the targets are kept and a tenth are random
    cut: float = 0.5  # of the examples, that are cut in two at a random place
    shift: bool = True  # whether a short sequence's positions start at random, within train.length
    from_start: bool = False  # whether each example starts where a document does, or else anywhere

    def __post_init__(self) -> None:
        require(0 < self.rate <= 1, f"task.rate must be in (0, 1], not {self.rate}")
        require(0 <= self.cut <= 1, f"task.cut must be in [0, 1], not {self.cut}")


class Masked(Language):
    """An example is one sequence or several, each between the special tokens, and each on its own.

    A target loses its `per_token` inputs, such as its tag, in the input, even where its token is kept.
    """

    Config = MaskedConfig

    def size(self, split: str) -> int:
        require(self.length >= 4, f"task=masked needs a train.length of 4 or more, not {self.length}")
        return super().size(split)

    def examples(self, split: str, indices: Sequence[int], keys: Iterable[np.random.Generator]) -> Example:
        """A window starts at random, since the special tokens push its end out of the example."""
        keys = list(keys)
        choose = self._openings if self.config.from_start else self.random_windows
        windows = choose(split, indices, keys)
        tokens, segment_ids, positions = self._laid_out(windows, keys)
        targets = np.zeros_like(tokens)
        lots, guesses = np.empty((len(keys), 2, self.length)), np.empty_like(tokens)
        for row, key in enumerate(keys):
            key.random(out=lots[row])
            guesses[row] = key.integers(self.vocab_size, size=self.length)
        is_text = (segment_ids > 0) & (per_token.ids(tokens) < self.vocab_size)
        is_target = is_text & (lots[:, 0] < self.config.rate)
        places = np.flatnonzero(is_target)
        chosen, lot = tokens.take(places), lots.take(places + (places // self.length + 1) * self.length)
        corrupted = np.where(lot < 0.1, guesses.take(places), per_token.ids(chosen))
        mask = Specials.after(self.vocab_size).mask
        tokens.put(places, np.where(self.config.mask_all | (lot >= 0.2), mask, corrupted))
        targets.put(places, chosen)
        return {
            "tokens": tokens,
            "targets": targets,
            "segment_ids": segment_ids,
            "positions": positions,
            "weights": is_target.astype(np.float32),
        }

    def example_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        dtypes = dict.fromkeys(("tokens", "targets", "segment_ids", "positions"), jnp.int32) | {
            "weights": jnp.float32
        }
        return {name: jax.ShapeDtypeStruct((self.length,), dtype) for name, dtype in dtypes.items()}

    def model(self, config: ModelConfig, key: PRNGKeyArray) -> MaskedModel:
        return self._made(TaggedEncoder if "tags" in config.token_inputs else MaskedModel, config, key)

    def loss(self, model: MaskedModel, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:  # type: ignore[override]
        model.body.check_length(self.length)
        info = TokenInfo(batch["positions"], batch["segment_ids"], consecutive=True)
        tokens = batch["tokens"]
        for usual, own in zip(
            Specials.after(self.vocab_size), model.body.config.special_tokens, strict=False
        ):
            tokens = jnp.where(tokens == usual, own, tokens)
        hidden, _ = model.body.run(tokens, info, key=key)
        return model.objective(hidden, batch["targets"], batch["weights"]), batch["weights"].sum()

    def _openings(
        self, split: str, indices: Sequence[int], keys: Iterable[np.random.Generator]
    ) -> np.ndarray:
        """Windows that each start at a random document's separator. Later documents fill the rest of a window."""
        documents = self.dataset.splits[split]
        last_start = len(documents.tokens) - self.length - 1
        count = np.searchsorted(documents.offsets, last_start, side="right")
        return self._windows_from(split, [int(documents.offsets[key.integers(count)]) for key in keys])

    def _laid_out(self, windows: np.ndarray, keys: Sequence[np.random.Generator]) -> np.ndarray:
        """The tokens, segments and positions of each window's pieces, as far as they fit."""
        length, specials, config = self.length, Specials.after(self.vocab_size), self.config
        separators: list[set[int]] = [set() for _ in keys]
        if config.isolate_documents:
            for place in np.flatnonzero(windows == self.dataset.tokenizer.separator).tolist():
                separators[place // (length + 1)].add(place % (length + 1))
        found, counting = np.zeros((3, len(keys), length), np.int32), np.arange(length, dtype=np.int32)
        for window, key, skipped, tokens, segments, positions in zip(
            windows, keys, separators, *found, strict=True
        ):
            cuts = [int(key.integers(1, length - 2))] if key.random() < config.cut else []
            edges, used = [0, *sorted(skipped.union(cuts)), length + 1], 0
            for number, (start, stop) in enumerate(itertools.pairwise(edges), 1):
                start += start in skipped
                if (size := min(stop - start + 2, length - used)) > 2:
                    end, shift = used + size, int(key.integers(length - size + 1)) * config.shift
                    tokens[used], tokens[end - 1] = specials.first, specials.last
                    tokens[used + 1 : end - 1] = window[start : start + size - 2]
                    segments[used:end], positions[used:end] = number, counting[shift : shift + size]
                    used = end
        return found
