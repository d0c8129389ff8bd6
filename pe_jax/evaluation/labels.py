"""What plots and reports call runs and encodings: their names, without the parts that only a program reads."""

import collections
import re
from collections.abc import Iterable

# Each as a config has it, or as the name of a run's folder does.
_DIGEST = re.compile(r"[@_][0-9a-f]{12}(?![0-9a-zA-Z])")
_FILE = re.compile(r"[^\s,+*(=]+\.py:|(?<==)[\w.-]+\.py_")
_SEED = re.compile(r",seed=\d+|\bseed=\d+,?")


def readable(names: Iterable[str]) -> dict[str, str]:
    """A short label for each name. A class keeps its file or its version, or gets a number, only to stay distinct.

    >>> readable(["rope", "my_pe.py@f450e22e1b1b:Forgetful"])
    {'rope': 'rope', 'my_pe.py@f450e22e1b1b:Forgetful': 'Forgetful'}
    """
    with_file = {name: _DIGEST.sub("", name) for name in names}
    spellings = collections.Counter(_FILE.sub("", label) for label in set(with_file.values()))
    labels = []
    for label in with_file.values():
        bare = _FILE.sub("", label)
        labels.append(bare if spellings[bare] == 1 else label)
    repeated = {label for label in labels if labels.count(label) > 1}
    labels = [
        f"{label} ({code_version(name)})" if label in repeated and ".py@" in name else label
        for name, label in zip(with_file, labels, strict=True)
    ]
    return dict(zip(with_file, numbered(labels, "{} #{}"), strict=True))


def code_version(name: str) -> str:
    """What tells one version of the user's code from another, in a report and in the name of a run's folder.

    >>> code_version("rope+my_pe.py@f450e22e1b1b:Forgetful")
    'code=f450e2'
    """
    return "code=" + "+".join(dict.fromkeys(re.findall(r"@([0-9a-f]{6})", name)))


def arms(runs: Iterable[str]) -> dict[str, str]:
    """A label for each run, which the runs that differ only in their seed share."""
    seedless = {run: without_seed(run) or "all seeds" for run in runs}
    labels = readable(seedless.values())
    return {run: labels[name] for run, name in seedless.items()}


def has_digest(name: str) -> bool:
    return bool(_DIGEST.search(name))


def without_seed(run: str) -> str:
    return _SEED.sub("", run).rstrip("/")


def numbered(names: Iterable[str], template: str) -> list[str]:
    """The names, with a number after each that repeats an earlier one."""
    distinct: list[str] = []
    for name in names:
        label, number = name, 1
        while label in distinct:
            number += 1
            label = template.format(name, number)
        distinct.append(label)
    return distinct
