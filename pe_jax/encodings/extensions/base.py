"""What the methods of extension share: each wraps the encoding that a model was trained with."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

from pe_jax.encodings.base import KERNEL_HOOKS, Encoding
from pe_jax.encodings.compose import Composite
from pe_jax.encodings.rope import RoPE
from pe_jax.errors import require


@dataclasses.dataclass(frozen=True)
class Extension(Composite):
    """Runs another encoding in several regions of attention, each with positions of its own.

    Attributes:
        of: The encoding that the model was trained with. It must depend on lags alone.
    """

    of: Encoding = RoPE()  # noqa: RUF009 (it is frozen)

    shift_invariant = False
    causal_only = True

    def __post_init__(self) -> None:
        require(
            isinstance(self.of, Encoding) and self.of.shift_invariant,
            f"{type(self).__name__} moves positions, so it needs an encoding of lags alone, not {self.of}",
        )
        require(
            any(map(self.of.has, KERNEL_HOOKS))
            and not any(map(self.of.has, ("transform", "attend", "prepare", "visit"))),
            f"{type(self).__name__} cannot move the positions of {self.of}",
        )

    @classmethod
    def suited(cls, train_length: int) -> dict[str, Any]:
        """The options that follow from a model's training length."""
        raise NotImplementedError

    @property
    def parts(self) -> tuple[Encoding, ...]:  # type: ignore[override]
        return (self.of,)

    def mapped(self, change: Callable[[Encoding], Encoding]) -> Self:
        return dataclasses.replace(self, of=change(self.of))

    def has(self, hook: str) -> bool:
        return hook == "attend" or super().has(hook)
