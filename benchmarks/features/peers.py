"""What transformers and lm-evaluation-harness also do, against them."""

import json
import os
from typing import Any

import jax
import numpy as np

import pe_jax as pe
from benchmarks.features import cases
from benchmarks.features.cases import Case
from benchmarks.features.inputs import LENGTH, VOCABULARY, Inputs

_NEW_TOKENS = 16
_LAYERS = 3  # of the small model that is loaded and exported, which has 44 MB of weights


def generate(inputs: Inputs, scale: int) -> Case:
    import torch

    run, peer = inputs.opened(inputs.public()), inputs.peer("llama")
    tokens = run.encode("".join(inputs.documents[:2]))[: 400 * scale]
    prompt = run.decode(tokens)
    (path := inputs.folder / "prompt.txt").write_text(prompt)
    theirs = torch.tensor(tokens[None], dtype=torch.long)
    return Case(
        f"a prompt of {len(tokens):,} tokens, and {_NEW_TOKENS} new",
        lambda: run.generate([prompt], tokens=_NEW_TOKENS),
        "transformers",
        cases.warm(lambda: peer.generate(theirs, max_new_tokens=_NEW_TOKENS, do_sample=False)),
        ["generate", inputs.public(), "--prompt-file", str(path), "--tokens", str(_NEW_TOKENS)],
    )


def harness(inputs: Inputs, scale: int) -> Case:
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` reports each load over the network
    import lm_eval.tasks
    from lm_eval.models.huggingface import HFLM

    (folder := inputs.emptied("tasks")).mkdir()
    files = {"test": inputs.data("downstream/arc_easy/ARC-Easy-Dev.jsonl")}
    task = {
        "task": "arc",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(inputs.folder / "datasets")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question.stem}}\nAnswer:",
        "doc_to_choice": "{{question.choices | map(attribute='text') | list}}",
        "doc_to_target": 0,
    }
    (folder / "arc.yaml").write_text(json.dumps(task))
    manager = lm_eval.tasks.TaskManager(include_path=str(folder), include_defaults=False)
    limit = 3 * scale

    def score(model: Any) -> None:
        lm_eval.simple_evaluate(model, tasks=["arc"], task_manager=manager, limit=limit, bootstrap_iters=0)

    ours = inputs.opened(inputs.public()).for_harness()
    theirs = HFLM(
        inputs.public().removeprefix("hf:"), device="cpu", dtype=inputs.dtype or "float32", batch_size=16
    )
    peer_seconds = cases.warm(lambda: score(theirs))()  # first, so that the data set is cached for both
    flags = ["--tasks", "arc", "--include-path", str(folder), "--limit", str(limit)]
    command = ["eval", "harness", inputs.public(), *flags]
    return Case(f"{limit} questions of ARC-Easy", lambda: score(ours), "HFLM", lambda: peer_seconds, command)


def bert(inputs: Inputs, scale: int) -> Case:
    import torch

    run, peer = inputs.opened(inputs.public("bert")), torch.inference_mode()(inputs.peer("bert"))
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(2 * scale, LENGTH))
    theirs = cases.warm(lambda: peer(torch.tensor(tokens)))
    return Case(f"{len(tokens)} x {LENGTH} tokens", lambda: run.logits(tokens), "transformers", theirs)


def vit(inputs: Inputs, scale: int) -> Case:
    import torch

    model, peer = inputs.opened(inputs.public("vit")).module, torch.inference_mode()(inputs.peer("vit"))
    images = np.random.default_rng(0).standard_normal((2 * scale, 224, 224, 3), np.float32)
    channels_first = torch.tensor(images).permute(0, 3, 1, 2).contiguous()
    forward = jax.jit(lambda model, images: model(images))
    theirs = cases.warm(lambda: peer(channels_first))
    return Case(f"{len(images)} images", lambda: forward(model, images), "transformers", theirs)


def _read_by_transformers(name: str) -> Any:
    """It maps the files and reads nothing until asked, so each weight is summed."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name.removeprefix("hf:"), dtype="float32")
    transformers.AutoTokenizer.from_pretrained(name.removeprefix("hf:"))
    for weight in model.parameters():
        weight.detach().sum()
    return model


def load(inputs: Inputs, scale: int) -> Case:
    name = inputs.public("llama", _LAYERS * scale)
    theirs = cases.warm(lambda: _read_by_transformers(name))
    return Case(f"{_LAYERS * scale} layers", lambda: pe.runs.load(name).params, "transformers", theirs)


def export(inputs: Inputs, scale: int) -> Case:
    name, out = inputs.public("llama", _LAYERS * scale), inputs.folder / "exported"
    return Case(
        f"{_LAYERS * scale} layers, read and written",
        lambda: pe.runs.load(name).export(out),
        "transformers",
        cases.warm(lambda: _read_by_transformers(name).save_pretrained(inputs.emptied("saved"))),
        ["export", name, str(out)],
        reset=lambda: inputs.emptied("exported"),
    )


FEATURES = {feature.__name__: feature for feature in (generate, harness, bert, vit, load, export)}
