"""A document gives the same output alone, packed, and padded on either side, in one pass and from a cache.

Each entry point is a function from tokens and segments to outputs. None is given positions.
"""

import functools
import itertools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pe_jax as pe
from pe_jax.data import per_token
from pe_jax.encodings import AXIAL_ENCODINGS, BLOCK_ENCODINGS, ENCODINGS, EXTENSIONS
from pe_jax.encodings.parse import parse
from pe_jax.models.generation import Reader
from tests import toys
from tests.test_flax import flax_layer, our_layer, seeded

WIDTH, LENGTH, WINDOW = 24, 13, 9  # of a row, of the document, and of a layer's window
EMBEDDINGS = np.random.default_rng(0).standard_normal((256, 16), np.float32)

# At their defaults, these would not act within so short a document.
OPTIONS = {
    "xpos": "scale_base=4",
    "fire": "threshold=4",
    "shaw": "left=4",
    "lag_profile": "extent=4",
    "swan": "base=2",
    "llama4": "original_length=3",
    "drope": "original_length=5",
    "path": "rank=4",
    "selective_rope": "rank=4",
    "mrope": "sections=(1, 1)",
    "self_extend": "window=4, group=4",
    "rerope": "window=4, original_length=4",
    "dual_chunk": "size=7, window=2",
    "streaming": "window=4, sinks=2",
}
NAMES = [*ENCODINGS, *AXIAL_ENCODINGS, *EXTENSIONS, *BLOCK_ENCODINGS]
TEXTS = {name: f"{name}({OPTIONS[name]})" if OPTIONS.get(name) else name for name in NAMES}
TEXTS |= {"dynamic": "rope(scaling=dynamic(factor=2, original_length=4))", "path+fox": "path(rank=4)+fox"}

# Each arrangement is a row's runs, in order. The document is segment 2, and padding is 0.
PADDED = [0, 2], [2, 0], [0, 2, 0]
PACKED = [3, 2, 1], [0, 1, 2, 0]
INTERRUPTED = [2, 0, 2], [0, 2, 0, 2, 0, 2]  # prompts that were padded, and then go on


def arranged(rng, document, arrangements):
    """Rows of random tokens with the document among them, and their segments. The runs have random lengths."""

    def sizes(total, count):
        cuts = np.sort(rng.choice(np.arange(1, total), count - 1, replace=False))
        return iter(np.diff([0, *cuts, total]))

    segments = []
    for runs in arrangements:
        inside, outside = sizes(LENGTH, runs.count(2)), sizes(WIDTH - LENGTH, len(runs) - runs.count(2))
        segments.append(np.repeat(runs, [next(inside if run == 2 else outside) for run in runs]))
    segments = np.array(segments, np.int32)
    tokens = rng.integers(256, size=segments.shape, dtype=np.int32)
    tokens[segments == 2] = np.tile(document, len(segments))
    return tokens, segments


def embedded(tokens, segments):
    return (
        EMBEDDINGS[tokens] if segments is None else np.where(segments[..., None], EMBEDDINGS[tokens], np.nan)
    )


def chunks(length):
    """Of 7, 7, 7 and then single tokens, so that few shapes are compiled."""
    return [
        slice(*ends)
        for ends in itertools.pairwise([*range(0, length - 3, 7), *range(length - 3, length + 1)])
    ]


def function(text, tokens, segments, cached, causal=True):
    encoding, x = parse(text).at_length(WIDTH), embedded(tokens, segments)
    params = seeded(lambda: encoding.init(jax.random.key(0), num_heads=4, head_dim=4, model_dim=16))

    @jax.jit
    def attend(x, segments):
        q, k, v = (jnp.roll(x, n, axis=2).reshape(*x.shape[:2], 4, 4) for n in range(3))
        indices = jax.lax.broadcasted_iota(jnp.int32, x.shape[:2], 1)
        side, kv_side, _ = encoding.prepare(params, pe.Layer(x, q, k, v, indices).without_padding(segments))
        keys = {"k": k, "v": v, "kv_side": kv_side, "kv_segment_ids": segments}
        options = {"encoding": encoding, "params": params, "is_causal": causal, "window": WINDOW}

        def queries(start, count):
            q_part, side_part = jax.tree.map(
                lambda y: jax.lax.dynamic_slice_in_dim(y, start, count, 1), (q, side)
            )
            return pe.attention(q_part, side=side_part, offset=start, **keys, **options)

        if not cached:
            return pe.attention(q, side=side, **keys, **options)
        single = jax.lax.map(lambda start: queries(start, 1)[:, 0], jnp.arange(WIDTH - 7)).swapaxes(0, 1)
        return jnp.concatenate([single, queries(WIDTH - 7, 7)], axis=1)

    return attend(x, segments)


def flax_function(text, tokens, segments, cached, causal=True):
    encoding, x = parse(text).at_length(WIDTH), EMBEDDINGS[tokens]
    params = seeded(lambda: encoding.init(jax.random.key(0), num_heads=4, head_dim=4))
    attend = pe.attention_fn(encoding, params, is_causal=causal, window=WINDOW, kv_segment_ids=segments)
    layer = flax_layer(attention_fn=attend)
    call = nnx.jit(lambda layer, x: layer(x, decode=cached))
    if not cached:
        return call(layer, x)
    layer.init_cache(x.shape)
    return np.hstack([call(layer, token) for token in np.split(x, WIDTH, axis=1)])


