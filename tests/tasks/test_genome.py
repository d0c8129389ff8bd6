import gzip
import itertools
import random
import re
import tracemalloc

import pytest

from pe_jax.data import text
from pe_jax.data.prepared import splits
from pe_jax.data.readers import fasta
from pe_jax.errors import UserError
from tests import toys


def documents(task, split):
    own, decode = task.dataset.splits[split], task.dataset.tokenizer.decode
    return [decode(own.tokens[start:stop]) for start, stop in itertools.pairwise(own.offsets)]


def genome(path, *settings):
    return toys.task("task=genome", f"data.path={path}", *settings)


@pytest.mark.parametrize("seed", range(6))
def test_any_layout_gives_the_runs_of_known_bases(tmp_path, monkeypatch, seed):
    rng, keep = random.Random(seed), seed % 2 == 0
    monkeypatch.setattr(text, "_BLOCK", rng.randint(1, 90))
    monkeypatch.setattr(fasta, "_AT_ONCE", rng.randint(1, 40))
    sequences = {
        name: "".join(
            "".join(rng.choices(rng.choice(["ACGT", "ACGT", "acgt", "N", "nR"]), k=rng.randint(1, 30)))
            for _ in range(20)
        )
        for name in ("one", "two", "three")
    }
    lines = [
        line
        for name, bases in sequences.items()
        for line in (f">{name} a note", ";a comment", *re.findall(f".{{1,{rng.randint(1, 70)}}}", bases), "")
    ]
    (path := tmp_path / "a.fa").write_bytes(gzip.compress("\r\n".join(lines).encode()))
    task = genome(
        path, "task.validation=two", "task.test=three", f"task.soft_masked={'keep' if keep else 'skip'}"
    )
    for split, bases in zip(splits.NAMES, sequences.values(), strict=True):
        runs = re.findall("[ACGT]+", bases.upper() if keep else bases)
        assert documents(task, split) == runs
        assert len(task.dataset.splits[split].tokens) == sum(1 + sum(divmod(len(run), 6)) for run in runs)


def test_held_out_regions_keep_their_distance(tmp_path):
    bases = "".join(random.Random(0).choices("ACGT", k=650))
    (path := tmp_path / "a.fasta").write_text(f">chr1\n{bases}")
    task = genome(path, "task.region=100", "task.gap=20", "data.hold_out_every=4")
    assert documents(task, "train") == [bases[:100], bases[300:500]]
    assert documents(task, "validation") == [bases[120:180], bases[520:580]]
    assert documents(task, "test") == [bases[220:280], bases[620:]]
    assert task.dataset.tokenizer.decode(task.held_out(str(path), task.dataset.tokenizer).tokens) == bases


def test_no_other_version_of_a_held_out_chromosome_is_trained_on(tmp_path):
    (path := tmp_path / "a.fa").write_text(
        ">chr2\nA\n>chr21\nC\n>chr21_x_alt\nCC\n>chr21_y_random\nG\n>chr2_z_fix\nT"
    )
    task = genome(path, "task.validation=chr21", "task.test=[]")
    assert (documents(task, "train"), documents(task, "validation")) == (["A"], ["C", "G"])


@pytest.mark.parametrize("settings", [("task.region=5000", "task.gap=100"), ("task.validation=one",)])
def test_a_haplotype_is_known_by_its_bases_on_either_strand(tmp_path, settings):
    rng = random.Random(0)
    one, two = ("".join(rng.choices("ACGT", k=20_000)) for _ in range(2))
    other = "".join(rng.choice("ACGT") if rng.random() < 0.01 else base for base in one[3001:11_000])
    turned = one[4000:9000][::-1].translate(str.maketrans("ACGT", "tgca"))
    (tmp_path / "a.fa").write_text(clean := f">one\n{one}\n>two\n{two}\n")
    (tmp_path / "b.fa").write_text(f">KI1.1\n{other}\n{clean}>KI2.1\n{turned}\n>chr6_cox_hap2\nACGT")
    assert (
        genome(tmp_path / "a.fa", *settings).dataset.hash == genome(tmp_path / "b.fa", *settings).dataset.hash
    )
    with pytest.raises(UserError, match=r"KI1\.1 cannot be held out: it repeats"):
        _ = genome(tmp_path / "b.fa", "task.validation=KI1.1").dataset


def test_text_is_encoded_as_training_reads_it(tmp_path):
    rng = random.Random(0)
    lines = ["".join(rng.choices("ACGTacgtN", [9] * 8 + [2], k=rng.randint(1, 70))) for _ in range(40)]
    (path := tmp_path / "a.fa").write_text(">a\n" + "\n".join([*lines[:20], ">b c", *lines[20:]]))
    tokenizer = fasta.tokenizer()
    trained = genome(path).held_out(str(path), tokenizer).tokens.tolist()
    assert tokenizer.opened(tokenizer.encode(path.read_text())).tolist() == trained
    with pytest.raises(UserError, match="'E' is not a letter of DNA"):
        tokenizer.encode("ACE")


def test_real_sequences(data_dir):
    task = genome(data_dir / "genome", "task.validation=chr2", "task.test=22:20000001-21000000")
    with gzip.open(data_dir / "genome/hg38_chr2_1-2333275.fa.gz", "rt") as file:
        assert documents(task, "validation") == re.findall(
            "[ACGT]+", "".join(file.read().split()[1:]).upper()
        )
    assert sum(map(len, pieces := documents(task, "test"))) == 900_000
    assert (len(pieces), list(map(len, documents(task, "train")))) == (2, [2_000_001] * 2)


def test_memory_does_not_grow_with_a_sequence(tmp_path):
    (path := tmp_path / "a.fa").write_text(">chr1\n" + ("ACGTTGCAAC" * 6 + "\n") * 200_000)
    task = genome(path)
    tracemalloc.start()
    _ = task.dataset
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (">a\nACGT\n\nACET\n", "line 4: 'E' is not a letter of DNA"),
        ("\n@read\nACGT\n", "line 2: expected a header"),
        (">a\nAC\n>a x\nGT", "line 3: the name a is taken"),
        (">a\n>b\nAC", "line 1: the sequence a is empty"),
        (">a\nAC\n>b\n", "line 3: the sequence b is empty"),
        (">\nAC", "line 1: the header has no name"),
        ("\n", "holds no sequence"),
        (">a\nACGT", "leaves nothing for the validation split"),
    ],
)
def test_a_damaged_file_is_named_with_its_line(tmp_path, content, message):
    (path := tmp_path / "a.fa").write_text(content)
    with pytest.raises(UserError, match=rf"a\.fa.*{message}"):
        _ = genome(path).dataset


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["task.validation=chr22"], "unknown sequence 'chr22'; did you mean 'chr2'"),
        (["task.validation=chr2", "task.gap=5"], "task.gap cannot apply when"),
        (["task.validation=chr2", "data.hold_out_every=5"], "data.hold_out_every cannot apply"),
        (["task.test=chr2"], "task.validation must too"),
        (["task.region=100"], "half of task.region"),
    ],
)
def test_bad_splits(tmp_path, settings, message):
    (path := tmp_path / "a.fa").write_text(">chr1\nACGT\n>chr2\nACGT")
    with pytest.raises(UserError, match=message):
        _ = genome(path, *settings).dataset
