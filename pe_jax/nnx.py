"""An attention layer for your own Flax NNX model, with any encoding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pe_jax.encodings.base import Encoding, Layer, Params
from pe_jax.encodings.checks import Checks, integers, require_shape
from pe_jax.encodings.coordinates import Coordinates, widened
from pe_jax.encodings.limits import check_length
from pe_jax.encodings.nope import NoPE, in_attention
from pe_jax.errors import UserError, require
from pe_jax.kernels import arguments, cached, dispatch, meshes, padding, shards
from pe_jax.kernels.attention import attention
from pe_jax.kernels.attention_fn import check_layer
from pe_jax.kernels.tokens import document_positions

__all__ = ["Attention", "project"]

# Each argument of `attention` that the cache keeps, and the one that has the new tokens' part of it.
_KEPT = {
    "k": "k",
    "v": "v",
    "kv_side": "kv_side",
    "kv_positions": "positions",
    "kv_segment_ids": "segment_ids",
}
_SET_HERE = (*_KEPT, "q", "encoding", "params", "side", "kv_coordinates", "offset", "kv_offset", "return_lse")
_SET_HERE += "dropout_rate", "dropout_key", "kv_indices"


class Attention(nnx.MultiHeadAttention):
    """Self-attention that owns an encoding's parameters, runs its hooks, and has a cache.

    Its projections, and their names, are those of `nnx.MultiHeadAttention`.

    Args:
        num_heads: The query heads.
        in_features: The width of the input.
        encoding: Any that does not act on a model's input.
        is_causal: As in `pe.attention`.
        window: As in `pe.attention`.
        decode: Whether a call adds its tokens to the cache, and attends to all that is there.
        rngs: For the initial weights, and for dropout.
        **options: Those of `nnx.MultiHeadAttention`, such as `num_kv_heads`, `dtype` and `dropout_rate`.
            Dropout is that of `pe.attention`, with a pattern for each example and head.

    Example:
        >>> import pe_jax as pe
        >>> layer = pe.nnx.Attention(2, 16, encoding=pe.FoX(), is_causal=True, rngs=nnx.Rngs(0))
        >>> jax.eval_shape(layer, jnp.ones((1, 5, 16))).shape
        (1, 5, 16)
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *,
        encoding: Encoding = NoPE(),  # noqa: B008 (frozen)
        is_causal: bool = False,
        window: int | None = None,
        decode: bool = False,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        check_layer(encoding, {}, ())
        arguments.precision_name(options.get("precision"))  # which raises if it is none
        require("attention_fn" not in options, "pe.nnx.Attention takes an encoding, and no attention_fn")
        require(not options.pop("broadcast_dropout", False), "broadcast_dropout needs pe.attention_fn")
        super().__init__(num_heads, in_features, decode=decode, broadcast_dropout=False, rngs=rngs, **options)
        self.encoding, self.is_causal, self.window = encoding, is_causal, window
        params = encoding.init(
            rngs.params(), num_heads=num_heads, head_dim=self.head_dim, model_dim=in_features
        )
        self.encoding_params = nnx.data(jax.tree.map(nnx.Param, params))
        self.cache: nnx.Cache | None = nnx.data(None)

    def __call__(  # type: ignore[override]
        self,
        x: Float[Array, "B T in_features"],
        *,
        positions: Int[Array, "B T"] | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
        decode: bool | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> Float[Array, "B T out_features"]:
        """Attends over `x`, or with `decode` over the cache and `x`, which may be any number of tokens.

        Args:
            x: The layer's input.
            positions: By default they count from the start of each segment, which in decoding may be in the cache.
            segment_ids: As in `pe.attention`. Segment 0 is padding, which decoding skips wherever it stands.
            decode: Overrides the attribute.
            deterministic: Overrides the attribute, which `train()` and `eval()` set.
            rngs: For dropout, in the place of the layer's own.
            **options: Those of `pe.attention`, such as `coordinates`, `mask`, `key_stop` and `soft_cap`.
                In decoding, the keys are all the tokens that the cache has room for, in the order given.

        Returns:
            The output, after its projection.
        """
        check_layer(self.encoding, options, _SET_HERE)
        require_shape(
            x, (None, None, self.in_features), f"x must be [B, T, {self.in_features}], not {x.shape}"
        )
        settings = {"is_causal": self.is_causal, "window": self.window, "precision": self.precision}
        options = settings | {"num_heads": self.num_heads} | options
        options |= self._dropout(deterministic, rngs)
        if options.get("mask") is not None:
            options["mask"] = options["mask"] != 0  # Flax's helpers make floats
        is_decoding = self.decode if decode is None else decode
        require(not is_decoding or options["is_causal"], "decoding needs is_causal=True")
        require(not is_decoding or self.cache is not None, "decoding needs a cache: call init_cache first")
        cache = self.cache.get_value() if is_decoding and self.cache is not None else None

        mesh = meshes.mesh_of(x, self.query.kernel[...])
        if mesh.explicit_axes and options.get("q_sharding") is None:
            options["q_sharding"] = self._split(mesh, x, cache)
        split = options.pop("q_sharding", None)

        def attend(layer: Attention, x: Array, cache: Any, places: tuple, options: dict[str, Any]) -> tuple:
            positions = _for_each_token("positions", places[0], x)
            segments = _for_each_token("segment_ids", places[1], x)
            options = options | {"q_sharding": split}
            if cache is None:
                return layer.out(layer._whole_pass(x, positions, segments, options)), None
            heads, cache = layer._decode(x, cache, positions, segments, options)
            return layer.out(heads), cache

        specs = jax.tree.map(meshes.typed_spec, (x, cache))
        out, cache = meshes.with_auto_axes(
            attend, mesh, specs, self, x, cache, (positions, segment_ids), options
        )
        if self.cache is not None and is_decoding:
            self.cache.set_value(cache)
        return out

    def init_cache(
        self,
        input_shape: Any,
        dtype: Any = jnp.float32,
        *,
        axes: int | None = None,
        sharding: jax.P | jax.NamedSharding | None = None,
    ) -> None:
        """Makes an empty cache, for `decode`.

        Args:
            input_shape: [batch, the most tokens, in_features]. Padding counts among the tokens.
            dtype: Of the inputs.
            axes: Of the `coordinates`, if the calls will give any.
            sharding: How the mesh is to split the cache's [batch, tokens, heads]. By default it is not split.

        Example:
            layer.init_cache((8, 2048, layer.in_features))
        """
        require(len(input_shape) == 3, f"input_shape is [batch, length, in_features], not {input_shape}")
        batch, capacity, _ = input_shape
        check_length(self.encoding, capacity)

        def one_token(module: Attention) -> tuple[dict[str, Any], Any]:
            ones = jnp.ones((batch, 1), jnp.int32)
            layer = module._layer(jnp.zeros((batch, 1, self.in_features), dtype), ones, ones)
            call, carry = module._arguments(layer, None)
            call |= {
                "positions": ones,
                "is_causal": True,
                "num_heads": self.num_heads,
                "head_offset": jnp.int32(0),
            }
            if axes is not None:
                call["coordinates"] = jnp.zeros((1, axes))
            return _kept(cached.mapped(call)), carry

        mesh = meshes.mesh_of(self.query.kernel[...])
        keys, carry = jax.eval_shape(functools.partial(meshes.with_auto_axes, one_token, mesh, jax.P()), self)

        def empty() -> dict[str, Any]:
            return {
                "keys": jax.tree.map(lambda x: jnp.zeros((batch, capacity, *x.shape[2:]), x.dtype), keys),
                "carry": jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), carry),
                "filled": jnp.int32(0),  # the tokens that were given, with their padding
                "is_real": jnp.zeros((batch, capacity), bool),  # of each of those, in the order given
            }

        if sharding is not None:
            empty = jax.jit(empty, out_shardings=_cache_shardings(jax.eval_shape(empty), sharding))
        self.cache = nnx.data(nnx.Cache(empty()))

    def _split(self, mesh: jax.sharding.AbstractMesh, x: Array, cache: Any) -> meshes.Split:
        """How Explicit axes split attention: examples and tokens as in `x`, and heads as in the projection."""
        q_spec = jax.P(*meshes.typed_spec(x)[:2], meshes.typed_spec(self.query.kernel[...])[1])
        split = meshes.from_types(
            mesh, q_spec, q_spec if cache is None else meshes.typed_spec(cache["keys"]["k"])
        )
        if cache is not None and split.used and not any(meshes.typed_spec(cache["keys"]["k"])):
            dispatch.warn_once("Every device holds the whole cache. To split it, give init_cache a sharding.")
        return split

    def _layer(self, x: Array, positions: Any, segments: Any) -> Layer:
        """What the encoding's hooks read."""
        if segments is not None:  # or a NaN in the padding would reach the weights' gradients
            x = jnp.where(segments[..., None] != 0, x, 0)
        q, k, v = self.query(x), self.key(x), self.value(x)
        if self.query_ln is not None and self.key_ln is not None:
            q, k = self.query_ln(q), self.key_ln(k)
        return Layer(x, q, k, v, jnp.asarray(positions, jnp.int32)).without_padding(segments)

    def _arguments(self, layer: Layer, carry: Any) -> tuple[dict[str, Any], Any]:
        """What `attention` is to know of these tokens but their positions, and the next carry."""
        params, within = self._params(), in_attention(self.encoding)
        side, kv_side, carry = self.encoding.prepare(params, layer, carry)
        call = {
            "q": layer.q,
            "k": layer.k,
            "v": self.encoding.value(params, layer),
            "side": side,
            "kv_side": kv_side,
            "segment_ids": layer.segment_ids,
            "encoding": within,
            "params": params if within is self.encoding else None,
        }
        return call, carry

    def _whole_pass(self, x: Array, positions: Any, segments: Any, options: dict[str, Any]) -> Array:
        if positions is not None:
            places = positions
        elif segments is None or (self.encoding.shift_invariant and not self.encoding.has("output")):
            places = jax.lax.broadcasted_iota(jnp.int32, x.shape[:2], 1)
        else:
            places = document_positions(jnp.asarray(segments))
        call, _ = self._arguments(self._layer(x, places, segments), None)
        return attention(**call, positions=positions, **options)

    def _decode(self, x: Array, cache: Any, positions: Any, segments: Any, options: dict[str, Any]) -> tuple:
        """The heads and the next cache. A row's real tokens adjoin in it, as windows and convolutions count slots."""
        checks, count = Checks(), x.shape[1]
        (batch, capacity), filled = cache["is_real"].shape, cache["filled"]
        require(len(x) == batch, f"the cache has {batch} rows, and x has {len(x)}")
        message = f"the cache holds {capacity} tokens, and these would overfill it"
        require(count <= capacity, message)
        checks.require(filled + count <= capacity, message)

        may_have_padding = segments is not None
        segments = jnp.asarray(segments, jnp.int32) if may_have_padding else jnp.ones(x.shape[:2], jnp.int32)
        first_slots = cache["is_real"].sum(axis=1, dtype=jnp.int32)
        is_real = jax.lax.dynamic_update_slice_in_dim(cache["is_real"], segments != 0, filled, 1)
        order = padding.real_first(segments != 0)
        if positions is not None:
            positions = checks.int32("positions", positions, segments == 0)
        x, positions, segments = padding.reordered((x, positions, segments), order)
        options = padding.options_for_slots(options, order, is_real)
        if positions is None:
            kv_segments = _written(cache["keys"]["kv_segment_ids"], segments, first_slots)
            positions = document_positions(segments, kv_segments, first_slots)

        layer = self._layer(x, positions, segments)
        call, carry = self._arguments(layer, cache["carry"])
        if may_have_padding:
            carry = padding.carry_of_real_tokens(self.encoding, self._params(), layer, cache["carry"], carry)
        of_tokens = {name: options.pop(name, None) for name in ("is_causal", "scale", "coordinates")}
        of_heads = {name: options.pop(name) for name in options.keys() & {"num_heads", "head_offset"}}
        call = cached.mapped(call | of_tokens | of_heads | {"positions": positions})
        new = _kept(call)
        held, given = (jax.tree.map(lambda x: (x.shape[2:], x.dtype.name), y) for y in (cache["keys"], new))
        require(
            held == given, f"give init_cache the dtype and axes of the calls: it has {held}, and this {given}"
        )
        keys = jax.tree.map(lambda old, part: _written(old, part, first_slots), cache["keys"], new)
        implementation = options.pop("implementation", None)
        out = cached.attention(call | options | keys | {"offset": first_slots}, implementation)
        cache = {"keys": keys, "carry": carry, "filled": filled + count, "is_real": is_real}
        return checks.guard(padding.reordered(out, jnp.argsort(order, axis=1))), cache

    def _dropout(self, deterministic: bool | None, rngs: nnx.Rngs | None) -> dict[str, Any]:
        deterministic = self.deterministic if deterministic is None else deterministic
        if not self.dropout_rate or deterministic:
            return {}
        require(deterministic is not None, "with dropout, call train() or eval(), or pass deterministic")
        stream = rngs.dropout if isinstance(rngs, nnx.Rngs) else self.rngs if rngs is None else rngs
        if stream is None:
            raise UserError("with keep_rngs=False, dropout needs rngs in the call")
        return {"dropout_rate": self.dropout_rate, "dropout_key": stream()}

    def _params(self) -> Params:
        return jax.tree.map(
            lambda x: x[...], self.encoding_params, is_leaf=lambda x: isinstance(x, nnx.Param)
        )


