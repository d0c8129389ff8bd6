"""A bfloat16 model gets float32's gradient at a real batch's size, where a sum in bfloat16 would stall."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pe_jax.config import loading
from pe_jax.data import per_token
from pe_jax.encodings import ENCODINGS
from pe_jax.models import language, sharding
from pe_jax.models.mixers.options import PARTS
from pe_jax.training.step import Program
from tests import jaxprs

VOCAB, BATCH, LENGTH = 512, 1024, 64
SHAPE = ("model.layers=1", "model.width=16", "model.heads=2", f"data.vocab_size={VOCAB}")
BERT = ("model.norm=layer", "model.bias=true", "model.token_types=2", "model.output=transformed")


def program(dtype, *settings):
    sizes = f"train.batch_size={BATCH}", f"train.length={LENGTH}", f"model.dtype={dtype}"
    (config,) = loading.load([*SHAPE, *sizes, *settings]).runs
    return Program(config, config.make_task(), sharding.make_mesh(config.mesh, jax.devices()[:1]))


def uneven_batch(has_tags):
    """65,536 tokens whose frequencies follow Zipf's law, as a text's do."""
    rng, chances = np.random.default_rng(0), 1 / np.arange(1, VOCAB + 1)
    tokens = rng.choice(VOCAB, (BATCH, LENGTH + 1), p=chances / chances.sum()).astype(np.int32)
    if has_tags:
        tokens = per_token.join(tokens, tags=tokens % 11)
    segment_ids = 1 + np.cumsum(rng.random((BATCH, LENGTH)) < 0.02, axis=1, dtype=np.int32)
    return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:], "segment_ids": segment_ids}


@pytest.mark.parametrize(
    "settings",
    [
        ("model.encoding=learned+conv(3)", *BERT),
        ("model.encoding=sipe(of=pope)", "model.tie_embeddings=false", "train.accumulate=16"),
        pytest.param(
            ("model.encoding=t5+fox", "model.kv_heads=1", "model.sinks=true"), marks=pytest.mark.slow
        ),
    ],
    ids=" ".join,
)
def test_each_weight_gets_float32s_gradient(settings, monkeypatch):
    monkeypatch.setattr(language, "_LOGITS_AT_ONCE", VOCAB * BATCH)  # a chunk for each place in a row
    exact, rounded = (
        program(dtype, "model.attention=reference", *settings) for dtype in ("float32", "bfloat16")
    )
    rng = np.random.default_rng(1)
    weights = {
        name: (name.endswith("scale") + 0.2 * rng.standard_normal(x.shape)).astype(np.float32)
        for name, x in exact.state.weights.items()
    }
    batch = uneven_batch(has_tags="tags" in exact.config.model.token_inputs)
    expected, found = (
        jax.jit(run._gradients)(weights, batch, jax.random.key(0))[1] for run in (exact, rounded)
    )
    for name, gradient in expected.items():
        if not name.endswith(
            "key.bias"
        ):  # which shifts all of a query's logits alike, and so has no gradient
            assert np.linalg.norm(found[name] - gradient) < 0.03 * np.linalg.norm(gradient), name


def narrow_sums(equations):
    """Each place where a program adds up more than a few numbers in bfloat16."""
    for equation, _ in equations:
        name, results = equation.primitive.name, [result.aval for result in equation.outvars]
        if name in ("reduce_sum", "scatter-add", "cumsum") and results[0].dtype == jnp.bfloat16:
            terms = math.prod(equation.invars[0].aval.shape[axis] for axis in equation.params.get("axes", ()))
            if name != "reduce_sum" or terms > 8:
                yield f"{name} to {results[0]}"


@pytest.mark.parametrize(
    "settings",
    [
        *[(f"model.encoding={name}",) for name in ("pope", "xl", "shaw", "sipe(site=key_value)", "path+fox")],
        ("task=masked", "model.causal=false", "model.encoding=learned", *BERT),
        ("task=masked", "model.causal=false", "model.encoding=streams(width=8)", "model.bias=true"),
        (
            "task=compass",
            "model.causal=false",
            "train.length=36",
            "task.class_token=true",
            "data.vocab_size=null",
        ),
        *[pytest.param((f"model.encoding={name}",), marks=pytest.mark.slow) for name in (*ENCODINGS, *PARTS)],
    ],
    ids=" ".join,
)
def test_no_long_sum_is_in_bfloat16(settings):
    run = program("bfloat16", *settings)
    equations = jaxprs.equations(run._gradients, run.state.weights, run.batch, jax.random.key(0))
    assert list(narrow_sums(equations)) == []
