"""Paths that may be in a bucket, and writes that leave a file or a folder either whole or untouched."""

import concurrent.futures
import contextlib
import contextvars
import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from etils import epath

from pe_jax import drafts
from pe_jax.errors import UserError, require

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UPLOAD_BYTES = 1 << 24
_REQUESTS = 64  # that a bucket is sent at once

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def path(name: str | os.PathLike) -> epath.Path:
    """A local path, with `~` expanded, or a URL such as `gs://bucket/folder`."""
    text = os.fspath(name)
    if scheme := re.match(r"(gs|s3|az|hf)://", text):
        _prepare_client(scheme[1])
    else:
        is_url = "://" in text or text.startswith("gs:/")
        require(not is_url, f"{text} is neither a local path nor in a bucket, as gs://BUCKET/FOLDER is")
    return epath.Path(name).expanduser()


def _prepare_client(scheme: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise UserError(f"cannot open {scheme}:// paths: {error}") from None
    # A remembered listing would lack what other hosts, and TensorStore in this process, have written since.
    fsspec.config.conf.setdefault(scheme, {})["use_listings_cache"] = False
    if scheme == "s3":  # whose client would open only ten connections
        fsspec.config.conf[scheme].setdefault("config_kwargs", {}).setdefault(
            "max_pool_connections", _REQUESTS
        )


def is_local(location: str | os.PathLike) -> bool:
    return "://" not in os.fspath(location)


def absolute(name: str | None) -> str | None:
    """The name as it can be found from any working directory."""
    return name if name is None or not is_local(name) else str(Path(name).expanduser().absolute())


def resolved(location: epath.Path) -> epath.Path:
    """A local path without links. A URL stays as it is: its own `resolve` would make a local path of it."""
    return epath.Path(Path(location).resolve()) if is_local(location) else location


def children(folder: epath.Path) -> list[epath.Path]:
    """What a folder holds, in order, or nothing if it is missing. In a bucket its own marker is left out."""
    listed = set(folder.iterdir()) if folder.is_dir() else set()
    return sorted(each for each in listed if each != folder and (each.name != folder.name or each.exists()))


def names(folder: epath.Path) -> set[str]:
    """The names in a folder, or none if it is missing. It is far quicker than `children`."""
    try:
        if is_local(folder):
            return set(os.listdir(folder))  # noqa: PTH208
        client, prefix = fsspec.core.url_to_fs(os.fspath(folder))
        listed = {name.rstrip("/") for name in client.ls(prefix, detail=False)} - {
            prefix
        }  # less its own marker
        return {name.rpartition("/")[2] for name in listed}
    except FileNotFoundError:
        return set()


def stamp(file: epath.Path) -> tuple:
    """What changes when a file does, even if it keeps its size and is given back its old time."""
    if not is_local(file):
        client, name = fsspec.core.url_to_fs(str(file))
        return str(file), client.ukey(name)
    status = Path(file).stat()
    return str(resolved(file)), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read(file: str | os.PathLike, start: int = 0, stop: int | None = None) -> bytes:
    """A file's bytes, or a range of them, which a bucket is asked for in one request."""
    if is_local(file):
        with open(file, "rb") as reader:  # noqa: PTH123
            reader.seek(start)
            return reader.read(-1 if stop is None else stop - start)
    client, name = fsspec.core.url_to_fs(os.fspath(file))
    try:
        return client.cat_file(name, start=start or None, end=stop)
    except FileNotFoundError:
        raise
    except Exception as error:  # each bucket's client has errors of its own
        raise OSError(f"cannot read {file}: {error}") from error


def at_once(
    function: Callable[[Item], Answer], items: Sequence[Item], location: os.PathLike | None = None
) -> list[Answer]:
    """The function of each item, in threads if they wait for a bucket: the items are paths, or are in `location`."""
    places: Sequence[Any] = items if location is None else [location]
    if len(items) < 2 or all(map(is_local, places)):
        return list(map(function, items))
    context = contextvars.copy_context()
    with concurrent.futures.ThreadPoolExecutor(_REQUESTS) as threads:
        return list(threads.map(lambda item: context.copy().run(function, item), items))


def move(folder: epath.Path, target: epath.Path) -> None:
    """Moves a folder. A bucket cannot rename, so there each object is copied before any is removed."""
    if is_local(folder):
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(target)
        return
    client, source = fsspec.core.url_to_fs(os.fspath(folder))
    for name in client.find(source):
        if not name.endswith("/"):
            client.cp_file(name, f"{target}{name.removeprefix(source)}")
    folder.rmtree()


def cache() -> Path:
    """The local folder for what can be made again: `$PE_JAX_CACHE`, or else `~/.cache/pe_jax`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "pe_jax"
    return Path(os.environ.get("PE_JAX_CACHE") or default).expanduser()


def write(target: epath.Path, content: str | bytes) -> None:
    """Replaces a file in one step."""
    content = content.encode() if isinstance(content, str) else content
    with writing(target):
        if not is_local(target):  # an upload is one step already, and `mkdir` would create a misspelt bucket
            target.write_bytes(content)
            return
        with drafts.file(Path(target).parent) as draft:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
            Path(draft.name).replace(target)


@contextlib.contextmanager
def new_file(target: epath.Path) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that appends bytes to a local draft, which then replaces `target` in one step."""
    home = Path(target).parent if is_local(target) else cache()
    with contextlib.ExitStack() as stack:
        with writing(home):
            draft = stack.enter_context(drafts.file(home))

        def append(content: bytes) -> None:
            with writing(home), open(draft.fileno(), "ab", closefd=False) as file:
                file.write(content)

        yield append
        with writing(target):
            _put(Path(draft.name), target)


def write_files(folder: epath.Path, files: Mapping[str, bytes]) -> None:
    """Replaces several files of a folder, in order. On a disk none is replaced until there is room for all."""
    if not is_local(folder):
        for name, content in files.items():
            write(folder / name, content)
        return
    with writing(folder), drafts.folder(Path(folder)) as draft:
        for name, content in files.items():
            (draft / name).write_bytes(content)
        drafts.sync(draft)
        for name in files:
            (draft / name).replace(folder / name)


@contextlib.contextmanager
def new_folder(folder: epath.Path, *, last: str, adding: bool = False) -> Iterator[Path]:
    """Gives a local folder to fill with files, which then become `folder`, whole or not at all.

    After an error nothing is left. What a killed process leaves is removed by the next try.

    Args:
        folder: On a disk it must be missing or empty, or else `FileExistsError` is raised at the end. That also
            happens if another process fills it first. In a bucket, files of the same names are replaced.
        last: The file by which readers know that the folder is whole. In a bucket, or in a folder that exists
            already, the files arrive one at a time, and this one arrives last.
        adding: Whether the folder has other files, which stay. Files of the same names are then replaced.

    Example:
        with storage.new_folder(storage.path("out"), last="config.json") as draft:
            (draft / "weights.bin").write_bytes(weights)
            (draft / "config.json").write_text(config)
    """
    with contextlib.ExitStack() as stack:
        home = _home_of_draft(folder)
        written = folder if is_local(folder) else home
        with writing(written):
            draft = stack.enter_context(drafts.folder(home))
        try:
            yield draft
        except OSError as error:
            if error.errno not in _NO_ROOM:  # the caller may be reading, too
                raise
            raise _unwritten(written, error) from error
        names = sorted((file.name for file in draft.iterdir()), key=lambda name: name == last)
        with writing(folder):
            if is_local(folder) and not adding:
                _publish(draft, names, Path(folder).resolve())
            else:
                for name in names:
                    _put(draft / name, folder / name)


def contents(folder: epath.Path) -> list[str]:
    """The names in a local folder, or none if it is missing. What a killed writer left there is removed first."""
    drafts.remove_abandoned(Path(folder))
    return [child.name for child in children(folder) if not drafts.is_draft(Path(child))]


@contextlib.contextmanager
def writing(target: os.PathLike) -> Iterator[None]:
    """Turns a failure into an `OSError` that names the target and the cause."""
    try:
        yield
    except Exception as error:
        if is_local(target) and not isinstance(error, OSError):  # each bucket's client has errors of its own
            raise
        raise _unwritten(target, error) from error


def _unwritten(target: os.PathLike, error: Exception) -> OSError:
    number = getattr(error, "errno", None)
    cause = os.strerror(number) if number and is_local(target) else str(error)
    advice = ". Make room, and try again" if number in _NO_ROOM else ""
    kind = FileExistsError if number in (errno.EEXIST, errno.ENOTEMPTY) else OSError
    explained = kind(f"cannot write {target}: {cause}{advice}")
    explained.errno = number
    return explained


def _home_of_draft(folder: epath.Path) -> Path:
    """A folder that exists is filled from inside, since it may be a mount point or someone's working directory."""
    if not is_local(folder):
        return cache()
    local = Path(folder).resolve()
    return local if local.is_dir() else local.parent


def _publish(draft: Path, names: list[str], folder: Path) -> None:
    drafts.sync(draft)
    if draft.parent != folder:
        draft.rename(folder)
    elif contents(epath.Path(folder)):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
    else:
        drafts.unpack(draft, names)


def _put(draft: Path, target: epath.Path) -> None:
    """Makes a local file the target, in one step."""
    with draft.open("rb") as reader:
        if is_local(target):
            os.fsync(reader.fileno())
            draft.replace(target)
        else:
            with target.open("wb") as writer:
                shutil.copyfileobj(reader, writer, _UPLOAD_BYTES)


def write_json(target: epath.Path, content: Any) -> None:
    write(target, json.dumps(content, indent=1) + "\n")


def read_manifest(source: epath.Path, newest_format: int, *needed: str) -> dict[str, Any]:
    """Reads the JSON file that describes something stored, and refuses a format from the future."""
    try:
        manifest = json.loads(source.read_bytes())
        version = int(manifest["format"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{source} is damaged: {error!r}") from None
    require(
        version <= newest_format,
        f"{source} has format {version}, and this pe_jax reads up to {newest_format}: upgrade pe_jax",
    )
    for key in needed:
        require(key in manifest, f"{source} is damaged: it has no {key!r}")
    return manifest
