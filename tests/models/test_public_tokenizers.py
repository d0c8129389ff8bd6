"""Tokenizers and image processors, on the way in and on the way out, against transformers' own."""

import json
import random

import jax
import numpy as np
import pytest
from PIL import Image

import pe_jax as pe
from pe_jax.data import dna, hub, images, tokenizers
from pe_jax.data.tokenizers import Bytes, SentencePiece, Symbols, classes, published
from pe_jax.models.hf import families
from pe_jax.runs import Trained, processors, sources
from tests import hugging_face, toys
from tests.runs.test_export import Toy

library = pytest.importorskip("tokenizers")

BITS = (
    "the",
    "The",
    "TIDE",
    "tide",
    "s",
    "'s",
    "12",
    "3",
    ",",
    "caf\u00e9",
    "cafe\u0301",
    "\u4e2d\u6587",
    "\U0001f600",
)
BITS += " ", " ", " ", "  ", "\n", "\t", "\u2581", "<plain>", "<late>"
SPECIALS = "<unk>", "<s>", "</s>", "<pad>", "<mask>", "<|endoftext|>", "<|padding|>", "<bos>", "<eos>"
SPECIALS += "[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"
CHAT = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def texts(seed, count=40, bits=BITS):
    rng = random.Random(seed)
    return ["", *("".join(rng.choices(bits, k=rng.randint(1, 20))) for _ in range(count))]


def trained(kind):
    """A tokenizer.json with steps that no class of transformers has, so that each class disagrees with it."""
    steps, options = library.pre_tokenizers, {"special_tokens": list(SPECIALS), "show_progress": False}
    if kind == "words":
        made = library.Tokenizer(library.models.WordPiece(unk_token="[UNK]"))
        made.normalizer, made.pre_tokenizer = library.normalizers.Lowercase(), steps.Whitespace()
        trainer = library.trainers.WordPieceTrainer(vocab_size=90, initial_alphabet=list("TIDE"), **options)
    elif kind == "bytes":
        made = library.Tokenizer(library.models.BPE())
        made.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(add_prefix_space=True)])
        made.decoder = library.decoders.ByteLevel()
        trainer = library.trainers.BpeTrainer(
            vocab_size=330, initial_alphabet=steps.ByteLevel.alphabet(), **options
        )
    else:
        made = library.Tokenizer(library.models.BPE(unk_token="<unk>"))
        made.normalizer = library.normalizers.Sequence(
            [library.normalizers.Prepend("\u2581"), library.normalizers.Replace(" ", "\u2581")]
        )
        trainer = library.trainers.BpeTrainer(vocab_size=90, **options)
    made.train_from_iterator(texts(99, 200, [bit for bit in BITS if bit != "\U0001f600"]), trainer)
    made.add_tokens(["<plain>"])
    made.post_processor = library.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return made


