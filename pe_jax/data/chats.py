"""Prepares conversations. A record is the tokens of one, and its column `replies` says which of them have a loss."""

import functools
import itertools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from pe_jax.data import prepare
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import cache, fingerprints, splits
from pe_jax.data.prepared.dataset import Dataset
from pe_jax.data.prepared.fingerprints import Fingerprints
from pe_jax.data.prepared.writer import Writer
from pe_jax.data.readers import conversations, records, split_names
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.data.tokenizers.chat_template import ChatTokenizer, Conversation, Template, Tokenised
from pe_jax.errors import UserError, require

log = logging.getLogger(__name__)

KIND, REPLIES = "conversations", "replies"
TEMPLATE = "chat_template"  # its key in the manifest of a set, and under `data` in that of a run

_MOST_HELD_OUT = 1000  # of the conversations that take turns
_AT_ONCE = 1 << 10

Row = Conversation | Tokenised


def prepared(data: DataConfig, template: Template | None) -> Dataset:
    """The conversations at `data.path`, as the splits "train" and "validation". They are tokenised once."""
    path = data.corpus
    if path is None:
        raise UserError("task=chat needs data.path, such as a JSON Lines file of `messages`")
    if prepare.is_prepared(path):
        return prepare.opened(data, KIND)
    require(data.tokenizer != DataConfig.tokenizer, "task=chat needs init_from, or a model's data.tokenizer")
    identity, make_tokenizer = prepare.tokenizer_for(data, list)
    training, validation = _files(path, data)

    def write(writer: Writer, tokenizer: Tokenizer) -> None:
        def rows(files: Sequence[epath.Path]) -> Iterator[Row]:
            return (row for file in files for row in conversations.read(file, tokenizer.vocab_size))

        writer.notes[TEMPLATE] = template and template._asdict()
        places, known = _divided(rows(training), rows(validation), data, takes_turns=not validation)
        for split in (splits.TRAIN, splits.VALIDATION):
            writer.fingerprints[splits.NAMES[split]] = known[places == split]
        tokenised = _tokenised(filter(_has_reply, rows([*training, *validation])), template, tokenizer)
        for place, (tokens, is_reply) in zip(places.tolist(), tokenised, strict=True):
            if place != splits.NOWHERE:
                writer.start_record(splits.NAMES[place])
                writer.extend_record(splits.NAMES[place], tokens, **{REPLIES: is_reply})

    recipe = KIND, len(training), data.hold_out_every, identity, template
    files, columns = [*training, *validation], {REPLIES: "u1"}
    return cache.get(data.cache_dir, path, files, recipe, make_tokenizer, write, data.origin(KIND), **columns)


def recorded_template(manifest: Mapping[str, Any]) -> Template | None:
    """The template that conversations were tokenised with, whatever has become of its file."""
    return Template(**manifest[TEMPLATE]) if manifest.get(TEMPLATE) else None


def _files(path: str, data: DataConfig) -> tuple[list[epath.Path], list[epath.Path]]:
    """The files to train on, and any to validate on. A published test split is not read."""
    files = records.files(path, *conversations.SUFFIXES)
    split_of = dict(zip(files, split_names.for_training(files), strict=True))
    validation = [file for file in files if split_of[file] == splits.VALIDATION]
    if data.validation_path is not None:
        validation = split_names.for_scoring(records.files(data.validation_path, *conversations.SUFFIXES))
    if validation:
        data.require_unset("there is a validation split", "hold_out_every")
    training = [file for file in files if split_of[file] == splits.TRAIN and file not in validation]
    require(training, "data.path and data.validation_path are the same files")
    return training, validation


def _divided(
    training: Iterator[Row], validation: Iterator[Row], data: DataConfig, *, takes_turns: bool
) -> tuple[np.ndarray, Fingerprints]:
    """The split of each conversation that has a reply, and its fingerprint. No copy crosses the splits."""
    parts, sizes = zip(*(fingerprints.of(_contents(rows), 0) for rows in (training, validation)), strict=True)
    require(len(parts[0]), f"{data.path} has no conversation with a reply by the assistant")
    require(takes_turns or len(parts[1]), "the validation files have no conversation with a reply")

    def turn(numbers: np.ndarray) -> np.ndarray:
        has_turn = numbers < _MOST_HELD_OUT * data.hold_out_every
        return np.where(has_turn, splits.turns(numbers, data.hold_out_every), splits.TRAIN)

    known = Fingerprints.joined(parts)
    numbers = np.arange(len(known))
    places = (
        turn(numbers) if takes_turns else np.where(numbers < len(parts[0]), splits.TRAIN, splits.VALIDATION)
    )
    places = splits.separated(known, np.concatenate(sizes), places, np.full(len(known), takes_turns), turn)
    splits.require_both(places, data.path)
    return places, known


def _contents(rows: Iterator[Row]) -> Iterator[list[bytes]]:
    """What makes each conversation a copy of another. A system prompt does not count, since many share one."""
    unanswered = 0
    for row in rows:
        if not _has_reply(row):
            unanswered += 1
        elif isinstance(row, Tokenised):
            yield [row.tokens.astype("<i4").tobytes()]
        else:
            turns = (message for message in row.messages if message["role"] != "system")
            texts = (message["content"] + json.dumps(message.get("tool_calls", "")) for message in turns)
            yield [b"\t".join(map(fingerprints.letters, texts))]
    if unanswered:
        log.warning("%d conversations are left out, as they have no reply to learn.", unanswered)


def _has_reply(row: Row) -> bool:
    return bool(row.is_reply[1:].any() if isinstance(row, Tokenised) else row.replies)


def _tokenised(rows: Iterator[Row], template: Template | None, tokenizer: Tokenizer) -> Iterator[Tokenised]:
    @functools.cache
    def chat_tokenizer() -> ChatTokenizer:
        if template is None:
            raise UserError(
                "this model has no chat template: set task.template to a model that has one, or to a .jinja file"
            )
        return ChatTokenizer(template, tokenizer)

    while batch := list(itertools.islice(rows, _AT_ONCE)):
        of_text = [row for row in batch if isinstance(row, Conversation)]
        encoded = chat_tokenizer().encode(of_text) if of_text else iter(())
        yield from (next(encoded) if isinstance(row, Conversation) else row for row in batch)
