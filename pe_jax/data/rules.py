"""The version of the rules by which files become a prepared set.

A run resumes only on the very data that it began with. So when a release reads or splits some corpus differently, the
version is raised, and a stored run prepares its corpus by the version that it was made with.

| Version | What it added |
|---|---|
| 1 | |
| 2 | Published splits, and copies. Data cards are skipped. |
| 3 | More names for splits, a bound on held-out data, one rule for overlap, code pages, and more formats of ids. |
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

from pe_jax.errors import UserError

LATEST = 3
UNRECORDED = 2, 1  # a run or a set that names no version has one of these

_version = contextvars.ContextVar("version", default=LATEST)


class _Hashed(Protocol):
    hash: str


Data = TypeVar("Data", bound=_Hashed)


def version() -> int:
    """The version in force."""
    return _version.get()


@contextlib.contextmanager
def of_version(number: int) -> Iterator[None]:
    token = _version.set(number)
    try:
        yield
    finally:
        _version.reset(token)


def earlier(prepare: Callable[[], Data], stored: Mapping[str, Any] | None) -> Data | None:
    """The data of a run that was made by earlier rules, if those rules still give it.

    Args:
        prepare: Prepares the data by the version in force.
        stored: The `data` entry of the run's manifest, or None for a new run.
    """
    if stored is None or stored.get("rules") == LATEST:
        return None
    for number in [stored["rules"]] if "rules" in stored else UNRECORDED:
        with contextlib.suppress(UserError), of_version(number):
            if (data := prepare()).hash == stored["hash"]:
                return data
    return None
