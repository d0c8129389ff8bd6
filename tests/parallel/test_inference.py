import jax
import numpy as np
import pytest

from pe_jax.evaluation import scoring
from pe_jax.models import sharding, weights
from pe_jax.models.generation import generate
from tests import toys

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="needs JAX_NUM_CPU_DEVICES=8")


def test_scoring_and_generation_do_not_depend_on_the_mesh():
    alone, rng = toys.model(encoding="alibi+rope"), np.random.default_rng(0)
    texts = [rng.integers(0, 256, size) for size in (9, 40, 3)]
    mesh = sharding.make_mesh(sharding.MeshConfig(fsdp=2, context=2, tensor=2))
    structure, arrays = weights.split(alone)
    layout = jax.tree.map(lambda x: x.sharding, sharding.placed(arrays, mesh))
    with jax.set_mesh(mesh):
        spread = structure.merge(jax.device_put(arrays, layout))
        scored = scoring.score(spread, [scoring.Request(tokens, 1) for tokens in texts])
        generated = generate(spread, texts, 3)
    for tokens, each, new in zip(texts, scored, generated, strict=True):
        np.testing.assert_allclose(each.losses, toys.losses(alone, tokens), atol=1e-4)
        assert new == toys.greedy(alone, tokens, 3)
