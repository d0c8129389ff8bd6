"""The jobs of each stage, at full size and at toy size, and the order in which they run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

STAGE_SECONDS = 440
# Together these leave a little of the first 8 minutes for starting up.
_FIRST_KERNELS_SECONDS, _TRAINING_PATIENCE = 200, 240


class Setting(NamedTuple):
    machine: dict[str, Any]  # from `jobs.machine`
    work: Path
    books: Path | None
    toy: bool
    model: Path | None = None


class Job(NamedTuple):
    name: str
    function: str  # of `jobs`
    arguments: dict[str, Any]
    imitate: str = ""  # the card whose kernels to run, if not this one's


class Stage(NamedTuple):
    jobs: list[Job]
    at_once: int  # the most jobs that share the card; those that take times have it alone
    # The seconds after which a job counts as hung. None: it resumes, and may take all that the stage has.
    patience: float | None
    seconds: float = STAGE_SECONDS
    meanwhile: Job | None = None  # work for the CPU alone, which the card would otherwise wait for later


_LONG = {"length": 1280, "heads": 6, "kv_heads": 3, "head_dim": 128, "dtype": "bfloat16"}
_TOY = {"length": 70, "batch": 1, "heads": 1, "kv_heads": 1, "head_dim": 16, "dtype": "bfloat16"}
_EVERY_MASK = {"length": 1027, "packed": True, "window": 300, "offsets": True, "return_lse": True}

# A `query` or `key` hook changes only the kernels' widths, so RoPE and PoPE stand for all that have no other.
_OUR_CASES = {
    "alibi": ("alibi", {}),
    "rope": ("rope", {}),
    "rope, 64 wide, packed": ("rope", {"head_dim": 64, "packed": True}),
    "rope, one query": ("rope", {"length": 1, "kv_length": 1000, "head_dim": 48}),
    "pope": ("pope", {"packed": True}),
    "pope, 64 wide, every mask": ("pope", {"head_dim": 64, "dtype": "float16", **_EVERY_MASK}),
    "alibi, every mask, not causal": ("alibi", {"head_dim": 64, "is_causal": False, **_EVERY_MASK}),
    "t5": ("t5", {}),
    "t5, every mask, not causal": ("t5", {"head_dim": 64, "is_causal": False, **_EVERY_MASK}),
    "fox": ("fox", {}),
    "kerple": ("kerple", {}),
    "rope, prefix-lm": ("rope", {"is_causal": False, "key_stop": True, "sinks": True}),
    "rope, capped, in chunks": ("rope", {"key_start": True, "soft_cap": 2.0}),
    "t5, capped, with dropout": ("t5", {"soft_cap": 2.0, "dropout_rate": 0.1}),
}
_CUDNN_CASES = {
    "rope, odd length": ("rope", {"length": 1027}),
    "rope, packed": ("rope", {"head_dim": 64, "packed": True}),
    "rope, cross": ("rope", {"length": 131, "kv_length": 301, "head_dim": 20, "is_causal": False}),
    "pope": ("pope", {}),
    "pope, packed in a window": ("pope", {"length": 1027, "head_dim": 64, "window": 32, "packed": True}),
}


def kernels(setting: Setting) -> Stage:
    """Values and gradients against the reference. A Hopper card also runs the other cards' kernels."""

    def checks(implementation: str, cases: dict[str, tuple[str, dict]], card: str = "") -> list[Job]:
        return [
            Job(f"{implementation}{card and ' as ' + card}: {name}", "check", arguments, card)
            for name, (encoding, changes) in list(cases.items())[: 1 if setting.toy else None]
            for case in [(_TOY if setting.toy else _LONG) | changes]
            for arguments in [{"implementation": implementation, "encoding": encoding, "case": case}]
        ]

    cards = (
        ["h100", "a100"] if setting.toy else ["", "a100", "b200"] if setting.machine["is_hopper"] else [""]
    )
    busy = _TOY if setting.toy else _LONG | {"length": 8192, "packed": True}
    jobs = [job for card in cards for job in checks("gpu", _OUR_CASES, card)]
    jobs += checks("cudnn", _CUDNN_CASES) + checks("xla", {"alibi, window": ("alibi", {"window": 30})})
    jobs += [
        Job(
            f"gpu{card and ' as ' + card}: the same bits",
            "repeat",
            {"case": busy, "times": 1 if setting.toy else 10},
            card,
        )
        for card in cards[: 1 if setting.toy else None]
    ]
    return Stage(jobs, at_once=8, patience=120)


