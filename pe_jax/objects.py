"""Python objects in a config: an encoding, a task or an optimiser. Each stands there as NAME@FINGERPRINT.

A fingerprint covers an object's values, and the bytecode of the user's classes and functions with the globals
that they read. So it is the same in every process, and changes when a notebook's cell is edited. What an
installed package defines counts by its name alone.
"""

import dataclasses
import dis
import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

import jax
import numpy as np

from pe_jax import user_modules
from pe_jax.errors import require

NAME = re.compile(r"(?<![^\s,+*])\w+@[0-9a-f]{12}(?:\([^()]*\))?(?![^\s,+])")

_OF_A_DATACLASS = ("__init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__")
_named: dict[str, Any] = {}


def name(item: Any, label: str | None = None) -> str:
    """Returns the text for an object, by which `find` gives it back in this process."""
    fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) and not isinstance(item, type) else ()
    options = ", ".join(
        f"{field.name}={value}"
        for field in fields
        if isinstance(value := getattr(item, field.name), int | float | str)
        and value != field.default
        and re.fullmatch(r"[\w.+-]{1,24}", str(value))
    )
    kind = item if isinstance(item, type) else type(item)
    text = f"{label or kind.__name__}@{fingerprint(item)}" + f"({options})" * bool(options)
    for old in [old for old, other in _named.items() if type(other) is type(item) and not _is_current(old)]:
        del _named[old]
        jax.clear_caches()  # which hold what an equal object computed before a global was edited
    _named[text] = item
    return text


def find(text: str) -> Any:
    require(text in _named, f"{text} stands for a Python object: pass that to pe.train or pe.runs.load")
    return _named[text]


def require_current(text: str) -> None:
    find(text)
    require(_is_current(text), f"{text} has been edited since it was given, or a global that it reads has")


def fingerprint(item: Any) -> str:
    return _digest(item, {})[:12]


def imports(item: Any) -> Iterator[str]:
    """The modules that the user's functions in an object import as they run. Its fingerprint cannot see into those."""
    seen, waiting = {}, [item]
    while waiting:
        part = waiting.pop()
        if id(part) in seen or isinstance(part, str | bytes | int | float | complex | np.ndarray | None):
            continue
        seen[id(part)] = part  # which keeps its id from being used again
        if inspect.isfunction(part) and not _is_package(
            sys.modules.get(part.__globals__.get("__name__", ""))
        ):
            yield from user_modules.imported_by(part.__code__, part.__globals__.get("__package__"))
        waiting += _parts(part)


def _is_current(text: str) -> bool:
    return f"@{fingerprint(_named[text])}" in text


def _digest(item: Any, enclosing: dict[int, int]) -> str:
    """`enclosing` has the depth of each object that this one is part of, so that a cycle ends."""
    if id(item) in enclosing:
        return f"cycle {enclosing[id(item)]}"
    digest, inner = hashlib.sha256(), enclosing | {id(item): len(enclosing)}
    if isinstance(item, str | bytes | int | float | complex | None):
        digest.update(repr(item).encode())
    elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
        digest.update(f"{item.dtype}{item.shape}".encode())
        digest.update(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
    else:
        parts = [_digest(part, inner) for part in _parts(item)]
        digest.update(repr(sorted(parts) if isinstance(item, Set) else parts).encode())
    return digest.hexdigest()


def _parts(item: Any) -> Iterator[Any]:
    """All that an object's behaviour depends on."""
    if isinstance(item, jax.Array):
        is_key = jax.dtypes.issubdtype(item.dtype, jax.dtypes.prng_key)
        yield np.asarray(jax.random.key_data(item) if is_key else item)
    elif type(item) in (tuple, list, set, frozenset):
        yield from item
    elif type(item) in (dict, types.MappingProxyType):
        yield from item.items()
    elif isinstance(item, types.ModuleType):
        yield item.__name__
    elif isinstance(item, types.CodeType):
        yield from (item.co_code, item.co_consts, item.co_names, item.co_varnames, item.co_exceptiontable)
    elif isinstance(item, functools.partial):
        yield from (item.func, item.args, item.keywords)
    elif _is_installed(item):
        yield item.__module__, item.__qualname__
    elif isinstance(item, type):
        yield from (item.__name__, item.__bases__, _members(item))
    elif isinstance(item, types.FunctionType):
        yield from _of_function(item)
    elif isinstance(item, types.MethodType):
        yield from (item.__func__, item.__self__)
    elif isinstance(item, property | functools.cached_property):
        yield item.fget if isinstance(item, property) else item.func
    elif inspect.getattr_static(item, "__wrapped__", None) is not None:  # such as jit, custom_vjp and cache
        yield from (type(item), item.__wrapped__)
        yield [each for each in getattr(item, "__dict__", {}).values() if inspect.isfunction(each)]
    else:
        yield from (type(item), _state(item))


def _is_installed(item: Any) -> bool:
    """Whether it is a class or a function that a package defines once and for all."""
    module, qualified = getattr(item, "__module__", None), getattr(item, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(qualified, str)) or inspect.ismethod(item):
        return False
    module = item.__globals__.get("__name__", "") if inspect.isfunction(item) else module  # despite `wraps`
    return "<locals>" not in qualified and _is_package(sys.modules.get(module))


def _is_package(module: Any) -> bool:
    return user_modules.is_installed(
        getattr(module, "__name__", "__main__"), getattr(module, "__file__", None)
    )


def _members(cls: type) -> Mapping[str, Any]:
    generated = _OF_A_DATACLASS if "__dataclass_fields__" in vars(cls) else ()
    return {
        key: value
        for key, value in sorted(vars(cls).items())
        if not key.startswith(("__", "_abc_")) or (inspect.isfunction(value) and key not in generated)
    }


def _of_function(function: types.FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    yield [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    if _is_package(sys.modules.get(function.__globals__.get("__name__", ""))):
        yield function.__code__.co_qualname
        return
    yield function.__code__
    scopes = [(function.__globals__, _names(function.__code__, "LOAD_GLOBAL", "LOAD_NAME"))]
    attributes = _names(function.__code__, "LOAD_ATTR", "LOAD_METHOD")
    for scope, names in scopes:  # which grows by each module of the user's own that it reads
        yield (read := {key: scope[key] for key in sorted(names) if key in scope and key != "__name__"})
        for each in read.values():
            if (
                inspect.ismodule(each)
                and not _is_package(each)
                and all(x is not vars(each) for x, _ in scopes)
            ):
                scopes.append((vars(each), attributes))


def _names(code: types.CodeType, *operations: str) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname in operations}
    return own.union(*(_names(each, *operations) for each in code.co_consts if inspect.iscode(each)))


def _state(item: Any) -> Any:
    """What `copy` would copy, less the caches of a dataclass."""
    if dataclasses.is_dataclass(item):
        members = inspect.getmembers_static(type(item))
        cached = {key for key, member in members if isinstance(member, functools.cached_property)}
        own = {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
        return own | {key: x for key, x in getattr(item, "__dict__", {}).items() if key not in cached}
    try:
        state = item.__reduce_ex__(4)
    except TypeError:  # such as a lock or an open file
        return getattr(item, "__dict__", None)
    return state if isinstance(state, str) else [list(x) if isinstance(x, Iterator) else x for x in state]
