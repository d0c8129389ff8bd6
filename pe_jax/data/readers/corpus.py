"""Finds a corpus's files and reads its documents."""

import glob
import itertools
import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from etils import epath

from pe_jax import storage
from pe_jax.data import rules, text
from pe_jax.data.readers import conllu, layouts, rows, split_names, tokenised
from pe_jax.data.readers.spans import Span
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.errors import UserError, require

# A document is its text, or its ids, in pieces, so that it need not fit in memory.
Piece = str | tokenised.Ids
Document = Iterable[Piece]

TEXT_FIELD = "text"

_IDS = "input_ids"
_BOOKKEEPING = re.compile(r"state\.json|cache-\w+\.arrow")  # in a folder that Hugging Face's `datasets` saved
_STRAY = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
# What comes with a data set and is no part of it. A longer name counts only if it starts in capitals.
_CARD = re.compile(
    r"((?i:read_?me|licen[cs]es?|copying|copyright|notice|citation|changelog|data(set)?[-_]?(card|infos?|dict))"
    r"|(README|LICEN[CS]E|COPYING|NOTICE|CITATION)[-_.][\w.-]+|(?i:(md5|sha\d+|check)sums?))"
    r"(?i:\.(md|markdown|txt|rst|html|pdf|cff|bib|json|ya?ml))?|(?i:.*\.(md5|sha\d+))"
)
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "pydoc_data", "encodings"}
_MOST_BLANK = 1 << 10  # pieces
_SHORTEST_PIECE = 65536  # characters, in any but a document's last
_PIECE = re.compile(rf"(?s).{{1,{_SHORTEST_PIECE}}}[^\n]{{0,{_SHORTEST_PIECE}}}\n?")


class Parsed(str):
    """A piece of text that is one sentence, and came with its tree."""

    sentence: conllu.Sentence


def files(pattern: str | None, what: str = "corpus") -> list[epath.Path]:
    """The files, in order, of a file, folder or glob. None gives the source of Python's standard library."""
    if pattern is None:
        return _standard_library()
    root = storage.path(pattern)
    prefix = pattern.removesuffix(layouts.INDEX)  # by which Megatron names a pair of files
    if (root.suffix == layouts.INDEX or not root.exists()) and _is_megatron(prefix):
        root = storage.path(f"{prefix}.bin")
    if root.exists():
        matches = [root]
    elif storage.is_local(root):
        matches = [epath.Path(name) for name in glob.glob(str(root), recursive=True)]  # noqa: PTH207
    else:
        fixed = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
        matches = list(epath.Path(fixed).glob(pattern[len(fixed) + 1 :]))
    require(matches, f"the {what} {pattern} does not exist")
    paths = {file for match in matches if match == root or not _is_stray(match) for file in _below(match)}
    require(paths, f"the {what} {pattern} holds no files")
    return sorted(paths, key=str)


def no_tokenizer(path: epath.Path) -> Tokenizer:
    raise UserError(
        f"{path} is not text, but token ids: set data.tokenizer to the one that made them, "
        "such as hf:openai-community/gpt2"
    )


def documents(
    paths: Iterable[epath.Path], field: str, tokenizer: Callable[[epath.Path], Tokenizer] = no_tokenizer
) -> Iterator[Document]:
    """One for each text file, record, `newdoc` of CoNLL-U, and run of ids between separators. None is blank.

    `tokenizer` is asked for only by a file of ids.
    """
    for path in paths:
        if tokenised.is_flat(path):
            yield from tokenised.of_file(path, tokenizer(path))
            continue
        if conllu.is_named(path):
            yield from _treebank(path)
            continue
        if rows.has_fields(path):
            yield from _records(path, field, tokenizer)
            continue
        pieces = (piece for block in text.blocks(path) for piece in _PIECE.findall(block))
        head = []
        for piece in pieces:
            head.append(piece)
            require(
                len(head) <= _MOST_BLANK, f"{path} starts with over {_MOST_BLANK << 16:,} blank characters"
            )
            if piece.strip():
                yield itertools.chain(head, pieces)
                break


def has_spans(path: epath.Path) -> bool:
    """Whether a file can be read from its middle, as uncompressed ids, JSON Lines and Parquet can."""
    is_plain = path.suffix.lower() not in text.COMPRESSIONS
    return is_plain and (tokenised.is_flat(path) or (rows.has_fields(path) and rows.has_spans(path)))


def of_span(
    path: epath.Path,
    span: Span,
    field: str,
    tokenizer: Callable[[epath.Path], Tokenizer],
    one_split: split_names.OneSplit | None = None,
) -> Iterator[Document]:
    """As `documents`, for a span of a file that `has_spans`. `one_split` is shown each record."""
    if tokenised.is_flat(path):
        return tokenised.of_file(path, tokenizer(path), span)
    return _records(path, field, tokenizer, span, one_split)


def _treebank(path: epath.Path) -> Iterator[Document]:
    def pieces() -> Iterator[tuple[int, Parsed]]:
        number = 0
        for sentence in conllu.read(path):
            piece = Parsed(" " * (not sentence.opens_document) + sentence.text)
            piece.sentence = sentence
            yield (number := number + sentence.opens_document), piece

    numbered = itertools.groupby(pieces(), lambda pair: pair[0])
    return ((piece for _, piece in document) for _, document in numbered)


def _records(
    path: epath.Path,
    field: str,
    tokenizer: Callable[[epath.Path], Tokenizer],
    span: Span | None = None,
    one_split: split_names.OneSplit | None = None,
) -> Iterator[Document]:
    names = [field, *[_IDS] * (field == TEXT_FIELD)]
    for where, record in rows.read(path, [*names, *tokenised.FIELDS], span, one_split):
        content = record[name := rows.field(record, names, where, "data.text_field")]
        if tokenised.is_ids(content):
            tokenised.require_every_target(content, record, where)
            yield from tokenised.of_row(content, record, tokenizer(path), where)
            continue
        if _IDS in names and tokenised.is_ids(record.get(_IDS)):  # the text was kept beside its ids
            tokenised.require_every_target(record[_IDS], record, where)
        if not isinstance(content, str):  # `require` would spell out every document
            raise UserError(f"{where}: {name!r} must be text or a list of token ids, not {content!r:.40}")
        if content.strip():
            yield _PIECE.findall(content) if len(content) > _SHORTEST_PIECE else [content]


def _is_megatron(prefix: str) -> bool:
    return not re.search(r"[*?[]", prefix) and storage.path(prefix + layouts.INDEX).exists()


def _is_stray(path: epath.Path) -> bool:
    return (
        path.name.startswith((".", "~$"))
        or path.name.lower() in _STRAY
        or bool(rules.version() > 1 and _CARD.fullmatch(path.name) and not path.is_dir())
        or bool(_BOOKKEEPING.fullmatch(path.name) and (path.parent / "dataset_info.json").exists())
    )


def _below(path: epath.Path) -> Iterator[epath.Path]:
    if not path.is_dir():
        yield path
        return
    for child in storage.children(path):
        if not _is_stray(child):
            yield from _below(child)


def _standard_library() -> list[epath.Path]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = []
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in _NOT_LIBRARY and name.isidentifier()]
        sources = (name for name in names if name.endswith(".py") and not name.startswith("_sysconfigdata"))
        paths += [epath.Path(folder, name) for name in sources]
    require(paths, f"this Python has no source files in {root}: set data.path")
    return sorted(paths, key=str)
