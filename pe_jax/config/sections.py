"""A run's settings: typed sections whose defaults live here and beside the code that reads them."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pe_jax import objects, values
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared.dataset import Dataset
from pe_jax.errors import UserError, require, require_choice, require_positive
from pe_jax.evaluation.measures.schedule import EvalConfig
from pe_jax.models.config import ModelConfig
from pe_jax.models.sharding import MeshConfig
from pe_jax.tasks import TASKS, own
from pe_jax.tasks.base import Task, TaskConfig
from pe_jax.tasks.language import Language

_MOST = {"steps": 2**30, "warmup_steps": 2**30, "batch_size": 2**20, "length": 2**24, "decay_share": 1}
_HIGHEST_RANK = 2**12

# Each optimiser and schedule, with the keys that it has no use for.
_UNREAD = {
    "optimizer": {"adamw": [], "muon": [], "adafactor": ["beta1", "beta2", "epsilon"]},
    "schedule": {
        "cosine": ["decay_share"],
        "linear": ["decay_share"],
        "constant": ["decay_to", "decay_share"],
        "wsd": [],
    },
}


class Stage(NamedTuple):
    """The steps, counted from 0, that a run takes at one length."""

    steps: range
    length: int
    batch_size: int


def _tokens(kind: Any, value: Any, key: str) -> int | None:
    """A whole number, or millions, billions or trillions, as in 2.5B."""
    found = re.fullmatch(r"(?i)(\d{1,9}(?:\.\d+)?) ?([mbt])", str(value).strip())
    return values.convert(
        kind, f"{found[1]}e{6 + 3 * 'mbt'.index(found[2].lower())}" if found else value, key
    )


def _lengths(kind: Any, value: Any, key: str) -> dict[int, int] | None:
    """A mapping, or its text."""
    if values.convert(str | None, None if value is None else str(value), key) is None or value in ({}, "{}"):
        return None
    text = str(value).strip().removeprefix("{").removesuffix("}")
    pairs = list(value.items()) if isinstance(value, dict) else [x.split(":") for x in values.split(text)]
    require(
        all(len(pair) == 2 for pair in pairs),
        f"{key} must map steps to lengths, as in {{9000: 8k}}, with no comma in a number, and not be {value!r}",
    )
    found = {values.convert(int, step, f"a step of {key}"): values.convert(int, x, key) for step, x in pairs}
    require(len(found) == len(pairs), f"{key} has a step twice")
    return dict(sorted(found.items()))


def _profiled(kind: Any, value: Any, key: str) -> bool | tuple[str, ...]:
    """True or false, or else ranges of steps, each of which is stored as FIRST-LAST."""
    if str(value).strip().lower() in ("true", "false"):
        return values.convert(bool, value, key)
    values.refuse_grouped(str(value), key)
    ranges = []
    for text in values.convert(tuple[str, ...], value, key):
        match = re.fullmatch(r"(\d{1,10})(?: ?- ?(\d{1,10}))?", text)
        if match is None:
            raise UserError(f"{key} must be true, false, or steps such as 100-110, not {text!r}")
        ranges.append((int(match[1]), int(match[2] or match[1])))
    return tuple(f"{first}-{last}" for first, last in sorted(ranges))


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """The `train` section of a config. docs/reference/config.md describes each key."""

    steps: int = 600
    tokens: int | None = dataclasses.field(
        default=None, metadata={"convert": _tokens}
    )  # which becomes `steps`
    batch_size: int = 16
    length: int = 128
    length_schedule: dict[int, int] | None = dataclasses.field(
        default=None, hash=False, metadata={"convert": _lengths}
    )
    accumulate: int = 1
    optimizer: str = "adamw"
    learning_rate: float = 3e-3
    encoding_rate: float = 1.0
    fresh_rate: float = 1.0
    schedule: str = "cosine"
    warmup_steps: int = 60
    decay_to: float = 0.1
    decay_share: float = 0.2
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    encoding_decay: float = 0.0
    clip: float | None = 1.0
    only: str | None = None
    lora: int | None = None
    lora_alpha: float = 16.0
    lora_full: tuple[str, ...] = ()
    log_every: int = 10
    checkpoint_every: int = 200
    keep_checkpoints: int = 2
    keep_every: int | None = None
    tensorboard: bool = False
    wandb: str | None = None
    profile: bool | tuple[str, ...] = dataclasses.field(default=False, metadata={"convert": _profiled})

    def __post_init__(self) -> None:
        require_positive(
            "train", self, "steps", "batch_size", "length", "accumulate", "learning_rate", "clip"
        )
        require_positive("train", self, "log_every", "checkpoint_every", "keep_checkpoints", "keep_every")
        require_positive("train", self, "epsilon", "decay_share", "tokens")
        if self.tokens is not None:
            object.__setattr__(self, "steps", -(-self.tokens // (self.batch_size * self.length)))
            object.__setattr__(self, "tokens", None)
        require(
            self.wandb is None or re.fullmatch(r"[^/\\#?%:]{1,128}", self.wandb),
            f"train.wandb must be a project's name, without any of / \\ # ? % :, and not {self.wandb!r}",
        )
        for choice, unread in _UNREAD.items():
            if objects.NAME.fullmatch(chosen := getattr(self, choice)) and choice == "optimizer":
                continue
            require_choice(f"train.{choice}", chosen, unread)
            for name in unread[chosen]:
                is_unset = getattr(self, name) == (default := getattr(TrainConfig, name))
                require(
                    is_unset, f"train.{name} cannot apply to train.{choice}={chosen}: leave it at {default}"
                )
        for name, most in _MOST.items():
            value = getattr(self, name)
            require(value <= most, f"train.{name} may be at most {most:,}, not {value:,}")
        for name in ("warmup_steps", "weight_decay", "encoding_rate", "fresh_rate", "encoding_decay"):
            require(getattr(self, name) >= 0, f"train.{name} cannot be negative")
        for name in ("beta1", "beta2"):
            require(
                0 <= getattr(self, name) < 1, f"train.{name} must be in [0, 1), not {getattr(self, name)}"
            )
        require(0 <= self.decay_to <= 1, f"train.decay_to must be in [0, 1], not {self.decay_to}")
        require(
            self.batch_size % self.accumulate == 0,
            f"train.batch_size={self.batch_size} is not a multiple of train.accumulate={self.accumulate}",
        )
        require(
            (self.keep_every or 0) % self.checkpoint_every == 0,
            f"train.keep_every={self.keep_every} is not a multiple of train.checkpoint_every",
        )
        self._check_lengths()
        self._check_profile()
        self._check_lora()

    @property
    def stages(self) -> list[Stage]:
        """Each has the same tokens in a step. `length_schedule` counts steps from 1, as the metrics do."""
        lengths = {1: self.length, **(self.length_schedule or {})}
        edges = itertools.pairwise([*lengths, self.steps + 1])
        return [
            Stage(range(start - 1, stop - 1), length, self.batch_size * self.length // length)
            for (start, stop), length in zip(edges, lengths.values(), strict=True)
        ]

    def length_at(self, step: int | None = None) -> int:
        """The length of that step, or of the last, which is the longest."""
        return max([self.length, *(x for n, x in (self.length_schedule or {}).items() if n <= (step or n))])

    @property
    def profiled_steps(self) -> list[range]:
        """The ranges that `profile` names, which count steps from 1."""
        ends = [] if isinstance(self.profile, bool) else [text.split("-") for text in self.profile]
        return [range(int(first), int(last) + 1) for first, last in ends]

    def _check_profile(self) -> None:
        free_from = 1
        for steps in self.profiled_steps:
            require(
                free_from <= steps.start < steps.stop <= self.steps + 1,
                f"train.profile has {steps.start}-{steps.stop - 1}: each range must rise, lie within steps 1 to "
                f"{self.steps}, and overlap no other",
            )
            free_from = steps.stop

    def _check_lora(self) -> None:
        require_positive("train", self, "lora", "lora_alpha")
        require(
            (self.lora or 1) <= _HIGHEST_RANK, f"train.lora may be at most {_HIGHEST_RANK:,}, not {self.lora}"
        )
        for group in self.lora_full:
            require_choice("train.lora_full", group, ("norms", "embeddings"))
        for name in ("lora_alpha", "lora_full"):
            is_unset = getattr(self, name) == getattr(TrainConfig, name)
            require(self.lora or is_unset, f"train.{name} cannot apply without train.lora")

    def _check_lengths(self) -> None:
        before, longest, tokens = self.length, self.length_at(), self.batch_size * self.length
        for step, length in (self.length_schedule or {}).items():
            require(
                2 <= step <= self.steps,
                f"train.length_schedule starts a length at step {step:,}: it can from 2 to the last, {self.steps:,}",
            )
            require(
                before < length <= _MOST["length"] and longest % before == 0,
                f"train.length_schedule goes from {before:,} to {length:,}: each length must be longer than "
                "the one before, and divide the last",
            )
            require(
                tokens % length == 0,
                f"train.length_schedule has a length of {length:,}, which does not divide the {tokens:,} tokens "
                "of a step: change train.batch_size",
            )
            before = length


def _task(kind: Any, section: Any, key: str) -> TaskConfig:
    section = section if isinstance(section, dict) else {"name": section}
    name = str(section.get("name", TaskConfig.name))
    if file := own.Config(name).file:
        name = f"{file}:{name.rpartition(':')[2]}"
    if own.Config(name).file or objects.NAME.fullmatch(name):
        return values.build(own.Config, section | {"name": name}, f"{key}.")
    require_choice("task", name := name.lower(), TASKS)
    return values.build(TASKS[name].Config, section | {"name": name}, f"{key}.")


@dataclasses.dataclass(frozen=True)
class Config:
    run_dir: str = "runs/default"
    arm: str = ""
    seed: int = 0
    init_from: str | None = None
    task: TaskConfig = dataclasses.field(default=TASKS[TaskConfig.name].Config(), metadata={"convert": _task})
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**31, f"seed must be from 0 to 2^31 - 1, not {self.seed}")
        require(self.run_dir, "run_dir is empty")
        require(
            self.init_from or not self.train.lora, "train.lora adapts a trained model: name one in init_from"
        )
        require(
            not self.train.length_schedule or issubclass(TASKS.get(self.task.name, Task), Language),
            f"train.length_schedule cannot apply: task={self.task.name} is not cut from a stream of tokens",
        )

    @property
    def task_file(self) -> str | None:
        return str(self.task.file) if isinstance(self.task, own.Config) and self.task.file else None

    @property
    def code_files(self) -> list[str]:
        """The user's Python files that making the task and the model imports."""
        return list(dict.fromkeys([*self.model.code_files, *filter(None, [self.task_file])]))

    @property
    def objects(self) -> list[str]:
        """The names of the Python objects that the task and the model are made with."""
        return objects.NAME.findall(f"{self.model.encoding}, {self.task.name}")

    def make_task(self, find: Callable[[], Dataset] | None = None) -> Task:
        if isinstance(self.task, own.Config):
            theirs = own.load(self.task.name) if self.task_file else objects.find(self.task.name)
            return own.Bound(theirs, self.task, self.data, self.train.length)
        return TASKS[self.task.name](self.task, self.data, self.train.length_at(), find)


