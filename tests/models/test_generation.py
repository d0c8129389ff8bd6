import functools

import jax
import numpy as np
import pytest

from pe_jax.data import per_token
from pe_jax.encodings import ENCODINGS
from pe_jax.encodings.compose import walk
from pe_jax.errors import UserError
from pe_jax.models.config import ModelConfig
from pe_jax.models.generation import Reader, Sampling, generate
from tests import toys

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 13), np.int32)
PADDING = 4  # before the second row
LOCAL = "conv(3)+chunk(4)+llama4(original_length=5)"
AXIAL = "mixed_rope(axes=3)+axial_alibi+t5"
TAGGED = "sipe(site=key_value)"
SCALED = "t5+rope(scaling=dynamic(factor=2, original_length=4))"
# A model's compilation is what costs, so the short form puts several encodings in each.
JOINED = (
    "nope+sinusoidal+rope+alibi+t5+scale+llama4(original_length=5)+drope(original_length=5)",
    "penorm+xpos(scale_base=4)+kerple+fire(threshold=4)+swan(base=2)+temperature",
    f"learned+{TAGGED}+shaw(left=4)+fox+pope",
    LOCAL,
)
COVERED = {type(part) for each in JOINED for part, _ in walk(ModelConfig(each).pattern(13)[0].encoding)}
QUICK = [*JOINED, *(name for name, kind in ENCODINGS.items() if kind not in COVERED)]


@pytest.mark.parametrize(
    "encoding",
    [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in (*ENCODINGS, SCALED, TAGGED, AXIAL))],
)
def test_the_cache_changes_nothing(encoding):
    """A windowed and a full layer, rows that start at different slots, and chunks of 1 and of 5."""
    logit_options = {"qk_norm": True, "attention_soft_cap": 0.3, "sinks": True} if encoding == LOCAL else {}
    model = toys.model(encoding=encoding, layers=2, window=(3, None), length=13, **logit_options)
    tokens = per_token.join(TOKENS, tags=TOKENS % 11)
    # Causality hides the second row's end, so one pass serves for both rows.
    whole = np.asarray(toys.logits(model, np.stack([tokens[0], np.roll(tokens[1], -PADDING)])))
    is_real = np.arange(13) >= np.array([[0], [PADDING]])
    for edges in (range(1, 13), (5, 6, 11, 12)):
        reader = Reader(model.body, 2, 13)
        chunks = zip(np.split(tokens, edges, axis=1), np.split(is_real, edges, axis=1), strict=True)
        logits = model.logits(np.concatenate([reader.read(*chunk) for chunk in chunks], axis=1))
        np.testing.assert_allclose(logits[0], whole[0], atol=1e-4)
        np.testing.assert_allclose(logits[1, PADDING:], whole[1, :-PADDING], atol=1e-4)


def test_a_windowed_layer_keeps_only_its_window():
    reader = Reader(toys.model(layers=6, window=(1, 5, None)).body, 2, 1000)
    assert [[cache.mixer.keys.k.shape[3] for cache in stage] for stage in reader.caches] == [[1, 5, 1000]] * 2


def test_nothing_is_clamped():
    model = toys.model(encoding="learned", length=8)
    with pytest.raises(UserError, match="need 9 positions; the encoding holds 8"):
        generate(model, [TOKENS[0, :5]], 5)
    with pytest.raises(UserError, match="outside the vocabulary"):
        generate(model, [np.array([toys.VOCAB])], 1)
    reader = Reader(model.body, 2, 12)
    with pytest.raises(UserError, match="the cache holds 12 tokens"):
        reader.read(TOKENS)
    with pytest.raises(UserError, match="position 8 is past the end"):
        reader.read(TOKENS[:, :9])
    with pytest.raises(UserError, match="padding must come before"):
        reader.read(TOKENS[:, :3], np.array([[True, False, True]] * 2))


