"""Every reader gives the clean file's result however it was saved, and a result or a message whatever is in it."""

import gzip
import json
import random
import re

import numpy as np
import pytest

from pe_jax import storage, values
from pe_jax.config import loading
from pe_jax.data import syntax
from pe_jax.data.benchmarks import blimp, choice, formulas, lambada, syntaxgym
from pe_jax.data.readers import aligned, chorales, conllu, corpus, fasta, labelled, phenomena
from pe_jax.errors import UserError
from pe_jax.models.config import ModelConfig
from tests.data import test_benchmarks as samples


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def trees(path):
    return [(each, syntax.codes(syntax.lift(each.heads))) for each in conllu.read(path)]


def pairs(path):
    (path.parent / f"{path.stem}.de").write_text("eins\nzwei\n")
    return list(aligned.read(aligned.files(str(path.with_suffix("")), "en", "de")))


def suites(path):
    return [
        (each.name, each.items, [formula.regions for formula in each.predictions])
        for each in syntaxgym.read(str(path.parent))
    ]


def config(path):
    return [(run, run.model.pattern(8)) for run in loading.load([str(path), "run_dir=x"]).runs]


def in_folder(read):
    return lambda path: read(str(path.parent))


def documents(path):
    return ["".join(each) for each in corpus.documents(corpus.files(str(path.parent)), "text")]


WORD = "{}\t{}\t_\tX\t_\tCase=Nom\t{}\tdep\t_\t_\n"
REGIONS = [{"region_number": 1, "content": "café"}, {"region_number": 2, "content": "shuts"}]
SUITE = {
    "meta": {"name": "a", "metric": "sum"},
    "predictions": [{"formula": "(2;%a%) > [(2;%b%) - 1]"}],
    "items": [{"conditions": [{"condition_name": name, "regions": REGIONS} for name in "ab"]}],
}
QUESTION = {
    "question": {"stem": "Café?", "choices": [{"text": x, "label": x} for x in "AB"]},
    "answerKey": "B",
}

READERS = {
    "corpus.jsonl": (documents, lines({"text": "café"}, {"text": "tide"})),
    "trees.conllu": (
        trees,
        "# newdoc\n1-2\tcafés"
        + "\t_" * 8
        + "\n"
        + WORD.format(1, "café", 3)
        + WORD.format(2, "s", 0)
        + WORD.format(3, "x", 2)
        + "\n"
        + WORD.format(1, "ebb", 0),
    ),
    "genome.fa": (
        lambda path: [(*x[:2], x.letters.tobytes()) for x in fasta.read([path])],
        ">a é\nACGT\nnnac\n>b\nTT\n",
    ),
    "train.tsv": (
        lambda path: list(labelled.read(path, labelled.GLUE["sts-b"])),
        'sentence1\tsentence2\tscore\ncafé\t"b\t1.5\nc\td\t2\n',
    ),
    "pairs.en": (pairs, "café\ntwo\n"),
    "blimp.jsonl": (in_folder(blimp.read), lines(samples.PAIR, samples.PAIR | {"sentence_good": "café"})),
    "suite.json": (suites, json.dumps(SUITE, ensure_ascii=False, indent=1) + "\n"),
    "arc.jsonl": (lambda path: choice.read(str(path.parent))[0].questions, lines(QUESTION, QUESTION)),
    "lambada.jsonl": (in_folder(lambada.read), lines({"text": "the café shuts"})),
    "probes.jsonl": (
        lambda path: list(phenomena.from_files(str(path.parent), None).values()),
        lines({"text": "café shuts", "label": 1, "spans": [[0, 4]], "group": "a"}),
    ),
    "chorales.json": (
        lambda path: [(x.split, x.tokens.tolist()) for x in chorales.read(path)],
        lines({split: [[[60, 55, 52, -1]]] for split in ("train", "valid", "test")}),
    ),
    "config.yaml": (
        config,
        "# café\nextends: lm_tiny\ntask: retrieval\n"
        "model:\n  encoding: PoPE(base=5e5)+window(1k), t5+rope(scaling=ntk(factor=2))\n"
        "train:\n  length: 8,192\n  learning_rate: 3e-4\neval: {lengths: [128, 8k]}\nsweep:\n  seed: [0]\n",
    ),
}
SAVED = {
    "a mark": lambda content: content.encode("utf-8-sig"),
    "CRLF": lambda content: content.replace("\n", "\r\n").encode(),
    "UTF-16": lambda content: content.replace("\n", "\r\n").encode("utf-16"),
    "Latin-1": lambda content: content.encode("latin-1"),
    "gzip": lambda content: gzip.compress(content.encode()),
    "blank lines": lambda content: (content + "\n\n").encode(),
    "no last newline": lambda content: content.rstrip("\n").encode(),
}
JUNK = [
    *"\t\n\"',:[]{}()#*&-.0é\u00b2\u0663 ",
    "null",
    "true",
    "-1",
    "1e999",
    "9" * 5000,
    "[]",
    "{}",
    "\\ud800",
    "${x}",
    "_",
]


