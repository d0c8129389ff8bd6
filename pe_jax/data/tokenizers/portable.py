"""Any of our tokenizers as a `tokenizer.json`, which transformers reads."""

import functools
import json
from typing import Any

import numpy as np

from pe_jax.data import dna
from pe_jax.data.tokenizers.base import PROBE, SPACE, Tokenizer
from pe_jax.data.tokenizers.classes import Spec, text_of
from pe_jax.data.tokenizers.fixed import Bytes, Symbols
from pe_jax.data.tokenizers.hugging_face import HuggingFace
from pe_jax.data.tokenizers.published import Published
from pe_jax.data.tokenizers.sentence_piece import SentencePiece
from pe_jax.errors import UserError, require

_SEPARATOR = "<s>"  # for a tokenizer whose own has no text
_OPENING = "bos:0 A:0", "bos:0 A:0 bos:0 B:0"
_JOINS_BYTES = [{"type": "ByteFallback"}, {"type": "Fuse"}]


def converted(tokenizer: Tokenizer, *, opens: bool, original: Published | None = None) -> HuggingFace:
    """With the same numbers.

    If it `opens`, it puts the separator before each text, as a run of ours reads one. Otherwise it frames a text as
    transformers does with the `original`, which is the public tokenizer that it was made from.
    """
    spec = _spec(tokenizer)
    stated = spec | {"model": spec["model"] | {"separator": tokenizer.separator}}
    made = HuggingFace(json.dumps(stated).encode())
    if not isinstance(tokenizer, HuggingFace):
        every = tokenizer.decode(np.random.default_rng(0).permutation(tokenizer.vocab_size))
        texts = [every] + [PROBE] * (not isinstance(tokenizer, Symbols))
        require(
            all(map(np.array_equal, made.encode_batch(texts), tokenizer.encode_batch(texts))),
            "this tokenizer cannot be exported: of SentencePiece's, only a BPE model that keeps its text can be",
        )
    if original and original.kind and original.kind.templates:
        roles = {key.removesuffix("_token"): text_of(x) for key, x in original.settings.items()}
        spec["post_processor"] = _framing(made, original.kind.templates, roles)
        made = HuggingFace(json.dumps(stated | {"post_processor": spec["post_processor"]}).encode())
    if opens and made.opening() != tokenizer.separator:
        spec["post_processor"] = _framing(made, _OPENING, {"bos": tokenizer.separator})
    made.content = json.dumps(spec, ensure_ascii=False).encode()
    return made


@functools.singledispatch
def _spec(tokenizer: Tokenizer) -> Spec:
    spec = json.loads(tokenizer.content)
    spec["model"].pop("separator", None)
    return spec


@_spec.register
def _(tokenizer: Bytes) -> Spec:
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), _SEPARATOR]
    model = {"type": "BPE", "merges": [], "byte_fallback": True}
    return _whole(
        model, pieces, [tokenizer.separator], decoder={"type": "Sequence", "decoders": _JOINS_BYTES}
    )


@_spec.register
def _(tokenizer: Symbols) -> Spec:
    is_dna = tokenizer.symbols[1:] == dna.SYMBOLS
    pattern = rf"{_SEPARATOR}|[{dna.BASES}]{{{dna.K}}}|\S" if is_dna else tokenizer.pattern
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}
    return _whole(
        {"type": "WordLevel", "unk_token": "<unknown symbol>"},  # which is not one, so that any such raises
        [_SEPARATOR, *tokenizer.symbols[1:]],
        [tokenizer.separator],
        normalizer=_dna_normalizer() if is_dna else None,
        pre_tokenizer=split,
        decoder=None if tokenizer.gap else {"type": "Fuse"},
    )


@_spec.register
def _(tokenizer: SentencePiece) -> Spec:
    """SentencePiece joins the neighbours that make the piece with the best score, so every split is a merge."""
    model, numbers = tokenizer.model, range(tokenizer.vocab_size)
    pieces = [model.id_to_piece(number).replace(SPACE, " ") for number in numbers]
    specials = [number for number in numbers if model.is_control(number) or model.is_unknown(number)]
    plain = {pieces[n]: -model.get_score(n) for n in numbers if n not in specials and not model.is_byte(n)}
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(plain, key=plain.__getitem__)
        for cut in range(1, len(piece))
        if piece[:cut] in plain and piece[cut:] in plain
    ]
    adds_space = model.encode("a", out_type=str)[0].startswith(SPACE)
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return _whole(
        {"type": "BPE", "merges": merges, "byte_fallback": True, "unk_token": pieces[model.unk_id()]},
        pieces,
        specials,
        normalizer={"type": "Prepend", "prepend": " "} if adds_space else None,
        decoder={"type": "Sequence", "decoders": _JOINS_BYTES + [strip] * adds_space},
    )


def _whole(model: Spec, pieces: list[str], specials: list[int], **steps: Spec | None) -> Spec:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": pieces[number], **flags} for number in specials],
        **dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder")) | steps,
        "model": model | {"vocab": {piece: number for number, piece in enumerate(pieces)}},
    }


def _framing(tokenizer: HuggingFace, templates: tuple[str, str], roles: dict[str, Any]) -> Spec:
    """The post-processor for these `TokenizerClass.templates`, given the text or the number of each role's token."""
    special_tokens = {}

    def piece(word: str) -> Spec:
        name, token_type = word.split(":")
        if name in ("A", "B"):
            return {"Sequence": {"id": name, "type_id": int(token_type)}}
        if (number := tokenizer.first([roles[name]])) is None:
            raise UserError(f"this tokenizer cannot be exported: it lacks its {name}_token, {roles[name]}")
        text = tokenizer.spell([number])
        special_tokens[text] = {"id": text, "ids": [number], "tokens": [text]}
        return {"SpecialToken": {"id": text, "type_id": int(token_type)}}

    single, pair = ([piece(word) for word in template.split()] for template in templates)
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special_tokens}


def _dna_normalizer() -> Spec:
    """As `dna.encode` reads FASTA: a header or an unknown base leaves a separator between the known bases."""
    unknown = f"[{dna.UNKNOWN}{dna.UNKNOWN.lower()}]+"
    changes = [
        ("^>.*$", "N"),
        ("^;.*$", ""),
        (r"[ \t\r\n]+", ""),
        *((base.lower(), base) for base in dna.BASES),
    ]
    changes += [(rf"\A{unknown}|{unknown}\z", ""), (unknown, _SEPARATOR)]
    steps = [{"type": "Replace", "pattern": {"Regex": old}, "content": new} for old, new in changes]
    return {"type": "Sequence", "normalizers": steps}
