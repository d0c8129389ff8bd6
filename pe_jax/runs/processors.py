"""The files of an export that say how to read its inputs: its tokenizer's, or its image processor's."""

import re
from typing import Any, cast

from pe_jax import values
from pe_jax.data import hub
from pe_jax.data.tokenizers import chat_template, portable, published
from pe_jax.encodings.limits import LONGEST
from pe_jax.models.hf.families import vit
from pe_jax.models.hf.families.base import Family
from pe_jax.runs import chatting
from pe_jax.runs.sources import ModelSource

Settings = dict[str, Any]
Files = dict[str, bytes | Settings]

_CHAT, _MORE_CHATS = chat_template.FILENAME, "additional_chat_templates"
_REACH = "max_position_embeddings"
_BICUBIC = 3  # as Pillow numbers its filters

# What is kept of a public model's tokenizer_config.json. The other keys are in tokenizer.json, or may hold paths.
_KEPT = re.compile(
    r"(?!add_|use_auth_)\w+_token|\w+_(special|control)_tokens|(chat|response)_template|model_max_length|max_len"
    r"|(padding|truncation)_side|model_input_names|clean_up_\w+|add_prefix_space|fix_mistral_regex"
)


def for_text(source: ModelSource, family: Family, origin: str | None) -> tuple[Files, Settings]:
    """The files of the tokenizer and of generation, and the numbers of the special tokens for config.json."""
    config, is_run, ours = source.abstract_model().body.config, source.folder is not None, source.tokenizer()
    original = published.Published(origin) if origin and hub.find(origin, published.SPEC) else None
    tokenizer = portable.converted(ours, opens=is_run and config.causal, original=original)

    generation = settings_of(origin, hub.GENERATION)
    theirs = settings_of(origin, hub.CONFIG) | generation
    ids = {
        role: values.convert(tuple[int, ...] | None, theirs.get(f"{role}_id"), f"{role}_id") or ()
        for role in ("bos_token", "eos_token", "pad_token")
    }
    if is_run and config.causal:  # it has learned that the separator ends a document
        ids["bos_token"] = (ours.separator,)
        ids["eos_token"] = tuple(dict.fromkeys([*ids["eos_token"], ours.separator]))
    template = chatting.trained_with(source)
    if template and (end := chat_template.ChatTokenizer(template, ours).end_of_reply) is not None:
        ids["eos_token"] = tuple(dict.fromkeys([end, *ids["eos_token"]]))
    ids = {role: tuple(x for x in given if 0 <= x < family.vocab_size) for role, given in ids.items()}
    numbers = {
        f"{role}_id": given if len(given) > 1 else next(iter(given), None) for role, given in ids.items()
    }

    settings: Settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if is_run:
        roles = dict(zip(family.special_tokens, config.special_tokens, strict=False))
        roles |= {role: x for role in ("bos_token", "eos_token") if config.causal for x in ids[role][:1]}
        settings |= {role: text for role, number in roles.items() if (text := tokenizer.spell([number]))}
        settings["model_input_names"] = [
            "input_ids",
            *["token_type_ids"] * (config.token_types > 1),
            "attention_mask",
        ]
    if original is None:
        settings["split_special_tokens"] = True  # as the run read "<s>" in a text
    else:
        settings |= {key: x for key, x in original.settings.items() if _KEPT.fullmatch(key)}
    settings |= _limit(source, family, origin, settings.get("model_max_length", settings.get("max_len")))

    files: Files = {tokenizer.filename: tokenizer.content, published.CONFIG: settings}
    if config.causal:
        sampling = {key: x for key, x in generation.items() if key[:1] != "_" and key not in numbers}
        files[hub.GENERATION] = sampling | {key: x for key, x in numbers.items() if x is not None}
    files |= _chat_templates(origin)
    if template:  # which may be another model's
        files[_CHAT] = template.source.encode()
        settings |= {role: x for role, x in template.named_tokens.items() if tokenizer.first([x]) is not None}
        settings.pop("chat_template", None)
    return files, numbers


def for_images(source: ModelSource, origin: str | None) -> tuple[Files, Settings]:
    """The file that says how to read an image, and the names of the classes for config.json."""
    (height, width), task = cast(Any, source.abstract_model()).size, cast(Any, source.task())
    size = {"height": height, "width": width}
    reading: Settings = {"image_processor_type": "ViTImageProcessor", "size": size} | vit.PIXELS
    if original := settings_of(origin, vit.PREPROCESSOR):
        reading = {key: x for key, x in original.items() if key.endswith("_type") or not isinstance(x, str)}
        reading.pop("auto_map", None)
    elif task is not None:  # which scales an image to cover the size, and cuts it about its centre
        cropping = {"size": {"shortest_edge": height}, "do_center_crop": True, "crop_size": size}
        reading |= {"resample": _BICUBIC, "do_convert_rgb": True}
        reading |= cropping if height == width else {"do_resize": False}  # no processor can cover an oblong

    labels = (
        settings_of(origin, hub.CONFIG).get("id2label") if task is None else dict(enumerate(task.classes))
    )
    named = {"id2label": labels, "label2id": {name: int(n) for n, name in labels.items()}} if labels else {}
    return {vit.PREPROCESSOR: reading}, named


def settings_of(origin: str | None, filename: str) -> Settings:
    """What a JSON file of the public model holds, if there are such a model and such a file."""
    return hub.settings(hub.find(origin, filename)) if origin else {}


def _limit(source: ModelSource, family: Family, origin: str | None, stated: Any) -> Settings:
    """The length that `truncation=True` cuts to, where training or a scaling has changed what the model can read."""
    table_rows = source.abstract_model().at_length(LONGEST).body.max_length or LONGEST
    if table_rows < LONGEST:
        return {"model_max_length": table_rows} if source.folder is not None else {}
    reach = family.settings.get(_REACH, 0)
    has_grown = reach > settings_of(origin, hub.CONFIG).get(_REACH, reach)
    return {"model_max_length": max(stated, reach)} if has_grown and stated else {}


def _chat_templates(origin: str | None) -> Files:
    if origin is None:
        return {}
    paths = {f"{_MORE_CHATS}/{path.name}": path for path in hub.folder(origin, _MORE_CHATS, "*.jinja")}
    return {
        name: path.read_bytes() for name, path in (paths | {_CHAT: hub.find(origin, _CHAT)}).items() if path
    }
