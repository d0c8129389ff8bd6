"""Local drafts, which are filled out of sight and then renamed. `storage` writes everything through them.

A process that is killed cannot remove its draft. So each draft is locked for as long as its writer lives, and
the next writer in the same folder removes those that nobody holds.
"""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pe_jax.digests import sha256

_PREFIX = ".pe-jax-draft-"
_THIS_HOST = _PREFIX + sha256(socket.gethostname(), 8)
_FOLDER_SUFFIX = ".files"
_DAY = 24 * 60 * 60


def is_draft(path: Path) -> bool:
    return path.name.startswith(_PREFIX)


@contextlib.contextmanager
def file(parent: Path) -> Iterator[BinaryIO]:
    """A new, open file in `parent`. It is removed at the end, unless it has been renamed."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent)
    while True:
        path = parent / f"{_THIS_HOST}-{uuid.uuid4().hex}"
        with path.open("xb") as draft:
            try:
                with contextlib.suppress(OSError):  # a file system without locks
                    fcntl.flock(draft, fcntl.LOCK_EX)
                if path.exists():  # or else another writer removed it before it was locked
                    yield draft
                    return
            finally:
                _remove(path)


@contextlib.contextmanager
def folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`. It is removed at the end, unless it has been renamed."""
    with file(parent) as lock:
        draft = Path(lock.name + _FOLDER_SUFFIX)
        draft.mkdir()
        yield draft


def unpack(draft: Path, names: list[str]) -> None:
    """Moves these files of a draft folder into its parent, in order. If the last is not moved, all are taken back."""
    draft.with_suffix("").write_text(json.dumps(names))
    for name in names:
        (draft / name).rename(draft.parent / name)


def remove_abandoned(parent: Path) -> None:
    """Removes the drafts whose writers have died.

    Some network file systems do not show one host's locks to another, so another host's draft is given a day.
    """
    for path in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), path.open("rb") as draft:
            fcntl.flock(draft, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if path.name.startswith(_THIS_HOST) or time.time() - path.stat().st_mtime > _DAY:
                _remove(path)


def sync(draft: Path) -> None:
    """Puts a draft folder's files on the disk, so that a power cut cannot leave them empty under their final names."""
    for path in filter(Path.is_file, draft.rglob("*")):
        with path.open("rb") as written:
            os.fsync(written.fileno())


def _remove(path: Path) -> None:
    """Removes a draft file, and the draft folder that it locks, if there is one."""
    draft = path.with_suffix(_FOLDER_SUFFIX)
    if draft.exists():
        for name in _half_unpacked(draft):
            (draft.parent / name).unlink(missing_ok=True)
        path.write_bytes(b"")  # with the list gone, it no longer matters which files the draft has
        shutil.rmtree(draft, ignore_errors=True)
    path.unlink(missing_ok=True)


def _half_unpacked(draft: Path) -> list[str]:
    """The files that `unpack` moved before it was stopped."""
    try:
        names = json.loads(draft.with_suffix("").read_bytes())
    except ValueError:  # it had not begun
        return []
    moved = [name for name in names if not (draft / name).exists()]
    return [] if moved == names else [Path(name).name for name in moved]
