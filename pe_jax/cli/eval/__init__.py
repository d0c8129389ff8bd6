"""Evaluates trained runs and public models. Each subcommand takes many, and gives a table, JSON and a plot."""

COMMANDS = {
    "length": "the loss on the same targets as the context grows",
    "retrieval": "finding a needle in filler text, by length and depth",
    "perplexity": "the loss on whole documents, through a sliding window",
    "accuracy": "exact match on a task's own problems, by their length",
    "ranks": "the mean reciprocal rank of encodings, over a sweep of such tasks",
    "blimp": "grammar, by BLiMP's minimal pairs",
    "syntaxgym": "grammar, by SyntaxGym's predictions about surprisal",
    "lambada": "guessing a passage's last word",
    "choice": "multiple choice: PIQA, ARC, HellaSwag and CBT",
    "zeroshot": "one table of LAMBADA, BLiMP, CBT, HellaSwag, PIQA and ARC-Easy",
    "harness": "any task of lm-evaluation-harness",
    "frequencies": "which frequencies of RoPE or PoPE each layer uses",
    "probes": "whether position can be read from each layer",
    "similarity": "how alike the residual stream is, by lag",
    "readout": "each head's mean logit by lag, and its alignment with the lag moment",
    "entropy": "how flat attention is, by position",
    "distance": "how far back each layer attends",
    "divergence": "how unlike two models' attention patterns are",
    "mass": "where attention goes during retrieval, by kind of layer",
    "temperature": "fit a factor on each head's logits, with all else frozen",
}
