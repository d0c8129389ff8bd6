"""How a command or an evaluation declares an option: as a field of its class, annotated with the option's type.

Nothing here imports JAX, so that `--help` answers at once.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, dataclass_transform, get_type_hints

from pe_jax import values
from pe_jax.errors import require, require_choice

REQUIRED: Any = dataclasses.MISSING
LONGEST = 2**22  # any sequence, in tokens
MOST_TOKENS = 2**27  # in all the sequences that an evaluation makes up or copies, and so holds in memory


class Option(NamedTuple):
    """One option, as its field declares it.

    Attributes:
        meaning: For `--help`.
        bounds: The least and the most that a number, or each number of a list, may be.
        choices: What a word, or each word of a list, may be. Case does not matter.
        is_path: Whether it names files. A result records it as an absolute path.
        picks_models: Whether it says which models to measure, or where, and not what is measured.
        is_positional: Whether the command line takes it without a flag.
        nargs: How many words it takes there, as argparse counts them.
        is_repeated: Whether its flag may be given many times, to make a list.
        annotation: The field's type, which `Options.declared` fills in.
    """

    meaning: str
    default: Any = None
    metavar: str | tuple[str, ...] | None = None
    bounds: tuple[float, float] | None = None
    choices: Sequence[str] = ()
    is_path: bool = False
    picks_models: bool = False
    is_positional: bool = False
    nargs: int | str | None = None
    is_repeated: bool = False
    annotation: Any = None

    def convert(self, value: Any, key: str) -> Any:
        """The value as its type, however it was written. A tuple has each item once, and numbers in order."""
        if self.annotation in (str, str | None) and isinstance(value, str | os.PathLike):
            return self._checked(os.fspath(value), key)  # so that a file may be named "none"
        if isinstance(value, Iterable) and not isinstance(value, str):
            value = list(value)
        value = values.convert(self.annotation, value, key)
        if not isinstance(value, tuple):
            return self._checked(value, key)
        require(value, f"{key} is empty")
        items = dict.fromkeys(self._checked(item, key) for item in value)
        return tuple(sorted(items) if self.bounds else items)

    def _checked(self, item: Any, key: str) -> Any:
        if item is not None and self.choices:
            item = item.lower()
            require_choice(key, item, self.choices)
        if item is not None and self.bounds:
            least, most = self.bounds
            require(item > 0 or least <= 0, f"{key} must be positive, not {item}")
            require(least <= item <= most, f"{key} must be from {least} to {most:,}, not {item:,}")
        return item


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Options:
    """Each subclass is a frozen dataclass whose fields come from `option`. An instance holds one choice of values."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def name(cls) -> str:
        return cls.__name__.lower()

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Option]:
        annotations = get_type_hints(cls)
        return {
            field.name: field.metadata["option"]._replace(annotation=annotations[field.name])
            for field in dataclasses.fields(cls)  # type: ignore[arg-type]
        }

    @classmethod
    def of(cls, given: Mapping[str, Any], spell: Callable[[str], str] = flag) -> Self:
        """The instance with these options, as text or as values. Messages `spell` an option's name."""
        for name in given:
            require_choice(f"option of {cls.name()}", name, cls.declared())
        converted = {}
        for name, declaration in cls.declared().items():
            if given.get(name) is not None:
                converted[name] = declaration.convert(given[name], spell(name))
            else:
                require(declaration.default is not REQUIRED, f"{cls.name()} needs {spell(name)}")
        return cls(**converted)


def option(meaning: str, default: Any = None, **details: Any) -> Any:
    """A field of an `Options`. `details` are those of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(meaning, default, **details)})


def positional(meaning: str, metavar: str, nargs: int | str | None = None) -> Any:
    return option(meaning, (), metavar=metavar, is_positional=True, nargs=nargs)


def repeated(meaning: str, metavar: Any, default: Any = (), nargs: int | None = None) -> Any:
    return option(f"{meaning}; may be repeated", default, metavar=metavar, is_repeated=True, nargs=nargs)


def count(meaning: str, default: Any = None, *, least: int = 1, most: int = 2**40) -> Any:
    """A whole number, which may be written as 8k."""
    return option(meaning, default, metavar="N", bounds=(least, most))


def path(meaning: str, default: Any = None, *, metavar: str = "PATH") -> Any:
    return option(meaning, default, metavar=metavar, is_path=True)


def mesh() -> Any:
    return option("such as context=8 (default: data parallel)", metavar="AXIS=N,...", picks_models=True)


def trust_code() -> Any:
    return option(
        "load the files of code, or the parser's folder, that a run names", False, picks_models=True
    )


def dtype() -> Any:
    return option("float32 or bfloat16, to hold the weights in and to compute in", picks_models=True)


def held_out() -> Any:
    return path("text to read (default: each run's validation split)")


def lengths() -> Any:
    meaning = "such as 128,1k,8k (default: 1, 2, 4 and 10 x the training length)"
    return option(meaning, metavar="N,...", bounds=(1, LONGEST))


def limit(items: str) -> Any:
    return count(f"score only the first N {items}")


def context() -> Any:
    return count("cut inputs to N tokens (default: never)", most=LONGEST)


def split(meaning: str, default: str | None = None) -> Any:
    return option(meaning, default, choices=("validation", "test"))


def untrained() -> Any:
    return option("add each model with new random weights", False, picks_models=True)


def parser() -> Any:
    return option("for a model that reads tags: where its parser is now, or CoNLL-U files", picks_models=True)


def scoring(default: Sequence[str], *, joint: bool = False) -> Any:
    """The `joint` score bounds a loss only where a text's every token is a target, and so pays for its tag."""
    modes = ["causal", "conditional", *["joint"] * joint]
    meaning = f"of a decoder that reads tags: some of {','.join(modes)} (default: {','.join(default)})"
    return option(meaning, metavar="MODE,...", choices=modes, picks_models=True)


def written(value: Any) -> str:
    """A value as the command line takes it."""
    if isinstance(value, tuple):
        return ",".join(map(written, value))
    if type(value) is float:
        return str(value).removesuffix(".0")
    return values.short(value) if type(value) is int else str(value)


def require_room(tokens: int, what: str) -> None:
    require(tokens <= MOST_TOKENS, f"{what} would take {tokens:,} tokens, and the limit is {MOST_TOKENS:,}")
