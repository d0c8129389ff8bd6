import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from pe_jax.config import loading
from pe_jax.errors import UserError
from pe_jax.models import capture, weights
from tests import oracle, toys

TOKENS = np.random.default_rng(0).integers(0, 256, (1, 11), np.int32)


def encoder(options="", **shape):
    return toys.encoder(**{"encoding": f"streams(width=8, {options})", "kv_heads": 4, "layers": 2} | shape)


def transcription(model, tokens, *, mlp="block_diagonal", residual="plain", special_terms=True):
    """The paper's equations, one sequence at a time, with the MLP as two whole matrices and a block-diagonal one."""
    named = {name.removeprefix("body."): np.asarray(x, float) for name, x in weights.split(model)[1].items()}
    count, parts = len(tokens), {"semantic": slice(24), "position": slice(24, 32)}

    def norm(x, w, name):
        both = [
            x[:, own] / np.sqrt((x[:, own] ** 2).mean(-1, keepdims=True) + 1e-6) for own in parts.values()
        ]
        return np.hstack(both) * np.hstack([w.get(f"{name}.{part}.scale", np.zeros(8)) for part in parts])

    x = np.hstack([named["embed.embedding"][tokens], named["encoding.table"][:count]])
    for layer in range(2):
        w = {name.removeprefix("stacks.0."): each[layer] for name, each in named.items() if "stacks" in name}
        h = norm(x, w, "attention_norm")
        q, k, v = (
            {
                part: (h[:, own] @ w[f"attention.{part}.{role}.kernel"]).reshape(count, 4, -1)
                for part, own in parts.items()
            }
            for role in ("query", "key", "value")
        )
        s, p = (np.einsum("ihd,jhd->hij", q[part], k[part]) / 8**0.5 for part in parts)
        buckets = [[oracle.t5_bucket(j - i, causal=False) for j in range(count)] for i in range(count)]
        r = w["attention.encoding.table"][buckets].transpose(2, 0, 1)
        if special_terms:
            for scalars, line in zip(
                w["attention.encoding.special"],
                [np.s_[:, 0], np.s_[:, -1], np.s_[:, :, 0], np.s_[:, :, -1]],
                strict=True,
            ):
                p[line], r[line] = scalars[:, None], 0
        a = special.softmax(s + p + r, axis=-1)
        heads = {part: np.einsum("hij,jhd->ihd", a, v[part]).reshape(count, -1) for part in parts}
        x = (x if residual == "plain" else h) + np.hstack(
            [heads[n] @ w[f"attention.{n}.out.kernel"] for n in parts]
        )

        h = norm(x, w, "mlp_norm")
        if mlp == "mixed":
            gate, up, down = (w[f"mlp.{name}.kernel"] for name in ("gate", "up", "down"))
        else:
            join = np.hstack if mlp == "block_diagonal" else diagonal
            gate, up = (join([w[f"mlp.{part}.{name}.kernel"] for part in parts]) for name in ("gate", "up"))
            down = diagonal([w[f"mlp.{part}.down.kernel"] for part in parts])
        x = (x if residual == "plain" else h) + (h @ gate * special.expit(h @ gate) * (h @ up)) @ down
    return norm(x, named, "norm")[:, :24]


def diagonal(pair):
    return np.block(
        [
            [pair[0], np.zeros((len(pair[0]), pair[1].shape[1]))],
            [np.zeros((len(pair[1]), pair[0].shape[1])), pair[1]],
        ]
    )


@pytest.mark.parametrize(
    "options", [{}, {"mlp": "mixed", "residual": "normalised"}, {"mlp": "separate", "special_terms": False}]
)
def test_matches_the_equations_in_each_of_two_packed_sequences(options):
    model = encoder(", ".join(f"{key}={value}" for key, value in options.items()))
    found = jax.jit(lambda model: model.body(TOKENS, segment_ids=np.array([[1] * 4 + [2] * 6 + [0]])))(model)[
        0
    ]
    for own in (slice(4), slice(4, 10)):
        np.testing.assert_allclose(found[own], transcription(model, TOKENS[0, own], **options), atol=2e-4)


def gradients(model, of):
    found = weights.split(jax.jit(jax.grad(lambda model: jnp.sin(of(model)).sum()))(model))[1]
    return {name: np.asarray(x) for name, x in found.items()}


@pytest.mark.parametrize(("mlp", "meet"), [("separate", False), ("block_diagonal", True)])
def test_the_streams_meet_only_in_the_softmax_and_in_the_mlps_input(mlp, meet):
    def moves(stream, table, silenced):
        structure, own = weights.split(encoder(f"mlp={mlp}, reads=both", attention="reference"))
        model = structure.merge({name: x * (f"{silenced}.query" not in name) for name, x in own.items()})
        return gradients(model, lambda model: model.body(TOKENS)[..., stream])[f"body.{table}"].any()

    assert moves(slice(24), "encoding.table", silenced="position") == meet
    assert moves(slice(24, 32), "embed.embedding", silenced="semantic") == meet
    assert meet or moves(slice(24), "encoding.table", silenced="semantic")


@pytest.mark.parametrize("reads", ["semantic", "both"])
def test_the_last_position_update_is_trained_only_if_the_head_reads_it(reads):
    found = gradients(encoder(f"reads={reads}"), lambda model: model.losses(model.body(TOKENS), TOKENS))
    assert [layer.any() for layer in found["body.stacks.0.mlp.position.down.kernel"]] == [
        True,
        reads == "both",
    ]
    assert all(found[f"body.stacks.0.attention.encoding.{name}"].any() for name in ("table", "special"))


def test_the_papers_sizes():
    sizes = {}
    for config in loading.load(["three_streams_paper"]).runs[:2]:
        sizes[config.model.encoding] = weights.split(
            jax.eval_shape(lambda c=config: c.make_task().model(c.model, jax.random.key(0)))
        )[1]
    own = {
        name.removeprefix("body.stacks.0."): x.shape[1:]
        for name, x in sizes["streams(residual=normalised)"].items()
    }
    assert (own["attention.position.query.kernel"], own["attention.position.value.kernel"]) == (
        (48, 768),
        (48, 48),
    )
    assert (own["mlp.position.down.kernel"], own["mlp.semantic.up.kernel"]) == ((128, 48), (768, 1920))
    ours, baseline = (sum(x.size for x in each.values()) for each in sizes.values())
    assert 1.03 < ours / baseline < 1.08


def test_memory_is_linear():
    def size(length):
        model, tokens = encoder(length=length, layers=1), np.zeros((1, length), np.int32)
        return (
            jax.jit(jax.grad(lambda model: model.body(tokens).sum()))
            .lower(model)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert size(16_384) < 2.3 * size(8192)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "streams+rope"}, "must be alone"),
        ({"encoding": "streams, nope"}, "must be alone"),
        ({"encoding": "streams(width=6)"}, "not a multiple of model.heads"),
        ({"encoding": "streams(reads=both)", "tie_embeddings": True}, "untie them"),
        ({"encoding": "fox"}, "needs model.causal=true"),
        ({"encoding": "conv(2)"}, "looks only behind"),
        ({"causal": True}, "needs model.causal=false"),
    ],
)
def test_bad_encoders(options, message):
    with pytest.raises(UserError, match=message):
        encoder(**options)


def test_captured_streams_are_named():
    first, _ = capture.layers(encoder(), TOKENS)
    assert [(n, name, x.shape[-1]) for n, name, x in first.streams()[:2]] == [
        (0, "semantic", 24),
        (0, "position", 8),
    ]
