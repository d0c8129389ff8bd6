"""Names for the rows of a report: short, distinct, and with no absolute path."""

import collections
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pe_jax.evaluation.labels import readable

Settings = Mapping[str, Any]

_ENCODING, _PARENT = "model.encoding", "init_from"
_LONGEST = 60  # characters in a name that has every setting that differs


def of_groups(groups: Sequence[tuple[str, Settings]]) -> list[list[str]]:
    """The words of each name, given each group's arm and settings.

    After the arm come the settings that differ within it. Where that is long, only those that tell it from the rest.
    """
    names: dict[int, list[str]] = {}
    for arm in {arm for arm, _ in groups}:
        members = {index: settings for index, (its_arm, settings) in enumerate(groups) if its_arm == arm}
        rivals = labels(list(members.values()), always=() if arm else (_ENCODING,))
        is_long = any(len(", ".join(words.values())) > _LONGEST for words in rivals)
        for index, words in zip(members, rivals, strict=True):
            shown = _distinguishing(words, rivals) if is_long else list(words.values())
            names[index] = [arm, *shown] if arm else shown
    return [names[index] for index in range(len(groups))]


def labels(groups: Sequence[Settings], always: Sequence[str] = (_ENCODING,)) -> list[dict[str, str]]:
    """Each group's settings that differ among the groups, as words, by their keys."""
    keys = sorted({key for settings in groups for key in settings}, key=_precedence)
    endings = collections.Counter(key.rpartition(".")[2] for key in keys)
    words: list[dict[str, str]] = [{} for _ in groups]
    for key in keys:
        if key not in always and len({repr(settings.get(key)) for settings in groups}) == 1:
            continue
        ending = key.rpartition(".")[2]
        prefix = {_ENCODING: "", _PARENT: "from "}.get(key, f"{ending if endings[ending] == 1 else key}=")
        label_of = readable(str(settings[key]) for settings in groups if key in settings)
        for index, settings in enumerate(groups):
            if key in settings and (key != _PARENT or settings[key]):
                words[index][key] = prefix + label_of[str(settings[key])]
    return words


def of_optimizers(descriptions: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """New text for each `optax@DIGEST`: its stages, the numbers that tell it from others like it, and the digest."""
    names = {}
    for stages in {description["name"] for description in descriptions.values()}:
        alike = {text: numbers for text, numbers in descriptions.items() if numbers["name"] == stages}
        for text, words in zip(alike, labels(list(alike.values())), strict=True):
            arguments = f"({', '.join(words.values())})" if words else ""
            names[text] = stages + arguments + text.removeprefix("optax")
    return names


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
    counts = collections.Counter(end for spellings in set(map(tuple, ends.values())) for end in spellings)
    short = {path: next((end for end in ends[path] if counts[end] == 1), ends[path][-1]) for path in paths}
    pattern = re.compile(rf"(?<![\w./-])({'|'.join(map(re.escape, sorted(paths, key=len, reverse=True)))})")
    return lambda text: pattern.sub(lambda match: short[match[0]], text) if paths else text


def _ends(path: str) -> list[str]:
    parts = [part for part in re.sub(r"^\w+://", "", path).split("/") if part] or [path]
    return ["/".join(parts[-n:]) for n in range(1, len(parts) + 1)]


def _precedence(key: str) -> tuple[bool, bool, str]:
    return key != _ENCODING, key != _PARENT, key


def _distinguishing(words: Mapping[str, str], rivals: Sequence[Mapping[str, str]]) -> list[str]:
    """The encoding and the parent, and then each word that sets aside one more of the rivals."""
    kept = []
    for key in sorted({key for rival in rivals for key in rival}, key=_precedence):
        alike = [rival for rival in rivals if rival.get(key) == words.get(key)]
        if key in words and (key in (_ENCODING, _PARENT) or len(alike) < len(rivals)):
            kept.append(words[key])
        rivals = alike
    return kept
