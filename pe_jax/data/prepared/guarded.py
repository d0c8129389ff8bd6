"""Reads a user's file of ids in place, and never gives other ids than those that it first had.

The file is not ours, so it may be written again while a run reads it. A memory map would then give the new ids, or kill
the process with SIGBUS. Times and sizes do not show every change, least of all on a network disk, so each block that is
read is compared with its checksum.
"""

import hashlib
import os
import weakref
import zlib
from pathlib import Path

import numpy as np

from pe_jax.errors import RunError

BLOCK = 1 << 13  # bytes


class File:
    """Stands for an array of `count` ids that follow `header` bytes. It takes slices without a step.

    Attributes:
        checksums: The CRC-32 of each block. `digest` finds them, or they are set from an earlier call's.
    """

    def __init__(self, path: Path, dtype: np.dtype, count: int, header: int) -> None:
        self.path, self.dtype, self._count, self._header = path, dtype, count, header
        self.checksums = np.empty(0, "<u4")
        self._descriptor = os.open(path, os.O_RDONLY)  # which outlives a file that is deleted or replaced
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(self._count)
        if stop <= start:
            return np.empty(0, self.dtype)
        first, skipped = divmod(self._header + start * self.dtype.itemsize, BLOCK)
        blocks = -(-(skipped + (stop - start) * self.dtype.itemsize) // BLOCK)
        content = self._read(first, blocks)
        if checksums_of(content) != self.checksums[first : first + blocks].tolist():
            raise RunError(
                f"{self.path} has changed while it was being read. Checkpoints are kept: put the file back as it "
                "was, and run again to resume"
            )
        return np.frombuffer(content, self.dtype, stop - start, skipped)

    @property
    def blocks(self) -> int:
        return -(-(self._header + self._count * self.dtype.itemsize) // BLOCK)

    def digest(self) -> str:
        """The file's SHA-256. The checksums are set from the very bytes that gave it."""
        digest, checksums = hashlib.sha256(), [np.empty(0, "<u4")]
        for first in range(0, self.blocks, 1024):
            digest.update(content := self._read(first, 1024))
            checksums.append(np.array(checksums_of(content), "<u4"))
        self.checksums = np.concatenate(checksums)
        return digest.hexdigest()

    def _read(self, first: int, blocks: int) -> bytes:
        most = 1 << 17  # blocks; one call reads less than 2 GiB
        return b"".join(
            os.pread(self._descriptor, min(most, first + blocks - start) * BLOCK, start * BLOCK)
            for start in range(first, first + blocks, most)
        )


def checksums_of(content: bytes | memoryview) -> list[int]:
    view = memoryview(content)
    return [zlib.crc32(view[start : start + BLOCK]) for start in range(0, len(content), BLOCK)]
