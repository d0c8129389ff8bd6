"""The protocol: an encoding is a frozen dataclass of options with a few pure functions, its hooks."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pe_jax.encodings.records import Attended, Call, Context, Layer, Prepared, Tokens, Vectors

Params = dict[str, Any]
Side = dict[str, Any]

# A token's tag is 0 if it has none, and else 1 + NON_TERMINALS * terminal + non-terminal. See `data/syntax.py`.
TERMINALS, NON_TERMINALS = 2, 5
TAGS = 1 + TERMINALS * NON_TERMINALS

# The integers that a token may have beside its id, by name: the hook that reads each, and how many values it has.
TOKEN_INPUTS = {"tags": ("tag", TAGS)}

KERNEL_HOOKS = "query", "key", "lag_bias", "score", "visit"  # the last is `Walking`'s


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Base class of all encodings. Override only the hooks that you need; each default does nothing.

    One head's logits are

        score(scale * query(q) @ key(k).T + lag_bias(query position - key position))

    Hooks are plain `jax.numpy`, and work in float32. Every implementation of attention derives its
    forward and backward passes from them.

    Example:
        >>> import pe_jax as pe
        >>> @dataclasses.dataclass(frozen=True)
        ... class Damped(pe.Encoding):
        ...     rate: float = 0.1
        ...
        ...     def lag_bias(self, params, lag, context):
        ...         return -self.rate * jnp.abs(lag)
        >>> q = k = v = jnp.ones((1, 16, 4, 8))
        >>> pe.attention(q, k, v, encoding=Damped(), is_causal=True).shape
        (1, 16, 4, 8)
    """

    @property
    def shift_invariant(self) -> bool:
        """Whether adding one number to every position leaves the output unchanged. The contract checks it."""
        return True

    @property
    def fits_float16(self) -> bool:
        """Whether what `query` and `key` give stays in float16's range. If not, such a call runs in float32."""
        return True

    @property
    def causal_only(self) -> bool:
        """Whether the encoding is undefined for a key that comes after its query."""
        return False

    @property
    def max_length(self) -> int | None:
        """How many positions, counted from 0, the encoding can represent. None: any number."""
        return None

    @property
    def least_layers(self) -> int:
        """How many layers a model must have for the encoding to act at all."""
        return 1

    @property
    def inert_at_zero(self) -> tuple[str, ...]:
        """Its own parameters whose zeros switch it off. They start so when it is added to a trained model."""
        return ()

    @property
    def required_head_dim(self) -> int | None:
        """The only width of a head that its options fit, which checks then use. None: no one width."""
        return None

    @property
    def lag_horizon(self) -> int | None:
        """A distance from which `lag_bias` is constant, in each direction. Kernels use it to save work."""
        return None

    @property
    def stream_width(self) -> int:
        """How many channels `input` appends, as a stream that the model's blocks keep apart. Only `streams` has any."""
        return 0

    @property
    def reads_coordinates(self) -> bool:
        """Whether its `transform` hook has a use for coordinates. If not, a call that gives them raises."""
        return self.has("transform")

    @property
    def token_inputs(self) -> tuple[str, ...]:
        """The names of the per-token inputs that its hooks read."""
        return tuple(name for name, (hook, _) in TOKEN_INPUTS.items() if self.has(hook))

    def init(
        self, key: PRNGKeyArray, *, num_heads: int, head_dim: int, model_dim: int | None = None
    ) -> Params:
        """The parameters of one layer.

        Args:
            key: For random values.
            num_heads: The query heads.
            head_dim: The width of a head.
            model_dim: The width of the layer's input, which only some encodings need.

        Returns:
            A dict of arrays, which is empty if there are none to learn.

        Example:
            >>> import pe_jax as pe
            >>> import jax
            >>> pe.PoPE().init(jax.random.key(0), num_heads=4, head_dim=8)["phase"].shape
            (4, 8)
        """
        return {}

    def init_input(self, key: PRNGKeyArray, *, model_dim: int) -> Params:
        """The parameters of `input` and `tag`, which a model holds once.

        Args:
            key: For random values.
            model_dim: The width of the token embeddings.

        Returns:
            A dict of arrays, which is empty if there are none to learn.

        Example:
            >>> import pe_jax as pe
            >>> import jax
            >>> pe.Learned(16).init_input(jax.random.key(0), model_dim=8)["table"].shape
            (16, 8)
        """
        return {}

    def project(self, params: Params) -> Params:
        """Moves a layer's parameters back into their valid range. Call it after each optimiser step.

        Args:
            params: What `init` returned, for all heads.

        Returns:
            The parameters, in the same shapes.

        Example:
            >>> import pe_jax as pe
            >>> pe.PoPE().project({"phase": jnp.array([[-1.0, 0.5]])})["phase"].tolist()
            [[-1.0, 0.0]]
        """
        return params

    def at_length(self, length: int) -> Self:
        """This encoding, with whatever depends on the total length fixed for `length` tokens.

        Args:
            length: The tokens in the longest sequence.

        Returns:
            A new encoding, or this one if nothing depends on the length.

        Example:
            >>> import pe_jax as pe
            >>> pe.Learned().at_length(128)
            Learned(length=128)
        """
        return self

    def for_encoder(self) -> Self:
        """This encoding, with whatever defaults differ in a model that is not causal.

        Returns:
            A new encoding, or this one if nothing differs.

        Example:
            >>> import pe_jax as pe
            >>> pe.SiPE().for_encoder().site
            'input'
        """
        return self

    def resampled(self, params: Params, resample: Callable[[Array], Array]) -> tuple[Self, Params]:
        """This encoding and its input's parameters, for images of another size.

        Args:
            params: What `init_input` returned.
            resample: Maps a table with a row for each of the old tokens to one for the new.

        Returns:
            Both. They are unchanged unless the encoding has such a table.

        Example:
            >>> import pe_jax as pe
            >>> pe.Learned(2).resampled({"table": jnp.ones((2, 8))}, lambda table: table.repeat(4, 0))[0]
            Learned(length=8)
        """
        return self, params

    def input(
        self, params: Params, x: Float[Array, "B T model_dim"], positions: Int[Array, "B T"]
    ) -> Float[Array, "B T model_dim"]:
        """Maps the token embeddings, once a model.

        Args:
            params: What `init_input` returned.
            x: The embeddings.
            positions: Each token's position.

        Returns:
            What the first layer reads.

        Example:
            >>> import pe_jax as pe
            >>> pe.Sinusoidal().input({}, jnp.zeros((1, 1, 4)), jnp.array([[0]])).tolist()
            [[[0.0, 1.0, 0.0, 1.0]]]
        """
        return x

    def tag(
        self, params: Params, x: Float[Array, "B T model_dim"], tags: Int[Array, "B T"]
    ) -> tuple[Float[Array, "B T model_dim"], Any]:
        """Reads each token's syntactic tag, once a model and after `input`.

        Args:
            params: What `init_input` returned.
            x: The embeddings.
            tags: Each token's tag, from 1 to 10, or 0 if it has none.

        Returns:
            The new embeddings, and what each layer gets as `Layer.tags`.

        Example:
            >>> import pe_jax as pe
            >>> params = {"terminal": jnp.ones((2, 1)), "non_terminal": jnp.ones((5, 1))}
            >>> pe.SiPE(pe.RoPE()).tag(params, jnp.zeros((1, 2, 1)), jnp.array([[0, 3]]))[0].tolist()
            [[[0.0], [2.0]]]
        """
        return x, None

    def value(self, params: Params, layer: Layer) -> Float[Array, "B T H_kv D_v"]:
        """Maps each value, on its own, once a layer and outside the kernels.

        Args:
            params: What `init` returned, for all heads.
            layer: The layer's input, its heads and their positions.

        Returns:
            The values to pass to `attention`.

        Example:
            >>> import pe_jax as pe
            >>> x, heads = jnp.ones((1, 5, 8)), jnp.ones((1, 5, 2, 4))
            >>> layer = pe.Layer(x, heads, heads, heads, jnp.arange(5)[None])
            >>> pe.RoPE().value({}, layer) is layer.v
            True
        """
        return layer.v

    def prepare(self, params: Params, layer: Layer, carry: Any = None) -> Prepared:
        """Computes per-token side values for `score`, once a layer and outside the kernels.

        Args:
            params: What `init` returned, for all heads.
            layer: The layer's input, its heads and their positions.
            carry: What the call on the preceding tokens returned. None and zeros both mean the start.

        Returns:
            The `side` and `kv_side` to pass to `attention`, and the next carry.

        Example:
            >>> import pe_jax as pe
            >>> x, heads = jnp.ones((1, 5, 8)), jnp.ones((1, 5, 2, 4))
            >>> layer = pe.Layer(x, heads, heads, heads, jnp.arange(5)[None])
            >>> params = {"weight": jnp.zeros((8, 2)), "bias": jnp.zeros(2)}
            >>> pe.FoX().prepare(params, layer).side["decay"].shape
            (1, 5, 2)
        """
        return Prepared({}, {})

    def transform(self, params: Params, q: Vectors, k: Vectors) -> tuple[Vectors, Vectors]:
        """Maps all queries and keys at once, before any kernel and before `query` and `key`.

        Only this hook sees coordinates. It may widen the vectors, and add side values for `score`. What depends on
        the layer's input, or on earlier tokens, reaches it as side values from `prepare`.

        Args:
            params: What `init` returned, for all heads.
            q: The queries, with their coordinates and side values.
            k: The keys, with theirs.

        Returns:
            Both, changed.

        Example:
            >>> import pe_jax as pe
            >>> x = pe.Vectors(jnp.ones((1, 6, 2, 4)), pe.Coordinates.of(pe.grid(2, 3)), {})
            >>> pe.AxialPoPE().transform({"phase": jnp.zeros((2, 4))}, x, x)[0].x.shape
            (1, 6, 2, 8)
        """
        return q, k

    def query(
        self, params: Params, q: Float[Array, "T D"], positions: Int[Array, "T"], context: Context
    ) -> Float[Array, "T width"]:
        """Maps each query, on its own. It may widen them.

        Args:
            params: What `init` returned, for all heads.
            q: Some of one head's queries.
            positions: Their positions.
            context: The head's number, and facts about the call.

        Returns:
            The queries whose dot products are taken.

        Example:
            >>> import pe_jax as pe
            >>> pe.PoPE(phase=False).query({}, jnp.ones((5, 4)), jnp.arange(5), pe.Context(0, 1, 0.5, True)).shape
            (5, 8)
        """
        return q

    def key(
        self, params: Params, k: Float[Array, "S D"], positions: Int[Array, "S"], context: Context
    ) -> Float[Array, "S width"]:
        """Maps each key, on its own, to the width that `query` gives.

        Args:
            params: What `init` returned, for all heads.
            k: Some of one head's keys.
            positions: Their positions.
            context: The head's number, and facts about the call.

        Returns:
            The keys whose dot products are taken.

        Example:
            >>> import pe_jax as pe
            >>> pe.PoPE(phase=False).key({}, jnp.ones((5, 4)), jnp.arange(5), pe.Context(0, 1, 0.5, True)).shape
            (5, 8)
        """
        return k

    def lag_bias(self, params: Params, lag: Int[Array, "*N"], context: Context) -> Float[Array, "*N"]:
        """A bias that depends only on query position minus key position, element by element.

        `score` can do the same, but kernels evaluate this hook once a lag instead of once a pair.

        Args:
            params: What `init` returned, for all heads.
            lag: Lags, in any shape. One is negative where the key comes after the query.
            context: The head's number, and facts about the call.

        Returns:
            What is added to the logit at each lag.

        Example:
            >>> import pe_jax as pe
            >>> params = {"table": jnp.arange(32.0)[:, None]}
            >>> pe.T5Bias().lag_bias(params, jnp.array([0, 3, 500]), pe.Context(0, 1, 1.0, True)).tolist()
            [0.0, 3.0, 31.0]
        """
        return jnp.zeros(lag.shape, jnp.float32)

    def score(
        self, params: Params, logits: Float[Array, "T S"], rows: Tokens, cols: Tokens, context: Context
    ) -> Float[Array, "T S"]:
        """Maps a tile of scaled logits. It also sees masked pairs, and must be finite on them.

        Args:
            params: What `init` returned, for all heads.
            logits: One head's, with any `lag_bias` added.
            rows: The queries' positions and side values.
            cols: The keys'.
            context: The head's number, and facts about the call.

        Returns:
            The logits that are masked and go to the softmax.

        Example:
            >>> import pe_jax as pe
            >>> rows, cols = pe.Tokens(jnp.array([[2]]), {}), pe.Tokens(jnp.array([[0, 1, 2]]), {})
            >>> pe.ALiBi().score({}, jnp.zeros((1, 3)), rows, cols, pe.Context(0, 8, 1.0, True)).tolist()
            [[-1.0, -0.5, 0.0]]
        """
        return logits

    def output(
        self, params: Params, out: Float[Array, "T D_v"], positions: Int[Array, "T"], context: Context
    ) -> Float[Array, "T D_v"]:
        """Maps each query's result, on its own, after attention and outside the kernels.

        With `value`, it lets values carry relative position: rotate each value by its position, and rotate the
        result back by the query's.

        Args:
            params: What `init` returned, for all heads.
            out: One head's results, which are weighted means of its values.
            positions: The queries' positions.
            context: The head's number, and facts about the call.

        Returns:
            The results, in the same shape.

        Example:
            >>> import pe_jax as pe
            >>> class Fading(pe.Encoding):
            ...     def output(self, params, out, positions, context):
            ...         return out / (1.0 + positions[:, None])
            >>> q = k = v = jnp.ones((1, 2, 1, 1))
            >>> pe.attention(q, k, v, encoding=Fading(), is_causal=True).ravel().tolist()
            [1.0, 0.5]
        """
        return out

    def attend(self, params: Params, call: Call) -> Attended:
        """Replaces the one call of attention by several, each on a range of lags and with positions of its own.

        Args:
            params: What `init` returned, for all heads.
            call: The queries and the positions, and a function that runs a fused kernel.

        Returns:
            The output and its log-sum-exp, as `call.merge` gives them.

        Example:
            >>> import pe_jax as pe
            >>> class NearAndFar(pe.Encoding):
            ...     def attend(self, params, call):
            ...         near = call.attention(greatest_lag=1)
            ...         far = call.attention(least_lag=2, q=2 * call.q)
            ...         return call.merge(near, far)
            >>> q = k = v = jnp.ones((1, 4, 1, 8))
            >>> pe.attention(q, k, v, encoding=NearAndFar(), is_causal=True).shape
            (1, 4, 1, 8)
        """
        return call.attention()

    def has(self, hook: str) -> bool:
        """Whether the encoding defines the hook of this name."""
        return getattr(type(self), hook, None) is not getattr(Encoding, hook, None)


def apply_input(
    encoding: Encoding, params: Params, x: Array, positions: Array, inputs: Mapping[str, Array]
) -> tuple[Array, Any]:
    """Runs the hooks that act once a model, given each of `TOKEN_INPUTS`. Gives the new x, and `Layer.tags`."""
    return encoding.tag(params, encoding.input(params, x, positions), inputs["tags"])
