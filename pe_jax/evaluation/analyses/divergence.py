"""How unlike are two models' attention patterns? The measure is that of Kazemnejad et al. (arXiv 2305.19466)."""

import collections
import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy import special

from pe_jax import options
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.base import Job, Progress, Runs, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import capture, language
from pe_jax.rows import Metric, Rows, Summary


def evaluate(
    loaded: LoadedModel, other: LoadedModel, sample: Sample, progress: Progress = no_progress
) -> Rows:
    """One row for each layer that both have: the least divergence between a head of one and a head of the other.

    Two heads' divergence is Jensen-Shannon's, in nats, as a mean over up to 32 queries of each sequence.
    """
    queries = samples.queries(1, sample.tokens.shape[1] - 1)
    found = collections.defaultdict(list)
    numbers = set(capture.attending(loaded.model, loaded.name)) & set(
        capture.attending(other.model, other.name)
    )
    require(numbers, f"{loaded.name} and {other.name} have attention in none of the same layers")
    for done, tokens in enumerate(sample.tokens[:, None], 1):
        for pair in zip(*(capture.layers(each.model, tokens) for each in (loaded, other)), strict=False):
            if pair[0].number not in numbers:
                continue
            ours, theirs = (np.concatenate([x[0] for _, x in layer.attention(queries)], 1) for layer in pair)
            found[pair[0].number].append(between_heads(ours, theirs))
        progress(done / len(sample.tokens))
    return [
        {"run": loaded.name, "against": other.name, "layer": number}
        | {"divergence": means.min(), "mean_over_heads": means.min(axis=1).mean()}
        for number, matrices in found.items()
        for means in [np.mean(matrices, axis=0, dtype=float)]
    ]


def between_heads(
    ours: Float[np.ndarray, "H R T"], theirs: Float[np.ndarray, "G R T"]
) -> Float[np.ndarray, "H G"]:
    def entropy(weights: np.ndarray) -> np.ndarray:
        return special.entr(weights).sum(axis=-1).mean(axis=-1)

    mixed = np.array([entropy((head + theirs) / 2) for head in ours])
    return np.maximum(mixed - (entropy(ours)[:, None] + entropy(theirs)) / 2, 0)


def plot(rows: Rows) -> Figure:
    rows = [row | {"title": f"against {row['against']}"} for row in rows]
    return plots.panels(rows, "title", "run", "layer", {"divergence": "least divergence (nats)"})


class Divergence(Analysis):
    against: str = options.option("the model to compare each with", options.REQUIRED, metavar="RUN")

    view = View(
        {"run": "", "layer": "d", "divergence": ".3f", "mean_over_heads": ".3f"},
        plot,
        Summary(("layer",), (Metric("divergence"),)),
    )

    def plan(self, runs: Runs) -> Iterator[Job]:
        models, other = runs.models(language.LanguageModel), runs.other(self.against)
        for source in models:
            require(
                source.tokenizer().content == other.tokenizer().content,
                f"{source.name} and {other.name} have different tokenizers, so their patterns do not line up",
            )
            require(
                source.abstract_model().given_inputs or not other.abstract_model().given_inputs,
                f"{other.name} needs a parse: name it as a RUN, --against {source.name}",
            )
        chosen, theirs = list(map(self.sample, models)), other.load()
        for source, sample in zip(models, chosen, strict=True):
            measure = functools.partial(evaluate, other=theirs, sample=sample)
            yield Job(source, sha256_of_examples(sample.digest, other.step), measure)
