"""Seeded mixes of `attention`'s masks and logits, and their values and gradients, derived by hand in float64."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import pe_jax as pe
from tests import oracle

NEW = ("key_start", "key_stop", "mask", "bias", "soft_cap", "sink_logits", "dropout_rate")
FUSED = tuple(name for name in NEW if name not in ("mask", "bias"))
OLD = ("is_causal", "window", "segment_ids", "offset", "encoding")


def some(seed, names=NEW):
    """Most of `names`, and about half of the other arguments."""
    rng = np.random.default_rng(seed)
    return (*(name for name in names if rng.random() < 0.7), *(name for name in OLD if rng.random() < 0.5))


def draw(names, seed=0, *, lengths=(290, 300), batch=2, heads=(4, 2), width=8, dtype="float32"):
    """A call that uses these arguments: those that have gradients, and the rest."""
    rng, (length, kv_length) = np.random.default_rng(seed), lengths

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def pairs():
        return [n if rng.random() < 0.7 else 1 for n in (batch, heads[0], length)] + [kv_length]

    q, k, v = (
        normal(batch, n, h, width).astype(dtype)
        for n, h in [(length, heads[0]), *[(kv_length, heads[1])] * 2]
    )
    offset, kv_offset = np.full(batch, kv_length - length), np.zeros(batch, int)
    if "offset" in names:
        kv_offset = rng.integers(0, 1000, batch)
        offset += kv_offset + rng.integers(-9, 9, batch)
    places, size = offset[:, None] + np.arange(length), kv_length // 2 + 1
    chunk = places - (places - kv_offset[:, None]) % size
    segments = (1 + (np.arange(kv_length) > rng.integers(kv_length, size=(batch, 1)))) * (
        np.arange(kv_length) < kv_length - 3
    )
    drawn = {
        "key_start": {"key_start": chunk + rng.integers(-3, 9, places.shape)},
        "key_stop": {
            "key_stop": np.maximum(places + rng.integers(-2, 3, places.shape), kv_offset[:, None] + size)
        },
        "mask": {"mask": rng.random(pairs()) < 0.7},
        "bias": {"bias": np.where(rng.random(shape := pairs()) < 0.1, -np.inf, normal(*shape))},
        "soft_cap": {"soft_cap": 1.5},
        "sink_logits": {"sink_logits": 3 + normal(heads[0])},
        "dropout_rate": {"dropout_rate": 0.3, "dropout_key": jax.random.key(seed)},
        "is_causal": {"is_causal": True},
        "window": {"window": 2 * kv_length // 3},
        "segment_ids": {"segment_ids": segments[:, -length:], "kv_segment_ids": segments},
        "offset": {"offset": offset, "kv_offset": kv_offset},
        "encoding": {"encoding": pe.ALiBi()},
    }
    options = {key: value for name in names for key, value in drawn[name].items()}
    learned = {name: options.pop(name) for name in ("bias", "sink_logits") if name in options}
    return {"q": q, "k": k, "v": v, **learned}, options


def pattern(batch, lengths, heads, **options):
    """Dropout's factor for each pair, as [B, H, T, S]: with equal logits and one-hot values, it is the output."""
    q, k = (np.zeros((batch, n, heads, 1), np.float32) for n in lengths)
    v = k + np.eye(lengths[1], dtype=np.float32)[None, :, None]
    attend = jax.jit(lambda *qkv: pe.attention(*qkv, **{"implementation": "reference"} | options))
    return np.asarray(attend(q, k, v), np.float64).swapaxes(1, 2) * lengths[1]


