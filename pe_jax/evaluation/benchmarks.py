"""Zero-shot benchmarks. Each text is scored as a document of its own, and a tie counts as wrong."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from pe_jax.data.benchmarks.blimp import Paradigm
from pe_jax.data.benchmarks.choice import Benchmark
from pe_jax.data.benchmarks.syntaxgym import Regions, Suite
from pe_jax.data.tokenizers import Tokenizer, Tokens, shared_length
from pe_jax.evaluation import scoring, statistics
from pe_jax.evaluation.scoring import Request
from pe_jax.evaluation.subject import Progress, Rows, Subject, unwatched


def blimp(subject: Subject, paradigms: Sequence[Paradigm], progress: Progress = unwatched) -> Rows:
    """How often the grammatical sentence is the likelier, for each paradigm and as their mean."""
    texts = [text for paradigm in paradigms for pair in paradigm.pairs for text in pair]
    documents = subject.documents(texts)
    pairs = zip(documents[::2], documents[1::2], strict=True)
    requests = [request for pair in pairs for request in _from_first_difference(subject, pair)]
    scores = np.array([each.log_likelihood for each in scoring.score(subject.model, requests, progress)])
    same = [
        np.array_equal(good.tokens, bad.tokens)
        for good, bad in zip(requests[::2], requests[1::2], strict=True)
    ]
    right = iter((scores[::2] > scores[1::2]) & ~np.array(same))
    rows = [
        {"run": subject.name, "paradigm": paradigm.name, "phenomenon": paradigm.phenomenon, "chance": 0.5}
        | statistics.accuracy([next(right) for _ in paradigm.pairs])
        for paradigm in paradigms
    ]
    return statistics.with_mean(rows, "paradigm", "chance")


def syntaxgym(subject: Subject, suites: Sequence[Suite], progress: Progress = unwatched) -> Rows:
    """How many items meet all of their suite's predictions, for each suite and as their mean."""
    sentences = [regions for suite in suites for item in suite.items for regions in item.values()]
    aligned = [_align(subject.tokenizer, regions) for regions in sentences]
    texts = ["".join(regions.values()) for regions in sentences]
    requests = scoring.with_tags(subject, [request for request, _ in aligned], texts)
    scored = scoring.score(subject.model, requests, progress)
    results = zip(scored, (spans for _, spans in aligned), strict=True)

    def surprisals(metric: str) -> dict[int, float]:  # of the next sentence
        (losses, _), spans = next(results)
        bits = {number: losses[span] / math.log(2) for number, span in spans.items()}
        return {n: float(x.sum()) / (max(len(x), 1) if metric == "mean" else 1) for n, x in bits.items()}

    rows = []
    for suite in suites:
        items = [{condition: surprisals(suite.metric) for condition in item} for item in suite.items]
        held = np.array([[formula.holds(item) for formula in suite.predictions] for item in items])
        row = {"run": subject.name, "suite": suite.name, "by_prediction": held.mean(axis=0).tolist()}
        rows.append(row | statistics.accuracy(held.all(axis=1)))
    return statistics.with_mean(rows, "suite")


def lambada(
    subject: Subject,
    passages: Sequence[tuple[str, str]],
    progress: Progress = unwatched,
    context: int | None = None,
) -> Rows:
    """How often greedy decoding gives every token of the last word, and that word's perplexity."""
    subject.require_causal()
    requests = [scoring.continuations(subject.tokenizer, text, [word])[0] for text, word in passages]
    requests, was_cut = scoring.fit(subject, requests, context)
    scored = scoring.score(subject.model, requests, progress)
    loss = -float(np.mean([each.log_likelihood for each in scored]))
    row = {"run": subject.name, "loss": loss, "perplexity": float(np.exp(loss)), "cut": sum(was_cut)}
    return [row | statistics.accuracy([each.is_greedy.all() for each in scored])]


def choice(
    subject: Subject,
    benchmarks: Sequence[Benchmark],
    progress: Progress = unwatched,
    context: int | None = None,
) -> Rows:
    """How often the right ending is the likeliest: in total, and for each character of its text."""
    whole = [
        request
        for benchmark in benchmarks
        for question in benchmark.questions
        for request in scoring.continuations(subject.tokenizer, question.context, question.endings)
    ]
    texts = [x.context + ending for each in benchmarks for x in each.questions for ending in x.endings]
    requests, was_cut = scoring.fit(subject, scoring.with_tags(subject, whole, texts), context)
    results = zip(scoring.score(subject.model, requests, progress), was_cut, strict=True)

    rows = []
    for name, questions in benchmarks:
        outcomes = []
        for _, endings, answer in questions:
            scored, cut = zip(*itertools.islice(results, len(endings)), strict=True)
            scores = np.array([each.log_likelihood for each in scored])
            sizes = np.array([max(len(ending.removeprefix(" ")), 1) for ending in endings])
            rivals = np.array([ending != endings[answer] for ending in endings])
            wins = [bool((x[answer] > x[rivals]).all()) for x in (scores, scores / sizes)]
            outcomes.append((*wins, 1 / len(endings), any(cut)))
        right, right_normalised, chance, cuts = np.array(outcomes).T
        rows.append(
            {"run": subject.name, "benchmark": name, **statistics.accuracy(right)}
            | {
                "normalised": float(right_normalised.mean()),
                "chance": float(chance.mean()),
                "cut": int(cuts.sum()),
            }
        )
    return statistics.with_mean(rows, "benchmark", "normalised", "chance") if len(rows) > 1 else rows


def _from_first_difference(subject: Subject, sentences: Sequence[Tokens]) -> list[Request]:
    """To a causal model, the tokens that the sentences start with are equally likely in all, and need no logits."""
    start = shared_length(*sentences) if subject.model.is_causal else 1
    return [Request(tokens, start) for tokens in sentences]


def _align(tokenizer: Tokenizer, regions: Regions) -> tuple[Request, dict[int, slice]]:
    """The sentence, and which of its targets each region holds. A token that spans two goes to the later."""
    prefixes = tokenizer.encode_batch(list(itertools.accumulate(regions.values())))
    ends = itertools.accumulate((shared_length(prefix, prefixes[-1]) for prefix in prefixes), max)
    spans = itertools.starmap(slice, itertools.pairwise([0, *ends]))
    return Request(tokenizer.opened(prefixes[-1]), 1), dict(zip(regions, spans, strict=True))
