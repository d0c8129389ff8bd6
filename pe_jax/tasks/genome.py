"""Next-token prediction on DNA, with whole sequences or distant regions held out."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from pe_jax.data.prepared import content, fingerprints, splits
from pe_jax.data.prepared.writer import Piece
from pe_jax.data.readers import fasta, split_names
from pe_jax.data.tokenizers import Symbols
from pe_jax.errors import require, require_choice, require_positive
from pe_jax.tasks.language import LanguageConfig
from pe_jax.tasks.symbolic import Sequences

log = logging.getLogger(__name__)

_REPEAT = 0.5  # of a sequence's passages, in longer ones; as in a haplotype that differs at one base in fifty
_ALTERNATIVE = re.compile(r"(_alt|_fix|_\w+_hap\d+)$")  # UCSC's names for another version of a region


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
    is_separated = False  # a region may repeat another

    def symbols(self) -> Symbols:
        return fasta.tokenizer()

    def read(self, files: Sequence[epath.Path]) -> Iterator[Piece]:
        named = split_names.for_training(files)
        if self.config.validation:
            self.data.require_unset("task.validation names sequences", "hold_out_every")
            require(
                max(named) == splits.TRAIN, "task.validation cannot apply: the files publish their own splits"
            )
        if has_validation := splits.VALIDATION in named:
            self.data.require_unset("the files publish their own splits", "hold_out_every")
        places, sizes = self._places(files, named), {}

        def splitter(name: str, positions: np.ndarray) -> np.ndarray:
            sizes[name] = int(positions[-1]) + 1
            if places[name] != splits.TRAIN or self.config.validation or has_validation:
                return np.full_like(positions, places[name])
            return self._by_region(positions, test=splits.TEST not in named)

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

    def _places(self, files: Sequence[epath.Path], named: Sequence[int]) -> dict[str, int]:
        """The split of each whole sequence. One that repeats others, as a haplotype does, is in none."""
        places: dict[str, int] = {}

        def sequences() -> Iterator[Iterator[bytes]]:
            for file, split in zip(files, named, strict=True):
                for name, own in itertools.groupby(fasta.read([file]), lambda stretch: stretch.name):
                    places[name] = (
                        splits.NOWHERE if _ALTERNATIVE.search(name) else split or self._by_name(name)
                    )
                    names.append(name)
                    yield (x.letters.tobytes() for x in own if places[x.name] != splits.NOWHERE)

        names: list[str] = []
        summary, sizes = fingerprints.collect(content.scan_bases(sequences()), summary=True)
        # Of equals, the one that is held out counts as the original.
        originals = summary.originals(3 * sizes + np.array([places[name] for name in names]), _REPEAT)
        repeats = [
            name for name, x in zip(names, originals, strict=True) if not x and places[name] != splits.NOWHERE
        ]
        for name in repeats:
            is_asked = name in (*self.config.validation, *self.config.test)
            require(not is_asked, f"{name} cannot be held out: it repeats a longer sequence")
        if repeats:
            log.info(
                "  %d sequences repeat others, and are left out: %.200s", len(repeats), ", ".join(repeats)
            )
        return places | dict.fromkeys(repeats, splits.NOWHERE)

    def _by_name(self, name: str) -> int:
        """A part that is not placed, such as chr22_KI270731v1_random, goes with its chromosome."""
        names = {name, name.partition("_")[0]}
        held = [split for split in ("validation", "test") if names & {*getattr(self.config, split)}]
        return splits.NAMES.index([*held, "train"][0])

    def _by_region(self, positions: np.ndarray, *, test: bool) -> np.ndarray:
        region, gap = self.config.sizes
        numbers, places = np.divmod(positions, region)
        own = splits.turns(numbers, self.data.hold_out_every, test=test)
        return np.where((own > 0) & ((places < gap) | (places >= region - gap)), splits.NOWHERE, own)
