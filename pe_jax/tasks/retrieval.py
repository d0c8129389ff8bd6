"""Next-token prediction on text with retrieval problems mixed in, so that small models learn to retrieve."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from pe_jax.errors import require, require_choice, require_positive
from pe_jax.models.language import LanguageModel
from pe_jax.tasks import needles
from pe_jax.tasks.base import Batch, Example
from pe_jax.tasks.language import Language, LanguageConfig


@dataclasses.dataclass(frozen=True)
class RetrievalConfig(LanguageConfig):
    kinds: tuple[str, ...] = ("passkey", "multikey", "span")
    share: float = 0.5  # of the examples, that are problems
    answer_weight: float = 8.0  # of each token of an answer in the loss, where any other token has 1
    most_problems: int = 1  # in an example; short ones make the way to retrieve easier to find
    most_questions: int = 1  # in a problem that has several keys or chains

    def __post_init__(self) -> None:
        require(self.kinds, "task.kinds is empty")
        for kind in self.kinds:
            require_choice("kind of retrieval", kind, needles.KINDS)
        require(0 <= self.share <= 1, f"task.share must be in [0, 1], not {self.share}")
        require_positive("task", self, "answer_weight", "most_problems", "most_questions")
        require(
            self.most_questions == 1 or {"multikey", "variable"} & set(self.kinds),
            "task.most_questions cannot apply: task.kinds has neither multikey nor variable",
        )


class Retrieval(Language):
    """An example is a window of text, or problems at random depths whose filler is the same corpus."""

    Config = RetrievalConfig
    evaluations = ("length", "retrieval")
    unused_keys = ("parser", "tags")
    token_inputs = ()  # its problems have no parse

    def size(self, split: str) -> int:
        for kind in self.config.kinds:  # raises before training if one cannot fit
            self._problem(kind, split, self.length // self._most(kind), np.random.default_rng(0))
        return super().size(split)

    def examples(self, split: str, indices: Sequence[int], keys: Iterable[np.random.Generator]) -> Example:
        made = super().examples(split, indices, ())
        made["weights"] = np.ones(made["tokens"].shape, np.float32)
        for row, key in enumerate(keys):
            if key.random() < self.config.share:
                for name, x in self._problems(split, key).items():
                    made[name][row] = x
        return made

    def _problems(self, split: str, key: np.random.Generator) -> Example:
        weights, kind = np.ones(self.length, np.float32), key.choice(self.config.kinds)
        parts = np.array_split(weights, key.integers(self._most(kind)) + 1)  # views of it
        problems = [self._problem(kind, split, len(part), key) for part in parts]
        for part, problem in zip(parts, problems, strict=True):
            for answer in *problem.earlier, slice(problem.start, len(problem.tokens)):
                part[answer.start - 1 : answer.stop - 1] = self.config.answer_weight
        example = {
            "tokens": np.concatenate([problem.tokens[:-1] for problem in problems]),
            "targets": np.concatenate([problem.tokens[1:] for problem in problems]),
            "segment_ids": np.repeat(np.arange(len(parts), dtype=np.int32) + 1, list(map(len, parts))),
            "weights": weights,
        }
        return {name: example[name] for name in self.example_shapes()}

    def example_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return super().example_shapes() | {"weights": jax.ShapeDtypeStruct((self.length,), jnp.float32)}

    def loss(self, model: LanguageModel, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        hidden = model.body(batch["tokens"], segment_ids=batch.get("segment_ids"), key=key)
        return model.total_loss(hidden, batch["targets"], batch["weights"]), batch["weights"].sum()

    def _most(self, kind: str) -> int:
        """Problems in an example. The shortest kind must reach the setting, and the others go as far as they fit."""
        size, most = self._sizes[kind], self.config.most_problems
        return most if size == min(self._sizes.values()) else min(most, max(self.length // size, 1))

    @functools.cached_property
    def _sizes(self) -> dict[str, int]:
        return {kind: needles.size(kind, self.dataset.tokenizer) for kind in self.config.kinds}

    def _problem(self, kind: str, split: str, length: int, rng: np.random.Generator) -> needles.Problem:
        tokenizer, filler = self.dataset.tokenizer, self.dataset.splits[split].tokens
        depth, held_out, questions = rng.random(), split != "train", self.config.most_questions
        return needles.problem(
            kind, tokenizer, filler, rng, length=length, depth=depth, held_out=held_out, questions=questions
        )
