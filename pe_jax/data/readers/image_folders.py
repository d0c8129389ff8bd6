"""The split and the class of each image, from the names of the folders that it is in."""

import os
from collections.abc import Sequence
from pathlib import PurePosixPath

from pe_jax.data import rules
from pe_jax.data.prepared.splits import NOWHERE, TRAIN
from pe_jax.data.readers import split_names
from pe_jax.errors import require

Parts = tuple[str, ...]  # of a path within the set's folder


def splits_and_classes(folder: str, paths: Sequence[Parts]) -> tuple[list[int], list[str]]:
    """An image's class is the outermost of its folders that is not a split's, so either may be inside the other."""
    split_folders = _split_folders(paths)
    named = [next((name for name in path[:-1] if name in split_folders), "") for path in paths]
    if not split_folders:
        named = _file_names(paths)
    said = {name: split_names.said_by(name)[0] for name in set(named)}
    places = split_names.told_apart([said[name] for name in named], named)

    # Folders that every image is in, outside those of the splits, only wrap the set.
    common = os.path.commonprefix([path[:-1] for path in paths]) if split_folders else ()  # noqa: RUF071
    wrapping = min(len(common), max(map(len, paths)) - 3) if rules.version() == rules.LATEST else 0
    labels, has_training = [], TRAIN in places
    for path, place in zip(paths, places, strict=True):
        classes = [name for name in path[max(wrapping, 0) : -1] if name not in split_folders]
        classes = classes or _class_called_train(path)
        file = "/".join([folder, *path])
        require(classes, f"{file} has no class: put it in a folder with that class's name")
        require(place != NOWHERE or not has_training, f"{folder} has published splits, but {file} is in none")
        labels.append(classes[0])
    return [max(place, TRAIN) for place in places], labels


def _split_folders(paths: Sequence[Parts]) -> set[str]:
    """The names of the folders that are splits. A train, a freight train and a test tube may be classes."""
    if rules.version() < rules.LATEST:
        tops = {path[0]: split_names.named(path[0]) for path in paths}
        is_divided = TRAIN in tops.values() and (max(tops.values()) > TRAIN or len(tops) == 1)
        return {name for name, place in tops.items() if is_divided and place != NOWHERE}
    outer = {name for path in paths for name in path[:-2]}  # which have folders in them
    said = {name: split_names.said_by(name) for name in {name for path in paths for name in path[:-1]}}
    like_training = {"", *(rest for place, rest in said.values() if place == TRAIN)}
    held_out = {name: rest for name, (place, rest) in said.items() if place > TRAIN and rest in like_training}
    training = {
        name
        for name, (place, rest) in said.items()
        if place == TRAIN and (rest in held_out.values() or (not rest and name in outer))
    }
    # Where the splits' folders hold those of the classes, a class may be called "train".
    return {*held_out, *(training & outer or training)}


def _class_called_train(path: Parts) -> list[str]:
    """The class of an image such as val/train/0.png."""
    is_train = len(path) > 2 and split_names.named(path[-2]) == TRAIN
    return [path[-2]] if is_train else []


def _file_names(paths: Sequence[Parts]) -> list[str]:
    """The files' names, if each says a split and they are not all one, as in cat/train_0.png. Otherwise blanks."""
    stems = [PurePosixPath(path[-1]).stem for path in paths]
    places = {split_names.named(stem) for stem in stems}
    is_divided = rules.version() == rules.LATEST and NOWHERE not in places and len(places) > 1
    return stems if is_divided else [""] * len(paths)
