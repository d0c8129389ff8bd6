"""Each evaluation and analysis, against the forward pass over the tokens that it reads."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import pe_jax as pe
from benchmarks.features import cases
from benchmarks.features.cases import Case, Feature
from benchmarks.features.inputs import LENGTH, Inputs
from pe_jax import options
from pe_jax.evaluation import packing, scoring
from pe_jax.evaluation.measures import resolution, translation
from pe_jax.models import capture, generation
from pe_jax.models.heads.vision import ImageClassifier

_IMAGE_SIZE = 64

# Each function through which an evaluation runs a model, and the tokens that its arguments hold.
_READERS = [
    (packing, "states", lambda model, sequences, *_: sum(map(len, sequences))),
    (scoring, "token_losses", lambda model, sequences, *_: sequences[:, 1:].size),
    (capture, "layers", lambda model, tokens: tokens.size),
    (generation, "generate", lambda model, prompts, steps, **_: sum(len(p) + steps for p in prompts)),
    (resolution, "evaluate", lambda loaded, indices, cases, **_: _patches(loaded.model, indices, cases)),
    (translation.beam, "translate", lambda model, sources, _, search, *__: _searched(sources, search)),
]


def _patches(model: Any, indices: np.ndarray, cases: list) -> int:
    return len(indices) * sum(model.tokens(size) for _, size in cases)


def _searched(sources: list, search: Any) -> int:
    """The sources, and a translation as long as its source for each beam."""
    return (1 + search.beams) * sum(map(len, sources))


@contextlib.contextmanager
def _counting_tokens(counts: list[int]) -> Iterator[None]:
    def counted(function: Callable, tokens: Callable, *arguments: Any, **keywords: Any) -> Any:
        counts.append(tokens(*arguments, **keywords))
        return function(*arguments, **keywords)

    with contextlib.ExitStack() as stack:
        for module, name, tokens in _READERS:
            stack.enter_context(
                mock.patch.object(module, name, functools.partial(counted, getattr(module, name), tokens))
            )
        yield


def _layers(model: Any, tokens: jax.Array) -> jax.Array:
    """A translator's encoder stands in for its decoder, which has as many layers."""
    return model.encode(tokens, tokens) if model.has_source else model.body(tokens)


