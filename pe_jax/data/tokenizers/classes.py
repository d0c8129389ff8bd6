"""The tokenizer classes of transformers 5.27, as parts of a `tokenizer.json`.

Each takes only the vocabulary and the merges from that file, and builds the rest from `tokenizer_config.json`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from pe_jax.data.tokenizers.base import SPACE

Spec = dict[str, Any]  # a tokenizer.json, or a part of one
Settings = dict[str, Any]  # of a tokenizer_config.json

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_JOINS_PIECES = [
    {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_DROPS_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


class TokenizerClass(NamedTuple):
    """One of them.

    Attributes:
        steps: From the settings to the normalizer, the pre-tokenizer, the model's options and the decoder.
        defaults: Its settings, where the files have none.
        templates: How it frames one text and a pair, if not as the file does. A word is a text or a token's role,
            and then its token type.
    """

    steps: Callable[[Settings], Spec]
    defaults: Settings
    templates: tuple[str, str] | None = None


def text_of(token: Any) -> Any:
    """The files give a special token as its text, or as an object that has it."""
    return token.get("content") if isinstance(token, dict) else token


def _bert(settings: Settings) -> Spec:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": text_of(settings["unk_token"]),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _byte_level(settings: Settings, *, use_regex: bool = True) -> Spec:
    adds_space = bool(settings.get("add_prefix_space"))
    return {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": True, "use_regex": use_regex}


def _gpt2(settings: Settings) -> Spec:
    step = _byte_level(settings)
    return {"normalizer": None, "pre_tokenizer": step, "model": {"type": "BPE"}, "decoder": step}


def _gpt_neox(settings: Settings) -> Spec:
    return _gpt2(settings) | {"normalizer": {"type": "NFC"}}


def _qwen2(settings: Settings) -> Spec:
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    steps = [words, _byte_level(settings, use_regex=False)]
    return _gpt_neox(settings) | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _llama(settings: Settings) -> Spec:
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    return {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": SPACE,
            "prepend_scheme": scheme,
            "split": False,
        },
        "model": {"type": "BPE", "fuse_unk": True, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": _JOINS_PIECES + [_DROPS_FIRST_SPACE] * adds_space},
    }


def _code_llama(settings: Settings) -> Spec:
    steps = _llama(settings | {"legacy": False})
    return steps | {"model": steps["model"] | {"unk_token": text_of(settings["unk_token"])}}


def _gemma(settings: Settings) -> Spec:
    space = {"String": " "}
    return {
        "normalizer": {"type": "Replace", "pattern": space, "content": SPACE},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": space,
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
        "model": _code_llama(settings)["model"],
        "decoder": {"type": "Sequence", "decoders": _JOINS_PIECES},
    }


def _tokens(**texts: str) -> Settings:
    return {f"{role}_token": text for role, text in texts.items()}


_END = "<|endoftext|>"
_GPT2 = _tokens(unk=_END, bos=_END, eos=_END)
_LLAMA = _tokens(unk="<unk>", bos="<s>", eos="</s>")
_INFILLING = _tokens(
    prefix=f"{SPACE}<PRE>",
    middle=f"{SPACE}<MID>",
    suffix=f"{SPACE}<SUF>",
    eot=f"{SPACE}<EOT>",
    fill="<FILL_ME>",
)
_LEFT = {"padding_side": "left"}
_BERT = TokenizerClass(
    _bert,
    _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
    | {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]},
    ("cls:0 A:0 sep:0", "cls:0 A:0 sep:0 B:1 sep:1"),
)

CLASSES = {
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT._replace(
        defaults=_BERT.defaults | {"model_input_names": ["input_ids", "attention_mask"]}
    ),
    "RobertaTokenizer": TokenizerClass(
        _gpt2,
        _LLAMA | _tokens(sep="</s>", cls="<s>", pad="<pad>", mask="<mask>"),
        ("cls:0 A:0 sep:0", "cls:0 A:0 sep:0 sep:0 B:0 sep:0"),
    ),
    "GPT2Tokenizer": TokenizerClass(_gpt2, _GPT2),
    "GPTNeoXTokenizer": TokenizerClass(_gpt_neox, _GPT2 | _tokens(pad="<|padding|>"), ("A:0", "A:0 B:1")),
    "Qwen2Tokenizer": TokenizerClass(_qwen2, _tokens(unk=_END, eos=_END, pad=_END)),
    "LlamaTokenizer": TokenizerClass(_llama, _LLAMA | _LEFT),
    "CodeLlamaTokenizer": TokenizerClass(
        _code_llama, _LLAMA | _INFILLING | _LEFT, ("bos:0 A:0", "bos:0 A:0 bos:1 B:1")
    ),
    "GemmaTokenizer": TokenizerClass(
        _gemma, _tokens(unk="<unk>", bos="<bos>", eos="<eos>", pad="<pad>", mask="<mask>") | _LEFT
    ),
}

# These use tokenizer.json as it stands.
PLAIN = "PreTrainedTokenizer"
PLAIN_NAMES = PLAIN, "TokenizersBackend", "PythonBackend", "BloomTokenizer"

# A `model_type`'s class if the files name none, and its class whatever they name.
USUAL = {
    "bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen3": "Qwen2Tokenizer",
    "gemma2": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
}
FORCED = {"qwen2": "Qwen2Tokenizer"} | dict.fromkeys(
    ("mistral", "olmo2", "olmo3", "olmo_hybrid", "phi3"), PLAIN
)