def attention(setting: Setting) -> Stage:
    """Forward and backward, beside cuDNN and FlexAttention. On packed rows, `gpu` beside `cudnn`."""
    sizes = {"lengths": [2048, 16_384, 65_536], "tokens": 65_536, "heads": 16, "head_dim": 128}
    packed_sizes = {"lengths": [1024, 8192], "tokens": 65_536, "heads": 12, "head_dim": 64}  # lm_124m's
    if setting.toy:
        sizes = packed_sizes = {"lengths": [128], "tokens": 128, "heads": 2, "head_dim": 16}

    def job(name: str, encoding: str, contender: str, **sizes: Any) -> Job:
        return Job(
            name, "attend", {"encoding": encoding, "contender": contender, "toy": setting.toy, **sizes}
        )

    def whole(encoding: str, contender: str) -> Job:
        return job(f"{encoding}, {contender}", encoding, contender, **sizes)

    def packed(encoding: str, implementation: str) -> Job:
        name, contender = f"{encoding}, packed, {implementation}", f"pe_jax {implementation}"
        return job(name, encoding, contender, documents=4, **packed_sizes)

    if setting.toy:
        jobs = [whole("pope", "pe_jax"), whole("pope", "cudnn"), packed("pope", "gpu"), whole("pope", "flex")]
    else:
        jobs = [whole(encoding, x) for encoding in ("rope", "pope") for x in ("pe_jax", "cudnn")]
        jobs += [packed(encoding, x) for encoding in ("rope", "pope") for x in ("gpu", "cudnn")]
        jobs += [whole(encoding, "pe_jax") for encoding in ("alibi", "t5")]
        # FlexAttention is slow to compile. With T5's learned bias it may also time out, so that comes last.
        jobs += [whole(encoding, "flex") for encoding in ("alibi", "rope", "pope", "t5")]
    return Stage(jobs, at_once=1, patience=150)


def training(setting: Setting) -> Stage:
    """`lm_124m` on the books. The peer comes last, since `torch.compile` may take minutes."""
    settings = _lm_124m(setting)
    encodings = {"RoPE": "rope", "PoPE": "pope", "pope_hybrid": "3*pope+window(32), nope"}
    jobs = [
        Job(name, "train", {"settings": [*settings, f"model.encoding={encoding}"]})
        for name, encoding in list(encodings.items())[: 1 if setting.toy else None]
    ]
    jobs.append(Job("RoPE in torch", "train_in_torch", {"settings": [*settings, "model.encoding=rope"]}))
    return Stage(jobs, at_once=1, patience=_TRAINING_PATIENCE)


def _lm_124m(setting: Setting) -> list[str]:
    """Its tokenizer would need the network, so one of the same size is learned."""
    settings = ["lm_124m", f"data.path={setting.books}", "data.tokenizer=sentencepiece"]
    settings += ["data.hold_out_every=10", "train.steps=60", "train.warmup_steps=20", "train.log_every=10"]
    settings += ["eval.lengths=1024", "eval.tokens=1k"]
    if setting.toy:
        settings += ["data.tokenizer=bytes", "data.vocab_size=257"]
        settings += ["model.layers=4", "model.width=16", "model.heads=2"]
        settings += ["train.learning_rate=0.02", "train.length=16", "train.batch_size=2"]
        settings += ["eval.lengths=16", "eval.tokens=16"]
    return settings


def decoding(setting: Setting) -> Stage:
    """Greedy decoding in bfloat16, with random weights in the shape of Llama 3.2 1B."""
    shape = {"layers": 16, "width": 2048, "heads": 32, "kv_heads": 8, "mlp": "swiglu", "mlp_width": 8192}
    sizes = {"vocab_size": 128_256, "contexts": [1024, 4096, 32_768], "batches": [1, 8], "steps": 32}
    if setting.toy:
        shape = {"layers": 2, "width": 32, "heads": 2}
        sizes = {"vocab_size": 256, "contexts": [64], "batches": [2], "steps": 2}
    jobs = [
        Job(f"{encoding}, decoding", "decode", {"model": shape | {"encoding": encoding}, **sizes})
        for encoding in ["rope", "pope"][: 1 if setting.toy else None]
    ]
    return Stage(jobs, at_once=1, patience=230)


