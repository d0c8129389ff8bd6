"""Encodings as text, for configs and the command line.

For example `rope(base=5e5)`, `rope(scaling=linear(factor=4))`, `t5+rope` and `my_pe.py:Damped`.
"""

import ast
import contextlib
import dataclasses
import functools
import re
import sys
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pe_jax import objects, user_modules, values
from pe_jax.digests import sha256
from pe_jax.encodings import AXIAL_ENCODINGS, BLOCK_ENCODINGS, ENCODINGS, EXTENSIONS
from pe_jax.encodings.base import Encoding
from pe_jax.encodings.compose import Compose
from pe_jax.encodings.scalings import SCALINGS, Scaling
from pe_jax.errors import UserError, require, require_choice, unknown

_PART = re.compile(r"(?:(?P<file>.+\.py):)?(?P<name>[\w@-]+)\s*(?:\((?P<options>.*)\))?", re.DOTALL)

_imported: dict[Path, bytes] = {}


def parse(text: str) -> Encoding:
    """The encoding that `text` describes. If it names a Python file, that file is imported.

    >>> parse("PoPE(base=5e5, phase_init=uniform)")
    PoPE(base=500000.0, phase_init='uniform', magnitude='softplus', phase=True)
    """
    parts = [_build(part) for part in _parts(text)]
    return parts[0] if len(parts) == 1 else Compose(*parts)


def scaling(text: str, **defaults: Any) -> Scaling | None:
    """The scaling of RoPE that `text` describes, or None for "none". It takes those `defaults` that it can.

    >>> scaling("linear(factor=4)").factor
    4.0
    """
    return _named(text, SCALINGS, defaults)


def adaptation(text: str, train_length: int) -> Scaling | Encoding | None:
    """What can be applied to a model after training: a scaling of RoPE, an extension, or a factor on the logits.

    >>> adaptation("swan", 128)
    SwanScale(base=128.0)
    """
    factors = {name: ENCODINGS[name] for name in ("scale", "swan", "llama4", "drope")}
    defaults = {"original_length": train_length, "base": train_length}
    if extension := EXTENSIONS.get(text.partition("(")[0].strip().lower()):
        require(
            "of" not in _options(*_parts(text)[:1]), f"{text} wraps the model's own encoding: leave out `of`"
        )
        defaults = extension.suited(train_length)
    return _named(text, SCALINGS | EXTENSIONS | factors, defaults)


def unparse(item: Encoding | Scaling) -> str:
    """The text of a built-in encoding or scaling, without the options that have their defaults.

    >>> unparse(parse("T5 + RoPE(base=10000, scaling=NTK(factor=2))"))
    't5+rope(scaling=ntk(factor=2.0))'
    """
    if isinstance(item, Compose):
        return "+".join(map(unparse, item.parts))
    name = next(
        name
        for name, cls in (ENCODINGS | AXIAL_ENCODINGS | EXTENSIONS | SCALINGS).items()
        if cls is type(item)
    )
    options = ", ".join(
        f"{field.name}={unparse(value) if isinstance(value, Scaling | Encoding) else value}"
        for field in dataclasses.fields(item)
        if (value := getattr(item, field.name)) != field.default
    )
    return f"{name}({options})" if options else name


def text_of(encoding: Encoding) -> str:
    """Text that `parse` reads back. For a user's own object it is a name, which holds in this process alone.

    >>> text_of(parse("PoPE(base=5e5)"))
    'pope(base=500000.0)'
    """
    if type(encoding) is Compose:
        return "+".join(map(text_of, encoding.parts))
    with contextlib.suppress(StopIteration, RuntimeError, UserError):  # from what is not built in
        if parse(text := unparse(encoding)) == encoding:
            return canonical(text)
    return objects.name(encoding)


def files(text: str) -> list[str]:
    """The Python files that `parse(text)` would import."""
    return [str(_file(part)) for part in _parts(text) if part["file"]]


def source(file: str | Path) -> bytes:
    """The code that this process imported from `file`, or else what the file holds now."""
    if (path := Path(file).resolve()) in _imported:
        return _imported[path]
    require(path.is_file(), f"the encoding's file {path} does not exist")
    return path.read_bytes()


