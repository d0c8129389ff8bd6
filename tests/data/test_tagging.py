import dataclasses
import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest

from pe_jax.data import per_token, prepare, syntax, tokenizers
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared.tagging import Tagger
from pe_jax.data.readers import parsers
from pe_jax.errors import UserError

MODEL = "en_core_web_sm"
needs_spacy = pytest.mark.skipif(
    not importlib.util.find_spec(MODEL), reason=f"spaCy's {MODEL} is not installed"
)

TREES = {
    "Gulls eat the fish": [2, 0, 4, 2],
    "Tides turn": [2, 0],
    "Café signs often fade": [2, 4, 4, 0],
    "Boats came which sank": [2, 0, 4, 1],  # not projective
}


def treebank(path, trees=TREES, documents=False):
    lines = []
    for text, heads in trees.items():
        words = enumerate(zip(text.split(), heads, strict=True), 1)
        lines += (
            ["# newdoc"] * documents
            + [f"{n}\t{word}\t_\tX\t_\t_\t{head}\tdep\t_\t_" for n, (word, head) in words]
            + [""]
        )
    path.write_text("\n".join(lines), "utf-8")
    return str(path)


def marked(tokenizer, tokens):
    """Each token that has a tag, as text, beside that."""
    return [
        (tokenizer.decode([t]), g)
        for t, g in zip(per_token.ids(tokens), per_token.get(tokens, "tags"), strict=True)
        if g
    ]


def test_a_treebank_is_a_corpus_whose_first_subwords_have_tags(tmp_path):
    data = prepare.prepare(DataConfig(treebank(tmp_path / "A.CoNLLU"), tokenizer="bytes", hold_out_every=4))
    train, held_out = (data.splits[name].joined().record(0) for name in ("train", "validation"))
    assert data.tokenizer.decode(per_token.ids(train)) == " ".join(list(TREES)[:3])
    assert marked(data.tokenizer, train)[:6] == list(zip("GetfTt", [2, 6, 4, 10, 2, 10], strict=True))
    assert marked(data.tokenizer, held_out) == list(zip("Bcws", syntax.codes([2, 0, 4, 2]), strict=True))
    assert (data.syntax["identity"], data.syntax["sentences"], data.syntax["lifted"]) == ("CoNLL-U", 4, 1)


