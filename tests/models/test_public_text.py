"""Public models as text: the first token, the head, bytes, and where a generation ends."""

import itertools
import json
import random

import numpy as np
import pytest

from pe_jax import runs
from pe_jax.data import tokenizers
from pe_jax.errors import UserError
from pe_jax.evaluation.completion import complete
from pe_jax.models.hf.public import PublicModel
from pe_jax.runs import sources

safetensors, library = pytest.importorskip("safetensors.numpy"), pytest.importorskip("tokenizers")

SPECIALS = "<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"
PIECES = [
    *SPECIALS,
    "\u2581",
    "\u2581.",
    *"abcdefghijklmnopqrstuvwxyz.",
    *(f"<0x{n:02X}>" for n in range(256)),
]
# The model's choice after each token. It passes each special token after "a", and repeats the three bytes of U+4E2D.
CHAINS = (
    ["a", "\u2581", "b", "<s>", "c", "<|end|>", "d", "<|endoftext|>", "e", "</s>", "f", "f"],
    ["<0xAD>", "<0xE4>", "<0xB8>", "<0xAD>"],
)
CONFIG = {
    "model_type": "llama",
    **{"vocab_size": len(PIECES), "hidden_size": 16, "intermediate_size": 4, "num_attention_heads": 2},
    **{"num_hidden_layers": 1, "max_position_embeddings": 64, "bos_token_id": 1, "eos_token_id": 2},
}