def nnx_layer(text, tokens, segments, cached, causal=True):
    layer = our_layer(parse(text).at_length(WIDTH), window=WINDOW, is_causal=causal)
    x = embedded(tokens, segments)
    call = nnx.jit(lambda layer, x, segments: layer(x, segment_ids=segments, decode=cached))
    if not cached:
        return call(layer, x, segments)
    layer.init_cache(x.shape)
    return np.hstack([call(layer, x[:, part], segments[:, part]) for part in chunks(WIDTH)])


def model(text, tokens, segments, cached, causal=True):
    make = toys.model if causal else toys.encoder
    sizes = {"width": 64, "heads": 2} if text == "streams" else {"head_dim": 4}
    body = make(encoding=text, layers=2, window=(WINDOW, None), length=WIDTH, spread=0.3, **sizes).body
    tokens = per_token.join(tokens, tags=tokens % 11)
    if not cached:
        return jax.jit(lambda body: body(tokens, segment_ids=segments))(body)
    reader = Reader(body, len(tokens), WIDTH)
    return np.hstack([reader.read(tokens[:, part], segments[:, part] != 0) for part in chunks(WIDTH)])


def arrangements_for(entry, mode):
    if mode == "cache" and entry is model:  # its cache holds one document in a row
        return PADDED
    return PADDED + PACKED + INTERRUPTED * (mode == "cache" and entry is nnx_layer)


def serves(entry, name, mode):
    """Whether the manual offers this encoding at this entry point. Elsewhere it is refused."""
    encoding = parse(TEXTS[name])
    if mode == "encoder" and encoding.causal_only:
        return False
    if encoding.stream_width:
        return entry is model and mode == "encoder"
    if encoding.has("input") or encoding.has("tag"):
        return entry is model
    is_past_flax = encoding.has("prepare") or (mode == "cache" and encoding.has("visit"))
    return entry is not flax_function or not is_past_flax


QUICK = {
    (function, "self_extend", "pass"),
    (function, "fire", "cache"),
    (flax_function, "dual_chunk", "pass"),
    (nnx_layer, "path+fox", "cache"),
    (nnx_layer, "streaming", "cache"),
    (model, "llama4", "cache"),
}
GRID = itertools.product((function, flax_function, nnx_layer, model), TEXTS, ("pass", "encoder", "cache"))
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in GRID if serves(*case)
]


@pytest.mark.parametrize(("entry", "name", "mode"), CASES)
def test_a_document_gives_the_same_wherever_it_stands(entry, name, mode):
    rng = np.random.default_rng(zlib.crc32(f"{entry.__name__} {name} {mode}".encode()))
    run = functools.partial(entry, TEXTS[name], causal=mode != "encoder")
    document, arrangements = rng.integers(256, size=LENGTH, dtype=np.int32), arrangements_for(entry, mode)
    tokens, segments = arranged(rng, document, arrangements)
    alone = np.asarray(run(document[None], None, cached=False))[0]
    outputs = np.asarray(run(tokens, segments, cached=mode == "cache"))
    for output, row, runs in zip(outputs, segments, arrangements, strict=True):
        np.testing.assert_allclose(output[row == 2], alone, atol=1e-4, equal_nan=False, err_msg=str(runs))


def test_in_decoding_masks_and_coordinates_are_those_of_the_tokens_as_given():
    rng, layer = np.random.default_rng(0), our_layer(pe.AxialRoPE())
    tokens, segments = arranged(rng, np.arange(LENGTH), INTERRUPTED)
    by_query = {
        "segment_ids": segments,
        "coordinates": rng.integers(9, size=(2, WIDTH, 2), dtype=np.int32),
        "key_start": np.arange(WIDTH) - rng.integers(4, 12, (2, WIDTH)),
    }
    mask = rng.random((2, 1, WIDTH, WIDTH)) < 0.7

    @nnx.jit(static_argnums=1)
    def call(layer, decode, x, options):
        return layer(x, decode=decode, implementation="reference", **options)

    def output(part, decode):
        options = {name: x[:, part] for name, x in by_query.items()} | {"mask": mask[:, :, part]}
        return call(layer, decode, EMBEDDINGS[tokens[:, part]], options)

    whole = output(slice(None), False)
    layer.init_cache((2, WIDTH, 16), axes=2)
    decoded = np.hstack([output(slice(start, start + 8), True) for start in range(0, WIDTH, 8)])
    np.testing.assert_allclose(decoded, whole, atol=1e-5, equal_nan=False)


def test_a_start_that_cannot_be_known_is_refused():
    x, encoding = EMBEDDINGS[None, :6], parse("swan")
    q, segments = x.reshape(1, 6, 4, 4), np.array([[1, 1, 2, 2, 2, 2]])
    with pytest.raises(pe.UserError, match="may lie before kv_offset"):
        pe.attention(q, q, q, encoding=encoding, segment_ids=segments, offset=3, kv_offset=3)

    layer = flax_layer(attention_fn=pe.attention_fn(encoding, is_causal=True, implementation="reference"))
    call = nnx.jit(lambda layer, mask: layer(x, mask=mask))
    lags = np.arange(6)[:, None] - np.arange(6)
    assert np.isfinite(call(layer, lags < 3)).all()  # a window moves no start
    assert np.isnan(call(layer, segments == segments.T)).all()
    assert np.isnan(call(layer, np.tile(segments == 2, (6, 1)))).all()