def write(folder, family, kind, settings=None, **files):
    hugging_face.write(folder, family, vocab_size=340)
    made = trained(kind)
    made.save(str(folder / "tokenizer.json"))
    if settings and "added_tokens_decoder" in settings:  # which then lists a token that tokenizer.json lacks
        listed = {n: {"content": text, "special": True} for n, text in enumerate(SPECIALS)}
        settings = settings | {"added_tokens_decoder": listed | {900: {"content": "<late>", "lstrip": True}}}
    for name, content in (files | {"tokenizer_config": settings}).items():
        if content is not None:
            (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def named(name, **settings):
    return {"tokenizer_class": name, **settings}


FOLDERS = [
    ("bert", "words", None),
    ("bert", "words", {"do_lower_case": False, "model_max_length": 12}),
    ("bert", "words", named("DistilBertTokenizerFast", strip_accents=False, tokenize_chinese_chars=False)),
    ("roberta", "bytes", {"model_max_length": 12, "truncation_side": "left"}),
    ("roberta", "bytes", {"add_prefix_space": True, "added_tokens_decoder": {}}),
    ("gpt2", "bytes", {"max_len": 12, "pad_token": "<new pad>"}),
    ("gpt2", "bytes", named("PreTrainedTokenizerFast", added_tokens_decoder={}, chat_template=CHAT)),
    ("gpt_neox", "bytes", named("GPTNeoXTokenizer", additional_special_tokens=["<new>", "<pad>"])),
    ("qwen2", "bytes", named("LlamaTokenizerFast", bos_token=None, chat_template=CHAT)),
    ("qwen3", "bytes", {"add_prefix_space": True, "extra_special_tokens": {"image_token": "<new>"}}),
    ("llama", "bytes", named("GPT2Tokenizer", chat_template=[{"name": "default", "template": CHAT}])),
    ("llama", "bytes", named("LlamaTokenizer")),
    ("llama", "spaces", None),
    ("llama", "spaces", named("LlamaTokenizer", add_bos_token=False, add_eos_token=True)),
    ("llama", "spaces", named("LlamaTokenizer", legacy=True, added_tokens_decoder={})),
    ("llama", "spaces", named("LlamaTokenizerFast", add_prefix_space=False, split_special_tokens=True)),
    ("arcee", "spaces", named("CodeLlamaTokenizer")),
    ("mistral", "spaces", named("LlamaTokenizer")),
    ("phi3", "spaces", named("LlamaTokenizer", padding_side="left", pad_token="<pad>")),
    ("olmo2", "bytes", named("GPT2Tokenizer")),
    ("bloom", "bytes", named("BloomTokenizerFast", add_prefix_space=False)),
    ("gemma2", "spaces", None),
    ("gemma3_text", "spaces", named("GemmaTokenizer", boi_token="<new>")),
]
OLD_FILES = {
    "added_tokens": {"<late>": 900},
    "special_tokens_map": {"eos_token": {"content": "<new>", "lstrip": True}, "bos_token": "<bos>"},
}


def auto(folder):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def behaviour(tokenizer):
    """What a program sees of a tokenizer, on seeded texts that also hold special tokens."""
    first, second = (texts(seed, bits=(*BITS, *SPECIALS, "<new>")) for seed in (1, 2))
    seen = {key: getattr(tokenizer, key) for key in ("model_max_length", "padding_side", "truncation_side")}
    seen |= {"special": tokenizer.special_tokens_map, "special ids": sorted(tokenizer.all_special_ids)}
    seen |= {
        "alone": dict(tokenizer(first)),
        "pairs": dict(tokenizer(first, second, return_token_type_ids=True)),
    }
    seen["cut"] = dict(tokenizer(first, truncation=True, padding=tokenizer.pad_token is not None))
    seen["decoded"] = tokenizer.batch_decode(seen["alone"]["input_ids"], skip_special_tokens=True)
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in first]
        seen["chats"] = dict(tokenizer.apply_chat_template(chats))
        seen["tools"] = dict(tokenizer.apply_chat_template(chats, tools=[{"name": "a"}]))
    return seen


def check_both_ways(name, source, out):
    original, samples = auto(name), texts(0)
    ours = source.tokenizer().encode_batch(samples)
    assert [tokens.tolist() for tokens in ours] == original(samples, add_special_tokens=False)["input_ids"]
    assert behaviour(auto(out)) == behaviour(original)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("family", "kind", "settings", "files"),
    [*((*case, {}) for case in FOLDERS), ("gpt2", "bytes", {"chat_template": CHAT}, OLD_FILES)],
)
def test_we_and_an_export_give_transformers_ids(tmp_path, family, kind, settings, files):
    folder = write(tmp_path / "in", family, kind, settings, **files)
    if files:
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text("tools" + CHAT)
    source = sources.one(str(folder))
    check_both_ways(folder, source, Trained(source).export(tmp_path / "out"))
    assert tokenizers.supplied(str(folder)).encode(text := "".join(BITS)).tolist() == (
        source.tokenizer().encode(text).tolist()
    )


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "is_unchanged"),
    [
        ("openai-community/gpt2", True),
        ("google-bert/bert-base-uncased", True),
        ("FacebookAI/roberta-base", True),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", False),  # whose class drops the file's step for digits
    ],
)
def test_so_do_published_tokenizers(tmp_path, name, is_unchanged):
    """The weights are left where they are."""
    try:
        content = hub.file(f"hf:{name}", published.SPEC).read_bytes()
    except pe.UserError as error:
        pytest.skip(str(error))
    assert (published.Published(f"hf:{name}").content() == content) == is_unchanged
    settings = hub.settings(hub.file(f"hf:{name}", hub.CONFIG))
    family = families.of(settings)(settings)
    source = Toy(jax.eval_shape(family.new_model))
    source.folder, source.tokenizer = None, lambda: tokenizers.of_model(f"hf:{name}")
    files, _ = processors.for_text(source, family, f"hf:{name}")
    for filename, x in (files | {"config.json": {"model_type": family.model_type}}).items():
        (tmp_path / filename).write_bytes(x if isinstance(x, bytes) else json.dumps(x).encode())
    check_both_ways(name, source, tmp_path)


def test_every_class_is_tested():
    asked = {
        (settings or {}).get("tokenizer_class") or classes.USUAL.get(family)
        for family, _, settings in FOLDERS
    }
    assert {str(name).removesuffix("Fast") for name in asked} >= classes.CLASSES.keys()


