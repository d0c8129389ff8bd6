"""SHA-256 digests in hexadecimal. Runs, results and prepared data store them, so no value here may ever change."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np


def sha256(content: str | bytes, digits: int = 64) -> str:
    """The first `digits` of the digest of some bytes, or of a text in UTF-8."""
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:digits]


def sha256_of_file(path: Path, digits: int = 64) -> str:
    """As `sha256`, for a file that need not fit in memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:digits]


def sha256_of_examples(*parts: Any) -> str:
    """Identifies what an evaluation scored: JSON values, among which may be arrays of integers."""

    def summarize(array: Any) -> list:
        return [np.shape(array), sha256(np.ascontiguousarray(array, "<i4").tobytes())]

    return sha256(json.dumps(parts, default=summarize), 16)
