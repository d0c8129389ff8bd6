"""Labelled images: finding them in a folder of class folders, decoding them, and keeping them as records."""

import collections
import concurrent.futures
import contextlib
import functools
import hashlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import UInt8

from pe_jax import storage
from pe_jax.data import rules, text
from pe_jax.data.prepared import fingerprints, splits
from pe_jax.data.prepared.writer import Writer
from pe_jax.data.readers import deep_images, image_folders, records
from pe_jax.errors import UserError, optional, require

log = logging.getLogger(__name__)

Size = tuple[int, int]  # height and width, in pixels
Pixels = UInt8[np.ndarray, "height width 3"]

SUFFIXES = ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM"  # Pillow's names; some others run a program
_HEAD = np.dtype([("label", "<u4"), ("number", "<u4")])  # of a record; the number is its item's
_AT_ONCE = 256


class Item(NamedTuple):
    split: str
    label: str
    pixels: Callable[[Size], Pixels]


def files(folder: str) -> list[epath.Path]:
    require(
        storage.path(folder).is_dir(), f"{folder} must be a folder that has a folder of images for each class"
    )
    return records.files(folder, *SUFFIXES)


def items(folder: str, found: Sequence[epath.Path], hold_out_every: int) -> list[Item]:
    """An item for each file. Without a folder for validation, some of each class's images are held out."""
    paths = [file.parts[len(storage.path(folder).parts) :] for file in found]
    places, labels = image_folders.splits_and_classes(folder, paths)
    if splits.VALIDATION not in places:
        counts = collections.Counter[str]()
        for number, label in enumerate(labels):
            if places[number] == splits.TRAIN:
                places[number] = int(splits.turns(np.array(counts[label]), hold_out_every))
                counts[label] += 1

    training = [file for file, place in zip(found, places, strict=True) if place == splits.TRAIN]
    value_range = deep_images.shared(lambda: deep_images.range_of(_deep_values(training)))
    reader = functools.partial(read, value_range=value_range if rules.version() == rules.LATEST else None)
    return [
        Item(splits.NAMES[place], label, functools.partial(reader, file))
        for file, place, label in zip(found, places, labels, strict=True)
    ]


def read(
    path: epath.Path, size: Size, value_range: Callable[[], deep_images.Range | None] | None = lambda: None
) -> Pixels:
    """The image, upright and in RGB, scaled to cover `size` and cut to it about its centre.

    Args:
        path: The image's file.
        size: The height and width to give it.
        value_range: Finds the range of its set's values, if it has over 8 bits. If that finds none, the image's own
            is used. None takes the upper 8 of 16 bits, as earlier `rules` did.
    """
    pillow, ops = optional("PIL.Image", "images"), optional("PIL.ImageOps", "images")
    with _opened(path) as stored:
        is_deep_colour = deep_images.is_colour(stored)
        image = ops.exif_transpose(stored)
        if deep_images.is_grey(image):
            image = pillow.fromarray(_scaled(path, np.asarray(image), value_range))
        elif is_deep_colour and value_range:
            deep_images.require_wide_colour(path, np.asarray(image.convert("RGB")))
        if image.mode == "F":
            raise ValueError("its pixels are floats, whose range is not known")
        if image.has_transparency_data:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(ops.fit(image.convert("RGB"), size[::-1], pillow.Resampling.BICUBIC))


def _scaled(
    path: epath.Path, values: np.ndarray, value_range: Callable[[], deep_images.Range | None] | None
) -> np.ndarray:
    if value_range is None:
        return deep_images.to_bytes(values, *deep_images.SIXTEEN_BITS)
    ends = value_range() or deep_images.range_of([values]) or deep_images.SIXTEEN_BITS
    scaled = deep_images.to_bytes(values, *ends)
    deep_images.require_detail(path, values, scaled, ends)
    return scaled


def _deep_values(paths: Sequence[epath.Path]) -> Iterator[np.ndarray]:
    for path in paths:
        with _opened(path) as image:
            if deep_images.is_grey(image):
                yield np.asarray(image)


@contextlib.contextmanager
def _opened(path: epath.Path) -> Iterator[Any]:
    """The image, which is decoded when it is first used. A fault in its file is named."""
    pillow = optional("PIL.Image", "images")
    try:
        text.require_fetched(path, content := path.read_bytes())
        yield pillow.open(io.BytesIO(content), formats=_FORMATS)
    except UserError:
        raise
    except pillow.UnidentifiedImageError:
        raise UserError(f"{path} is not an image in any of the formats {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise UserError(f"cannot read the image {path}: {error}") from None


def decoded(chosen: Sequence[Item], size: Size) -> Iterator[Pixels]:
    """Each item's pixels, in order and on several threads."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for start in range(0, len(chosen), _AT_ONCE):
            with warnings.catch_warnings(action="ignore"):  # Pillow's, about metadata that is not read
                part = list(pool.map(lambda item: item.pixels(size), chosen[start : start + _AT_ONCE]))
            yield from part


def write(writer: Writer, found: Sequence[Item], classes: Sequence[str], size: Size) -> None:
    """A record for each image, two bytes to a token. One that an earlier split has already is left out."""
    labels, first_split = {name: n for n, name in enumerate(classes)}, dict[bytes, str]()
    for split in splits.NAMES:
        numbers, digests = [n for n, item in enumerate(found) if item.split == split], []
        for number, pixels in zip(numbers, decoded([found[n] for n in numbers], size), strict=True):
            digest = hashlib.blake2b(content := pixels.tobytes(), digest_size=16).digest()
            if first_split.setdefault(digest, split) == split:
                head = np.array((labels[found[number].label], number), _HEAD).tobytes()
                writer.start_record(split)
                writer.extend_record(split, np.frombuffer(head + content + bytes(len(content) % 2), "<u2"))
                digests.append([digest])
        require(
            digests or split == "test",
            f"no image is left for the {split} split: there are too few, once copies are left out",
        )
        if digests:
            writer.fingerprints[split] = fingerprints.of(digests, 0)[0]
        if copies := len(numbers) - len(digests):
            log.info("  %d images of the %s split are left out, as another split has them.", copies, split)


def opened(record: np.ndarray, size: Size) -> tuple[int, int, Pixels]:
    """A record's label, its item's number, and its pixels."""
    content = np.asarray(record).view(np.uint8)
    label, number = content[: _HEAD.itemsize].view(_HEAD).item()
    return label, number, content[_HEAD.itemsize :][: size[0] * size[1] * 3].reshape(*size, 3)
