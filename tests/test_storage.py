"""Writers that are killed at each step, run out of room, or race each other."""

import inspect
import os
import subprocess
import sys

import pytest

from pe_jax import drafts, storage
from tests.processes import ROOT, no_room

FILES = {"a": b"1" * 10, "config": b"2" * 10, "z": b"3" * 5000}


def fill(folder):
    with storage.new_folder(storage.path(folder), last="config") as draft:
        for name, content in FILES.items():
            (draft / name).write_bytes(content)


def tree(folder):
    return {str(x.relative_to(folder)): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


# Writes in a process of its own for each folder, and kills the nth at its nth call on the file system.
KILLED = """
import itertools, os, sys
from pathlib import Path
from pe_jax import storage

root, kind = Path(sys.argv[1]), sys.argv[2]
for number in itertools.count():
    target = root / str(number) / "out"
    (target.parent if kind == "new" else target).mkdir(parents=True)
    if os.fork() == 0:
        calls = itertools.count()
        def kill(event, arguments):
            if event.startswith(("open", "os.", "fcntl.")) and next(calls) == number:
                os.kill(os.getpid(), 9)
        sys.addaudithook(kill)
        if kind == "files":
            storage.write_files(storage.path(target), FILES)
        elif kind == "file":
            storage.write(storage.path(target) / "a", FILES["a"])
        else:
            fill(target)
        os._exit(0)
    if os.wait()[1] != 9:
        break
"""


@pytest.mark.parametrize("kind", ["new", "empty", "files", "file"])
def test_a_retry_works_after_a_kill_at_any_step_and_leaves_no_draft(tmp_path, kind):
    subprocess.run(
        [sys.executable, "-c", f"FILES = {FILES}\n{inspect.getsource(fill)}{KILLED}", tmp_path, kind],
        check=True,
        cwd=ROOT,
    )
    attempts = list(tmp_path.iterdir())
    assert any(drafts.is_draft(path) for path in tmp_path.rglob("*"))
    for attempt in attempts:
        target = attempt / "out"
        if kind in ("file", "files"):
            storage.write_files(storage.path(target), FILES)
        elif (target / "config").exists():  # it was finished, and the next writer nearby clears up
            drafts.remove_abandoned(attempt)
            assert storage.contents(storage.path(target)) == list(FILES)
        else:
            assert storage.contents(storage.path(target)) == []
            fill(target)
        assert tree(attempt) == {"out": False} | {f"out/{name}": x for name, x in FILES.items()}


@pytest.mark.parametrize("exists", [False, True])
def test_a_full_disk_gives_one_message_and_leaves_nothing(tmp_path, exists):
    target = tmp_path / "out"
    if exists:
        target.mkdir()
    before = tree(tmp_path)
    with no_room(100), pytest.raises(OSError, match=f"^cannot write {target}: File too large. Make room"):
        fill(target)
    assert tree(tmp_path) == before
    fill(target)
    assert tree(target) == FILES


def test_a_full_disk_replaces_none_of_several_files(tmp_path):
    old = dict.fromkeys(FILES, b"old")
    storage.write_files(storage.path(tmp_path), old)
    with no_room(100), pytest.raises(OSError, match=f"^cannot write {tmp_path}: "):
        storage.write_files(storage.path(tmp_path), FILES)
    with no_room(100), pytest.raises(OSError, match=f"^cannot write {tmp_path}/z: "):
        storage.write(storage.path(tmp_path) / "z", FILES["z"])
    assert tree(tmp_path) == old


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_writers_the_first_to_finish_wins(tmp_path, exists):
    target = tmp_path / "out"
    if exists:
        target.mkdir()
    with pytest.raises(FileExistsError), storage.new_folder(storage.path(target), last="config") as slower:
        (slower / "config").write_text("late")
        fill(target)
        assert (slower / "config").exists()
    assert tree(target) == FILES
    assert os.listdir(tmp_path) == ["out"]  # noqa: PTH208


def test_an_error_in_reading_is_not_blamed_on_the_folder(tmp_path):
    with pytest.raises(FileNotFoundError), storage.new_folder(storage.path(tmp_path / "out"), last="a"):
        (tmp_path / "missing").read_bytes()
    assert tree(tmp_path) == {}


def test_another_hosts_draft_is_given_a_day(tmp_path):
    young, old = (tmp_path / f".pe-jax-draft-otherhost-{n}" for n in range(2))
    young.touch()
    old.touch()
    os.utime(old, (0, 0))
    drafts.remove_abandoned(tmp_path)
    assert list(tmp_path.iterdir()) == [young]
