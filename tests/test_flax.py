"""`pe.attention_fn` against Flax's own attention, and `pe.nnx.Attention` against a whole pass and the oracle."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pe_jax as pe
from pe_jax.encodings import AXIAL_ENCODINGS, ENCODINGS
from pe_jax.encodings.parse import parse
from tests import jaxprs, oracle

X = np.random.default_rng(0).standard_normal((2, 7, 16), np.float32)
REAL = np.arange(7) >= np.array([[0], [2]])  # the second row starts with padding
DENSE = {"implementation": "reference"}  # which is the quickest to compile
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
close = functools.partial(np.testing.assert_allclose, atol=2e-5)


def seeded(make):
    """The module with seeded weights, and no initialiser to compile."""
    rng = np.random.default_rng(1)

    def fill(x):
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key(3) if is_key else jnp.asarray(rng.normal(0, 0.3, x.shape).astype(x.dtype))

    return jax.tree.map(fill, jax.eval_shape(make))


def flax_layer(**options):
    return seeded(lambda: nnx.MultiHeadAttention(4, 16, decode=False, rngs=nnx.Rngs(0), **options))


def our_layer(encoding, **options):
    options = {"encoding": encoding, "is_causal": True, "num_kv_heads": 2} | options
    return seeded(lambda: pe.nnx.Attention(4, 16, rngs=nnx.Rngs(0), **options))


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 16))])
def test_it_is_flaxs_function_in_values_and_gradients(seed):
    """Seeded mixes of batch axes, lengths, grouped heads, masks with empty rows, a bias and dropout."""
    rng = np.random.default_rng(seed)
    batch, length = [(2,), (), (2, 3)][seed % 3], [7, 4][seed // 3 % 2]
    shapes = (*batch, length, 4, 8), (*batch, 7, 2, 8), (*batch, 7, 2, 8), (*batch, 4, length, 7)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    mask = (rng.random((*batch, 1, length, 7)) < 0.6).astype(np.float32)
    mask[..., 2, :] = 0
    options = {
        "mask": None if seed % 5 == 4 else mask,
        "is_causal": seed % 4 < 2,
        "broadcast_dropout": seed % 8 < 4,
    }
    options |= {"dropout_rate": 0.3, "dropout_rng": jax.random.key(seed), "deterministic": seed % 2 == 1}

    def results(function):
        def loss(inputs):
            return jnp.sin(out := function(*inputs, **options)).sum(), out

        return jax.jit(jax.grad(loss, has_aux=True))(inputs)

    ours = pe.attention_fn(**DENSE) if seed == 0 else pe.attention_fn()
    jax.tree.map(close, results(ours), results(nnx.dot_product_attention))


@pytest.mark.slow
def test_flaxs_layers_give_the_same_with_it():
    mask = nn.make_attention_mask(REAL, REAL)
    options = {"dropout_rate": 0.5, "deterministic": False}

    def linen(**own):
        layer = nn.MultiHeadAttention(4, **options, **own)
        variables = seeded(lambda: layer.init(jax.random.key(0), X))
        return jax.jit(layer.apply)(variables, X, mask=mask, rngs={"dropout": jax.random.key(1)})

    close(linen(attention_fn=pe.attention_fn(**DENSE)), linen())
    call = nnx.jit(lambda layer: layer(X, mask=mask, is_causal=True))
    close(call(flax_layer(attention_fn=pe.attention_fn(**DENSE), **options)), call(flax_layer(**options)))


@pytest.mark.parametrize("name", ["rope+alibi", *map(slow, ("nope", "xpos", "pope+t5", "axial_rope"))])
def test_decoding_in_nnx_is_a_whole_pass(name):
    encoding = parse(name)
    params = seeded(lambda: encoding.init(jax.random.key(0), num_heads=4, head_dim=4))
    options = (
        {"window": 4} if "alibi" in name else {"kv_coordinates": pe.grid(7, 1)} if "axial" in name else {}
    )
    layer = flax_layer(attention_fn=pe.attention_fn(encoding, params, is_causal=True, **options, **DENSE))
    call = nnx.jit(
        lambda layer, x, decode: layer(x, mask=REAL[:, None, None], decode=decode), static_argnums=2
    )
    whole = np.asarray(call(layer, X, False))
    layer.init_cache(X.shape)
    close(np.hstack([call(layer, x, True) for x in np.split(X, 7, axis=1)])[REAL], whole[REAL])
    if name != "nope":  # the cache is used again without being emptied
        layer.cache_index[...] = jnp.int32(3)
        assert np.isnan(call(layer, X[:, :1], True)).all()


def test_decoding_in_linen_is_a_whole_pass():
    attend = pe.attention_fn(pe.RoPE(), is_causal=True, **DENSE)
    whole, decoder = (nn.MultiHeadAttention(4, attention_fn=attend, decode=x) for x in (False, True))
    variables = seeded(lambda: decoder.init(jax.random.key(0), X))
    variables["cache"], steps = jax.tree.map(np.zeros_like, variables["cache"]), []
    step = jax.jit(functools.partial(decoder.apply, mutable="cache"))
    for x in np.split(X, 7, axis=1):
        out, cache = step(variables, x)
        variables |= cache
        steps.append(out)
    close(np.hstack(steps), jax.jit(whole.apply)(variables, X))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pe.attention_fn(pe.FoX()), "use pe.nnx.Attention"),
        (lambda: pe.attention_fn(pe.Compose(pe.Sinusoidal(), pe.RoPE())), "acts on a model's input"),
        (lambda: pe.attention_fn(windw=3), "did you mean 'window'"),
        (lambda: pe.attention_fn(dropout_rate=0.1), "the layer sets it"),
        (lambda: flax_layer(attention_fn=pe.attention_fn(pe.PoPE()))(X), "needs params"),
        (lambda: flax_layer(attention_fn=pe.attention_fn(precision="high"), precision="high")(X), "twice"),
        (lambda: flax_layer(attention_fn=pe.attention_fn(pe.RoPE()))(X[:, :3], X), "an offset"),
        (
            lambda: nn.MultiHeadAttention(
                4, attention_fn=pe.attention_fn(), qk_attn_weights_einsum_cls=lambda: jnp.einsum
            ).init(jax.random.key(0), X),
            "no einsum",
        ),
        (lambda: our_layer(pe.Learned(8)), "acts on a model's input"),
        (lambda: our_layer(pe.RoPE(), broadcast_dropout=True), "broadcast_dropout"),
        (lambda: our_layer(pe.RoPE(), dropout_rate=0.1)(X), "train"),
        (lambda: our_layer(pe.RoPE())(X, decode=True), "init_cache"),
        (lambda: our_layer(pe.RoPE(), is_causal=False)(X, decode=True), "is_causal"),
        (lambda: our_layer(pe.RoPE())(X, offset=3), "the layer sets it"),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, message):
    with pytest.raises(pe.UserError, match=message):
        jax.eval_shape(make)


def test_sown_weights_are_flaxs():
    def sown(**options):
        linen, layer = nn.MultiHeadAttention(4, **options), flax_layer(**options)
        variables = seeded(lambda: linen.init(jax.random.key(0), X))
        _, of_linen = linen.apply(variables, X, mask=mask, sow_weights=True, mutable="intermediates")
        _, of_nnx = nnx.capture(layer, nnx.Intermediate)(X, mask=mask, sow_weights=True)
        return jax.tree.leaves((of_linen, of_nnx))

    mask = nnx.make_attention_mask(REAL, REAL)
    ours, theirs = jax.jit(lambda: (sown(attention_fn=pe.attention_fn(**DENSE)), sown()))()
    assert len(theirs) == 2
    close(ours, theirs)


def test_a_layers_precision_reaches_attention():
    options = {"precision": "highest"}
    layers = flax_layer(attention_fn=pe.attention_fn(), **options), our_layer(pe.NoPE(), **options)
    for layer in layers:
        products = [x for x, _ in jaxprs.equations(layer, X) if x.primitive.name == "dot_general"]
        assert [x.params["precision"] for x in products] == [(jax.lax.Precision.HIGHEST,) * 2] * 6


def test_the_layer_is_the_formula_and_its_padding_may_hold_anything():
    layer = our_layer(pe.FoX(), window=4)
    weights = jax.tree.map(np.float64, nnx.to_pure_dict(nnx.state(layer)))
    q, k, v = (
        np.einsum("tw,whd->thd", X[1, 2:], weights[x]["kernel"]) + weights[x]["bias"]
        for x in ("query", "key", "value")
    )
    heads = oracle.attention(
        pe.FoX(), weights["encoding_params"], X[1, 2:], q, k, v, range(5), causal=True, window=4
    )

    def loss(layer):
        return (out := layer(np.where(REAL[..., None], X, np.nan), segment_ids=REAL * 1, **DENSE)).sum(), out

    gradients, out = jax.jit(jax.grad(loss, has_aux=True))(layer)
    close(out[1, 2:], np.einsum("thd,hdw->tw", heads, weights["out"]["kernel"]) + weights["out"]["bias"])
    assert all(np.isfinite(x).all() and np.any(x) for x in map(np.asarray, jax.tree.leaves(gradients)))


WITHIN = [name for name, kind in ENCODINGS.items() if not (kind().has("input") or kind().has("tag"))]
AXIAL = [name.replace("mrope", "mrope(sections=(1, 1))") for name in AXIAL_ENCODINGS]


@pytest.mark.parametrize("name", ["fox+pope", *map(slow, (*WITHIN, *AXIAL))])
def test_the_layers_cache_changes_nothing(name):
    layer, times = our_layer(parse(name), window=5, normalize_qk=True), 1.7e9 + pe.grid(7, 1)[None] * 0.3

    @nnx.jit(static_argnums=3)
    def call(layer, x, given, decode):
        sinks = None if name == "stick_breaking" else np.arange(4.0)  # which refuses them
        return layer(x, **given, decode=decode, soft_cap=3.0, scale=0.7, sink_logits=sinks)

    def part(start, stop, decode=True):
        given = {"segment_ids": REAL[:, start:stop] * 1}
        given |= {"coordinates": pe.Coordinates.of(times[:, start:stop])} if name in AXIAL else {}
        return call(layer, X[:, start:stop], given, decode)

    whole = part(0, 7, False)
    layer.init_cache(X.shape, axes=2 if name in AXIAL else None)
    close(np.hstack([part(*each) for each in ((0, 3), (3, 6), (6, 7))]), whole)
    assert np.isnan(part(6, 7)).all()  # there is no room


@pytest.mark.slow
def test_dropout_follows_train_and_eval():
    layer, call = our_layer(pe.NoPE(), dropout_rate=0.5), nnx.jit(lambda layer: layer(X, **DENSE))
    layer.train()
    assert not np.allclose(call(layer), call(layer))
    layer.eval()
    close(call(layer), call(layer))


def test_project_reaches_nested_and_stacked_layers():
    def make(key):
        return pe.nnx.Attention(4, 16, encoding=pe.Compose(pe.RoPE(), pe.PoPE()), rngs=nnx.Rngs(key))

    model = seeded(lambda: nnx.List([make(0), jax.vmap(make)(jax.random.split(jax.random.key(0), 3))]))
    before = [np.asarray(layer.encoding_params["1"]["phase"][...]) for layer in model]
    pe.nnx.project(model)
    for layer, phase in zip(model, before, strict=True):
        close(layer.encoding_params["1"]["phase"][...], phase.clip(max=0))
