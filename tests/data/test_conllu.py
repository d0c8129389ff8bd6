import re

import pytest
from etils import epath

from pe_jax.data.readers import conllu, phenomena
from pe_jax.errors import UserError


def line(number, form, head="_", notes="_", features="_"):
    return f"{number}\t{form}\t_\tX\t_\t{features}\t{head}\tdep:kind\t_\t{notes}"


def read(tmp_path, *lines):
    (tmp_path / "a.conllu").write_text("\n".join(lines))
    return list(conllu.read(epath.Path(tmp_path / "a.conllu")))


def test_multiword_tokens_empty_nodes_and_comments(tmp_path):
    first, second, third = read(
        tmp_path,
        *(
            "# newdoc id = 1",
            line("1-2", "don't"),
            line(1, "do", 3),
            line(2, "n't", 3),
            line(3, "go", 0, "Gloss=a|SpaceAfter=No"),
        ),
        *(
            line(3.1, "gone"),
            line(4, "!", 3),
            "",
            line("1-2", "au"),
            line(1, "\u00e0", 2),
            line(2, "le", 0),
            "",
            "",
        ),
        *("# newdoc", line(1, "#", 0)),
    )
    assert [first.text[slice(*word.span)] for word in first.words] == ["do", "n't", "go", "!"]
    assert (first.text, first.heads, [word.span for word in second.words]) == (
        "don't go!",
        [3, 3, 0, 3],
        [(0, 2)] * 2,
    )
    assert [each.opens_document for each in (first, second, third)] == [True, False, True]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([line(1, "a", 0), line(2, "b", 3), line(3, "c", 2)], "line 2: this word's heads run in a cycle"),
        ([line(1, "a", 1)], "line 1: this word's heads run in a cycle"),
        ([line(1, "a", 0), line(2, "b", 7)], "line 2: the head is 7, and the sentence has 2 words"),
        ([line(1, "a", 0), line(2, "b", 0)], "line 2: the sentence has a second root"),
        ([line(1, "a", 0), line(2, "b")], "line 2: the head must be"),
        ([line(1, "a", 0), line(3, "b", 1)], "line 2: expected word 2, not '3'"),
        ([line(1, "a", 0).replace("\t", " ")], "line 1: expected 10 fields between tabs, not 1"),
        (["# only a comment"], "holds no sentence"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, lines, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, *lines)


def test_an_attribute_is_matched_whole(tmp_path):
    (sentence,) = read(tmp_path, line(1, "a", 0, "CorrectSpaceAfter=No"), line(2, "b", 1))
    assert sentence.text == "a b"


def test_a_real_treebank_gives_back_its_own_texts(data_dir):
    path = epath.Path(data_dir / "ud/en_ewt-ud-dev.conllu")
    sentences = list(conllu.read(path))
    assert [s.text.split() for s in sentences] == [
        t.split() for t in re.findall("(?m)^# text = (.*)", path.read_text())
    ]
    assert (len(sentences), sum(len(s.words) for s in sentences)) == (2001, 25_147)


def test_phenomena_of_a_tree_and_of_a_users_file(tmp_path):
    read(tmp_path, line(1, "Gulls", 2, features="Number=Plur"), line(2, "fly", 0))
    found = phenomena.from_treebank(str(tmp_path), None)
    assert {
        name: [item[1:3] for item in items] for name, items in found.items() if name != "part of speech"
    } == {
        "depth": [(((0, 5),), "1"), (((6, 9),), "0")],
        "feature Number": [(((0, 5),), "Plur")],
        "relation": [(((0, 5), (6, 9)), "dep")],
    }
    (path := tmp_path / "mine.jsonl").write_text(
        '{"text": "a gull", "label": 1, "spans": [[2, 6]], "group": 7}'
    )
    assert phenomena.from_files(str(path), None) == {"mine": [("a gull", ((2, 6),), "1", "7")]}
    path.write_text('{"text": "a gull", "label": "x", "spans": [[2, 7]]}')
    with pytest.raises(UserError, match="line 1: a span is"):
        phenomena.from_files(str(path), None)
