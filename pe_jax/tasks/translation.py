"""Translation, from aligned text files or from records of pairs."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from pe_jax.data import prepare
from pe_jax.data.prepared import cache, content, splits
from pe_jax.data.prepared.dataset import Dataset, Split
from pe_jax.data.prepared.fingerprints import Fingerprints
from pe_jax.data.prepared.writer import Piece, Writer
from pe_jax.data.readers import aligned
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.errors import UserError, require
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.translator import Translator
from pe_jax.tasks.base import Batch, Example, Task, TaskConfig

log = logging.getLogger(__name__)

Sentences = Iterator[tuple[str, str, str]]  # a split, a source and its target


@dataclasses.dataclass(frozen=True)
class TranslationConfig(TaskConfig):
    source: str = "en"  # the files' endings, or the records' fields
    target: str = "de"
    smoothing: float = 0.1

    def __post_init__(self) -> None:
        require(
            self.source.lower() != self.target.lower(), "task.source and task.target are the same language"
        )
        require(0 <= self.smoothing < 1, f"task.smoothing must be in [0, 1), not {self.smoothing}")


class Translation(Task):
    """A split's records are a source, its target, the next source and so on. An example is as many pairs as fit."""

    Config = TranslationConfig
    evaluations = ("translation",)
    unused_keys = ("text_field", "parser", "tags")

    def find_dataset(self) -> Dataset:
        data = self.data
        if (path := data.corpus) is None:
            raise UserError(
                f"task=translation needs data.path, such as corpus/train for corpus/train.{self.config.source}"
            )
        if prepare.is_prepared(path):
            return prepare.opened(data, self._kind)
        pairs = aligned.for_training(path, *self._languages)
        if data.validation_path is not None:
            data.require_unset("data.validation_path is given", "hold_out_every")
            pairs[1:] = [aligned.for_scoring(data.validation_path, *self._languages)]
            require(pairs[0] != pairs[1], "data.path and data.validation_path are the same files")
        elif pairs[1:]:
            data.require_unset(f"{path} has a published validation split", "hold_out_every")

        @functools.cache
        def divided() -> tuple[np.ndarray, Fingerprints]:
            parts, sizes = zip(*(content.of_pairs(pair.read()) for pair in pairs), strict=True)
            fingerprints = Fingerprints.joined(parts)
            turn = functools.partial(splits.turns, every=data.hold_out_every)
            ours = np.full(len(fingerprints), len(pairs) == 1)
            numbers = np.arange(len(fingerprints))
            places = np.where(ours, turn(numbers), numbers >= len(parts[0]))
            places = splits.separated(fingerprints, np.concatenate(sizes), places, ours, turn)
            splits.require_both(places, data.path)
            return places, fingerprints

        def sentences() -> Sentences:
            placed = zip(divided()[0].tolist(), itertools.chain(*(x.read() for x in pairs)), strict=True)
            return ((splits.NAMES[place], *texts) for place, texts in placed if place != splits.NOWHERE)

        def training_text() -> list[str]:
            return prepare.sample(text for split, *texts in sentences() if split == "train" for text in texts)

        def write(writer: Writer, made: Tokenizer) -> None:
            places, fingerprints = divided()
            for split in (splits.TRAIN, splits.VALIDATION):
                writer.fingerprints[splits.NAMES[split]] = fingerprints[places == split]
            _write(sentences(), writer, made)

        identity, tokenizer = prepare.tokenizer_for(data, training_text)
        files = [file for pair in pairs for file in pair.files]
        fields = [(len(pair.files), pair.languages) for pair in pairs if pair.languages]
        recipe = "aligned", data.hold_out_every, identity, *fields
        return cache.get(data.cache_dir, path, files, recipe, tokenizer, write, data.origin(self._kind))

    def held_out(self, path: str, tokenizer: Tokenizer, split: str = "validation") -> Split:
        pair = aligned.for_scoring(path, *self._languages, split)

        def write(writer: Writer, made: Tokenizer) -> None:
            writer.fingerprints = {"validation": content.of_pairs(pair.read())[0]}
            _write((("validation", *texts) for texts in pair.read()), writer, made)

        recipe = "aligned", tokenizer.content, *(pair.languages or ())
        return cache.get(None, path, pair.files, recipe, lambda: tokenizer, write).splits["validation"]

    def size(self, split: str) -> int:
        return len(self._rows)

    def example(self, split: str, index: int, key: np.random.Generator) -> Example:
        own, separator = self.dataset.splits["train"], self.dataset.tokenizer.separator
        sources, targets = ([own.record(2 * pair + side) for pair in self._rows[index]] for side in (0, 1))
        parts = {
            "source": sources,
            "source_segments": [np.full(len(each), n) for n, each in enumerate(sources, 1)],
            "tokens": targets,
            "segment_ids": [np.full(len(each), n) for n, each in enumerate(targets, 1)],
            "targets": [np.append(each[1:], separator) for each in targets],
        }
        joined = {name: np.concatenate(each).astype(np.int32) for name, each in parts.items()}
        return {name: np.pad(x, (0, self.length - len(x))) for name, x in joined.items()}

    def example_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        names = "source", "source_segments", "tokens", "segment_ids", "targets"
        return dict.fromkeys(names, jax.ShapeDtypeStruct((self.length,), jnp.int32))

    def model(self, config: ModelConfig, key: PRNGKeyArray) -> Translator:
        return Translator(config, self.vocab_size, self.length, key)

    def loss(self, model: Translator, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        hidden = model(batch["source"], batch["source_segments"], batch["tokens"], batch["segment_ids"], key)
        weights = (batch["segment_ids"] > 0).astype(jnp.float32)
        return model.total_loss(hidden, batch["targets"], weights, self.config.smoothing), weights.sum()

    @property
    def _kind(self) -> str:
        return f"pairs from {self.config.source.lower()} to {self.config.target.lower()}"

    @property
    def _languages(self) -> tuple[str, str]:
        return self.config.source, self.config.target

    @functools.cached_property
    def _rows(self) -> list[np.ndarray]:
        """The training pairs of each example. They are mixed once, since neighbours in a corpus are alike."""
        sizes = np.diff(self.dataset.splits["train"].offsets).reshape(-1, 2)
        order = np.random.default_rng(0).permutation(np.flatnonzero(sizes.max(axis=1) <= self.length))
        require(len(order), f"no pair of sentences fits in train.length={self.length}")
        if dropped := len(sizes) - len(order):
            log.warning(
                "%d of %d pairs are longer than train.length=%d, and are left out.",
                dropped,
                len(sizes),
                self.length,
            )
        cuts, sources, targets = [], 0, 0
        for place, (source, target) in enumerate(sizes[order].tolist()):
            if max(sources := sources + source, targets := targets + target) > self.length:
                cuts.append(place)
                sources, targets = source, target
        return np.split(order, cuts)


def references(split: Split, tokenizer: Tokenizer) -> list[str]:
    """The target of each held-out pair, as its file has it."""
    if split.written is not None:
        return list(split.written)
    require(
        not tokenizer.changes_text,
        "this set was prepared without its references, and its tokenizer changes text: give the files with --data",
    )
    return [tokenizer.decode(split.record(n)) for n in range(1, len(split), 2)]


def _write(sentences: Sentences, writer: Writer, tokenizer: Tokenizer) -> None:
    while batch := list(itertools.islice(sentences, 2**14)):
        encoded = tokenizer.encode_batch([text for _, *texts in batch for text in texts])
        writer.add_pieces(
            (Piece(batch[n // 2][0], True, x) for n, x in enumerate(encoded)), tokenizer.separator
        )
        writer.written.setdefault("validation", []).extend(x for split, _, x in batch if split != "train")