# Keys, and sections, that may change when a run resumes. Where the data lies may; what it is may not.
_FREE_ON_RESUME = (
    *("run_dir", "arm", "eval", "mesh", "model.remat", "model.attention"),
    *("data.path", "data.validation_path", "data.cache_dir", "data.tokenizer", "data.parser"),
    *(
        "train.steps",
        "train.accumulate",
        "train.log_every",
        "train.tensorboard",
        "train.wandb",
        "train.profile",
    ),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.keep_every"),
)


def is_free_on_resume(key: str) -> bool:
    return key in _FREE_ON_RESUME or key.partition(".")[0] in _FREE_ON_RESUME


def quantity(key: str) -> str:
    """What a key sets, or sweeps. It takes the place of any key that a config below it has for the same.

    >>> quantity("sweep.train.tokens")
    'train.steps'
    """
    bare = key.removeprefix("sweep.")
    return "train.steps" if bare == "train.tokens" else bare


def flatten(tree: dict[str, Any]) -> dict[str, Any]:
    """Nested sections as one dict with dotted keys."""
    return dict(leaves(tree))


def leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        is_section = isinstance(value, dict) and value and not str(key).endswith("length_schedule")
        yield from leaves(value, f"{prefix}{key}.") if is_section else [(f"{prefix}{key}", value)]