def llama_tokenizer(opening="<s>"):
    """As Llama 2's: it falls back to bytes, and puts a space and a token before each text."""
    steps, merges = library.decoders, [("\u2581", ".")]
    made = library.Tokenizer(
        library.models.BPE({p: n for n, p in enumerate(PIECES)}, merges, byte_fallback=True)
    )
    made.normalizer = library.normalizers.Sequence(
        [library.normalizers.Prepend("\u2581"), library.normalizers.Replace(" ", "\u2581")]
    )
    made.decoder = steps.Sequence(
        [steps.Replace("\u2581", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    made.add_special_tokens(list(SPECIALS))
    if opening:
        named = [(opening, PIECES.index(opening))]
        made.post_processor = library.processors.TemplateProcessing(f"{opening} $A", special_tokens=named)
    return made.to_str()


def weights():
    embed, head = np.zeros((2, len(PIECES), 16), np.float32)
    for channel, (token, following) in enumerate(pair for c in CHAINS for pair in itertools.pairwise(c)):
        embed[PIECES.index(token), channel] = head[PIECES.index(following), channel] = 1
    shapes = {f"self_attn.{name}": (16, 16) for name in "qkvo"}
    shapes |= {"mlp.gate": (4, 16), "mlp.up": (4, 16), "mlp.down": (16, 4)}
    norms = "norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"
    return (
        {"model.embed_tokens.weight": embed, "lm_head.weight": head}
        | {
            f"model.layers.0.{name}_proj.weight": np.zeros(shape, np.float32)
            for name, shape in shapes.items()
        }
        | {f"model.{name}.weight": np.ones(16, np.float32) for name in norms}
    )


def write(folder, *, opening="<s>", tensors=None, config=None, **files):
    for name, settings in (files | {"config": CONFIG | (config or {})}).items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text(llama_tokenizer(opening))
    safetensors.save_file(tensors or weights(), folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@pytest.mark.parametrize(
    ("files", "first"),
    [
        ({}, "<s>"),
        ({"opening": "<|end|>"}, "<|end|>"),
        ({"opening": None, "tokenizer_config": {"bos_token": {"content": "<unk>"}}}, "<unk>"),
        ({"opening": None, "special_tokens_map": {"bos_token": "<|end|>"}}, "<|end|>"),
        ({"opening": None, "tokenizer_config": {"bos_token": None}}, "<s>"),
        ({"opening": None, "config": {"bos_token_id": None, "eos_token_id": [2, 4]}}, "</s>"),
    ],
)
def test_the_first_token_is_the_models_own_and_a_run_that_starts_from_it_keeps_it(tmp_path, files, first):
    model = PublicModel(write(tmp_path, **files))
    (tmp_path / "run").mkdir()
    tokenizers.supplied(model.tokenizer_name).save(tmp_path / "run")
    for tokenizer in (model.tokenizer(), tokenizers.stored(tmp_path / "run")):
        assert PIECES[tokenizer.separator] == first
        assert tokenizer == model.tokenizer()
    assert library.Tokenizer.from_file(str(tmp_path / "run/tokenizer.json")).get_vocab_size() == len(PIECES)


def test_only_special_tokens_may_lie_past_the_models_table(tmp_path):
    made, model = library.Tokenizer.from_str(llama_tokenizer()), PublicModel(write(tmp_path))
    made.add_special_tokens(["<image>"])
    made.save(str(tmp_path / "tokenizer.json"))
    assert model.tokenizer().encode("<image>").max() < len(PIECES)
    made.add_tokens(["tide"])
    made.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UserError, match="the tokenizer has"):
        model.tokenizer()


def test_a_tokenizer_alone_keeps_its_separator_and_its_bytes(tmp_path):
    """Stored runs and prepared sets rely on both."""
    alone = tokenizers.supplied(f"{write(tmp_path)}/tokenizer.json")
    assert (PIECES[alone.separator], alone.content) == ("<|endoftext|>", llama_tokenizer().encode())
    assert PublicModel(write(tmp_path, opening="<|endoftext|>")).tokenizer().content == (
        llama_tokenizer("<|endoftext|>").encode()
    )


@pytest.mark.parametrize("stored", ["another head", "a copy", "no head", "only a head"])
def test_a_config_ties_the_head_only_if_the_files_agree(tmp_path, stored):
    tensors = weights()
    head = tensors["lm_head.weight"]
    if stored != "another head":
        tensors["model.embed_tokens.weight"] = head.copy()
    tensors.pop({"no head": "lm_head.weight", "only a head": "model.embed_tokens.weight"}.get(stored), None)
    model = sources.one(write(tmp_path, tensors=tensors, config={"tie_word_embeddings": True})).load().model
    assert model.body.config.tie_embeddings == (stored != "another head")
    np.testing.assert_array_equal((model.unembed or model.body.embed).embedding[: len(head)], head)


ENDINGS = [
    ({}, [], " bcde"),
    ({"config": {"eos_token_id": [2, 3]}}, [], " bcd"),
    ({"generation_config": {"eos_token_id": [2, 4]}}, [], " bc"),
    ({"generation_config": {"eos_token_id": 2}, "config": {"eos_token_id": 4}}, [], " bcde"),
    ({"generation_config": {"eos_token_id": 2, "stop_strings": "d"}}, [], " bc"),
    ({}, ["<|end|>"], " bc"),
    ({}, ["d<|endoftext|>"], " bcd"),
    ({}, ["x", "cd"], " b"),
]


@pytest.mark.parametrize(("files", "stop", "text"), ENDINGS)
def test_where_a_generation_ends(tmp_path, files, stop, text):
    assert runs.load(write(tmp_path, **files)).generate(["a"], tokens=12, stop=stop) == [text]


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")  # of lm-eval and torch
@pytest.mark.parametrize("eos", ["</s>", "<|endoftext|>"])
@pytest.mark.parametrize(("files", "stop", "text"), ENDINGS)
def test_it_ends_there_in_transformers_and_in_lm_eval(tmp_path, files, stop, text, eos):
    transformers, theirs = (
        pytest.importorskip("transformers"),
        pytest.importorskip("lm_eval.models.huggingface"),
    )
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": eos}
    folder = write(tmp_path, **files, tokenizer_config=named)
    model, tokenizer = (
        kind.from_pretrained(folder)
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    inputs = tokenizer("a", return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == runs.load(folder).encode("a").tolist()
    if not stop:
        tokens = model.generate(inputs["input_ids"], max_new_tokens=12, tokenizer=tokenizer)[0, 3:].tolist()
        (ours,) = complete(sources.one(folder).load(), [inputs["input_ids"][0].numpy()], 12)
        assert ours.tokens == (tokens if "stop_strings" in str(files) else tokens[:-1])
    if "stop_strings" not in str(files):  # with which lm-eval cannot call transformers
        options = {"until": stop[0] if len(stop) == 1 else stop, "max_tokens": 12, "num_beams": 1}
        asked = [
            pytest.importorskip("lm_eval.api.instance").Instance("generate_until", {}, ("a", options), 0)
        ]
        expected = theirs.HFLM(model, tokenizer=tokenizer).generate_until(asked)
        assert runs.load(folder).for_harness().generate_until(asked) == expected


@pytest.mark.parametrize("count", [2, 3])
def test_bytes_that_follow_bytes_are_whole_characters_and_are_never_taken_back(tmp_path, count):
    subject, shown = sources.one(write(tmp_path)).load(), []
    (result,) = complete(subject, subject.documents(["\u4e2d" * count]), 7, show=shown.append)
    assert result.text == "\u4e2d\u4e2d\ufffd"
    assert shown == ["\u4e2d" * (n // 3) for n in range(1, 8)]


def test_the_space_before_a_text_is_neither_counted_nor_doubled():
    tokenizer, rng = tokenizers.HuggingFace(llama_tokenizer().encode()), random.Random(0)
    for _ in range(50):
        first, second = ("".join(rng.choices("ab .\n7\u4e2d", k=rng.randrange(1, 6))) for _ in range(2))
        assert (
            tokenizer.decode(np.concatenate(tokenizer.encode_pieces([first, second], [True, False])))
            == first + second
        )
        documents = np.concatenate([tokenizer.opened(tokenizer.encode(text)) for text in (first, "", second)])
        assert tokenizer.count_bytes(documents) == len((first + second).encode())


def test_word_pieces_count_the_bytes_of_their_text():
    vocab = {piece: n for n, piece in enumerate(["[CLS]", "[UNK]", "a", "tide", "##s", ","])}
    made = library.Tokenizer(library.models.WordPiece(vocab))
    made.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    tokenizer = tokenizers.HuggingFace(made.to_str().encode())
    assert tokenizer.count_bytes(tokenizer.encode(text := " tides, a tide")) == len(text)


def test_an_added_token_counts_its_bytes():
    made = library.Tokenizer(library.models.BPE({"a": 0}, []))
    made.decoder = library.decoders.ByteLevel()
    made.add_special_tokens(["<s>"]), made.add_tokens(["\u4e2d\u6587"])
    assert tokenizers.HuggingFace(made.to_str().encode()).byte_lengths.tolist() == [1, 0, 6]
