"""Texts, or pairs of texts, with a class or a number: GLUE's published files, and tables like them."""

import math
import unicodedata
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from etils import epath

from pe_jax import storage
from pe_jax.data import rules, text
from pe_jax.data.prepared import splits
from pe_jax.data.readers import records, split_names, tables
from pe_jax.errors import require, require_choice

SUFFIXES = ".tsv", ".csv"


class Layout(NamedTuple):
    texts: tuple[str, ...]  # the columns
    label: str
    classes: tuple[str, ...]  # none for a number
    metrics: tuple[str, ...] = ("accuracy",)  # from `evaluation.classification`
    columns: tuple[str, ...] = ()  # of a file that has no header


class Item(NamedTuple):
    texts: tuple[str, ...]
    label: float  # the class's number, or the number itself


_BINARY, _ENTAILMENT, _PAIR = ("0", "1"), ("entailment", "not_entailment"), ("sentence1", "sentence2")

GLUE = {
    "cola": Layout(("sentence",), "label", _BINARY, ("matthews",), ("source", "label", "mark", "sentence")),
    "sst-2": Layout(("sentence",), "label", _BINARY),
    "mrpc": Layout(("#1_string", "#2_string"), "quality", _BINARY, ("f1", "accuracy")),
    "qqp": Layout(("question1", "question2"), "is_duplicate", _BINARY, ("f1", "accuracy")),
    "sts-b": Layout(_PAIR, "score", (), ("pearson", "spearman")),
    "mnli": Layout(_PAIR, "gold_label", ("entailment", "neutral", "contradiction")),
    "qnli": Layout(("question", "sentence"), "label", _ENTAILMENT),
    "rte": Layout(_PAIR, "label", _ENTAILMENT),
    "wnli": Layout(_PAIR, "label", _BINARY),
}


def files(folder: str) -> dict[str, epath.Path]:
    """The folder's file "train", and each file to score, by its name.

    Those are its validation files, or else its test files. GLUE has both, and publishes no labels for its tests.
    """
    names = {path: _name(path, storage.path(folder)) for path in records.files(folder, *SUFFIXES)}
    places = {
        path: split_names.said_by(name)[0] for path, name in names.items() if name != "dev_ids"
    }  # MRPC's

    def outermost(split: int) -> list[epath.Path]:  # and not any in a folder below, such as GLUE's original/
        paths = [path for path, place in places.items() if place == split]
        return [path for path in paths if len(path.parts) == min(len(other.parts) for other in paths)]

    training = outermost(splits.TRAIN)
    training = [path for path in training if names[path] == "train"] or training
    scored = outermost(splits.VALIDATION) or outermost(splits.TEST)
    if rules.version() < rules.LATEST:
        scored = [path for path in scored if names[path].startswith("dev")]
    require(training and scored, f"{folder} must be a folder with a train.tsv and a dev.tsv")

    chosen: dict[str, epath.Path] = {}
    for path in sorted([*training, *scored], key=lambda path: (len(path.parts), str(path))):
        # "validation" is taken, by the rows that are held out from the training file.
        name = "train" if path in training else "dev" if names[path] == "validation" else names[path]
        require(chosen.setdefault(name, path) == path, f"{chosen[name]} and {path} are both {name}")
    return chosen


def _name(path: epath.Path, folder: epath.Path) -> str:
    """The name of a file's folder, if that is a split's. Otherwise its own, up to any dot, or else all of its stem."""
    if path.parent != folder and split_names.named(path.parent.name) != splits.NOWHERE:
        return path.parent.name.lower()
    short = path.name.lower().partition(".")[0]
    return short if split_names.said_by(short)[0] != splits.NOWHERE else text.stem(path).lower()


def read(path: epath.Path, layout: Layout) -> Iterator[Item]:
    names, count, one_split = [*layout.texts, layout.label], 0, split_names.OneSplit()
    for where, row in tables.rows(path, *names, columns=layout.columns):
        one_split.check(row, where)
        for name in names:
            require(name in row, f"{path} has no column {name!r}, only {', '.join(row)}")
        require(any(row[name] for name in layout.texts), f"{where}: there is no text")
        yield Item(tuple(row[name] for name in layout.texts), _label(row, layout, where))
        count += 1
    require(count, f"{path} has no rows")


def _class(name: str) -> str:
    return unicodedata.normalize("NFKC", name).lower().removesuffix(".0")


def _label(row: Mapping[str, str], layout: Layout, where: str) -> float:
    written = row[layout.label]
    if layout.classes:
        known = list(map(_class, layout.classes))
        require_choice(f"label in {where}:", name := _class(written), known)
        return known.index(name)
    try:
        number = float(written)
    except ValueError:
        number = math.nan
    require(math.isfinite(number), f"{where}: {layout.label} must be a number such as 3.5, not {written!r}")
    return number
