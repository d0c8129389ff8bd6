"""The model and the loop know no particular encoding, and a new mixer needs no change to the block."""

import ast
import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pe_jax as pe
from pe_jax.encodings import BLOCK_ENCODINGS, ENCODINGS
from pe_jax.kernels import dispatch
from pe_jax.models import assembly
from pe_jax.models.config import ModelConfig
from pe_jax.models.mixers.base import Mixed, Mixer, read_cache, write_cache
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.transformer import Transformer

CORE = "models/blocks.py", "models/transformer.py", "training/step.py", "training/loop.py"


@pytest.mark.parametrize("file", CORE)
def test_the_core_knows_no_encoding_and_reads_straight_down(file):
    nodes = list(ast.walk(ast.parse((Path(pe.__file__).parent / file).read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if "encodings" in name} <= {
        "pe_jax.encodings.base",
        "pe_jax.encodings.limits",
    }
    names = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name")}
    assert not names & {"stream_width", "__module__", "users_own"}
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert not texts & {*ENCODINGS, *BLOCK_ENCODINGS, "tags"}
    assert not [node for node in nodes if isinstance(node, ast.Nonlocal)]
    assert not [node for node in nodes if isinstance(node, ast.keyword) and node.arg is None]


class RunningSum(Mixer):
    """Gives each token the sum of the states so far."""

    def __init__(self, width):
        self.gain = nnx.Param(jnp.ones(width))

    def __call__(self, x, kind, info, cache, key):
        if cache is None:
            return Mixed(self.gain * jnp.cumsum(x, axis=1), None)
        sums = read_cache(cache, info) + jnp.cumsum(x, axis=1)
        return Mixed(self.gain * sums, write_cache(cache, info, sums[:, -1:]))

    def empty_cache(self, kind, info, capacity):
        return jnp.zeros((len(info.positions), 1, len(self.gain)))


def test_a_mixer_that_is_not_attention_decodes_from_its_own_cache():
    config = ModelConfig(encoding="nope", layers=3, width=8, heads=2)
    parts = assembly.parts(config, 6)

    def block(kind, key):
        return dataclasses.replace(parts.block(kind, key), attention=RunningSum(8))

    @jax.jit
    def whole_and_in_halves(tokens):
        body = Transformer(config, parts._replace(block=block), 11, jax.random.key(0))
        caches, halves = body.empty_caches(2, 6), []
        for half in jnp.split(tokens, 2, axis=1):
            hidden, caches = body.run(half, TokenInfo.from_segments(half), caches)
            halves.append(hidden)
        return body(tokens), jnp.hstack(halves)

    np.testing.assert_allclose(*whole_and_in_halves(np.arange(12).reshape(2, 6) % 11), atol=1e-5)


@dataclasses.dataclass(frozen=True)
class CopyOfALiBi(pe.Encoding):
    score = pe.ALiBi.score


@dataclasses.dataclass(frozen=True)
class Absolute(pe.Encoding):
    def score(self, params, logits, rows, cols, context):
        return logits + (rows.positions - cols.positions) * (cols.positions > 10**9)


@pytest.mark.parametrize(("name", "has_shortcuts"), [("CopyOfALiBi", True), ("Absolute", False)])
def test_a_users_score_gets_the_kernels_shortcuts_if_it_reads_only_lags(name, has_shortcuts):
    config, tokens = (
        ModelConfig(encoding=f"{__file__}:{name}", layers=1, width=8, heads=2),
        np.ones((1, 4), np.int32),
    )
    with dispatch.recording() as choices:
        jax.eval_shape(
            lambda: assembly.transformer(config, 2, 4, jax.random.key(0))(tokens, segment_ids=tokens)
        )
    assert [choice.options.consecutive for choice in choices] == [has_shortcuts]


def test_with_dense_attention_the_states_have_forward_derivatives():
    config = ModelConfig(layers=1, width=8, heads=2, dtype="bfloat16", attention="reference")
    body = jax.eval_shape(lambda: assembly.transformer(config, 2, 4, jax.random.key(0)))
    tangent = jax.jit(lambda body: jax.jvp(lambda body: body(np.ones((1, 4), np.int32)), [body], [body])[1])
    assert tangent.lower(body).out_info.shape == (1, 4, 8)
