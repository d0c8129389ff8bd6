"""An encoding as a class in torch, with a method for each of its hooks. Each method takes a whole batch of heads."""

import functools
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.errors import InconclusiveDimensionOperation
from jaxtyping import Array

from pe_jax.encodings.base import Context, Encoding, Layer, Tokens
from pe_jax.encodings.compose import Composite, walk
from pe_jax.encodings.lag_profile import LagProfile
from pe_jax.encodings.limits import LONGEST
from pe_jax.encodings.xpos import XPos
from pe_jax.errors import UserError, require
from pe_jax.kernels.hooks import as_tile
from pe_jax.models.config import ModelConfig
from pe_jax.models.hf.to_torch import translate
from pe_jax.models.hf.to_torch.program import Untranslatable, dtype_of

Flat = dict[str, Any]  # the leaves of a tree, by their `flat_name`
Method = tuple[str, Callable, dict[str, Any]]  # a name, a function, and its arguments' shapes

_LACKING = "tag", "transform", "attend", "visit"
_ONLY_FOR_SPEED = {(LagProfile, "attend")}  # the other hooks give the same result without these


def flat_name(path: str) -> str:
    """The name in torch of a parameter or side value, given its path of keys with dots between them."""
    return re.sub(r"\W", "_", path, flags=re.ASCII)


def source(
    name: str, encoding: Encoding, config: ModelConfig, is_first: bool, constants: dict[str, str]
) -> str:
    """The class, for a model of these sizes. Only the first layer's encoding acts on the model's input."""
    _refuse_what_torch_lacks(encoding)
    with jax.set_mesh(None):
        hooks = _Hooks(encoding, config, is_first)
        methods = []
        try:
            for hook, function, arguments in hooks.methods():
                methods.append(translate.method(hook, function, arguments, constants))
        except Untranslatable as error:
            raise UserError(
                f"the {hooks.current} hook of {encoding} uses {error}, which exports lack"
            ) from None
        except (InconclusiveDimensionOperation, TypeError, ValueError) as error:
            reason = str(error).splitlines()[0]
            message = (
                f"the {hooks.current} hook of {encoding} cannot be traced for any number of tokens: {reason}"
            )
            raise UserError(message) from error
    attributes = "\n".join(f"{key} = {text}" for key, text in hooks.attributes().items())
    body = "\n\n".join(filter(None, [attributes, *methods])) or "pass"
    return f"class {name}(Hooks):\n{textwrap.indent(body, '    ')}"


def _refuse_what_torch_lacks(encoding: Encoding) -> None:
    for part, _ in reversed(
        list(walk(encoding))
    ):  # the innermost first, so that the message names the culprit
        name = type(part).__name__
        for hook in _LACKING:
            is_optional = (type(part), hook) in _ONLY_FOR_SPEED
            require(is_optional or not part.has(hook), f"{name} has the hook {hook}, which exports lack")
        require(not part.stream_width, f"{name} has a block of its own, which exports lack")
        # XPos only moves the point at which its factors are 1, and that cancels in the logits.
        require(
            isinstance(part, Composite | XPos) or part.at_length(1) == part.at_length(LONGEST),
            f"{name} changes with the length of the whole text, which a cache cannot follow: "
            "export a fixed factor instead, such as scale(factor=1.2) or yarn(factor=4)",
        )