def expected(inputs, options, d_out, d_lse):
    """The output, the log-sum-exp and each gradient. Arrays of pairs are [B, H, T, S]."""
    given = {name: np.asarray(x, np.float64) for name, x in inputs.items()}
    (batch, length, heads, width), (_, kv_length, kv_heads, _) = given["q"].shape, given["k"].shape
    q, k, v = (np.repeat(given[x], heads // given[x].shape[2], axis=2).swapaxes(1, 2) for x in "qkv")
    query = np.reshape(options.get("offset", kv_length - length), (-1, 1, 1, 1)) + np.arange(length)[:, None]
    key = np.reshape(options.get("kv_offset", 0), (-1, 1, 1, 1)) + np.arange(kv_length)

    logits, slope = q @ k.mT / np.sqrt(width), 1 / np.sqrt(width)
    if cap := options.get("soft_cap"):
        logits, slope = cap * np.tanh(logits / cap), slope / np.cosh(logits / cap) ** 2
    if "encoding" in options:
        logits -= np.reshape(oracle.alibi_slopes(heads), (-1, 1, 1)) * np.abs(query - key)
    logits += given.get("bias", 0)

    seen = options.get("mask", True) & (np.abs(query - key) < options.get("window", np.inf))
    seen = seen & ((key <= query) | (not options.get("is_causal")))
    if "key_start" in options:
        seen = seen & (key >= options["key_start"][:, None, :, None])
    if "key_stop" in options:
        seen = seen & (key < options["key_stop"][:, None, :, None])
    if "segment_ids" in options:
        own, other = options["segment_ids"][:, None, :, None], options["kv_segment_ids"][:, None, None]
        seen = seen & (own == other) & (own != 0)

    terms, sink = np.exp(logits) * seen, np.exp(given.get("sink_logits", -np.inf)).reshape(-1, 1, 1)
    total = terms.sum(axis=3, keepdims=True) + sink
    weights, factor = terms / (total + (total == 0)), 1
    if rate := options.get("dropout_rate"):
        dropout = {"dropout_rate": rate, "dropout_key": options["dropout_key"]}
        factor = (pattern(batch, (length, kv_length), heads, **dropout) > 0) / (1 - rate)

    d_out, d_lse = d_out.swapaxes(1, 2), d_lse.swapaxes(1, 2)[..., None]
    d_weights = factor * (d_out @ v.mT)
    d_total = d_lse - (weights * d_weights).sum(axis=3, keepdims=True)
    d_logits = weights * (d_weights + d_total)

    def shared(x):
        return x.swapaxes(1, 2).reshape(batch, kv_length, kv_heads, -1, width).sum(axis=3)

    found = {
        "out": (factor * weights @ v).swapaxes(1, 2),
        "lse": special.xlogy(total > 0, total)[..., 0].swapaxes(1, 2),
        "q": (slope * d_logits @ k).swapaxes(1, 2),
        "k": shared((slope * d_logits).mT @ q),
        "v": shared((factor * weights).mT @ d_out),
    }
    if "bias" in given:
        found["bias"] = d_logits.sum(tuple(np.flatnonzero(np.equal(given["bias"].shape, 1))), keepdims=True)
    if "sink_logits" in given:
        found["sink_logits"] = (sink / total * d_total).sum(axis=(0, 2, 3))
    return found


def check(inputs, options, tolerance=2e-5, mesh=None, **how):
    """Compares each array with the oracle's, on the scale of its largest value."""
    rng, shape = np.random.default_rng(1), inputs["q"].shape
    d_out, d_lse = rng.standard_normal(shape, np.float32), rng.standard_normal(shape[:3], np.float32)

    def loss(inputs):
        out, lse = pe.attention(**inputs, **options, **how, return_lse=True)
        out, lse = out.astype(lse.dtype), jnp.where(lse < -1e29, 0.0, lse)
        return (out * d_out).sum() + (lse * d_lse).sum(), {"out": out, "lse": lse}

    with jax.set_mesh(mesh):
        gradients, results = jax.jit(jax.grad(loss, has_aux=True))(inputs)
    wanted = expected(inputs, options, d_out, d_lse)
    assert wanted.keys() == gradients.keys() | results.keys()
    for name, got in (results | gradients).items():
        limit = tolerance * np.abs(wanted[name]).max()
        np.testing.assert_allclose(np.float64(got), wanted[name], 0, limit, equal_nan=False, err_msg=name)
