import jax
import numpy as np
import pytest
from scipy import stats

from pe_jax.data.readers import labelled
from pe_jax.errors import UserError
from pe_jax.evaluation.measures.classification import METRICS
from pe_jax.models.config import ModelConfig
from tests import toys

# The header and a row of each published layout that the real files do not cover.
PUBLISHED = {
    "mrpc": ("\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", '1\t7\t8\t"A\tB', 1),
    "qqp": ("id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate", '3\t7\t8\t"A\tB\t0', 0),
    "qnli": ("index\tquestion\tsentence\tlabel", '0\t"A\tB\tnot_entailment', 1),
    "wnli": ("index\tsentence1\tsentence2\tlabel", '0\t"A\tB\t1', 1),
    "mnli": (
        "index\tpromptID\tpairID\tgenre\tsentence1_binary_parse\tsentence2_binary_parse\tsentence1_parse\t"
        "sentence2_parse\tsentence1\tsentence2\tlabel1\tgold_label",
        '0\t1\t1n\tfiction\t(\t(\t(\t(\t"A\tB\tneutral\tcontradiction',
        2,
    ),
}


def folder(path, header, *rows, names=("train.tsv", "dev.tsv"), dev=()):
    for name in names:
        (path / name).write_text("\n".join([header, *(rows if name.startswith("train") else dev or rows)]))
    return f"data.path={path}", "data.tokenizer=bytes"


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_layouts(tmp_path, name):
    header, row, label = PUBLISHED[name]
    folder(
        tmp_path,
        header,
        row,
        names=["train.tsv", "dev_matched.tsv", "dev_mismatched.tsv", "test.tsv", "dev_ids.tsv"],
    )
    files = labelled.files(str(tmp_path))
    assert files.keys() == {"train", "dev_matched", "dev_mismatched"}
    assert list(labelled.read(files["train"], labelled.GLUE[name])) == [(('"A', "B"), label)]


@pytest.mark.parametrize(
    ("name", "sizes"),
    {"CoLA": (8551, 1043), "SST-2": (67_349, 872), "RTE": (2490, 277), "STS-B": (2999, 1000)}.items(),
)
def test_real_files(data_dir, name, sizes):
    files = labelled.files(str(data_dir / "glue" / name))
    assert (
        tuple(
            len(list(labelled.read(files[split], labelled.GLUE[name.lower()]))) for split in ("train", "dev")
        )
        == sizes
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["a\tb\tentailmnt"], r"label in .*line 2: 'entailmnt'; did you mean 'entailment'"),
        (["a\tb\tentailment", "a\tentailment"], "line 3: 2 fields, for 3 columns"),
        ([], "has no rows"),
    ],
)
def test_a_damaged_file_is_named_with_its_line(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        _ = toys.task(
            "task=glue", "task.subset=RTE", *folder(tmp_path, "sentence1\tsentence2\tlabel", *rows)
        ).dataset


def test_quotes_between_tabs_count_when_the_header_has_them(tmp_path):
    folder(tmp_path, '"sentence"\t"label"', '"a ""b"""\t"1"')
    assert list(labelled.read(labelled.files(str(tmp_path))["dev"], labelled.GLUE["sst-2"])) == [
        (('a "b"',), 1)
    ]


def test_the_longer_text_is_cut_first_and_the_cuts_are_counted(tmp_path):
    rows = ["abcdefghijkl,x,1.5", "skipped,for validation,0", "abcdefghijkl,mnopqrstuvwx,2", "a,b,3"]
    data = folder(tmp_path, "First Text,second,score", *rows, names=["train.csv", "dev.csv"], dev=["c,d,1"])
    task = toys.task(
        "task=classify", "task.texts=[First Text,second]", "task.label=score", "train.length=11", *data
    )
    examples = [task.example("train", n) for n in range(task.size("train"))]
    texts = [
        bytes(np.where(e["is_separator"], ord("|"), e["tokens"])[e["segment_ids"] > 0].tolist())
        for e in examples
    ]
    assert texts == [b"|abcdefg|x|", b"|abcd|mnop|", b"|a|b|"]
    assert ([e["labels"] for e in examples], task.too_long("train"), task.size("dev")) == ([1.5, 2, 3], 2, 1)


@pytest.mark.parametrize("causal", [True, False])
def test_the_head_reads_the_whole_text_and_no_padding(tmp_path, causal):
    task = toys.task(
        "task=glue",
        "train.length=8",
        *folder(tmp_path, "sentence\tlabel", "ab\t0", "-\t0", "ac\t1", "ab\t1", dev=["d\t0"]),
    )
    model = task.model(
        ModelConfig(encoding="rope", causal=causal, layers=1, width=16, init_scale=0.5), jax.random.key(0)
    )
    model.head.kernel[...] += np.arange(16)[:, None]
    batch = jax.tree.map(lambda *rows: np.stack(rows), *(task.example("train", n) for n in range(3)))
    batch["tokens"][2, 4:] = 99
    first, other, padded = jax.jit(
        lambda model: model(batch["tokens"], batch["is_separator"], batch["segment_ids"])
    )(model)
    np.testing.assert_allclose(padded, first, atol=1e-5)
    assert np.abs(other - first).max() > 1e-3


def test_metrics():
    truth, guess = np.repeat([[1, 1], [0, 1], [1, 0], [0, 0]], [6, 2, 1, 3], axis=0).T
    assert METRICS["matthews"](truth, guess) == pytest.approx((6 * 3 - 2 * 1) / (8 * 7 * 5 * 4) ** 0.5)
    assert (METRICS["f1"](truth, guess), METRICS["accuracy"](truth, guess)) == pytest.approx(
        (12 / 15, 9 / 12)
    )
    x, y = np.random.default_rng(0).integers(9, size=(2, 30))
    assert (METRICS["pearson"](x, y), METRICS["spearman"](x, y)) == pytest.approx(
        (stats.pearsonr(x, y)[0], stats.spearmanr(x, y)[0])
    )
    assert METRICS["matthews"](truth, 0 * guess) == METRICS["pearson"](x, 0 * y) == 0
