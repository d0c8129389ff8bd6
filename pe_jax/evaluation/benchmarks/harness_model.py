"""A model for lm-evaluation-harness. It cuts no input unless it is told to, and then it counts what it cut."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pe_jax.errors import optional, require
from pe_jax.evaluation import scoring
from pe_jax.evaluation.base import Progress, no_progress
from pe_jax.evaluation.completion import batches, complete
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.evaluation.measures import perplexity
from pe_jax.models.generation import Sampling

_LM: Any = optional("lm_eval.api.model", "harness").LM
_UTILITIES: Any = optional("lm_eval.models.utils", "harness")

# Settings of transformers' `generate` that we lack, each at the value that turns it off.
_WITHOUT_EFFECT = dict.fromkeys(
    ("num_beams", "num_return_sequences", "repetition_penalty", "length_penalty"), 1
)
_WITHOUT_EFFECT |= dict.fromkeys(("no_repeat_ngram_size", "min_new_tokens", "min_length", "min_p"), 0)


class HarnessModel(_LM):
    """Pass one as the `model` of `lm_eval.simple_evaluate`.

    Args:
        context: Cuts each input to its last so many tokens. By default an input that the encoding cannot
            hold raises, and one that is longer than the training length gets a warning.
        seed: Of sampled generation.

    Attributes:
        cut: How many inputs were cut, by the name of their task.
    """

    def __init__(
        self,
        subject: LoadedModel,
        *,
        context: int | None = None,
        seed: int = 0,
        progress: Progress = no_progress,
    ) -> None:
        super().__init__()
        subject.require_causal()
        self.subject, self.context, self._progress = subject, context, progress
        self.cut: collections.Counter[str] = collections.Counter()
        self._seeds = np.random.default_rng(seed)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        tokenizer = self.subject.tokenizer
        whole = [
            scoring.continuations(tokenizer, request.args[0], [request.args[1]])[0] for request in requests
        ]
        scored = scoring.score(self.subject.model, self._fit(requests, whole), self._progress)
        return [(score.log_likelihood, bool(score.is_greedy.all())) for score in scored]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Every token is scored once, in windows that do not overlap, as the harness's own models do it."""
        length = self.context or self.subject.train_length
        windows = [list(perplexity.windows(self._document(request), length, length)) for request in requests]
        scored = iter(scoring.score(self.subject.model, list(itertools.chain(*windows)), self._progress))
        return [sum(next(scored).log_likelihood for _ in document) for document in windows]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        settings = [_generation(request.args[1], self.subject.tokenizer.eos) for request in requests]
        # The new tokens take up context too, so the prompt is fitted with room for them after it.
        whole = [
            scoring.Request(np.pad(prompt, (0, steps)), len(prompt))
            for prompt, (steps, _, _) in zip(map(self._document, requests), settings, strict=True)
        ]
        prompts = [tokens[:start] for tokens, start in self._fit(requests, whole)]

        groups = collections.defaultdict(list)
        for index, setting in enumerate(settings):
            groups[setting].append(index)

        texts: dict[int, str] = {}
        for (steps, stop, sampling), members in groups.items():
            for places in batches([prompts[index] for index in members]):
                batch = [members[place] for place in places]
                starts = [prompts[index] for index in batch]
                seed = int(self._seeds.integers(2**31))
                done = complete(
                    self.subject, starts, steps, stop=stop, sampling=sampling, seed=seed, alone=True
                )
                texts |= {index: completion.text for index, completion in zip(batch, done, strict=True)}
                self._progress(len(texts) / len(prompts))
        return [texts[index] for index in range(len(prompts))]

    def _document(self, request: Any) -> np.ndarray:
        return self.subject.documents([request.args[0]])[0]

    def _fit(self, requests: Sequence[Any], whole: list[scoring.Request]) -> list[scoring.Request]:
        fitted, was_cut = scoring.cut_to_context(self.subject, whole, self.context)
        self.cut.update(request.task_name for request in itertools.compress(requests, was_cut))
        return fitted


def _generation(given: dict[str, Any], eos: str | None) -> tuple[int, tuple[str, ...], Sampling]:
    """The steps, the strings to stop at and the sampling that a task's `generation_kwargs` ask for."""
    options = _UTILITIES.normalize_gen_kwargs({key: x for key, x in given.items() if x is not None})
    until = _UTILITIES.handle_stop_sequences(options.pop("until"), eos)
    steps, samples = options.pop("max_gen_toks"), options.pop("do_sample")
    temperature = float(options.pop("temperature", 1.0))
    top_k, top_p = options.pop("top_k", 0), options.pop("top_p", None)
    others = [f"{key}={value!r}" for key, value in options.items() if value != _WITHOUT_EFFECT.get(key)]
    require(not others, f"these generation_kwargs are not supported: {', '.join(others)}")
    sampling = Sampling(temperature, top_k or None, top_p) if samples and temperature else Sampling()
    return steps, tuple(filter(None, until)), sampling
