"""Each family against transformers, in and back out."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.data import hub
from pe_jax.errors import UserError
from pe_jax.models.generation import Reader, generate
from pe_jax.models.hf import export, families
from tests import hugging_face, toys
from tests.hugging_face import CONFIGS, TOKENS, load, their_logits, theirs

pytestmark = pytest.mark.peer
safetensors, transformers = pytest.importorskip("safetensors.numpy"), pytest.importorskip("transformers")


def described(settings):
    family = families.of(settings)(settings)
    return family.config.resolved(), family.vocab_size, [family.stores_bias(name) for name in family.names]


def test_every_family_is_here():
    assert CONFIGS.keys() == families.FAMILIES.keys() - {"pe_jax", "vit"}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_matches_transformers_and_exports_its_own_tensors(tmp_path, name):
    model = theirs(CONFIGS[name])
    model.save_pretrained(tmp_path / "in")
    hugging_face.write_tokenizer(tmp_path / "in")
    expected, run = their_logits(model), pe.runs.load(tmp_path / "in")
    np.testing.assert_allclose(run.logits(TOKENS), expected, atol=1e-4, rtol=0)
    if name in ("gemma2", "bloom", "olmo3", "olmo_hybrid", "lfm2"):  # from a cache too
        continued = model.generate(
            pytest.importorskip("torch").tensor(TOKENS), max_new_tokens=4, eos_token_id=None
        )
        assert generate(run.module, list(TOKENS), 4) == continued[:, -4:].tolist()
    saved = json.loads((tmp_path / "in/config.json").read_text())
    assert described(CONFIGS[name]) == described(saved)  # the old schema with keys left out, and the new

    out = run.export(tmp_path / "out")
    again, report = hugging_face.auto(CONFIGS[name]).from_pretrained(
        out, attn_implementation="eager", output_loading_info=True
    )
    assert (type(again), any(report.values())) == (type(model), False)
    np.testing.assert_allclose(their_logits(again), expected, atol=1e-6, rtol=0)
    before, after = (safetensors.load_file(each / "model.safetensors") for each in (tmp_path / "in", out))
    if name == "roberta":  # the rows before the first position are not kept
        before["roberta.embeddings.position_embeddings.weight"][:2] = 0
    if name == "olmo_hybrid":  # transformers renames norms as it saves, and cuts the convolutions in thirds
        before, after = ({k: x.numpy() for k, x in each.state_dict().items()} for each in (model, again))
    assert {k: x.tobytes() for k, x in before.items()} == {k: x.tobytes() for k, x in after.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("olmo3", {}),
        ("lfm2", {}),
        ("olmo_hybrid", {}),
        ("olmo_hybrid", {"rope_theta": 50.0, "linear_allow_neg_eigval": False, "linear_num_key_heads": None}),
    ],
)
def test_a_hybrids_cache_gives_the_logits_of_transformers_cache(tmp_path, name, change):
    """The prompt spans several chunks of a delta rule. The files have the names of transformers' own modules."""
    torch, model = pytest.importorskip("torch"), theirs(CONFIGS[name] | change)
    model.save_pretrained(tmp_path, save_original_format=False)
    ours, pieces = load(tmp_path), np.split(np.tile(TOKENS, 4), [73, 74, 75], axis=1)
    reader, cache = Reader(ours.body, 2, 76), transformers.DynamicCache(config=model.config)
    for piece in pieces:
        expected = model(torch.tensor(piece), cache=cache, use_cache=True).logits
        np.testing.assert_allclose(ours.logits(reader.read(piece)), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        (
            "olmo_hybrid",
            {"encoding": "delta(pre_norm=true), nope", "block": "output_norm", "qk_norm": "whole"},
        ),
        ("lfm2", {"encoding": "gated_conv(size=4), rope(layout=interleaved)", "qk_norm": True}),
        ("llama", {"encoding": "hope(base=100)"}),
    ],
)
def test_a_model_of_our_own_exports_as_a_public_hybrid(tmp_path, model_type, settings):
    ours = toys.model(layers=2, mlp="swiglu", length=32, **settings)
    family, stated = export.choose(ours, "toy", {})
    assert stated["model_type"] == model_type
    safetensors.save_file(dict(export.tensors(ours, family, "float32")), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(stated | {"pad_token_id": None}))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    np.testing.assert_allclose(their_logits(exported), toys.logits(ours, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("line", ["delta, nope", "kda, rope", "rope+canon", "gated_conv, pope"])
def test_a_mixer_that_no_family_has_is_not_dropped_from_an_export(line):
    with pytest.raises(UserError, match="cannot be exported"):
        export.choose(toys.model(encoding=line, layers=2, mlp="swiglu"), "toy", {})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "config",
    [
        CONFIGS["phi3"],
        CONFIGS["arcee"]
        | {"max_position_embeddings": 8, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    ],
    ids=["longrope", "dynamic"],
)
def test_generation_follows_transformers_across_the_original_length(tmp_path, config):
    """In transformers each prompt is alone, on a new model: it takes a batch's longest length, and remembers it."""
    torch, prompts = pytest.importorskip("torch"), [TOKENS[0, :3], TOKENS[1, :7], TOKENS[0, 5:16]]
    options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None}
    expected = [theirs(config).generate(torch.tensor(x[None]), **options)[0, -12:].tolist() for x in prompts]
    theirs(config).save_pretrained(tmp_path)
    assert generate(load(tmp_path), prompts, 12) == expected
    assert generate(load(tmp_path), prompts[:1], 4) == [expected[0][:4]]


@pytest.mark.parametrize(
    ("name", "change", "is_scaled"),
    [
        ("gemma3_text", {}, [False, True, False]),
        ("gemma3_text", {"rope_local_base_freq": 50.0, "rope_scaling": None}, [True] * 3),
        pytest.param("gemma2", {}, [True] * 2, marks=pytest.mark.slow),
        pytest.param("mistral", {}, [True] * 2, marks=pytest.mark.slow),
    ],
)
def test_a_scaling_spares_windowed_layers_with_their_own_rope_and_exports(tmp_path, name, change, is_scaled):
    run = pe.runs.load(hugging_face.write(tmp_path / "in", name, **change), scaling="yarn(factor=4)")
    assert [encoding.scaling is not None for encoding in run.encodings] == is_scaled
    out = run.export(tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(out, attn_implementation="eager")
    assert exported.config.model_type == name
    np.testing.assert_allclose(their_logits(exported), run.logits(TOKENS), atol=1e-4, rtol=0)


# A mistake in one of these would fail the test above.
SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SIZES += "num_key_value_heads", "head_dim", "n_embd", "n_head", "n_layer", "n_inner"


def changes(config):
    """Each key of the family's config class, and each that any model reads, with another value."""
    own = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    for field in dataclasses.fields(own):
        match value := getattr(own, field.name, None):
            case bool():
                yield {field.name: not value}
            case int() | float() if field.name not in SIZES:
                yield {field.name: 2 * value}
            case str() if "act" in field.name:
                yield from ({field.name: x} for x in ("gelu", "gelu_new", "relu", "silu"))
    layers = own.num_hidden_layers
    yield from ({key: x} for key in ("is_causal", "use_bidirectional_attention") for x in (True, False))
    yield from ({key: 4} for key in ("sliding_window", "head_dim", "rope_theta"))
    yield {"partial_rotary_factor": 0.4}
    yield {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    yield {"layer_types": ["sliding_attention"] * layers}
    yield {"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}
    yield {"pretraining_tp": 2, "slow_but_exact": True}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(CONFIGS))
def test_every_key_is_honoured_or_refused(tmp_path, name):
    usual, honoured = their_logits(theirs(CONFIGS[name])), 0
    for change in changes(CONFIGS[name]):
        config = CONFIGS[name] | change
        if described_or_none(config) is None or (name, *change) == ("roberta", "pad_token_id"):
            continue  # refused, or one of TOKENS would be padding
        try:
            expected = their_logits(model := theirs(config))
        except Exception:  # transformers has no such model
            continue
        if np.array_equal(expected, usual) and described(config) == described(CONFIGS[name]):
            continue
        model.save_pretrained(tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(config))
        actual = toys.logits(load(tmp_path).at_length(TOKENS.shape[1]), TOKENS)
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4, err_msg=str(change))
        honoured += 1
    assert honoured


def described_or_none(config):
    try:
        return described(config)
    except UserError:
        return None


def test_a_pair_has_berts_token_types_and_padding_is_not_seen(tmp_path):
    model = theirs(CONFIGS["bert"])
    model.save_pretrained(tmp_path)
    types, mask = (np.int32(np.arange(19) >= [[edge], [edge + 3]]) for edge in (6, 13))
    ours = load(tmp_path)
    actual = jax.jit(lambda m: m.logits(m.body(TOKENS, segment_ids=1 - mask, types=types)))(ours)
    expected = their_logits(model, token_type_ids=types, attention_mask=1 - mask)
    np.testing.assert_allclose(actual[mask == 0], expected[mask == 0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_modernbert_with_biases_and_a_head_of_its_own_matches_in_and_back_out(tmp_path):
    changes = dict.fromkeys(("attention_bias", "norm_bias", "classifier_bias"), True)
    model = theirs(CONFIGS["modernbert"] | changes | {"tie_word_embeddings": False, "num_hidden_layers": 4})
    model.save_pretrained(tmp_path / "in")
    hugging_face.write_tokenizer(tmp_path / "in")
    expected, run = their_logits(model), pe.runs.load(tmp_path / "in")
    np.testing.assert_allclose(run.logits(TOKENS), expected, atol=1e-4, rtol=0)
    again = type(model).from_pretrained(run.export(tmp_path / "out"), attn_implementation="eager")
    np.testing.assert_allclose(their_logits(again), expected, atol=1e-6, rtol=0)


def their_classes(model, pixels, **options):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return model(torch.tensor(pixels).permute(0, 3, 1, 2), **options).logits.numpy()


@pytest.mark.parametrize("change", [{}, {"qkv_bias": False, "head_dim": 10, "hidden_act": "gelu_new"}])
def test_vit_matches_transformers_in_and_back_out(tmp_path, change):
    model = theirs(hugging_face.VIT | change)
    model.save_pretrained(tmp_path / "in")
    run, pixels = pe.runs.load(tmp_path / "in"), np.random.default_rng(0).standard_normal((2, 8, 12, 3), "f")
    expected = their_classes(model, pixels)
    np.testing.assert_allclose(jax.jit(lambda m: m(pixels))(run.module), expected, atol=1e-4, rtol=0)
    again, report = hugging_face.auto(hugging_face.VIT).from_pretrained(
        run.export(tmp_path / "out"), output_loading_info=True
    )
    assert not any(report.values())
    np.testing.assert_allclose(their_classes(again, pixels), expected, atol=1e-6, rtol=0)


def published(name, **options):
    try:
        return pe.runs.load(f"hf:{name}", **options)
    except UserError as error:
        if "cannot fetch" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_a_published_encoder_matches_transformers(tmp_path, name):
    run, tokenizer = published(name), transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(f"On day {n} the tide rose {n * 7 % 13} feet, and the gulls left." for n in range(8))
    tokens = run.encode(text)[None]
    assert tokens[0].tolist() == tokenizer(text)["input_ids"]
    assert run.module.body.specials.mask == tokenizer.mask_token_id
    tokens[0, 5::9] = tokenizer.mask_token_id
    expected = their_logits(transformers.AutoModelForMaskedLM.from_pretrained(name), tokens)
    print(name, tokens.shape, np.abs(run.logits(tokens) - expected).max())
    np.testing.assert_allclose(run.logits(tokens), expected, atol=1e-3, rtol=0)

    out = run.export(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(out)
    pair = {
        "text": [f"A {tokenizer.mask_token} gull", "No"],
        "text_pair": ["It left.", "Why?"],
        "padding": True,
    }
    assert dict(exported(**pair)) == dict(tokenizer(**pair))
    again = transformers.AutoModelForMaskedLM.from_pretrained(out)
    np.testing.assert_allclose(their_logits(again, tokens), expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_the_published_vit_matches_transformers_at_two_sizes(tmp_path):
    run = published(name := "google/vit-base-patch16-224")
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    for side in (224, 160):
        image = np.random.default_rng(0).integers(0, 256, (1, side // 16, side // 16, 3), np.uint8)
        image = image.repeat(16, axis=1).repeat(16, axis=2)
        expected = their_classes(model, np.float32(image / 127.5 - 1), interpolate_pos_encoding=side != 224)
        actual = jax.jit(lambda m, x: m(x))(run.module, image)
        print(name, side, np.abs(actual - expected).max())
        np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)
    assert transformers.AutoConfig.from_pretrained(run.export(tmp_path)).id2label == model.config.id2label


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M", pytest.param("EleutherAI/pythia-70m", marks=pytest.mark.slow)]
)
def test_a_published_model_comes_back_bit_for_bit(tmp_path, name):
    out = published(name).export(tmp_path)
    original = hub.file(f"hf:{name}", "model.safetensors")
    before, after = (safetensors.load_file(path) for path in (original, out / "model.safetensors"))
    before = {
        key: x for key, x in before.items() if not key.endswith(("attention.bias", "masked_bias", "inv_freq"))
    }
    assert before.keys() == after.keys()
    for key, x in before.items():
        assert (x.dtype, x.shape, x.tobytes()) == (after[key].dtype, after[key].shape, after[key].tobytes())
    first, second = (transformers.AutoTokenizer.from_pretrained(each) for each in (name, out))
    assert (first("Tide 42, gull.<|im_end|>"), first.eos_token) == (
        second("Tide 42, gull.<|im_end|>"),
        second.eos_token,
    )
