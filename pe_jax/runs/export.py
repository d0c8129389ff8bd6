"""Writes a model as a folder that transformers loads: its weights, its config and its tokenizer."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pe_jax import hosts, storage
from pe_jax.data import hub
from pe_jax.errors import optional, require, require_choice
from pe_jax.models.base import Model
from pe_jax.models.hf import export, tensors
from pe_jax.runs import processors
from pe_jax.runs.sources import ModelSource

DTYPES = "float32", "bfloat16", "float16"

_SHARD = 4 * 2**30  # bytes in one file, and so in memory at once


def write(source: ModelSource, name: str, dtype: str | None, loaded: Callable[[], Model]) -> Path:
    """Fills a new folder, whole or not at all. What cannot be exported raises before the model is `loaded`."""
    require(hosts.count() == 1, "export runs on one host, where a pod's run opens too")
    require(storage.is_local(name), f"{name} is not a local folder: export to this machine, and copy that")
    folder = Path(name).expanduser().resolve()
    is_free = not folder.exists() or (folder.is_dir() and not storage.contents(storage.path(folder)))
    require(is_free, f"{name} exists, and is not an empty folder: export writes over nothing")
    require_choice("dtype", dtype or "float32", DTYPES)
    origin = source.origin()
    like = processors.settings_of(origin, hub.CONFIG)
    family = export.choose(source.abstract_model(), source.name, like).family
    code = export.code(family, source.name)
    if family.reads_text:
        files, numbers = processors.for_text(source, family, origin)
    else:
        files, numbers = processors.for_images(source, origin)

    model, dtype = loaded(), dtype or source.stored_dtype()
    expected, (family, settings) = family, export.choose(model, source.name, like, export.biased(model))
    files |= code if type(family) is type(expected) else export.code(family, source.name)
    files[hub.CONFIG] = numbers | settings | {"dtype": dtype}
    with storage.new_folder(storage.path(folder), last=hub.CONFIG) as draft:
        for filename, content in files.items():
            (draft / filename).parent.mkdir(exist_ok=True)
            (draft / filename).write_bytes(content if isinstance(content, bytes) else _json(content))
        _save(export.tensors(model, family, dtype), draft)
    return folder


def _save(named: Iterable[tuple[str, np.ndarray]], folder: Path) -> None:
    """In one file, or else in several with their index."""
    sizes, shards = [], []
    for number, shard in enumerate(_shards(named)):
        _save_shard(shard, folder / str(number))
        sizes.append(sum(tensor.nbytes for tensor in shard.values()))
        shards.append(list(shard))
    count = len(shards)
    names = [
        f"model-{n + 1:05}-of-{count:05}.safetensors" if count > 1 else tensors.WHOLE for n in range(count)
    ]
    for number, name in enumerate(names):
        shutil.copymode(folder / hub.CONFIG, (folder / str(number)).rename(folder / name))
    if count > 1:
        where = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        (folder / tensors.INDEX).write_bytes(
            _json({"metadata": {"total_size": sum(sizes)}, "weight_map": where})
        )


def _save_shard(shard: dict[str, np.ndarray], path: Path) -> None:
    """safetensors gives the system's error, such as that of a full disk, only as text in an error of its own."""
    try:
        optional("safetensors.numpy", "hf").save_file(shard, path, {"format": "pt"})
    except optional("safetensors", "hf").SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), str(error)) from error
        raise


def _shards(named: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in named:
        if shard and sum(each.nbytes for each in (tensor, *shard.values())) > _SHARD:
            yield shard
            shard.clear()
        shard[name] = tensor
    yield shard


def _json(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
