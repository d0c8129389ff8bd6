"""The runs of an experiment: each arm, crossed with the sweep."""

import itertools
import math
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from pe_jax import storage, values
from pe_jax.config import files, names
from pe_jax.config.sections import quantity
from pe_jax.errors import require, require_choice
from pe_jax.evaluation import listed

Settings = dict[str, Any]

_MOST_RUNS = 10_000
_MOST_COMMAS = 16  # in the path of one run


class Sweep(NamedTuple):
    points: dict[str, Settings]  # of each run that was asked for, by the name of its folder
    arms: list[str]  # every one, asked for or not
    varied: set[str]  # the keys that an arm or a sweep sets
    varied_in: dict[str, set[str]]  # for each of `points`, the keys that its own arm and sweep set


def expand(settings: Settings, given: Collection[str]) -> Sweep:
    """The settings of each run. A `${...}` stands for that run's own value.

    Args:
        settings: Dotted keys, with those of `arms` and `sweep`.
        given: The keys that the user gave beside the file. One that no run would have is refused.
    """
    shared = {key: value for key, value in settings.items() if key.partition(".")[0] != "arms"}
    arms = _arms({key: value for key, value in settings.items() if key not in shared})
    asked = shared.pop("arm", None) if arms else None
    wanted = [str(name) for name in (asked if isinstance(asked, list) else [asked]) if name] or list(arms)
    for name in wanted:
        require_choice("arm", name, arms)
    for key in given if arms else ():
        require(
            not all(quantity(key) in map(quantity, arms[name]) for name in wanted),
            f"{key} cannot apply, as each arm sets its own: give it as arms.{wanted[0]}.{key}",
        )
    found: list[tuple[Settings, Settings]] = []
    for name, own in (arms or {"": {}}).items():
        replaced, arm = set(map(quantity, own)), {"arm": name} if arms else {}
        whole = {key: x for key, x in shared.items() if quantity(key) not in replaced} | own
        whole |= {key: files.literal(x) for key, x in arm.items()}
        found += [(arm | swept, point) for swept, point in _points(whole, len(found))]
    labels = names.of_sweep([swept for swept, _ in found])
    points = {
        label: point
        for label, (_, point) in zip(labels, found, strict=True)
        if not arms or point["arm"] in wanted
    }
    varied = {key for swept, _ in found for key in swept}.union(*arms.values())
    varied_in = {
        label: {*swept, *map(_bare, arms.get(swept.get("arm", ""), ()))} - {"arm"}
        for label, (swept, _) in zip(labels, found, strict=True)
        if label in points
    }
    return Sweep(points, list(arms), varied - {"arm"}, varied_in)


def in_full(key: str) -> str:
    return f"{key}.name" if key in ("task", "sweep.task") else key


def _bare(key: str) -> str:
    return key.removeprefix("sweep.")


def _arms(settings: Settings) -> dict[str, Settings]:
    arms: dict[str, Settings] = {}
    for whole, value in settings.items():
        name, key = files.of_arm(whole)
        if name and value in ({}, "{}") and not key.startswith(f"{listed.KEY}."):
            arms.setdefault(name if files.is_section(key) else whole.removeprefix("arms."), {})
            continue
        require(
            name.strip() and (key or value is None),
            f"{whole} must give each arm's keys, as in arms.RoPE.model.encoding=rope",
        )
        require(")" not in key, f"arm {name}: put a value that has a comma in quotes")
        require(_bare(key) not in ("run_dir", "arm"), f"{whole} cannot be set: an arm's name decides that")
        arms.setdefault(name, {}).update({in_full(key): value} if key else {})
    for name, own in arms.items():
        for key in own:
            require(f"sweep.{key}" not in own, f"{key} is both set and swept in arm {name}")
    return arms


def _points(settings: Settings, earlier: int) -> Iterator[tuple[Settings, Settings]]:
    """For each run of one arm, the values of its swept keys, and all its settings."""
    swept = [key for key in settings if key.partition(".")[0] == "sweep"]
    whole = files.resolved(settings, [key for key in swept if isinstance(settings[key], str)])
    axes = {
        _bare(key): _choices(key, files.literal(whole[key]) if key in whole else settings[key])
        for key in swept
    }
    count = earlier + math.prod(map(len, axes.values()))
    require(count <= _MOST_RUNS, f"a sweep may have {_MOST_RUNS:,} runs, not {count:,}")
    for point in itertools.product(*axes.values()):
        own = settings | dict(zip(axes, point, strict=True))
        own = files.resolved(own, [key for key in own if key not in swept])
        yield {key: own[key] for key in axes}, own


def _choices(key: str, choices: Any) -> list[Any]:
    if isinstance(choices, str):
        values.refuse_grouped(choices, key)
        choices = values.split(choices)
    require(
        key != "sweep" and isinstance(choices, list) and choices, f"{key} must give each key a list of values"
    )
    require(key != "sweep.run_dir", "a sweep names its runs' directories itself")
    require(key != "sweep.arm", "arms cannot be swept: define them in `arms`, and pick some with arm=[A,B]")
    mended: list[Any] = []
    for choice in choices:  # YAML cuts `rope(a=1, b=2)` in two, unless it is quoted
        if mended and isinstance(mended[-1], str) and mended[-1].count("(") > mended[-1].count(")"):
            mended[-1] += f", {choice}"
        else:
            is_list = isinstance(choice, str) and choice.startswith("[") and key != "sweep.data.path"
            mended.append(choice[1:-1] if is_list else choice)
    return list(_whole_runs(mended)) if key == "sweep.init_from" else mended


def _whole_runs(pieces: list[Any]) -> Iterator[Any]:
    """Joins again what the commas in a folder's name cut up: the most pieces that name one, or else by their look."""
    while pieces:
        first, following = pieces[0], pieces[1 : _MOST_COMMAS + 1]
        rest = list(itertools.takewhile(lambda x: isinstance(x, str) and "://" not in x, following))
        joined = list(
            itertools.accumulate(rest if isinstance(first, str) else [], "{},{}".format, initial=first)
        )
        found = [name for name in joined if isinstance(name, str) and _exists(name)]
        count = joined.index(found[-1]) if found else 0
        while count + 1 < len(joined) and _goes_on(joined[count], rest[count]):
            count += 1
        yield joined[count]
        pieces = pieces[count + 1 :]


def _goes_on(name: str, piece: str) -> bool:
    """Whether `piece` is one more KEY=VALUE of a folder that is not there, or that has a `${...}` in its name."""
    key = re.match(r"\w+=", piece)
    return bool(key and key[0] not in name.rpartition("/")[2] and not _exists(piece))


def _exists(name: str) -> bool:
    try:
        return storage.path(name).exists()
    except OSError:  # it is too long for a name
        return False
