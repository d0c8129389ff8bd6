"""Continues a prompt with a trained run or a public model."""

import argparse
import logging

import numpy as np

from pe_jax import storage
from pe_jax.cli import common
from pe_jax.cli.eval import subjects
from pe_jax.data import text
from pe_jax.errors import require
from pe_jax.evaluation.completion import complete
from pe_jax.models import generation
from pe_jax.training import hosts

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs=1, metavar="RUN", help="a run directory, hf:NAME, or a Hugging Face folder"
    )
    parser.add_argument("--prompt", help="the start of the document (default: nothing)")
    parser.add_argument("--prompt-file", metavar="FILE", help="the same, from a file")
    for option, default, meaning in [
        ("--tokens", 64, "the most new tokens"),
        ("--samples", 1, "continuations, made as one batch"),
        ("--chunk", generation.DEFAULT_CHUNK, "tokens of the prompt to read at once"),
    ]:
        described = f"{meaning} (default: {default})"
        parser.add_argument(option, action=subjects.Count, default=default, metavar="N", help=described)
    parser.add_argument("--temperature", type=float, default=0.0, help="(default: 0, which is greedy)")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample among the likeliest that sum to P")
    parser.add_argument("--seed", type=int, default=0, help="of the sampling (default: 0)")
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="end before this; repeatable"
    )
    subjects.add_model_options(parser, "a scaling of RoPE, such as 'yarn(factor=4)'")
    common.add_json(parser)


def main(arguments: argparse.Namespace) -> None:
    prompt, sampling = (
        _prompt(arguments),
        generation.Sampling(arguments.temperature, arguments.top_k, arguments.top_p),
    )
    require(
        arguments.samples == 1 or sampling.temperature, "greedy samples are all alike: give a --temperature"
    )
    with subjects.opened(arguments) as models:
        require(len(models) == 1, f"this takes one model, such as {models[0].name}, and not {len(models)}")
        subject = models[0].load()
        tokens = np.insert(subject.tokenizer.encode(prompt), 0, subject.tokenizer.separator)
        streams, shown = hosts.is_leader() and not arguments.json and arguments.samples == 1, 0

        def show(so_far: str) -> None:
            nonlocal shown
            if streams:
                print((prompt + so_far)[shown:], end="", flush=True)
                shown = len(prompt + so_far)

        results = complete(
            subject,
            [tokens] * arguments.samples,
            arguments.tokens,
            stop=arguments.stop,
            show=show,
            sampling=sampling,
            seed=arguments.seed,
            chunk=arguments.chunk,
        )
    if streams:
        show(results[0].text + "\n")
    elif hosts.is_leader() and arguments.json:
        common.print_json([{"run": subject.name, "prompt": prompt, **each._asdict()} for each in results])
    elif hosts.is_leader():
        print("\n---\n".join(prompt + each.text for each in results))
    if (length := len(tokens) + max(len(each.tokens) for each in results) - 1) > subject.train_length:
        log.info("That is %d tokens, and the model was trained at %d.", length, subject.train_length)


def _prompt(arguments: argparse.Namespace) -> str:
    if arguments.prompt_file is not None:
        require(arguments.prompt is None, "give --prompt or --prompt-file, not both")
        return text.read(storage.path(arguments.prompt_file))
    prompt = arguments.prompt or ""
    require(prompt == prompt.encode(errors="ignore").decode(), "--prompt is not valid UTF-8")
    return prompt
