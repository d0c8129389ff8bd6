"""A stretch of a file, which can be read without the rest."""

from typing import NamedTuple


class Span(NamedTuple):
    """Bytes of a file of `size` bytes. It has the documents that start there, wherever they end."""

    start: int
    stop: int
    size: int
