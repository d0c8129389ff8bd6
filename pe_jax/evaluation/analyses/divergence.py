"""How unlike are two models' attention patterns? The measure is that of Kazemnejad et al. (arXiv 2305.19466)."""

import collections

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy import special

from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Sample
from pe_jax.evaluation.subject import Progress, Rows, Subject, unwatched
from pe_jax.models import capture


def evaluate(subject: Subject, other: Subject, sample: Sample, progress: Progress = unwatched) -> Rows:
    """One row for each layer that both have: the least divergence between a head of one and a head of the other.

    Two heads' divergence is Jensen-Shannon's, in nats, as a mean over up to 32 queries of each sequence.
    """
    queries = samples.queries(1, sample.tokens.shape[1] - 1)
    found = collections.defaultdict(list)
    for done, tokens in enumerate(sample.tokens[:, None], 1):
        for pair in zip(*(capture.layers(each.model, tokens) for each in (subject, other)), strict=False):
            ours, theirs = (np.concatenate([x[0] for _, x in layer.attention(queries)], 1) for layer in pair)
            found[pair[0].number].append(between_heads(ours, theirs))
        progress(done / len(sample.tokens))
    return [
        {"run": subject.name, "against": other.name, "layer": number}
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