@functools.cache
def _seconds_a_token(run: pe.runs.Trained) -> float:
    """The cost of the model's layers, without its logits, on a batch of about 1,024 tokens."""
    model = run.module
    if isinstance(model, ImageClassifier):
        batch = np.zeros((4, _IMAGE_SIZE, _IMAGE_SIZE, 3), np.uint8)
        forward, tokens = ImageClassifier.states, len(batch) * model.tokens(batch.shape[1:3])
    else:
        length = min(run.train_length, LENGTH)
        batch = np.ones((1024 // length, length), np.int32)
        forward, tokens = _layers, batch.size
    call = functools.partial(jax.jit(forward).lower(model, batch).compile(), model, batch)
    first = cases.seconds(call)
    return (first if first > 5 else cases.warm(call)()) / tokens


def evaluation(name: str, model: Callable[[Inputs], str], settings: Callable[[Inputs, int], dict]) -> Feature:
    """The Python call is on a model that is open already, and the command loads it."""

    def case(inputs: Inputs, scale: int) -> Case:
        run, given, counts = inputs.opened(model(inputs)), settings(inputs, scale), []

        def python() -> None:
            counts.clear()
            with _counting_tokens(counts):
                pe.evaluate(name, run, **given)

        def forget_results() -> None:
            if run.directory is not None:
                shutil.rmtree(Path(run.directory, "results"), ignore_errors=True)

        def floor() -> float:
            return sum(counts) * _seconds_a_token(run)

        flags = [part for key, value in given.items() for part in (options.flag(key), str(value))]
        flags += ["--dtype", inputs.dtype] if inputs.dtype else []
        size = " ".join(f"{key}={value}" for key, value in given.items() if isinstance(value, int))
        return Case(
            size, python, "forward pass", floor, ["eval", name, model(inputs), *flags], forget_results
        )

    return case


def _llama(inputs: Inputs) -> str:
    return inputs.public("llama")


def _gpt2(inputs: Inputs) -> str:
    return inputs.public("gpt2")


def _toy(preset: str, settings: Callable[[Inputs], dict]) -> Callable[[Inputs], str]:
    """The first run of a preset, after one step."""

    def folder(inputs: Inputs) -> str:
        return str(min(Path(inputs.trained(preset, settings(inputs))).rglob("config.yaml")).parent)

    return folder


def _sampled(sequences: int = 2) -> Callable[[Inputs, int], dict]:
    return lambda inputs, scale: {"data": inputs.text(), "length": LENGTH, "sequences": sequences * scale}


def _limited(data: str, limit: int, key: str = "data") -> Callable[[Inputs, int], dict]:
    return lambda inputs, scale: {key: inputs.data(data), "limit": limit * scale}


def _divergence(inputs: Inputs, scale: int) -> dict:
    return _sampled(1)(inputs, scale) | {"against": _llama(inputs)}


def _longppl(inputs: Inputs, scale: int) -> dict:
    every_token_is_key = {"gain": -100.0, "loss": 100.0}
    return {"data": inputs.text(), "evaluator": _llama(inputs), "documents": scale} | every_token_is_key


def _ruler(inputs: Inputs, scale: int) -> dict:
    return {"tasks": "niah_single_1", "lengths": 512, "trials": scale, "new_tokens": 8}


def _zeroshot(inputs: Inputs, scale: int) -> dict:
    return {
        "piqa": inputs.data("downstream/piqa"),
        "lambada": inputs.data("downstream/lambada"),
        "limit": 2 * scale,
    }


def _multi30k(inputs: Inputs) -> dict:
    paths = {
        "data.path": inputs.data("multi30k/val"),
        "data.validation_path": inputs.data("multi30k/test_2016_flickr"),
    }
    return paths | {"data.vocab_size": 1024, "model.layers": 1}


def _three_streams(inputs: Inputs) -> dict:
    return {
        "data.path": inputs.text(),
        "data.tokenizer": "bytes",
        "sweep.model.encoding": ["streams(width=16)"],
    }


ONE_RUN = {"sweep.model.encoding": ["rope"], "sweep.seed": [0]}

_ANALYSES = ["frequencies", "similarity", "readout", "entropy", "distance", "mass"]
_PLANS = {
    **dict.fromkeys(_ANALYSES, (_llama, _sampled())),
    "probes": (_llama, _sampled(3)),
    "structure": (_llama, _sampled(3)),
    "divergence": (_llama, _divergence),
    "spectrum": (_gpt2, _sampled()),
    "subspaces": (_gpt2, _sampled()),
    "roles": (
        _toy("three_streams", _three_streams),
        lambda inputs, scale: {"length": 64, "sequences": 32 * scale},
    ),
    "linguistics": (_llama, _limited("ud/en_ewt-ud-dev.conllu", 15, "treebank")),
    "length": (_llama, lambda inputs, scale: {"data": inputs.text(), "lengths": 512, "tokens": 128 * scale}),
    "perplexity": (
        _llama,
        lambda inputs, scale: {"data": inputs.text(), "length": LENGTH, "tokens": 384 * scale},
    ),
    "documents": (_llama, lambda inputs, scale: {"data": inputs.text(scale, 1200), "length": LENGTH}),
    "retrieval": (
        _llama,
        lambda inputs, scale: {"data": inputs.text(), "lengths": LENGTH, "depths": 0.5, "trials": scale},
    ),
    "longppl": (_llama, _longppl),
    "ruler": (_llama, _ruler),
    "blimp": (_llama, _limited("blimp/anaphor_gender_agreement.jsonl.gz", 20)),
    "syntaxgym": (_llama, _limited("syntaxgym/center_embed.json", 2)),
    "lambada": (_llama, _limited("downstream/lambada", 3)),
    "choice": (_llama, _limited("downstream/arc_easy", 2)),
    "zeroshot": (_llama, _zeroshot),
    "accuracy": (_toy("position_indexing", lambda _: ONE_RUN), lambda _, scale: {"problems": 500 * scale}),
    "flip_flop": (_toy("flip_flop", lambda _: ONE_RUN), lambda _, scale: {"sequences": 32 * scale}),
    "resolution": (
        _toy("image", lambda inputs: {"data.path": inputs.images(), "model.layers": 1}),
        lambda _, scale: {"sizes": _IMAGE_SIZE, "limit": 2 * scale},
    ),
    "translation": (_toy("translation", _multi30k), _limited("multi30k/test_2016_flickr", 8)),
}
FEATURES = {name: evaluation(name, *plan) for name, plan in _PLANS.items()}
