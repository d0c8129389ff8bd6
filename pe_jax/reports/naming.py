"""Names for the rows of a report: short, distinct, and with no absolute path."""

import collections
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Settings = Mapping[str, Any]

_ENCODING, _PARENT = "model.encoding", "init_from"
_LONGEST = 60  # characters in a name that has every setting that differs


def of_groups(groups: Sequence[tuple[str, Settings]]) -> list[list[str]]:
    """The words of each name, given each group's arm and settings.

    After the arm come the settings that differ within it. Where that is long, only those that tell it from the rest.
    """
    found: dict[int, list[str]] = {}
    for arm in {arm for arm, _ in groups}:
        places = [n for n, (own, _) in enumerate(groups) if own == arm]
        every = labels([groups[n][1] for n in places], always=() if arm else (_ENCODING,))
        is_long = any(len(", ".join(own.values())) > _LONGEST for own in every)
        for place, own in zip(places, every, strict=True):
            found[place] = [arm] * bool(arm) + (_telling(own, every) if is_long else list(own.values()))
    return [found[n] for n in range(len(groups))]


def labels(every: Sequence[Settings], always: Sequence[str] = (_ENCODING,)) -> list[dict[str, str]]:
    """Each one's settings that differ among them, as words, by their keys."""
    keys = list(dict.fromkeys(key for settings in every for key in settings))
    endings = collections.Counter(key.rpartition(".")[2] for key in keys)
    differing = [key for key in keys if key in always or len({repr(own.get(key)) for own in every}) > 1]
    differing.sort(key=lambda key: (key != _ENCODING, key != _PARENT, key))

    def label(key: str, value: Any) -> str:
        short = key.rpartition(".")[2]
        start = {_ENCODING: "", _PARENT: "from "}.get(key, f"{short if endings[short] == 1 else key}=")
        return f"{start}{value}"

    return [
        {key: label(key, own[key]) for key in differing if key in own and (key != _PARENT or own[key])}
        for own in every
    ]


def numbered(names: Iterable[str], template: str) -> list[str]:
    """The names, with a number after each that repeats an earlier one."""
    found: dict[str, None] = {}
    for name in names:
        forms = (template.format(name, n) if n > 1 else name for n in range(1, len(found) + 2))
        found[next(form for form in forms if form not in found)] = None
    return list(found)


def shortener(texts: Iterable[str]) -> Callable[[str], str]:
    """What writes each absolute path as its last parts: the fewest that no other ends with.

    The paths are those of `texts` that are one, and the Python files that the others name.

    >>> shortener(["/home/a/web/val.txt", "/home/a/books/val.txt"])("data /home/a/web/val.txt")
    'data web/val.txt'
    """
    paths: set[str] = set()
    for text in texts:
        paths.update(re.findall(r"(?:^|(?<=[\s*+(=]))/.*?\.py(?=:)", text))
        paths.update([text] * bool(re.match(r"(/|\w+://).", text) and ".py:" not in text))
    ends = {path: _ends(path) for path in paths}
    counts = collections.Counter(end for own in {tuple(own) for own in ends.values()} for end in own)
    short = {path: next((end for end in own if counts[end] == 1), own[-1]) for path, own in ends.items()}
    pattern = re.compile(rf"(?<![\w./-])({'|'.join(map(re.escape, sorted(paths, key=len, reverse=True)))})")
    return lambda text: pattern.sub(lambda found: short[found[0]], text) if paths else text


def _ends(path: str) -> list[str]:
    parts = [part for part in re.sub(r"^\w+://", "", path).split("/") if part] or [path]
    return ["/".join(parts[-n:]) for n in range(1, len(parts) + 1)]


def _telling(own: Mapping[str, str], rivals: Sequence[Mapping[str, str]]) -> list[str]:
    """The encoding and the parent, and then each word that sets aside one more of the rivals."""
    words = []
    keys = {key for each in rivals for key in each}
    for key in sorted(keys, key=lambda key: (key != _ENCODING, key != _PARENT, key)):
        left = [each for each in rivals if each.get(key) == own.get(key)]
        if key in own and (key in (_ENCODING, _PARENT) or len(left) < len(rivals)):
            words.append(own[key])
        rivals = left
    return words