class _Hooks:
    """The hooks as functions of a batch. Heads are [batch, heads, tokens, width], but in `value` and `prepare`.

    Attributes:
        current: The hook that is being traced.
    """

    def __init__(self, encoding: Encoding, config: ModelConfig, is_first: bool) -> None:
        self.encoding, self.config, self.current = encoding, config, "init"
        self.batch, self.tokens, self.keys = jax.export.symbolic_shape("batch, tokens, keys")
        sizes = {"num_heads": config.heads, "head_dim": config.head_width, "model_dim": config.width}
        self.params = jax.eval_shape(lambda: encoding.init(jax.random.key(0), **sizes))
        self.has_input = is_first and encoding.has("input")
        self.input_params = jax.eval_shape(
            lambda: encoding.init_input(jax.random.key(0), model_dim=config.width) if is_first else {}
        )
        self.side: Any = {}
        self.kv_side: Any = {}
        self.carry: Any = None
        self.is_additive = False

    def attributes(self) -> dict[str, Any]:
        """Those of `Hooks` in the modelling file that differ from its defaults."""

        def shapes(params: Any) -> Flat:
            return {name: x.shape for name, x in _stored(params).items()}

        carry = [f"{name!r}: ({x.shape[1:]}, {dtype_of(x.dtype)})" for name, x in _flat(self.carry).items()]
        attributes = {
            "parameters": shapes(self.params),
            "input_parameters": shapes(self.input_params),
            "carry": carry and f"{{{', '.join(carry)}}}",
            "is_additive": self.is_additive,
            "max_length": self.encoding.max_length,
            "overflows_float16": not self.encoding.fits_float16,
        }
        return {name: value for name, value in attributes.items() if value}

    def methods(self) -> Iterator[Method]:
        config, has = self.config, self.encoding.has
        params, positions = _stored(self.params), _ints(self.batch, self.tokens)
        x = _floats(self.batch, self.tokens, config.width)
        if self.has_input:
            self.current = "input"
            yield "input", self._input, {"params": _stored(self.input_params), "x": x, "positions": positions}

        heads = {"q": config.heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
        layer = {
            name: _floats(self.batch, self.tokens, count, config.head_width) for name, count in heads.items()
        }
        layer = {"x": x, **layer, "positions": positions, "number": _ints(), "segment_ids": positions}
        if has("value"):
            self.current = "value"
            yield "value", self._value, {"params": params, **layer}
        if has("prepare"):
            self.current = "prepare"
            self.side, self.kv_side, self.carry = jax.eval_shape(
                self.encoding.prepare, self.params, Layer(**layer)
            )
            if any(
                x.shape[:1] != (self.batch,) or _has_symbols(x.shape[1:]) for x in _flat(self.carry).values()
            ):
                raise Untranslatable("a carry that is not of one fixed shape for each row of the batch")
            yield "prepare", self._prepare, {"params": params, "carry": _flat(self.carry), **layer}

        for hook, name, count in [
            ("query", "q", heads["q"]),
            ("key", "k", heads["k"]),
            ("output", "out", heads["q"]),
        ]:
            if has(hook):
                self.current = hook
                vectors = _floats(self.batch, count, self.tokens, config.head_width)
                arguments = {"params": params, name: vectors, "positions": positions}
                yield hook, functools.partial(self._map_vectors, getattr(self.encoding, hook)), arguments
        if has("lag_bias") or has("score"):
            self.current = " or ".join(filter(has, ("lag_bias", "score")))
            yield self._pairwise_method(params)

    def _pairwise_method(self, params: Flat) -> Method:
        """Both `lag_bias` and `score`, as one method."""
        arguments = {
            "logits": _floats(self.batch, self.config.heads, self.tokens, self.keys),
            "params": params,
            "side": jax.eval_shape(_by_head, self.side),
            "kv_side": {
                name: _floats(*x.shape[:2], self.keys, x.shape[3])
                for name, x in jax.eval_shape(_by_head, self.kv_side).items()
            },
            "positions": _ints(self.batch, self.tokens),
            "kv_positions": _ints(self.batch, self.keys),
        }
        self.is_additive = _only_adds_to_first_input(jax.make_jaxpr(self._score)(*arguments.values()).jaxpr)
        return "score", self._score, arguments

    def _input(self, params: Flat, x: Array, positions: Array) -> Array:
        return self.encoding.input(_nested(params, self.input_params), x, positions)

    def _value(self, params: Flat, *layer: Array) -> Array:
        return self.encoding.value(_nested(params, self.params), _layer(*layer))

    def _prepare(self, params: Flat, carry: Flat, *layer: Array) -> tuple[Flat, Flat, Flat]:
        prepared = self.encoding.prepare(
            _nested(params, self.params), _layer(*layer), _nested(carry, self.carry)
        )
        side, kv_side, carry = prepared
        return _by_head(side), _by_head(kv_side), _flat(carry)

    def _map_vectors(self, hook: Callable, params: Flat, x: Array, positions: Array) -> Array:
        nested = _nested(params, self.params)

        def one_head(x: Array, positions: Array, head: Array) -> Array:
            return hook(nested, x, positions, self._context(head))

        heads = jnp.arange(x.shape[1], dtype=jnp.int32)
        return jax.vmap(jax.vmap(one_head, (0, None, 0)), (0, 0, None))(x, positions, heads)

    def _score(self, logits: Array, params: Flat, side: Flat, kv_side: Flat, *positions: Array) -> Array:
        nested, count = _nested(params, self.params), self.config.heads

        def one_head(logits: Array, sides: tuple, positions: tuple, head: Array) -> Array:
            rows, cols = as_tile(*map(Tokens, positions, sides))
            if self.encoding.has("lag_bias"):
                logits += self.encoding.lag_bias(nested, rows.positions - cols.positions, self._context(head))
            return self.encoding.score(nested, logits, rows, cols, self._context(head))

        def for_each_head(flat: Flat, like: Any) -> Any:
            arrays = []
            for name, original in _flat(like).items():
                x = flat[name] if original.ndim == 4 else flat[name].squeeze(3)
                arrays.append(x if x.shape[1] == count else jnp.repeat(x, count // x.shape[1], axis=1))
            return jax.tree.unflatten(jax.tree.structure(like), arrays)

        sides = for_each_head(side, self.side), for_each_head(kv_side, self.kv_side)
        all_heads = jax.vmap(jax.vmap(one_head, (0, 0, None, 0)), (0, 0, 0, None))
        return all_heads(logits, sides, positions, jnp.arange(count, dtype=jnp.int32))

    def _context(self, head: Array) -> Context:
        config = self.config
        return Context(head, config.heads, config.attention_scale or config.head_width**-0.5, True)


def _only_adds_to_first_input(jaxpr: Any) -> bool:
    """Whether the result is the first input plus terms that do not depend on it."""
    total = jaxpr.invars[0]
    while uses := [
        (eqn, n) for eqn in jaxpr.eqns for n, variable in enumerate(eqn.invars) if variable is total
    ]:
        (equation, place), *others = uses
        if others or (equation.primitive.name, place) not in (("add", 0), ("add", 1), ("sub", 0)):
            return False
        total = equation.outvars[0]
    return total is jaxpr.outvars[0]


def _layer(
    x: Array, q: Array, k: Array, v: Array, positions: Array, number: Array, segment_ids: Array
) -> Layer:
    return Layer(x, q, k, v, positions, number=number, segment_ids=segment_ids)


def _flat(tree: Any) -> Flat:
    leaves = jax.tree.leaves_with_path(tree)
    flat = {flat_name(jax.tree_util.keystr(path, simple=True, separator=".")): leaf for path, leaf in leaves}
    require(
        len(flat) == len(leaves),
        f"two arrays of an encoding would have one name in torch, among {list(flat)}",
    )
    return flat


def _nested(flat: Flat, like: Any) -> Any:
    arrays = [flat[name].reshape(x.shape) for name, x in _flat(like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), arrays)


def _stored(params: Any) -> Flat:
    """The parameters as an export stores them, with a scalar as a vector of one."""
    return {name: _floats(*x.shape or (1,)) for name, x in _flat(params).items()}


def _by_head(side: Any) -> Flat:
    """Side values in the layout of the cache, in which a scalar has a width of 1."""
    vectors = {name: x if x.ndim == 4 else x[..., None] for name, x in _flat(side).items()}
    return {name: x.swapaxes(1, 2).astype(jnp.float32) for name, x in vectors.items()}


def _has_symbols(shape: tuple) -> bool:
    return any(map(jax.export.is_symbolic_dim, shape))


def _floats(*shape: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _ints(*shape: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)
