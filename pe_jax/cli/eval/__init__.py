"""Evaluates trained runs and public models. Each subcommand takes many, and gives a table, JSON and a plot."""

COMMANDS = {
    "length": "the loss on the same targets as the context grows",
    "retrieval": "finding a needle in filler text, by length and depth",
    "perplexity": "the loss on whole documents, through a sliding window",
    "accuracy": "exact match on a task's own problems, by their length",
    "blimp": "grammar, by BLiMP's minimal pairs",
    "syntaxgym": "grammar, by SyntaxGym's predictions about surprisal",
    "lambada": "guessing a passage's last word",
    "choice": "multiple choice: PIQA, ARC, HellaSwag and CBT",
    "zeroshot": "one table of LAMBADA, BLiMP, CBT, HellaSwag, PIQA and ARC-Easy",
    "harness": "any task of lm-evaluation-harness",
    "frequencies": "which frequencies of RoPE or PoPE each layer uses",
}
