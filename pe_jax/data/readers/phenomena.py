"""Labelled spans of text for probes: from Universal Dependencies, from BLiMP, or from a user's own files."""

import collections
from typing import NamedTuple

from pe_jax.data.benchmarks import blimp
from pe_jax.data.readers import conllu, records
from pe_jax.data.text import stem
from pe_jax.errors import require

_DEEPEST = 6  # words that are deeper in their tree share this class


class Item(NamedTuple):
    text: str
    spans: tuple[tuple[int, int], ...]  # of characters; a probe reads the mean state of each
    label: str
    group: str  # items of one group are never on both sides of a split


Phenomena = dict[str, list[Item]]


def from_treebank(pattern: str, limit: int | None) -> Phenomena:
    """Parts of speech, each feature, relations and depth, in the first `limit` sentences of each file."""
    phenomena: Phenomena = collections.defaultdict(list)
    for path in records.files(pattern, *conllu.SUFFIXES):
        for sentence in list(conllu.read(path))[:limit]:
            for word, depth in zip(sentence.words, conllu.depths(sentence.heads), strict=True):
                labels = {"part of speech": word.part_of_speech, "depth": str(min(depth, _DEEPEST))}
                labels |= {f"feature {key}": value for key, value in word.features.items()}
                for name, label in labels.items():
                    phenomena[name].append(Item(sentence.text, (word.span,), label, sentence.text))
                if word.head:
                    spans = word.span, sentence.words[word.head - 1].span
                    relation = word.relation.split(":")[0]
                    phenomena["relation"].append(Item(sentence.text, spans, relation, sentence.text))
    return dict(phenomena)


def from_blimp(pattern: str, limit: int | None) -> Phenomena:
    """Whether a sentence is the grammatical one of its pair, for each paradigm."""
    return {
        paradigm.name: [
            Item(text, ((0, len(text)),), label, pair[0])
            for pair in paradigm.pairs[:limit]
            for text, label in zip(pair, ("good", "bad"), strict=True)
        ]
        for paradigm in blimp.read(pattern)
    }


def from_files(pattern: str, limit: int | None) -> Phenomena:
    """A phenomenon for each file of JSON Lines. docs/reference/analyses.md has the format."""
    phenomena: Phenomena = {}
    for path in records.files(pattern, ".jsonl"):
        require(stem(path) not in phenomena, f"{path} has the name of another set")
        items = phenomena[stem(path)] = list(map(_item, records.json_lines(path)[:limit]))
        require(
            len({len(item.spans) for item in items}) == 1,
            f"{path}: every line needs as many spans as the first",
        )
    return phenomena


def _item(record: records.Record) -> Item:
    text = record.words("text")
    label = record.content.get("label")
    require(
        isinstance(label, str | int),
        f"{record.where}: 'label' must be text or a whole number, not {label!r:.60}",
    )
    spans = [span.content for span in record.each("spans")] if record.has("spans") else [[0, len(text)]]
    for span in spans:
        is_span = (
            isinstance(span, list)
            and [type(x) for x in span] == [int, int]
            and 0 <= span[0] < span[1] <= len(text)
        )
        require(
            is_span,
            f"{record.where}: a span is [start, stop] within {len(text)} characters, not {span!r:.60}",
        )
    return Item(
        text,
        tuple((start, stop) for start, stop in spans),
        str(label).strip(),
        str(record.content.get("group", text)),
    )
