"""The error that reports a mistake in the caller's input, and the wording that its messages share."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The command line prints the message alone and exits with status 2."""


def require(condition: object, message: str) -> None:
    """Raises `UserError(message)` unless `condition` holds."""
    if not condition:
        raise UserError(message)


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, pointing to the nearest one."""
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(known) or 'none'}"
    return UserError(f"unknown {kind} {name!r}; {hint}")


def require_choice(kind: str, name: object, known: Iterable[str]) -> None:
    """Raises `unknown(...)` unless `name` is among `known`."""
    known = list(known)
    if name not in known:
        raise unknown(kind, name, known)
