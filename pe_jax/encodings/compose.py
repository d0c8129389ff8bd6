"""Several encodings as one."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
from jaxtyping import Array, PRNGKeyArray

from pe_jax.encodings.base import Attended, Call, Context, Encoding, Layer, Params, Prepared, Tokens, Vectors
from pe_jax.errors import require


class Composite(Encoding):
    """An encoding that holds others. It applies each part's hooks in order, and adds their lag biases.

    Parameters, side values and carries are nested under each part's number.
    """

    parts: tuple[Encoding, ...]

    def mapped(self, change: Callable[[Encoding], Encoding]) -> Self:
        """This encoding, with each part changed."""
        raise NotImplementedError

    @property
    def shift_invariant(self) -> bool:
        return all(part.shift_invariant for part in self.parts)

    @property
    def fits_float16(self) -> bool:
        return all(part.fits_float16 for part in self.parts)

    @property
    def causal_only(self) -> bool:
        return any(part.causal_only for part in self.parts)

    @property
    def reads_coordinates(self) -> bool:
        return any(part.reads_coordinates for part in self.parts)

    @property
    def max_length(self) -> int | None:
        return min((part.max_length for part in self.parts if part.max_length is not None), default=None)

    @property
    def least_layers(self) -> int:
        return max(part.least_layers for part in self.parts)

    @property
    def required_head_dim(self) -> int | None:
        return next(filter(None, (part.required_head_dim for part in self.parts)), None)

    @property
    def lag_horizon(self) -> int | None:
        horizons = [part.lag_horizon for part in self.parts if part.has("lag_bias")]
        return None if None in horizons else max(filter(None, horizons), default=None)

    def has(self, hook: str) -> bool:
        return any(part.has(hook) for part in self.parts)

    def at_length(self, length: int) -> Self:
        return self.mapped(lambda part: part.at_length(length))

    def for_encoder(self) -> Self:
        return self.mapped(lambda part: part.for_encoder())

    def init(self, key: PRNGKeyArray, **sizes: Any) -> Params:
        return {n: part.init(jax.random.fold_in(key, int(n)), **sizes) for n, part, _ in self._each({})}

    def init_input(self, key: PRNGKeyArray, **sizes: Any) -> Params:
        return {n: part.init_input(jax.random.fold_in(key, int(n)), **sizes) for n, part, _ in self._each({})}

    def project(self, params: Params) -> Params:
        return params | {n: part.project(own) for n, part, own in self._each(params) if n in params}

    def resampled(self, params: Params, resample: Callable[[Array], Array]) -> tuple[Self, Params]:
        found = {n: part.resampled(own, resample) for n, part, own in self._each(params)}
        parts = (part for part, _ in found.values())
        return self.mapped(lambda _: next(parts)), params | {n: own for n, (_, own) in found.items()}

    def input(self, params: Params, x: Array, positions: Array) -> Array:
        for _, part, own in self._each(params):
            x = part.input(own, x, positions)
        return x

    def tag(self, params: Params, x: Array, tags: Array) -> tuple[Array, Any]:
        found = (part.tag(own, x, tags) for _, part, own in self._each(params) if part.has("tag"))
        return next(found, (x, None))

    def value(self, params: Params, layer: Layer) -> Array:
        for _, part, own in self._each(params):
            layer = layer._replace(v=part.value(own, layer))
        return layer.v

    def prepare(self, params: Params, layer: Layer, carry: Any = None) -> Prepared:
        results = {n: part.prepare(own, layer, (carry or {}).get(n)) for n, part, own in self._each(params)}
        return Prepared(*({n: result[field] for n, result in results.items()} for field in range(3)))

    def transform(self, params: Params, q: Vectors, k: Vectors) -> tuple[Vectors, Vectors]:
        for n, part, own in self._each(params):
            found = part.transform(own, *(x._replace(side=x.side.get(n, {})) for x in (q, k)))
            q, k = (new._replace(side=x.side | {n: new.side}) for x, new in zip((q, k), found, strict=True))
        return q, k

    def query(self, params: Params, q: Array, positions: Array, context: Context) -> Array:
        for _, part, own in self._each(params):
            q = part.query(own, q, positions, context)
        return q

    def key(self, params: Params, k: Array, positions: Array, context: Context) -> Array:
        for _, part, own in self._each(params):
            k = part.key(own, k, positions, context)
        return k

    def lag_bias(self, params: Params, lag: Array, context: Context) -> Array:
        biases = (part.lag_bias(own, lag, context) for _, part, own in self._each(params))
        return sum(biases, super().lag_bias(params, lag, context))

    def score(self, params: Params, logits: Array, rows: Tokens, cols: Tokens, context: Context) -> Array:
        for n, part, own in self._each(params):
            own_rows, own_cols = (Tokens(t.positions, t.side.get(n, {})) for t in (rows, cols))
            logits = part.score(own, logits, own_rows, own_cols, context)
        return logits

    def output(self, params: Params, out: Array, positions: Array, context: Context) -> Array:
        """The parts run last to first, so that each can undo what its `value` did."""
        for _, part, part_params in reversed(list(self._each(params))):
            out = part.output(part_params, out, positions, context)
        return out

    def attend(self, params: Params, call: Call) -> Attended:
        """The other parts act in every region of the one that splits attention, which may not move their positions."""
        refusal = f"a part of {self} splits attention, so it must wrap the others and not be joined to them"
        splitters = [(part, part_params) for _, part, part_params in self._each(params) if part.has("attend")]
        require(len(splitters) == 1 and not self.has("visit"), refusal)
        ((splitter, splitter_params),) = splitters

        def region(encoding: Encoding = splitter, **changes: Any) -> Attended:
            require(changes.keys().isdisjoint({"positions", "kv_positions"}), refusal)
            joined = self.mapped(lambda part: encoding if part is splitter else part)
            return call.attention(encoding=joined, **changes)

        return splitter.attend(splitter_params, call._replace(attention=region))

    def _each(self, params: Params) -> Iterator[tuple[str, Encoding, Params]]:
        for number, part in enumerate(self.parts):
            yield str(number), part, params.get(str(number), {})


@dataclasses.dataclass(frozen=True, init=False)
class Compose(Composite):
    """Applies each part's hooks in order, and adds their lag biases.

    Attributes:
        parts: The encodings. Parameters and side values are nested under each one's number.

    Example:
        >>> from pe_jax import RoPE, T5Bias
        >>> params = Compose(T5Bias(), RoPE()).init(jax.random.key(0), num_heads=4, head_dim=8)
        >>> jax.tree.map(lambda p: p.shape, params)
        {'0': {'table': (32, 4)}, '1': {}}
    """

    parts: tuple[Encoding, ...]

    def __init__(self, *parts: Encoding) -> None:
        require(
            parts and all(isinstance(p, Encoding) for p in parts), f"Compose takes encodings, not {parts}"
        )
        require(sum(part.has("tag") for part in parts) < 2, f"only one of {parts} can read the tags")
        object.__setattr__(self, "parts", parts)

    def mapped(self, change: Callable[[Encoding], Encoding]) -> Self:
        return type(self)(*map(change, self.parts))


def walk(encoding: Encoding, params: Params | None = None) -> Iterator[tuple[Encoding, Params]]:
    """The encoding and all that it holds, however deep, each beside its share of `params`."""
    yield encoding, params or {}
    for number, part in enumerate(encoding.parts if isinstance(encoding, Composite) else ()):
        yield from walk(part, (params or {}).get(str(number)))


def users_own(encoding: Encoding) -> list[Encoding]:
    """The parts whose classes are not this library's, and so are not held to the contract by its tests."""
    return [part for part, _ in walk(encoding) if not type(part).__module__.startswith(f"{__package__}.")]
