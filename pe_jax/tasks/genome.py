"""Next-token prediction on DNA, with whole sequences or distant regions held out."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from pe_jax.data import fasta, records
from pe_jax.data.dataset import Piece
from pe_jax.data.tokenizers import Symbols
from pe_jax.errors import require, require_choice, require_positive
from pe_jax.tasks.language import LanguageConfig
from pe_jax.tasks.symbolic import Sequences

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class GenomeConfig(LanguageConfig):
    validation: tuple[str, ...] = ()  # the names of sequences; with none, regions are held out instead
    test: tuple[str, ...] = ()
    region: int | None = None  # bases
    gap: int | None = None  # the bases at each end of a held-out region that no split has
    soft_masked: str = "keep"

    def __post_init__(self) -> None:
        require_positive("task", self, "region")
        require(0 <= 2 * self.sizes[1] < self.sizes[0], "task.gap must be from 0 to half of task.region")
        require_choice("task.soft_masked", self.soft_masked, ("keep", "skip"))
        require(self.validation or not self.test, "task.test names sequences, so task.validation must too")
        require(not {*self.validation} & {*self.test}, "task.validation and task.test share a sequence")
        require(
            not self.validation or (self.region, self.gap) == (None, None),
            "task.region and task.gap cannot apply when task.validation names sequences: set them to null",
        )

    @property
    def sizes(self) -> tuple[int, int]:
        """Of a region and of its gap, with their defaults."""
        return self.region or 1_000_000, 10_000 if self.gap is None else self.gap


class Genome(Sequences):
    Config = GenomeConfig
    suffixes = fasta.SUFFIXES
    wanted = "a FASTA file, or a folder of them"

    def symbols(self) -> Symbols:
        return fasta.tokenizer()

    def read(self, files: Sequence[epath.Path]) -> Iterator[Piece]:
        if self.config.validation:
            self.data.require_unset("task.validation names sequences", "hold_out_every")
        sizes: dict[str, int] = {}

        def splitter(name: str, positions: np.ndarray) -> np.ndarray:
            sizes[name] = int(positions[-1]) + 1
            if name.endswith(("_alt", "_fix")):  # another version of a region, which may be held out
                return np.full_like(positions, -1)
            return self._by_name(name, positions) if self.config.validation else self._by_region(positions)

        lengths, kept = self.symbols().byte_lengths, 0
        for piece in self._pieces(files, splitter):
            kept += int(lengths[piece.tokens].sum())
            yield piece
        for name in (*self.config.validation, *self.config.test):
            require_choice("sequence", name, sizes)
        total = sum(sizes.values())
        log.info(
            f"  {total - kept:,} of {total:,} bases are left out as unknown, skipped, alternative or between splits."
        )

    def read_held_out(self, files: Sequence[epath.Path]) -> Iterator[Piece]:
        return self._pieces(files, lambda _, positions: np.zeros_like(positions))

    def recipe(self, files: Sequence[epath.Path]) -> object:
        return self.data.hold_out_every, dataclasses.replace(self.config, isolate_documents=True)

    def _pieces(self, files: Sequence[epath.Path], splitter: fasta.Splitter) -> Iterator[Piece]:
        return fasta.pieces(fasta.read(files), splitter, keep_masked=self.config.soft_masked == "keep")

    def _by_name(self, name: str, positions: np.ndarray) -> np.ndarray:
        """A part that is not placed, such as chr22_KI270731v1_random, goes with its chromosome."""
        names = {name, name.partition("_")[0]}
        held = [split for split in ("validation", "test") if names & {*getattr(self.config, split)}]
        return np.full_like(positions, fasta.SPLITS.index([*held, "train"][0]))

    def _by_region(self, positions: np.ndarray) -> np.ndarray:
        region, gap = self.config.sizes
        numbers, places = np.divmod(positions, region)
        names = (records.split_of(n, self.data.hold_out_every) for n in range(numbers[0], numbers[-1] + 1))
        splits = np.array([fasta.SPLITS.index(name) for name in names])[numbers - numbers[0]]
        return np.where((splits > 0) & ((places < gap) | (places >= region - gap)), -1, splits)
