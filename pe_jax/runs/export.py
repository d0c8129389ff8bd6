"""Writes a model as a folder that transformers loads: its weights, its config and its tokenizer."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from pe_jax import hosts, storage, values
from pe_jax.data import hub
from pe_jax.data.tokenizers import portable
from pe_jax.errors import optional, require, require_choice
from pe_jax.models import export, tensors
from pe_jax.models.base import Model
from pe_jax.models.families import vit
from pe_jax.models.families.base import Family
from pe_jax.runs.sources import ModelSource

DTYPES = "float32", "bfloat16", "float16"

_SHARD = 4 * 2**30  # bytes in one file, and so in memory at once
_TOKENIZER_CONFIG, _CHAT = "tokenizer_config.json", "chat_template.jinja"
# What is kept of a public model's tokenizer_config.json. Its other keys may hold paths.
_KEPT = re.compile(r"(bos|eos|unk|pad|sep|cls|mask)_token|chat_template|padding_side|clean_up_\w+")


def write(source: ModelSource, name: str, dtype: str | None, loaded: Callable[[], Model]) -> Path:
    """Fills a new folder, whole or not at all. What cannot be exported raises before the model is `loaded`."""
    require(hosts.count() == 1, "export runs on one host, where a pod's run opens too")
    require(storage.is_local(name), f"{name} is not a local folder: export to this machine, and copy that")
    folder = Path(name).expanduser().resolve()
    is_free = not folder.exists() or (folder.is_dir() and not storage.contents(storage.path(folder)))
    require(is_free, f"{name} exists, and is not an empty folder: export writes over nothing")
    require_choice("dtype", dtype or "float32", DTYPES)
    origin = source.origin()
    like = _settings(origin, hub.CONFIG)
    family = export.choose(source.abstract_model(), source.name, like).family
    files, numbers = _text_files(source, family, origin) if family.reads_text else _image_files(source, like)

    model, dtype = loaded(), dtype or source.stored_dtype()
    family, settings = export.choose(model, source.name, like, export.biased(model))
    files[hub.CONFIG] = _json(numbers | settings | {"dtype": dtype})
    with storage.new_folder(storage.path(folder), last=hub.CONFIG) as draft:
        for filename, content in (files | {path.name: path.read_bytes() for path in family.files}).items():
            (draft / filename).write_bytes(content)
        _save(export.tensors(model, family, dtype), draft)
    return folder


def _text_files(
    source: ModelSource, family: Family, origin: str | None
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The files of the tokenizer and of generation, and the numbers of the special tokens for config.json."""
    config, is_run, ours = source.abstract_model().body.config, source.folder is not None, source.tokenizer()
    tokenizer = portable.converted(ours, opens=is_run and config.causal)
    theirs = _settings(origin, hub.CONFIG) | _settings(origin, hub.GENERATION)
    ids = {
        role: values.convert(tuple[int, ...] | None, theirs.get(f"{role}_id"), f"{role}_id") or ()
        for role in ("bos_token", "eos_token", "pad_token")
    }
    if is_run and config.causal:  # it has learned that the separator ends a document
        ids["bos_token"] = (ours.separator,)
        ids["eos_token"] = tuple(dict.fromkeys([*ids["eos_token"], ours.separator]))
    ids = {role: tuple(x for x in own if 0 <= x < family.vocab_size) for role, own in ids.items()}
    numbers = {f"{role}_id": own if len(own) > 1 else next(iter(own), None) for role, own in ids.items()}

    ids |= {role: (x,) for role, x in zip(family.special_tokens, config.special_tokens, strict=False)}
    named = {role: text for role, own in ids.items() if (text := tokenizer.spell(own[:1]))}
    for filename in ("special_tokens_map.json", _TOKENIZER_CONFIG):
        for key, x in _settings(origin, filename).items():
            if _KEPT.fullmatch(key) and x is not None:
                named[key] = x.get("content", x) if isinstance(x, dict) else x
    inputs = ["input_ids", *["token_type_ids"] * (config.token_types > 1), "attention_mask"]
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}

    files = {tokenizer.filename: tokenizer.content, _TOKENIZER_CONFIG: _json(named | about)}
    if config.causal:
        sampling = {
            k: x for k, x in _settings(origin, hub.GENERATION).items() if k[:1] != "_" and k not in numbers
        }
        files[hub.GENERATION] = _json(sampling | {key: x for key, x in numbers.items() if x is not None})
    if origin and (chat := hub.find(origin, _CHAT)):
        files[_CHAT] = chat.read_bytes()
    return files, numbers


def _image_files(source: ModelSource, like: dict[str, Any]) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The file that says how to read an image, and the names of the classes for config.json."""
    (height, width), task = cast(Any, source.abstract_model()).size, cast(Any, source.task())
    reading = {"image_processor_type": "ViTImageProcessor", "size": {"height": height, "width": width}}
    labels = like.get("id2label") if task is None else dict(enumerate(task.classes))
    named = {"id2label": labels, "label2id": {name: int(n) for n, name in labels.items()}} if labels else {}
    return {vit.PREPROCESSOR: _json(reading | vit.PIXELS)}, named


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


def _settings(origin: str | None, filename: str) -> dict[str, Any]:
    return hub.settings(hub.find(origin, filename)) if origin else {}


def _json(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
