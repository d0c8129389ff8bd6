"""A config as a YAML file."""

import dataclasses
import itertools
import re
import typing
from collections.abc import Iterable
from typing import Any

import yaml
from etils import epath
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pe_jax import values
from pe_jax.config.sections import Config, flatten, leaves
from pe_jax.data import text
from pe_jax.errors import UserError, require
from pe_jax.evaluation import listed
from pe_jax.tasks import TASKS

_LARGEST, _DEEPEST = 1 << 18, 20  # in characters, and in levels
_MOST_REFERENCES = 32  # with ${...}, each of which can double a value
_OMEGACONF_ERRORS = OmegaConfBaseException, AssertionError, RecursionError, ValueError, TypeError
_TEXT_KEYS = {"extends", "task"} | {
    key
    for cls, prefix in [(Config, ""), *((task.Config, "task.") for task in TASKS.values())]
    for key, kind in values.keys(cls, prefix).items()
    if str in (kind, *typing.get_args(kind))
}


class _Spelling(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Gives each value but null as it is written, where YAML would make 1.1 of 1.10, and 750 of 12:30."""


for _kind in ("bool", "int", "float", "timestamp", "value"):
    _Spelling.add_constructor(f"tag:yaml.org,2002:{_kind}", yaml.SafeLoader.construct_yaml_str)


def read(path: epath.Path) -> dict[str, Any]:
    """The file as dotted keys. A key that takes text has it as written, and `${...}` is left for `resolved`."""
    content = text.read(path, _LARGEST)
    try:
        _check(content, path)
        # OmegaConf refuses repeated keys and endless aliases, but also a path that has half a reference.
        tree: Any = OmegaConf.to_container(OmegaConf.create(content.replace("${", "$_{")))
        require(isinstance(tree, dict), f"{path} is not a config: it must map keys to values")
        written = yaml.load(content, _Spelling) if tree else {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{path}{where}: not valid YAML ({getattr(error, 'problem', error)})") from None
    except UserError:
        raise
    except _OMEGACONF_ERRORS as error:
        raise UserError(f"{path} is not a config: {str(error).partition(chr(10))[0]}") from None
    require(isinstance(written, dict), f"{path} is not a config: it must map keys to values")
    if isinstance(tree.get("arms"), dict):  # so that an arm may be named `off`
        tree["arms"] = dict(zip(written["arms"], tree["arms"].values(), strict=False))
    settings: dict[str, Any] = {}
    spelt = flatten(written)
    for key, value in leaves(tree):
        require(key not in settings, f"{path} sets {key} twice")
        own = of_arm(key)[1] if key.startswith("arms.") else key
        is_text = own.removeprefix("sweep.") in _TEXT_KEYS or re.search(r"\$\{|:", str(spelt.get(key)))
        is_option = own.startswith(f"{listed.KEY}.")  # of an evaluation, which converts its own values
        settings[key] = spelt.get(key, value) if is_text or is_option else value
    may_be_empty = "arms.", f"{listed.KEY}."  # since a name alone says something there
    return {key: value for key, value in settings.items() if value != {} or key.startswith(may_be_empty)}


def of_arm(key: str) -> tuple[str, str]:
    """The name and the key in `arms.NAME.KEY`. The name may have dots too.

    >>> of_arm("arms.RoPE 0.5.model.encoding")
    ('RoPE 0.5', 'model.encoding')
    """
    words = key.split(".")[1:]
    end = next((n for n in range(1, len(words)) if is_section(words[n])), 1)
    return ".".join(words[:end]), ".".join(words[end:])


def is_section(key: str) -> bool:
    """Whether a key starts as one of a config does."""
    return key.partition(".")[0] in ("sweep", *(field.name for field in dataclasses.fields(Config)))


def literal(value: Any) -> Any:
    """A value that `resolved` gives back as it is, though it may have a `${`."""
    if isinstance(value, list):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def resolved(settings: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """The values of these keys, with each `${...}` replaced by what it stands for in `settings`."""
    found = {key: settings[key] for key in keys}
    plain = {key: x for key, x in settings.items() if isinstance(x, str | int | float | list | None)}
    if not (pending := [key for key in found if "${" in str(plain.get(key))]):
        return found
    count = len(re.findall(r"(?<!\\)(?:\\\\)*\$\{", " ".join(_texts(list(plain.values())))))
    require(count <= _MOST_REFERENCES, f"the config has over {_MOST_REFERENCES} of ${{...}}")
    tree = OmegaConf.create()
    try:
        for key, value in plain.items():
            OmegaConf.update(tree, key, value)
        for key in pending:
            value = OmegaConf.select(tree, key)
            found[key] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except _OMEGACONF_ERRORS as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{key} has a ${{...}} that cannot be resolved: {cause}") from None
    return found


def _texts(value: Any) -> list[str]:
    return [x for item in value for x in _texts(item)] if isinstance(value, list) else [str(value)]


def place_of(key: str, path: epath.Path) -> str:
    """The file, and the line if only one can be that of `key`."""
    name = re.compile(rf"\b{re.escape(key.rpartition('.')[2])}['\"]?\s*:")
    found = [number for number, line in text.lines(path) if name.search(line.partition("#")[0])]
    return f"{path}, line {found[0]}" if len(found) == 1 else str(path)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever text starts as a number does, since OmegaConf reads more as numbers than PyYAML."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(
            "tag:yaml.org,2002:str", data, "'" if re.match(r"[-+.\d]", data) else None
        )


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(config: Config) -> str:
    return yaml.dump(dataclasses.asdict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check(content: str, path: epath.Path) -> None:
    """Refuses what YAML would read in a way that its writer did not mean, or would take too long over."""
    events: Any = yaml.parse(content, yaml.SafeLoader)
    depth = 0
    for before, event in itertools.pairwise(events):
        start, stop = before.start_mark.index, event.end_mark.index
        where = f"{path}, line {event.start_mark.line + 1}"
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        require(depth <= _DEEPEST, f"{where}: the config is nested over {_DEEPEST} deep")
        if isinstance(event, yaml.ScalarEvent) and not event.style:
            if isinstance(before, yaml.ScalarEvent) and not before.style and event.value.isdigit():
                values.refuse_grouped(content[start:stop], where)
            is_octal = event.value.isdigit() and event.value.startswith("0") and int(event.value[:99]) > 7
            require(
                not is_octal,
                f"{where}: YAML may read {event.value} as octal. Drop the 0, or put it in quotes",
            )
