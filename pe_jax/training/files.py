"""A config as a YAML file."""

import dataclasses
import itertools
import re
from typing import Any

import yaml
from etils import epath
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pe_jax import values
from pe_jax.data import text
from pe_jax.errors import UserError, require
from pe_jax.training.config import Config, leaves

_LARGEST, _DEEPEST = 1 << 18, 20  # in characters, and in levels
_MOST_REFERENCES = 32  # with ${...}, each of which can double a value


def read(path: epath.Path, *, interpolate: bool = True) -> dict[str, Any]:
    """The file as dotted keys."""
    content = text.read(path, _LARGEST)
    try:
        _check(content, path)
        tree: Any = OmegaConf.to_container(OmegaConf.create(content), resolve=interpolate)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{path}{where}: not valid YAML ({getattr(error, 'problem', error)})") from None
    except UserError:
        raise
    except (OmegaConfBaseException, AssertionError, RecursionError, ValueError, TypeError) as error:
        raise UserError(f"{path} is not a config: {str(error).partition(chr(10))[0]}") from None
    require(isinstance(tree, dict), f"{path} is not a config: it must map keys to values")
    settings: dict[str, Any] = {}
    for key, value in leaves(tree):
        require(key not in settings, f"{path} sets {key} twice")
        settings[key] = value
    return {key: value for key, value in settings.items() if value != {}}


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
    require(content.count("${") <= _MOST_REFERENCES, f"{path} has over {_MOST_REFERENCES} of ${{...}}")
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