def test_do_lower_case_decides(tmp_path):
    lower, cased = (
        tokenizers.supplied(str(write(tmp_path, "bert", "words", {"do_lower_case": x})))
        for x in (True, False)
    )
    assert lower.encode("TIDE").tolist() == lower.encode("tide").tolist() != cased.encode("TIDE").tolist()


@pytest.mark.parametrize("name", ["BertJapaneseTokenizer", "GPT2Tokenizer"])
def test_a_class_that_we_cannot_follow_is_refused(tmp_path, name):
    with pytest.raises(pe.UserError, match=f"as a {name}, which is not supported"):
        sources.one(str(write(tmp_path, "bert", "words", named(name))))


def test_a_scaling_raises_the_limit(tmp_path):
    folder = write(tmp_path / "in", "arcee", "bytes", {"model_max_length": 32, "use_auth_token": "private"})
    out = pe.runs.load(folder, scaling="yarn(factor=4)").export(tmp_path / "out")
    settings = json.loads((out / published.CONFIG).read_text())
    assert settings == {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 128}


@pytest.mark.slow
def test_a_run_keeps_its_tokenizer_when_the_files_are_read_otherwise(tmp_path, tiny):
    folder = write(tmp_path / "model", "llama", "bytes", named("PreTrainedTokenizerFast", chat_template=CHAT))
    settings = dict(setting.split("=") for setting in tiny) | {"run_dir": str(tmp_path / "run"), "seed": 0}
    settings |= {"data.tokenizer": str(folder / "config.json"), "train.steps": 4}
    before = pe.train(None, settings).encode("tide  12")
    (folder / published.CONFIG).write_text(json.dumps(named("GPT2Tokenizer", chat_template=CHAT)))
    resumed = pe.train(None, settings | {"train.steps": 5})
    assert resumed.encode("tide  12").tolist() == before.tolist()
    assert tokenizers.supplied(str(folder)).encode("tide  12").tolist() != before[1:].tolist()
    assert "chat_template" in (resumed.export(tmp_path / "out") / published.CONFIG).read_text()


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "dna"])
def test_a_runs_own_tokenizer_keeps_its_ids_for_any_text(tmp_path, kind):
    bits = (
        (*"ACGTACGTacgtNn \n", "ACGTAC", "\r\n", "\n>chr1 a\n", "\n;note\n")
        if kind == "dna"
        else BITS + SPECIALS
    )
    source, samples = Toy(toys.model(encoding="learned", norm="layer", kv_heads=None)), texts(0, 200, bits)
    ours = {"bytes": Bytes(), "dna": Symbols.of(dna.SYMBOLS)}.get(kind) or SentencePiece.train(samples, 350)
    source.tokenizer = lambda: ours
    theirs = auto(Trained(source).export(tmp_path))
    assert theirs(samples)["input_ids"] == [ours.opened(ours.encode(text)).tolist() for text in samples]
    assert theirs.model_max_length == toys.WIDEST


def processor(folder):
    return pytest.importorskip("transformers").AutoImageProcessor.from_pretrained(folder)


@pytest.mark.peer
@pytest.mark.parametrize(
    "settings",
    [
        {"size": 8},
        {"feature_extractor_type": "ViTFeatureExtractor", "size": {"height": 8, "width": 12}, "resample": 3},
        {"image_processor_type": "DeiTImageProcessor", "size": 16, "crop_size": {"height": 8, "width": 12}},
        {"do_resize": False, "do_center_crop": True, "crop_size": 8},
    ],
)
def test_an_exported_image_processor_gives_the_originals_pixels(tmp_path, settings):
    folder, rng = hugging_face.write(tmp_path / "in", "vit"), np.random.default_rng(0)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    original, again = processor(folder), processor(Trained(sources.one(str(folder))).export(tmp_path / "out"))
    for size in rng.integers(8, 40, (10, 2)):
        image = Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8))
        np.testing.assert_array_equal(again(image)["pixel_values"], original(image)["pixel_values"])


@pytest.mark.peer
def test_a_runs_image_processor_cuts_an_image_as_training_did(tmp_path):
    source = sources.one(str(hugging_face.write(tmp_path / "in", "vit", image_size=8)))
    source.task = lambda: type("Task", (), {"classes": ("a", "b", "c")})
    exported, rng = processor(Trained(source).export(tmp_path / "out")), np.random.default_rng(0)
    for size in [(8, 8), (20, 20), (16, 32), (48, 24)]:
        image = Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8))
        image.save(tmp_path / "image.png")
        pixels = np.moveaxis(np.asarray(exported(image)["pixel_values"][0]), 0, 2)
        np.testing.assert_allclose(
            (pixels + 1) * 127.5, images.read(tmp_path / "image.png", (8, 8)), atol=1.01
        )