def project(model: nnx.Module) -> None:
    """Moves the encoding's parameters back into range, in each `Attention` of a model. Call it after each update.

    Args:
        model: Your model, or one layer.

    Example:
        optimizer.update(model, gradients)
        pe.nnx.project(model)
    """
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Attention):
            function = layer.encoding.project
            for _ in range(layer.query.kernel.ndim - 3):  # layers that `nnx.vmap` has stacked
                function = jax.vmap(function)
            if jax.tree.leaves(params := layer._params()):
                nnx.update(layer, {"encoding_params": function(params)})


def _for_each_token(name: str, values: Any, x: Array) -> Any:
    if values is None:
        return None
    values, (batch, length) = integers(name, values), x.shape[:2]
    fits = values.shape in ((batch, length), (1, length), (length,))
    require(fits, f"{name} must have shape {(batch, length)}, not {values.shape}")
    return values.reshape(-1, length).repeat(batch // (values.size // length), axis=0)


def _cache_shardings(cache: dict[str, Any], sharding: jax.P | jax.NamedSharding) -> dict[str, Any]:
    """The sharding of each array of a cache, given that of its [batch, tokens, heads]."""
    split = meshes.split_of(None, None, sharding)

    def of_array(path: tuple, x: Array) -> jax.P | jax.NamedSharding:
        names = {entry.key for entry in path[:2]}
        leading = 0 if "carry" in names else 3 if names & {"k", "v", "kv_side"} else 2
        spec = jax.P() if split is None else shards.specs(split, x, jax.P(*shards.BY_KEY[:leading]))
        return sharding.update(spec=spec) if isinstance(sharding, jax.NamedSharding) else spec

    return jax.tree.map_with_path(of_array, cache)


def _written(cache: Array, new: Array, first_slots: Int[Array, "B"]) -> Array:
    """The cache, with each row's new tokens from that row's first free slot on."""
    return jax.vmap(jax.lax.dynamic_update_slice_in_dim, (0, 0, 0, None))(cache, new, first_slots, 0)


def _kept(call: dict[str, Any]) -> dict[str, Any]:
    """What the cache keeps of a call's tokens. Coordinates get every term, so that any dtype of them fits."""
    kept = {name: jax.tree.map(jnp.asarray, call[source]) for name, source in _KEPT.items()}
    kept |= {name: kept[name].astype(jnp.int32) for name in ("kv_positions", "kv_segment_ids")}
    if call.get("coordinates") is not None:
        whole = widened(Coordinates.of(call["coordinates"]), Coordinates.of([[0.0]]))
        batch = len(call["q"])
        kept["kv_coordinates"] = jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *x.shape[1:])), whole)
    return kept
