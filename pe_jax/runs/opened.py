"""Trained runs and public models, from Python."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, Float, Int
from matplotlib.figure import Figure

from pe_jax import objects, storage, values
from pe_jax.data import per_token
from pe_jax.data.readers import music
from pe_jax.encodings import parse
from pe_jax.encodings.base import Encoding
from pe_jax.errors import require
from pe_jax.evaluation.completion import complete
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.evaluation.show import maps
from pe_jax.models import capture, precision, weights
from pe_jax.models.generation import Sampling
from pe_jax.models.language import LanguageModel
from pe_jax.models.pattern import entries
from pe_jax.run_layout import METRICS
from pe_jax.runs import chatting, export, held, metrics, run, sources
from pe_jax.tasks.own import Task


class Trained:
    """A trained model, as `load`, `pe.train` and `pe.sweep` give it.

    The methods need a decoder or a masked encoder; for any other model, call its `module`. A decoder that reads
    tags uses its own guesses. Whatever it computes, evaluates or exports is of the weights that it was opened with,
    even if its run is trained further, together with any change that you make to `module`.

    Attributes:
        directory: The run's folder, or None for a public model.
        train_length: The length that the model was trained at.
    """

    def __init__(self, source: sources.ModelSource, reading: held.Reading | None = None) -> None:
        self._source, self._reading = source, reading
        self.directory: epath.Path | None = source.folder
        self.train_length: int = source.train_length

    def __repr__(self) -> str:
        return f"<Trained {self._source.name}>"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`. A public model has none."""
        return [] if self.directory is None else metrics.read(self.directory / METRICS)

    @property
    def module(self) -> Any:
        """The Flax NNX module, with its weights."""
        return self._loaded.model

    @property
    def params(self) -> dict[str, Array]:
        """The weights by name, such as `body.stacks.0.mlp.up.kernel`. Like layers are stacked on the first axis."""
        return weights.split(self.module)[1]

    @property
    def encodings(self) -> list[Encoding]:
        """The encoding of each layer."""
        body = self._current().abstract_model().body
        return [kind.encoding for kind in body.pattern] * (body.config.layers // len(body.pattern))

    def encode(self, text: str) -> Int[np.ndarray, "T"]:
        """Tokenises text as the model reads a document.

        Args:
            text: The document.

        Returns:
            Its tokens, after the separator or between an encoder's special tokens. For an encoder that reads
            tags, each number also has its token's tag, from bit 24 up.

        Example:
            tokens = run.encode("def main(")[None]
        """
        return self._language.opened(self._loaded.documents([text])[0])

    def decode(self, tokens: Sequence[int] | Int[np.ndarray, "T"]) -> str:
        """Turns tokens back into text.

        Args:
            tokens: One sequence. Special tokens give nothing.

        Returns:
            The text.

        Example:
            assert run.decode(run.encode("def main(")) == "def main("
        """
        tokenizer, plain = self._loaded.tokenizer, per_token.ids(np.asarray(tokens))
        return tokenizer.decode(plain[plain < tokenizer.vocab_size])

    def logits(
        self, tokens: Int[Array | np.ndarray, "B T"], params: Mapping[str, Array] | None = None
    ) -> Float[Array, "B T vocab_size"]:
        """Runs the model. It works under `jax.jit` and `jax.grad`.

        Args:
            tokens: Integers, [batch, length]. One that is out of range raises, or if traced makes its row NaN.
            params: Weights to use in the place of the run's own, by their names in `params`. Any may be left out.

        Returns:
            The logits of the token after each, or in an encoder of the token at each.

        Example:
            gradients = jax.grad(lambda params: run.logits(tokens, params)[0, -1, 7])(run.params)
        """
        tokens, is_known = self._checked(tokens)
        with jax.core.eval_context():
            structure, own = weights.split(self._language.at_length(tokens.shape[1]))
        for name, x in (params or {}).items():
            require(name in own, f"the model has no weight named {name!r}")
            require(x.shape == own[name].shape, f"{name} has shape {own[name].shape}, not {x.shape}")
        with precision.full(self._language):
            return _logits(structure.merge(own | dict(params or {})), tokens, is_known)

    def states(self, tokens: Int[np.ndarray, "B T"]) -> list[Float[Array, "B T width"]]:
        """Runs the model a layer at a time.

        Args:
            tokens: Integers, [batch, length].

        Returns:
            The residual stream after each layer.

        Example:
            last = run.states(run.encode("def main(")[None])[-1]
        """
        with precision.full(self._language):
            return [layer.after for layer in capture.layers(self._language, self._checked(tokens)[0])]

    def attention(self, tokens: Int[np.ndarray, "B T"]) -> Iterator[Float[np.ndarray, "B H T T"]]:
        """Computes the weights of attention, a layer at a time.

        Args:
            tokens: Integers, [batch, length].

        Returns:
            An iterator over the layers that have attention. Each gives [batch, heads, queries, keys], with 0
            for a hidden key.

        Example:
            first, *later = run.attention(run.encode("def main(")[None])
        """
        return maps.by_layer(self._language, self._checked(tokens)[0])

    def plot_attention(
        self, text: str, *, layers: Sequence[int] | None = None, heads: Sequence[int] | None = None
    ) -> Figure:
        """Draws the maps of attention on a text, as `pe-jax attention` does.

        Args:
            text: The document.
            layers: Those to draw, counting from 0. By default, all.
            heads: The same.

        Returns:
            A Matplotlib figure, with a row for each layer and a column for each head.

        Example:
            run.plot_attention("The tide is in.", layers=[0, 3]).savefig("attention.png")
        """
        loaded = dataclasses.replace(self._loaded, model=self._language)
        return maps.plot(maps.of_text(loaded, text, layers, heads))

    def read_midi(self, path: str | os.PathLike, *, bars: int | None = None) -> str:
        """Reads a MIDI file as text, for a run of `task=midi` or `task=jsb`.

        Args:
            path: The file.
            bars: Takes only so many bars, of four beats, from its start.

        Returns:
            The text, for `generate` or `encode`.

        Example:
            prompt = run.read_midi("prelude.mid", bars=4)
        """
        return music.read(storage.path(path), self._source.tokenizer(), bars)

    def write_midi(
        self, text: str, path: str | os.PathLike, *, tempo_of: str | os.PathLike | None = None
    ) -> None:
        """Writes the text of a model of music as a MIDI file.

        Args:
            text: Its symbols, with spaces between them.
            path: The file.
            tempo_of: A MIDI file whose opening tempo it takes. By default it has 120 beats a minute.

        Returns:
            Nothing.

        Example:
            run.write_midi(prompt + run.generate([prompt], tokens=500, temperature=1.0)[0], "more.mid")
        """
        like = None if tempo_of is None else storage.path(tempo_of)
        storage.write(storage.path(path), music.written(text, self._source.tokenizer(), like))

    def generate(
        self,
        prompts: Sequence[str],
        *,
        tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Sequence[str] = (),
        seed: int = 0,
        chat: bool = False,
    ) -> list[str]:
        """Continues each prompt, as `pe-jax generate` does.

        Args:
            prompts: The start of each document.
            tokens: The most new tokens.
            temperature: Of the sampling. 0 is greedy.
            top_k: Samples among this many of the likeliest tokens.
            top_p: Samples among the likeliest tokens that sum to this.
            stop: A text ends before any of these.
            seed: Of the sampling.
            chat: Whether each prompt is a user's message, to reply to by the model's chat template.

        Returns:
            What follows each prompt.

        Example:
            texts = run.generate(["import", "class A"], tokens=32, temperature=0.8)
        """
        require(
            not isinstance(prompts, str) and not isinstance(stop, str),
            "prompts and stop are lists of strings",
        )
        loaded, encoded = self._loaded, list(map(self.encode, prompts))
        if chat:
            loaded, encoded = chatting.asked(self._source, loaded, prompts)
        sampling = Sampling(temperature, top_k, top_p)
        return [
            each.text for each in complete(loaded, encoded, tokens, stop=stop, sampling=sampling, seed=seed)
        ]

    def export(self, folder: str | os.PathLike, *, dtype: str | None = None) -> Path:
        """Writes the weights, the config and the tokenizer for transformers, as `pe-jax export` does.

        Args:
            folder: A local one that is new or empty.
            dtype: "float32", "bfloat16" or "float16". By default the one that the weights are stored in.

        Returns:
            The folder.

        Example:
            model = transformers.AutoModelForCausalLM.from_pretrained(run.export("exported"), trust_remote_code=True)
        """
        return export.write(self._current(), os.fspath(folder), dtype, lambda: self.module)

    def for_harness(self, *, context: int | None = None, seed: int = 0) -> Any:
        """Wraps the model for lm-evaluation-harness, which needs the `harness` extra.

        Args:
            context: Cuts inputs to this many tokens. By default none is cut.
            seed: Of any sampling.

        Returns:
            The `model` for `lm_eval.simple_evaluate`.

        Example:
            results = lm_eval.simple_evaluate(model=run.for_harness(), tasks=["lambada_openai"])
        """
        from pe_jax.evaluation.benchmarks.harness_model import HarnessModel  # which needs the extra

        return HarnessModel(self._loaded, context=context, seed=seed)

    def _current(self) -> sources.ModelSource:
        """The model as it is now. One that has not been read stays so, since a whole sweep may not fit in memory."""
        return self._source if self._reading is None else held.Held(self._source, self._reading)

    @property
    def _loaded(self) -> LoadedModel:
        if self._reading is None:
            with jax.core.eval_context():  # the first use may be inside `jax.jit`
                self._reading = held.Reading.of(self._source)
        return self._reading.loaded

    @property
    def _language(self) -> LanguageModel:
        is_language = isinstance(model := self.module, LanguageModel)
        require(is_language, f"{self._source.name} is {model.description}, and this needs a language model")
        return model

    def _checked(self, tokens: Any) -> tuple[Any, Any]:
        """The tokens as 32-bit integers, and whether each row has only those that the model knows."""
        is_traced, body = isinstance(tokens, jax.core.Tracer), self._language.body
        tokens = tokens if is_traced else np.asarray(tokens)
        is_batch = tokens.ndim == 2 and tokens.size and tokens.dtype.kind in "iu"
        require(
            is_batch,
            f"tokens must be integers of shape [batch, length], not {tokens.dtype}{list(tokens.shape)}",
        )
        last = max([self._language.vocab_size - 1, *(() if body.config.causal else body.specials)])
        is_known = ((tokens >= 0) & (per_token.ids(tokens) <= last)).all(axis=1)
        require(is_traced or is_known.all(), f"tokens must be from 0 to {last}")
        return tokens.astype(np.int32), is_known


def load(
    name: str | os.PathLike,
    *,
    encoding: Encoding | Sequence[Encoding] | None = None,
    task: Task | type[Task] | None = None,
    scaling: str | None = None,
    dtype: str | None = None,
    parser: str | None = None,
    trust_code: bool = False,
    step: int | None = None,
) -> Trained:
    """Opens a run's newest whole checkpoint, or a public model, on the active mesh or else on every device.

    Args:
        name: A run's directory, `hf:NAME`, or a folder in Hugging Face's format.
        encoding: The object that the run had as `model.encoding`, if that was your own; or a list of such.
        task: The object that the run had as its task, if that was your own.
        scaling: As `--scaling` takes one, such as "yarn(factor=4)".
        dtype: As `--dtype`: "float32" or "bfloat16", to hold the weights in and to compute in.
        parser: As `--parser`, for an encoder that reads tags.
        trust_code: Whether to import the Python files that a run names as its encoding or its task.
        step: As `--step`: opens the checkpoint that the run has kept of this step, in place of the newest.

    Returns:
        The model, with its weights read.

    Example:
        run = pe.runs.load("runs/damped", encoding=Damped(start=-2))
    """
    encodings = [encoding] if isinstance(encoding, Encoding) else list(encoding or ())
    require(all(isinstance(x, Encoding) for x in encodings), f"encoding= takes objects, not {encoding!r:.60}")
    given = [*map(parse.text_of, encodings), *([] if task is None else [objects.name(task)])]
    source = sources.one(
        os.fspath(name), trust_code=trust_code, parser=parser, objects=objects.NAME.findall(",".join(given))
    )
    if step is not None:
        source = source.at_step(values.convert(int, step, "step"))
    source.abstract_model()  # which raises if an object is missing
    if given:
        _require_made_with(source, given)
    source = source.in_dtype(dtype)
    if scaling is not None:
        source = sources.Scaled(source, scaling)
        require(source.changes_model(), f"the scaling {scaling} changes nothing in {name}")
    return Trained(source, held.Reading.of(source))


def _require_made_with(source: sources.ModelSource, given: list[str]) -> None:
    """So that an object which the run never had is not accepted and ignored."""
    if source.folder is None:
        encoding, known = source.abstract_model().body.config.encoding, set()
    else:
        config = run.Run(source.folder).config
        encoding, known = config.model.encoding, {config.task.name}
    known |= {x for entry in entries(encoding) for x in values.split(entry.encoding, "+")}
    for text in given:
        require(set(values.split(text, "+")) <= known, f"{source.name} was not made with {text}")


@jax.jit
def _logits(model: LanguageModel, tokens: Array, is_known: Array) -> Array:
    return jnp.where(is_known[:, None, None], model.logits(model.body(model.inputs(tokens))), jnp.nan)