def indexing(setting: Setting) -> Stage:
    """The recipe of the preset `indirect_indexing`, on the PoPE paper's task.

    PoPE needs some 20,000 steps at these lengths, so there is time for only two seeds. Two runs share the card, and
    each has 240 seconds. That allows 40 to start, and 8 ms for each of 24,000 steps.
    """
    settings = ["indirect_indexing", "train.length=186", "model.attention=xla"]
    settings += ["task.min_length=20", "task.max_length=40", "task.max_shift=15", "task.spelling=paper"]
    settings += ["eval.every=2000", "train.checkpoint_every=2000"]
    settings += [f"train.steps={3 if setting.toy else 24_000}"]
    if setting.toy:
        settings += ["model.layers=1", "model.width=16", "model.heads=2", "train.warmup_steps=1"]
        settings += ["task.held_out=8", "train.batch_size=2"]
    encodings = {"RoPE": "rope", "PoPE": "pope(phase_init=uniform)"}
    runs = [(name, seed) for seed in range(2) for name in encodings]

    def job(name: str, seed: int) -> Job:
        own = (
            f"model.encoding={encodings[name]}",
            f"seed={seed}",
            f"run_dir={setting.work}/indexing/{name}-{seed}",
        )
        return Job(f"{name}, seed {seed}", "study", {"settings": [*settings, *own]})

    return Stage([job(*run) for run in runs[: 1 if setting.toy else None]], at_once=2, patience=None)


def conversion(setting: Setting) -> Stage:
    """A RoPE model to other encodings, with and without matching first, on equal tokens. It takes several turns."""
    length, batch, quarter = (16, 2, 2) if setting.toy else (1024, 16, 1000)
    common = [f"train.length={length}", f"train.batch_size={batch}", f"eval.lengths={length},{4 * length}"]
    common += [f"eval.every={quarter // 2}", f"eval.tokens={length * batch}"]
    start = [f"init_from={setting.model}", f"data.path={setting.books}", "data.hold_out_every=10"]
    start += [] if setting.toy else ["model.dtype=bfloat16"]
    targets = {
        "PoPE": ["model.encoding=pope"],
        "hybrid": ["model.encoding=2*pope+window(256), nope"],
        "DroPE": ["model.encoding=nope", "model.qk_norm=whole"],
    }

    def job(name: str, target: list[str], is_matched: bool) -> Job:
        def run(preset: str, steps: int, *own: str) -> list[str]:
            folder = setting.work / "conversion" / f"{name}-{preset}-{steps}"
            return [preset, *common, f"train.steps={steps}", *own, f"run_dir={folder}"]

        if not is_matched:
            return Job(
                f"{name}, fine-tuned", "convert", {"runs": [run("heal", 4 * quarter, *start, *target)]}
            )
        first = run("attention_transfer", quarter, *start, *target)
        second = run("heal", 3 * quarter, first[-1].replace("run_dir", "init_from", 1), "seed=1")
        return Job(f"{name}, matched first", "convert", {"runs": [first, second]})

    jobs = [job(name, target, is_matched) for name, target in targets.items() for is_matched in (True, False)]
    return Stage(
        [*jobs, job("The original", [], False)][: 1 if setting.toy else None], at_once=1, patience=None
    )


STAGES: dict[str, Callable[[Setting], Stage]] = {
    x.__name__: x for x in (kernels, training, attention, decoding, indexing, conversion)
}


def schedule(names: list[str], setting: Setting) -> list[tuple[str, Stage]]:
    """The named stages. With no name, all of them, but with other cards' kernels put off until after `attention`."""
    if names:
        return [(name, STAGES[name](setting)) for name in names]
    checks = kernels(setting)
    this_card = checks._replace(
        jobs=[job for job in checks.jobs if not job.imitate],
        seconds=_FIRST_KERNELS_SECONDS,
        meanwhile=Job("tokenising", "prepare", {"settings": _lm_124m(setting)}),
    )
    other_cards = checks._replace(jobs=[job for job in checks.jobs if job.imitate])
    return [
        ("kernels", this_card),
        *schedule(["training", "attention"], setting),
        ("kernels", other_cards),
        *schedule(["decoding", "indexing", "conversion"], setting),
    ]
