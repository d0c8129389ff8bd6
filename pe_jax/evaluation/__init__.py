"""Measurements of trained models. Each evaluation is one file, with an `Evaluation`, and one entry here."""

from pe_jax import values
from pe_jax.errors import require_choice
from pe_jax.evaluation.base import Evaluation

EVALUATIONS: dict[str, type[Evaluation]] = values.classes(
    __name__,
    {
        "length": "measures.length:Length",
        "resolution": "measures.resolution:Resolution",
        "retrieval": "measures.retrieval:Retrieval",
        "ruler": "benchmarks.ruler:Ruler",
        "longppl": "measures.longppl:LongPPL",
        "perplexity": "measures.perplexity:Perplexity",
        "documents": "measures.documents:Documents",
        "accuracy": "measures.accuracy:Accuracy",
        "flip_flop": "measures.flip_flop:FlipFlop",
        "ranks": "measures.ranks:Ranks",
        "blimp": "benchmarks.blimp:Blimp",
        "syntaxgym": "benchmarks.syntaxgym:SyntaxGym",
        "lambada": "benchmarks.lambada:Lambada",
        "choice": "benchmarks.choice:Choice",
        "zeroshot": "benchmarks.zeroshot:ZeroShot",
        "classification": "measures.classification:Classification",
        "loss": "measures.loss:Loss",
        "translation": "measures.translation:Translation",
        "harness": "benchmarks.harness:Harness",
        "frequencies": "analyses.frequencies:Frequencies",
        "probes": "analyses.probes:Probes",
        "similarity": "analyses.similarity:Similarity",
        "readout": "analyses.readout:Readout",
        "entropy": "analyses.entropy:Entropy",
        "distance": "analyses.distance:Distance",
        "divergence": "analyses.divergence:Divergence",
        "mass": "analyses.mass:Mass",
        "spectrum": "analyses.spectrum:Spectrum",
        "subspaces": "analyses.subspaces:Subspaces",
        "discriminability": "analyses.discriminability:Discriminability",
        "theorem": "measures.theorem:Theorem",
        "roles": "analyses.roles:Roles",
        "structure": "analyses.structure:Structure",
        "linguistics": "analyses.linguistics:Linguistics",
        "temperature": "measures.temperature:Temperature",
    },
)


def named(name: str) -> type[Evaluation]:
    require_choice("evaluation", name, EVALUATIONS)
    return EVALUATIONS[name]
