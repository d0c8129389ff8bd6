"""Checkpoints store weights by name, so a name that changes would leave old runs unable to open."""

import jax

from pe_jax.config import loading
from pe_jax.models import weights
from tests.processes import ROOT

# Between them these have every weight.
MODELS = [
    (
        "model.encoding=penorm(of=learned)+conv(2)+pope+t5+kerple+fox+fire+shaw+temperature",
        "model.mlp=swiglu",
    ),
    (
        "model.encoding=sipe(site=key_value)",
        "model.bias=true",
        "model.norm=layer",
        "model.tie_embeddings=false",
    ),
    ("model.encoding=delta, kda, gated_conv, lag_profile+canon", "model.layers=4", "model.mlp=swiglu"),
    ("model.encoding=streams", "task=masked", "model.causal=false"),
    ("model.encoding=rope", "task=translation"),
    ("model.encoding=nope", "task=glue"),
    ("model.block=sandwich", "model.embedding=normed", "model.token_types=2", "model.output=transformed"),
]


def test_every_stored_name_is_as_pinned():
    names = {}
    for settings in MODELS:
        (config,) = loading.load(["model.layers=1", *settings]).runs
        model = jax.eval_shape(lambda c=config: c.make_task().model(c.model, jax.random.key(0)))
        names |= weights.split(model)[1]
    assert sorted(names) == (ROOT / "tests/weight_names.txt").read_text().split()
