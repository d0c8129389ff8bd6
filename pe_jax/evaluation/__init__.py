"""Measurements of trained models. Each evaluation is one file, with an `Evaluation`, and one entry here.

A file is imported only when its evaluation is named, so that `--help` can list them all without JAX.
"""

import pkgutil
from typing import TYPE_CHECKING, NamedTuple

from pe_jax.errors import require_choice

if TYPE_CHECKING:
    from pe_jax.evaluation.base import Evaluation


class Entry(NamedTuple):
    location: str  # in this package, as "module:Class"
    summary: str  # for `--help`


EVALUATIONS = {
    "length": Entry("measures.length:Length", "the loss on the same targets as the context grows"),
    "resolution": Entry("measures.resolution:Resolution", "an image classifier's accuracy by image size"),
    "retrieval": Entry("measures.retrieval:Retrieval", "finding a needle in text, by length and depth"),
    "ruler": Entry("benchmarks.ruler:Ruler", "RULER's synthetic tasks by length, and the effective length"),
    "longppl": Entry("measures.longppl:LongPPL", "the perplexity of the tokens that need far context"),
    "perplexity": Entry("measures.perplexity:Perplexity", "the loss on whole documents, by a sliding window"),
    "documents": Entry("measures.documents:Documents", "the log-likelihood of each document"),
    "accuracy": Entry("measures.accuracy:Accuracy", "exact match on a task's own problems, by their length"),
    "flip_flop": Entry("measures.flip_flop:FlipFlop", "the share of a flip-flop's reads that are wrong"),
    "ranks": Entry("measures.ranks:Ranks", "the mean reciprocal rank of encodings over a sweep of tasks"),
    "blimp": Entry("benchmarks.blimp:Blimp", "grammar, by BLiMP's minimal pairs"),
    "syntaxgym": Entry("benchmarks.syntaxgym:SyntaxGym", "grammar, by SyntaxGym's tests of surprisal"),
    "lambada": Entry("benchmarks.lambada:Lambada", "guessing a passage's last word"),
    "choice": Entry("benchmarks.choice:Choice", "multiple choice: PIQA, ARC, HellaSwag and CBT"),
    "zeroshot": Entry("benchmarks.zeroshot:ZeroShot", "LAMBADA, BLiMP, CBT, HellaSwag, PIQA and ARC-Easy"),
    "classification": Entry(
        "measures.classification:Classification", "a fine-tuned run, by its task's metric"
    ),
    "loss": Entry("measures.loss:Loss", "the held-out loss of task=chat, or the scores of your own pe.Task"),
    "translation": Entry("measures.translation:Translation", "BLEU and chrF++, with a paired bootstrap"),
    "harness": Entry("benchmarks.harness:Harness", "any task of lm-evaluation-harness"),
    "frequencies": Entry("analyses.frequencies:Frequencies", "which of RoPE's or PoPE's frequencies matter"),
    "probes": Entry("analyses.probes:Probes", "whether position can be read from each layer"),
    "similarity": Entry("analyses.similarity:Similarity", "how alike the residual stream is, by lag"),
    "readout": Entry("analyses.readout:Readout", "each head's mean logit by lag, and the lag moment"),
    "entropy": Entry("analyses.entropy:Entropy", "how flat attention is, by position"),
    "distance": Entry("analyses.distance:Distance", "how far back each layer attends"),
    "divergence": Entry("analyses.divergence:Divergence", "how unlike two models' attention patterns are"),
    "mass": Entry("analyses.mass:Mass", "where attention goes during retrieval, by kind of layer"),
    "spectrum": Entry("analyses.spectrum:Spectrum", "the principal components and frequencies of position"),
    "subspaces": Entry("analyses.subspaces:Subspaces", "the angles between position and meaning"),
    "discriminability": Entry("analyses.discriminability:Discriminability", "how distinct positions are"),
    "theorem": Entry("measures.theorem:Theorem", "check a hand-built encoder for Parity-Odd at every length"),
    "roles": Entry("analyses.roles:Roles", "which term each head of a three-stream encoder relies on"),
    "structure": Entry("analyses.structure:Structure", "linear probes for position, segment and progress"),
    "linguistics": Entry("analyses.linguistics:Linguistics", "linear probes for linguistic phenomena"),
    "temperature": Entry("measures.temperature:Temperature", "fit a factor on each head's logits"),
}


def named(name: str) -> type["Evaluation"]:
    """Imports the class of the evaluation that has this name."""
    require_choice("evaluation", name, EVALUATIONS)
    return pkgutil.resolve_name(f"{__name__}.{EVALUATIONS[name].location}")