def test_the_controls_change_only_which_tag_a_word_has(tmp_path):
    trees = {" ".join(["salt"] * n): [*range(2, n // 2 + 1), 0, *range(n // 2, n)] for n in range(6, 20)}
    config = DataConfig(treebank(tmp_path / "a.conllu", trees), tokenizer="bytes")
    parsed, shuffled, constant = (
        prepare.prepare(dataclasses.replace(config, tags=form)).splits["train"]
        for form in ("parsed", "shuffled", "constant")
    )
    tags = parsed.columns["tags"]
    np.testing.assert_array_equal(constant.columns["tags"], tags > 0)
    np.testing.assert_array_equal(shuffled.columns["tags"] > 0, tags > 0)
    np.testing.assert_array_equal(shuffled.tokens, parsed.tokens)
    before, after = (np.split(x[x > 0], np.cumsum(range(6, 20))) for x in (tags, shuffled.columns["tags"]))
    assert list(map(sorted, before)) == list(map(sorted, after))
    assert np.mean(np.concatenate(before) != np.concatenate(after)) > 0.4


def test_another_parsers_files_serve_for_raw_text(tmp_path):
    tagger = Tagger(tokenizers.Bytes(), parsers.find(treebank(tmp_path / "a.conllu")))
    (tokens,) = tagger.encode_batch(["Tides\n turn\tCafé signs often fade\n"])
    assert marked(tagger.tokenizer, tokens) == list(
        zip("TtCsof", [2, 10, *syntax.codes([2, 4, 4, 0])], strict=True)
    )
    with pytest.raises(UserError, match="no parse of 1 texts, such as 'Tides fade'") as caught:
        tagger.encode_batch(["Tides turn", "Tides fade"])
    assert Path(str(caught.value).split("They are in ")[1].split(",")[0]).read_text() == "Tides fade\n"


def test_words_that_share_a_token_are_counted_and_a_sentence_keeps_its_end():
    tagger, text = Tagger(tokenizers.Symbols.of(["don", "'t", ",(", ".)"]), None), "don't,(.)"
    tree = parsers.Tree([(0, 2), (2, 5), (5, 6), (6, 7), (7, 8), (8, 9)], [0, 1, 4, 1, 1, 1])
    expected = [syntax.codes(tree.heads)[word] for word in (0, 1, 2, 5)]
    assert tagger.aligned(text, tagger.tokenizer.encode(text), [tree]).tolist() == expected
    assert tagger.counts["untagged"] == 2


def test_a_prepared_control_does_not_pass_for_parsed(tmp_path):
    made = prepare.prepare(DataConfig(treebank(tmp_path / "a.conllu"), tokenizer="bytes", tags="shuffled"))
    assert prepare.prepare(DataConfig(str(made.folder), tags="shuffled")).hash == made.hash
    with pytest.raises(UserError, match="has shuffled tags, and this needs parsed"):
        prepare.prepare(DataConfig(str(made.folder)))


def test_spans_with_a_tokenizer_that_changes_text():
    pytest.importorskip("tokenizers")
    spec = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": "[CLS]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {piece: n for n, piece in enumerate(["[CLS]", "gull", "##s", "fly", "."])},
        },
    }
    tokenizer, text = tokenizers.HuggingFace(json.dumps(spec).encode()), "Gulls  FLY.\nGulls"
    found = tokenizer.spans(text, tokenizer.encode(text), [(0, 5), (7, 10), (10, 11), (12, 17)])
    assert found == [slice(0, 2), slice(2, 3), slice(3, 4), slice(4, 6)]


@needs_spacy
def test_spacy_by_name_and_by_folder(tmp_path):
    (tmp_path / "a.txt").write_text("She reads\r\nthe  book\n\n\nDogs bark")
    found = [
        prepare.prepare_held_out(DataConfig(str(tmp_path / "a.txt"), parser=name), tokenizers.Bytes())
        for name in (MODEL, importlib.util.find_spec(MODEL).submodule_search_locations[0])
    ]
    tokens = found[0].splits["validation"].joined().record(0)
    assert marked(found[0].tokenizer, tokens) == list(zip("SrtbDb", [2, 6, 4, 10, 2, 10], strict=True))
    assert found[0].syntax["identity"].startswith(MODEL)
    assert found[0].folder == found[1].folder
    with pytest.raises(UserError, match="trees of its own"):
        prepare.prepare(DataConfig(treebank(tmp_path / "b.conllu"), parser=MODEL))


def test_a_parsers_name_is_never_imported(tmp_path, monkeypatch):
    (package := tmp_path / "some_parser").mkdir()
    (package / "__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="not an installed spaCy model"):
        parsers.find("some_parser")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tags": "shuffled"}, "needs parsed text"),
        ({"tags": "random"}, "unknown data.tags"),
        ({"parser": "en_core_web_xs"}, "not an installed spaCy model"),
        ({"parser": "no/such/folder"}, "the parser .* does not exist"),
    ],
)
def test_mistakes(tmp_path, change, message):
    (tmp_path / "a.txt").write_text("Tides turn")
    with pytest.raises(UserError, match=message):
        prepare.prepare(DataConfig(str(tmp_path / "a.txt"), tokenizer="bytes", **change))


def test_text_beside_a_treebank_needs_parses_too(tmp_path):
    treebank(tmp_path / "a.conllu")
    (tmp_path / "b.txt").write_text("Rocks stay")
    with pytest.raises(UserError, match="'Rocks stay' has no parse"):
        prepare.prepare(DataConfig(str(tmp_path), tokenizer="bytes"))
