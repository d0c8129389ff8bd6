"""The modules of the user's own that their encoding or task imports, directly or through each other.

They are found from the `import` statements in the code, so one inside a function counts before it has run.
What is installed in site-packages is not the user's own.
"""

import contextlib
import dis
import importlib.machinery
import importlib.util
import inspect
import site
import sys
import sysconfig
import time
import types
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_STARTED = time.time()
_first_seen: weakref.WeakKeyDictionary[types.ModuleType, bytes | None] = weakref.WeakKeyDictionary()


class Module(NamedTuple):
    """One of the user's modules. `source` is the code that this process runs, or None if that is not known."""

    path: Path
    source: bytes | None

    def is_current(self) -> bool:
        return self.path.is_file() and self.source == self.path.read_bytes()


def is_installed(name: str, file: str | None) -> bool:
    """Whether the module of this name and file belongs to Python, to pe_jax or to an installed package."""
    top = name.partition(".")[0]
    if top == "pe_jax" or top in sys.builtin_module_names:
        return True
    return top != "__main__" and any(map(Path(file or "/").is_relative_to, _INSTALLED))


def imported_by(code: types.CodeType, package: str | None = None) -> Iterator[str]:
    """The full name of all that the code may import. A name after `from X import` need not be a module's."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for level, members, statement in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if statement.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):  # a relative import outside a package, which cannot run
                name = importlib.util.resolve_name("." * level.argval + statement.argval, package)
                yield name
                yield from (f"{name}.{member}" for member in members.argval or ())
    for inner in filter(inspect.iscode, code.co_consts):
        yield from imported_by(inner, package)


def of_source(source: bytes, package: str | None = None) -> list[str]:
    """As `imported_by`, for a file's content."""
    try:
        return list(imported_by(compile(source, "<source>", "exec", dont_inherit=True), package))
    except (SyntaxError, ValueError):  # it cannot be imported, and so imports nothing
        return []


def find(names: Iterable[str]) -> dict[str, Module]:
    """The user's modules among `names`, and all that those import, by their place under a folder on `sys.path`.

    Nothing is run.
    """
    modules, seen, waiting = {}, set(), list(names)
    while waiting:
        if (name := waiting.pop()) in seen or not name:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])  # its package runs first
        spec = _spec(name)
        if spec is None or not _is_users(spec):
            continue
        path = Path(spec.origin or "")
        is_package = spec.submodule_search_locations is not None
        place = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
        modules[place] = Module(path, _source(name, path))
        waiting += of_source(modules[place].source or b"", spec.parent)
    return dict(sorted(modules.items()))


def _spec(name: str) -> importlib.machinery.ModuleSpec | None:
    """As `importlib.util.find_spec`, which would import the packages above a module."""
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
        return spec if spec is not None and spec.name == name else None
    package, _, last = name.rpartition(".")
    if not package:
        return importlib.util.find_spec(name)
    folders = getattr(_spec(package), "submodule_search_locations", None)
    spec = importlib.machinery.PathFinder.find_spec(last, list(folders)) if folders else None
    if spec is not None:
        spec.name = name
    return spec


def _is_users(spec: importlib.machinery.ModuleSpec) -> bool:
    path = Path(spec.origin or "")
    is_in_environment = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return path.suffix == ".py" and not (is_in_environment or is_installed(spec.name, spec.origin))


def _source(name: str, path: Path) -> bytes | None:
    """A module that has been imported keeps the source that it had when it was first seen here."""
    module = sys.modules.get(name)
    if module is not None and module in _first_seen:
        return _first_seen[module]
    source = path.read_bytes() if path.is_file() else None
    if module is not None:
        source = _first_seen[module] = None if source is None or _was_edited_since_import(path) else source
    return source


def _was_edited_since_import(path: Path) -> bool:
    """An import leaves a .pyc that is newer than its source. So if the source is newer, it was edited afterwards."""
    compiled = Path(importlib.util.cache_from_source(str(path)))
    if sys.dont_write_bytecode or not compiled.exists():
        return False
    return max(compiled.stat().st_mtime, _STARTED) < path.stat().st_mtime <= time.time()
