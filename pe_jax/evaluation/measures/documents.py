"""The likelihood of each document, so that one can be set beside another, as a variant of DNA beside its reference."""

import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

import numpy as np
from etils import epath
from matplotlib.figure import Figure

from pe_jax import options
from pe_jax.data import per_token, text
from pe_jax.data.readers import corpus, fasta, midi, music, records, rows
from pe_jax.data.tokenizers import Tokenizer, fixed
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import UserError, require, require_choice
from pe_jax.evaluation import base, plots, scoring
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.evaluation.measures import perplexity
from pe_jax.rows import Metric, Row, Rows, Summary

_NAME_FIELDS = "id", "name"


def read(pattern: str, tokenizer: Tokenizer, field: str) -> dict[str, str]:
    """Each document's text, by its name. None is left out, whatever it repeats."""
    paths, found, size = corpus.files(pattern), dict[str, str](), 0
    if any(map(music.is_named, paths)):  # which may have a catalogue beside them
        paths = records.files(pattern, *midi.SUFFIXES)
    has_fields = any(map(rows.has_fields, paths))
    require(
        has_fields or field == Documents.text_field, f"--text-field cannot apply: {pattern} has no fields"
    )
    root = os.path.commonpath([str(path.parent) for path in paths])
    for path in paths:
        for name, content in _named(path, os.path.relpath(str(path), root), tokenizer, field):
            require(name not in found, f"{path}: two documents are named {name}")
            size += len(found.setdefault(name, content))
            require(size <= options.MOST_TOKENS, f"{pattern} has over {options.MOST_TOKENS:,} characters")
    require(found, f"{pattern} has no text to score")
    return found


def _named(path: epath.Path, name: str, tokenizer: Tokenizer, field: str) -> Iterator[tuple[str, str]]:
    if music.is_named(path):
        yield name, music.read(path, tokenizer)
    elif text.suffix(path) in fasta.SUFFIXES:
        for own, parts in itertools.groupby(fasta.read([path]), lambda stretch: stretch.name):
            yield own, b"".join(part.letters.tobytes() for part in parts).decode()
    elif text.suffix(path) in (".jsonl", ".ndjson", ".json"):
        for number, record in enumerate(records.json_lines(path), 1):
            given = [record.content[key] for key in _NAME_FIELDS if record.has(key)]
            yield next((str(x) for x in given if x is not None), f"{name}:{number}"), record.words(field)
    else:
        found = ["".join(map(str, pieces)) for pieces in corpus.documents([path], field, _refuse_ids)]
        require(found, f"{path} has no text to score")
        yield from ((f"{name}:{n}" if len(found) > 1 else name, each) for n, each in enumerate(found, 1))


def _refuse_ids(path: epath.Path) -> NoReturn:
    raise UserError(f"{path} has token ids, and this scores text: decode them, or use `eval perplexity`")


def evaluate(
    loaded: LoadedModel,
    texts: Mapping[str, str],
    length: int,
    stride: int,
    reference: str | None = None,
    progress: Progress = no_progress,
) -> Rows:
    """One row for each document. A log-likelihood is in nats, and a loss in nats a token."""
    loaded.require_causal()
    documents, tokenizer = loaded.documents(list(texts.values())), loaded.tokenizer
    parts = [_runs(document, tokenizer) for document in documents]
    requests = [[x for run in own for x in perplexity.windows(run, length, stride)] for own in parts]
    scored = iter(scoring.score(loaded.model, list(itertools.chain(*requests)), progress))
    found: dict[str, Row] = {}
    for name, document, own in zip(texts, documents, requests, strict=True):
        require(own, f"the document {name} has no token to score")
        losses = np.concatenate([next(scored).losses for _ in own])
        total, size = float(losses.sum()), tokenizer.count_bytes(per_token.ids(document))
        found[name] = {
            "run": loaded.name,
            "document": name,
            "log_likelihood": -total,
            "loss": total / len(losses),
            "bits_per_byte": total / math.log(2) / size,
            "tokens": len(losses),
            "bytes": size,
        }
    if reference is not None:
        for row in found.values():
            row["log_ratio"] = row["log_likelihood"] - found[reference]["log_likelihood"]
    return list(found.values())


def _runs(document: np.ndarray, tokenizer: Tokenizer) -> list[np.ndarray]:
    """An unknown base is a separator, after which DNA starts afresh, as it does in training."""
    is_symbols = isinstance(tokenizer, fixed.Symbols)
    starts = np.flatnonzero(is_symbols & (document == tokenizer.separator))[1:]
    return [run for run in np.split(document, starts) if len(run) > 1]


def plot(rows: Rows) -> Figure:
    return plots.dots(rows, "document", "log_ratio" if "log_ratio" in rows[0] else "loss", None)


class Documents(base.ScaledModelEvaluation):
    default_scoring = ("causal",)

    data: str = options.path("FASTA, JSON Lines, MIDI or text files", options.REQUIRED)
    reference: str | None = options.option("give each log-likelihood minus this document's", metavar="NAME")
    text_field: str = options.option("of JSON Lines or Parquet", "text", metavar="NAME")
    length: int | None = options.count(
        "the window (default: each model's training length)", most=options.LONGEST
    )
    stride: int | None = options.count("how far it moves (default: half of it)", most=options.LONGEST)
    scoring: tuple[str, ...] | None = options.scoring(default_scoring, joint=True)
    parser: str | None = options.parser()

    view = View(
        {"run": "", "document": "", "log_likelihood": ",.3f", "log_ratio": "+,.3f", "loss": ".3f"}
        | {"bits_per_byte": ".3f", "tokens": ",", "bytes": ","},
        plot,
        Summary(("document",), (Metric("loss"), Metric("log_ratio")), title="Single documents"),
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        read_as = functools.cache(lambda tokenizer: read(self.data, tokenizer, self.text_field))
        for source in models:
            length, texts = self.length or source.train_length, read_as(source.tokenizer())
            stride = self.stride or max(length // 2, 1)
            source.abstract_model().at_length(length).body.check_length(length)
            require(stride <= length, f"--stride would skip tokens: the window is only {length}")
            if self.reference is not None:
                require_choice("document", self.reference, texts)
            encoded = source.tokenizer().encode_batch(list(texts.values()))
            perplexity.require_few_windows(encoded, length, stride)
            measure = functools.partial(
                evaluate, texts=texts, length=length, stride=stride, reference=self.reference
            )
            targets = sha256_of_examples(list(texts), list(map(sha256_of_examples, encoded)))
            yield Job(source, targets, measure)