def escaped(file: str | Path) -> str:
    """A path as it stands in an encoding's text, where some characters have a meaning."""
    return re.sub(r"[+,()\[\]]", lambda found: f"%{ord(found[0]):X}", str(file))


def canonical(text: str) -> str:
    """`text` with lower-case built-in names and absolute paths, so that it means the same from anywhere."""

    def one(part: re.Match) -> str:
        if objects.NAME.fullmatch(part[0]):
            return part[0]
        name = f"{escaped(_file(part))}:{part['name']}" if part["file"] else part["name"].lower()
        options = ", ".join(f"{key}={value}" for key, value in _options(part).items())
        return f"{name}({options})" if options else name

    return "+".join(map(one, _parts(text)))


def _named(text: str, known: Mapping[str, type], defaults: Mapping[str, Any]) -> Any:
    part = _PART.fullmatch(text.strip())
    if part is None or part["file"]:
        raise UserError(f"cannot read the scaling {text!r}; write name or name(option=value)")
    if part[0].lower() in ("none", "null"):
        return None
    require_choice("scaling", name := part["name"].lower(), known)
    fields = {field.name for field in dataclasses.fields(known[name])}
    options = {key: value for key, value in defaults.items() if key in fields}
    options |= {key: _literal(value) for key, value in _options(part).items()}
    return values.build(known[name], options, f"{name}.")


def _parts(text: str) -> list[re.Match]:
    matches = [_PART.fullmatch(part) for part in values.split(text, "+")]
    require(
        all(matches), f"cannot read the encoding {text!r}; write name, name(option=value) or file.py:Class"
    )
    return [match for match in matches if match]


def _file(part: re.Match) -> Path:
    name = re.sub("%(2B|2C|28|29|5B|5D)", lambda found: chr(int(found[1], 16)), part["file"])
    return Path(name).expanduser().resolve()


def _options(part: re.Match) -> dict[str, str]:
    pairs = [option.partition("=") for option in values.split(part["options"] or "") if option]
    require(all(equals for _, equals, _ in pairs), f"write the options of {part[0]!r} as name=value")
    options = {key.strip(): value.strip() for key, _, value in pairs}
    require(len(options) == len(pairs), f"{part[0]!r} has an option twice")
    return options


def _build(part: re.Match) -> Encoding:
    if objects.NAME.fullmatch(part[0]):
        return objects.find(part[0])
    name = part["name"]
    if part["file"]:
        members = vars(import_file(_file(part))).items()
        known = {key: cls for key, cls in members if isinstance(cls, type) and issubclass(cls, Encoding)}
    else:
        name, known = name.lower(), ENCODINGS | AXIAL_ENCODINGS | EXTENSIONS | BLOCK_ENCODINGS
    if name not in known:
        raise unknown("encoding", name, known)
    cls = known[name]
    require(
        vars(cls).get("__annotations__", {}).keys() <= {field.name for field in dataclasses.fields(cls)}
        or "__dataclass_fields__" in vars(cls),
        f"{name} has options, so it needs the decorator @dataclasses.dataclass(frozen=True)",
    )
    nested: dict[Any, Callable[[str], Any]] = {Scaling | None: scaling, Encoding: _built_in}
    kinds = typing.get_type_hints(cls)
    options = {key: nested.get(kinds.get(key), _literal)(value) for key, value in _options(part).items()}
    return values.build(cls, options, f"{name}.")


def _built_in(text: str) -> Encoding:
    """An encoding that is another's option. `files` does not look there, so it cannot name one."""
    require(not files(text), f"an encoding's option cannot come from a file, as {text} does")
    return parse(text)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


@functools.cache
def import_file(path: Path) -> ModuleType:
    """Runs the very bytes that `source` will give, which a cached .pyc need not match."""
    name = f"{path.stem}_{sha256(bytes(path), 8)}"
    code = source(path)
    module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up
    module.__file__ = str(path)
    exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    _imported[path] = code
    user_modules.find(user_modules.of_source(code))  # which remembers the source of each, as it has just run
    return module