def read(name, folder, content, filename=None):
    folder.mkdir(exist_ok=True)
    (path := folder / (filename or name)).write_bytes(content)
    return READERS[name][0](storage.path(path))


def mutated(content, rng):
    parts = re.findall(r'"[^"\n]*"|\w+|\W', content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(parts) + 1)
        new = rng.choice([[], [rng.choice(JUNK)], [rng.choice(JUNK)], rng.choices(parts or JUNK, k=2)])
        parts[start : start + rng.choice([0, 1, 1, 1, 4])] = new
    return "".join(parts)


@pytest.mark.parametrize("name", READERS)
def test_however_it_was_saved(name, tmp_path):
    expected, folder = read(name, tmp_path / "clean", READERS[name][1].encode()), tmp_path / "Mes données"
    assert expected
    folder.mkdir()
    for stray in ("Thumbs.db", ".DS_Store", f"._{name}"):
        (folder / stray).write_bytes(b"\0\5\x16")
    for way, save in SAVED.items():
        assert read(name, folder, save(READERS[name][1]), name.upper()) == expected, way


@pytest.mark.parametrize("name", READERS)
def test_whatever_is_in_it(name, tmp_path):
    rng, refused = random.Random(name), 0
    for _ in range(150):
        try:
            read(name, tmp_path, mutated(READERS[name][1], rng).encode())
        except UserError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("parse", "clean"),
    [
        (formulas.parse, "[(1;%a%) - (*;%b%)] > -2.5 & ((2;%a%) = 1 | 1 < 2)"),
        (
            lambda line: ModelConfig(line).pattern(8),
            "3*sipe(of=t5+rope(fraction=0.5))+window(4), conv(2)+penorm",
        ),
        (
            lambda line: ModelConfig(line).pattern(8),
            "rope(scaling=longrope(short_factor=[1], long_factor=[2], original_length=4))",
        ),
        (lambda line: values.convert(tuple[int, ...], line, "key"), "128, 8k, 1e4"),
    ],
)
def test_whatever_is_typed(parse, clean):
    rng, refused = random.Random(clean), 0
    parse(clean)
    for _ in range(500):
        try:
            parse(mutated(clean, rng))
        except UserError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.yaml", "train: {length: 8,192}", "line 1: 8,192 could be one number or two"),
        ("config.yaml", "seed: 1\neval:\n  lengths: [128, 1,024]", "line 3: 1,024 could be"),
        ("config.yaml", "eval:\n  lengths: 4,096", "4,096 could be"),
        ("config.yaml", "seed: 010", "line 1: YAML may read 010 as octal"),
        ("config.yaml", "# a\n" * 70_000, "too large"),
        ("config.yaml", "seed: " + "[" * 5000, "nested over 20"),
        (
            "config.yaml",
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "alias|expan",
        ),
        ("config.yaml", "a0: x\n" + "".join(f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in range(40)), "over 32"),
        ("config.yaml", "model: {encoding: '" + "penorm(of=" * 999 + ")" * 999 + "'}", "nested over 20"),
        ("config.yaml", "model: {layers: 1e9}", "at most 10,000"),
        (
            "config.yaml",
            f"sweep: {{seed: {list(range(200))}, train.steps: {list(range(1, 200))}}}",
            "10,000 runs",
        ),
        ("suite.json", "[" * 202 + "]" * 202, "recursion limit"),
        ("train.tsv", "sentence1\tsentence2\tscore\tscore\na\tb\t1\t2", "two columns are named 'score'"),
        (
            "trees.conllu",
            "".join(WORD.format(n + 1, "a", n) for n in range(6000)),
            "line 5001: .* over 5,000",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_what_is_ambiguous_or_beyond_a_limit_is_refused(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(name, tmp_path, content.encode())


def test_a_tangled_tree_is_refused():
    order = np.random.default_rng(0).permutation(120) + 1
    heads = dict(zip(order.tolist(), [0, *order[:-1].tolist()], strict=True))
    with pytest.raises(UserError, match="over 500 lifts"):
        syntax.lift([heads[word] for word in sorted(heads)])
