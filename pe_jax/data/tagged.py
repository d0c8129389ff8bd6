"""Tagged tokens: one integer holds a token and its syntactic tag.

So whatever cuts, packs or masks tokens does the same to their tags. A plain token is one with no tag.
"""

from typing import Any, TypeVar

import numpy as np

_SHIFT = 24

Integers = TypeVar("Integers", bound=Any)


def join(tokens: Integers, tags: Any) -> Integers:
    return plain(tokens) | (tags.astype(np.int32) << _SHIFT)


def plain(tokens: Integers) -> Integers:
    return tokens.astype(np.int32) & (2**_SHIFT - 1)


def tags(tokens: Integers) -> Integers:
    return tokens.astype(np.int32) >> _SHIFT


class Column:
    """A column of tokens and one of tags, which are joined as they are sliced."""

    def __init__(self, tokens: np.ndarray, tags: np.ndarray) -> None:
        self._tokens, self._tags = tokens, tags

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, part: slice) -> np.ndarray:
        return join(np.asarray(self._tokens[part]), np.asarray(self._tags[part]))