def test_greedy_decoding_matches_whole_passes_and_stops_each_row_on_its_own():
    model, prompts = toys.model(), [TOKENS[0, :11], TOKENS[1, :2]]
    first, second = (toys.greedy(model, prompt, 6) for prompt in prompts)
    assert generate(model, prompts, 6, chunk=4) == [first, second]
    stop = next(token for token in first if token not in second)
    assert generate(model, prompts, 6, chunk=4, stop_tokens=[stop]) == [first[: first.index(stop)], second]
    assert generate(model, prompts, 6, chunk=4, watch=lambda row, new: len(new) > row) == [
        first[:1],
        second[:2],
    ]


def doubling(model, prompt, steps, original_length):
    """Greedy tokens from whole passes, each fixed for the first of L, 2L, 4L and so on that holds the text."""
    tokens = list(prompt)
    for _ in range(steps):
        length = min(n for n in original_length * 2 ** np.arange(5) if n >= len(tokens))
        padded = np.pad(tokens, (0, length - len(tokens)))
        tokens.append(
            int(toys.logits(model.at_length(int(length)), padded[None])[0, len(tokens) - 1].argmax())
        )
    return tokens[len(prompt) :]


def test_a_scaling_with_no_factor_follows_each_rows_own_length():
    encoding = "rope(base=20, scaling=linear(original_length=4))+drope(original_length=4)"
    model, prompts = (
        toys.model(encoding=encoding, spread=1.0, tie_embeddings=False),
        [TOKENS[0, :2], TOKENS[1, :4]],
    )
    expected = [doubling(model, prompt, 5, original_length=4) for prompt in prompts]
    assert generate(model, prompts, 5) == expected


@pytest.mark.slow
@pytest.mark.parametrize("scaling", ["dynamic(factor=8, original_length=4)", "linear(original_length=4)"])
def test_samples_depend_neither_on_the_budget_nor_on_the_other_prompts(scaling):
    model = toys.model(
        encoding=f"rope(base=10, scaling={scaling})", layers=2, spread=1.0, tie_embeddings=False
    )
    sample = functools.partial(generate, model, sampling=Sampling(1.0))
    beside_a_long_one = sample([TOKENS[0], TOKENS[1, :2]], 18)[1]
    assert sample([TOKENS[0, :1], TOKENS[1, :2]], 7)[1] == beside_a_long_one[:7]


def test_sampling_follows_the_seed_and_differs_by_row_and_step():
    def sample(seed):
        return generate(toys.model(), [TOKENS[0, :11]] * 2, 6, chunk=4, sampling=Sampling(50.0), seed=seed)

    assert sample(1) == sample(1) != sample(2)
    assert len(set(np.ravel(sample(1)))) > 9


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(0.5), [1, 16, 4, 9]),
        (Sampling(1.0, top_k=2), [0, 4, 0, 3]),
        (Sampling(1.0, top_k=9, top_p=0.75), [0, 4, 2, 3]),
        (Sampling(1.0, top_k=2, top_p=0.5), [0, 1, 0, 0]),
    ],
)
def test_samples_have_the_right_distribution(sampling, weights):
    draw = jax.jit(jax.vmap(sampling.choose, (None, 0)))
    drawn = draw(np.log(np.float32([1, 4, 2, 3])), jax.random.split(jax.random.key(0), 20_000))
    counts = np.bincount(drawn, minlength=4)
    np.testing.assert_allclose(counts / 20_000, np.divide(weights, sum(weights)), atol=0.012)
    assert (counts > 0).tolist() == [weight > 0 for weight in weights]


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_k": 5}, {"temperature": 1, "top_p": 0}])
def test_sampling_that_makes_no_sense(options):
    with pytest.raises(UserError):
        Sampling(**options)


@pytest.mark.parametrize(("rows", "steps"), [(1, 10**9), (5000, 1), (4000, 5000)])
def test_absurd_sizes_are_refused_before_anything_is_made(rows, steps):
    with pytest.raises(UserError, match="can be generated at once"):
        generate(toys.model(), [TOKENS[0]] * rows, steps)
