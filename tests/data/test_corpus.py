import bz2
import gzip
import json
import lzma
import random
import struct

import pytest
from etils import epath

from pe_jax.data import text
from pe_jax.data.readers import corpus
from pe_jax.errors import UserError

TEXT = "Café “noir”\n\n  naïve\tend\n"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 200\n".encode()


def read(path, field="text"):
    return ["".join(document) for document in corpus.documents(corpus.files(str(path)), field)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_however_it_was_saved(tmp_path, encoding, newline, pack):
    (tmp_path / "a.txt").write_bytes(pack(TEXT.replace("\n", newline).encode(encoding)))
    assert read(tmp_path / "a.txt") == [TEXT]


def test_utf_8_is_never_taken_for_anything_else_and_an_accent_may_come_late(tmp_path):
    rng, path = random.Random(0), epath.Path(tmp_path / "a")
    for _ in range(200):
        path.write_text(own := "".join(rng.choices("ab \nÃ©Â§±→中😀", k=rng.randint(1, 40))))
        assert text.read(path) == own
    late = "The tide comes in, and the tide goes out.\n" * 30_000 + TEXT
    path.write_bytes(late.encode("cp1252"))
    assert text.read(path) == late


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1254", "Sabahları deniz kıyısında yürüyüş yapmayı ve balıkçıları seyretmeyi çok severdi."),  # noqa: RUF001
        ("cp1250", "Ráno šel k řece, kde už čekali ostatní rybáři se svými čluny a sítěmi."),
        ("cp1250", "Rano poszedł nad rzekę, gdzie czekali już pozostali rybacy z łódkami i sieciami."),
        ("cp1257", "Ryte jis nuėjo prie upės, kur jau laukė kiti žvejai su savo valtimis ir tinklų krūva."),
        ("cp1252", "Über die Brücke gingen früh am Morgen zwölf müde Fischer zu ihren großen Booten."),
        ("cp1251", "Каждая несчастливая семья несчастлива по-своему."),
        ("shift-jis", "吾輩は猫である。名前はまだ無い。"),
    ],
)
@pytest.mark.parametrize("preamble", [0, 9000])
def test_a_code_page_is_read_wherever_its_first_accent_is(tmp_path, encoding, line, preamble):
    content = "So it goes.\n" * preamble + f"{line}\n" * 3
    (tmp_path / "a.txt").write_bytes(content.encode(encoding))
    assert read(tmp_path) == [content]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.txt.gz", "a.conllu"])
def test_a_git_lfs_pointer_is_named_whatever_it_stands_for(tmp_path, name):
    (tmp_path / name).write_bytes(LFS_POINTER)
    with pytest.raises(UserError, match="is a Git LFS pointer"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("plain".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        (LFS_POINTER, "a is a Git LFS pointer"),
        (b"So it goes. " * 500 + "It is a café.\n".encode() + b"\xff", "line 2: the text is UTF-8, but"),
        (TEXT.encode("cp1252") + b"So it goes.\n" * 9000 + "café".encode(), "line 1: the text is UTF-8, but"),
    ],
    ids=["unmarked", "pointer", "damaged", "mixed"],
)
def test_what_would_be_garbled_is_refused(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_zstd_with_a_long_window_or_a_skippable_frame(tmp_path):
    zstd, content = pytest.importorskip("backports.zstd"), TEXT.encode()
    long = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    (tmp_path / "a.txt.zst").write_bytes(long.compress(content) + long.flush())
    (tmp_path / "b.txt.zst").write_bytes(struct.pack("<III", 0x184D2A50, 4, 0) + zstd.compress(content))
    assert read(tmp_path) == [TEXT, TEXT]


def test_json_that_would_fill_memory_is_refused_unparsed(monkeypatch):
    monkeypatch.setattr(text, "jiter", None)
    with pytest.raises(UserError, match="too large: it has over 16,777,216 of"):
        text.parse_json("[" + "{}," * 2**23 + "{}]", "a.json")


def test_a_card_or_a_licence_is_no_document(tmp_path):
    kept = ["licence_to_kill.txt", "notice.py", "readme/a.txt"]
    for name in (
        *kept,
        "README.md",
        "readme.txt",
        "LICENSE",
        "LICENSE-en_ewt.txt",
        "dataset_infos.json",
        "MD5SUMS",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == read(tmp_path / "*") == kept
    assert read(tmp_path / "README.md") == ["README.md"]


def test_long_texts_and_long_lines_lose_nothing(tmp_path):
    long = "é" * 300_001 + "\n" + "line\n" * 50_000 + "tail"
    (tmp_path / "a.txt").write_text(long)
    (tmp_path / "b.jsonl").write_text(json.dumps({"text": long}))
    assert read(tmp_path) == [long, long]


def test_folders_globs_and_stray_files(tmp_path):
    for name in ("b é.TXT", "sub/a[1].txt", "Thumbs.db", ".git/config", "empty.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(" \n" if name == "empty.txt" else name)
    (tmp_path / "c.JSONL.GZ").write_bytes(gzip.compress('{"text": "x\u2028y"}\r\n\r\n{"text": "z"}'.encode()))
    assert read(tmp_path) == ["b é.TXT", "x\u2028y", "z", "sub/a[1].txt"]
    assert read(tmp_path / "**/*.txt") == read(tmp_path / "sub/a[1].txt") == ["sub/a[1].txt"]


def test_zstd_and_parquet(tmp_path):
    zstd, arrow = pytest.importorskip("backports.zstd"), pytest.importorskip("pyarrow")
    frames = [zstd.compress(json.dumps({"body": word}).encode() + b"\n") for word in ("one", "two")]
    (tmp_path / "a.jsonl.zst").write_bytes(b"".join(frames))
    pytest.importorskip("pyarrow.parquet").write_table(
        arrow.table({"body": ["é", "four"]}), tmp_path / "b.parquet"
    )
    assert read(tmp_path, "body") == ["one", "two", "é", "four"]
    with pytest.raises(UserError, match=r"no 'text' field.*body"):
        read(tmp_path / "b.parquet")
    (tmp_path / "a.jsonl.zst").write_bytes(frames[0][:-3])
    with pytest.raises(UserError, match="cannot read"):
        read(tmp_path / "a.jsonl.zst")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', r"a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: no 'text' field.*body"),
        ("a.jsonl", b'{"text": null}', "must be text"),
        ("a.jsonl", b'{"text": "\\ud800"}', r"line 1: not valid JSON \(.*hex escape"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, r"line 1: not valid JSON \(recursion limit"),
        ("a.jsonl", b"[" * 100_000, r"a.jsonl: not valid JSON \(recursion limit"),  # saved as one array
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a.png is not text"),
        ("a.gz", gzip.compress(b"text" * 100)[:-9], "cannot read .*a.gz"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_damage_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "encoding"), [("1342-0", "utf-8-sig"), ("3300-8", "latin-1"), ("345", "utf-8")]
)
def test_real_books(data_dir, name, encoding):
    path = data_dir / "books" / f"{name}.txt.gz"
    assert text.read(epath.Path(path)) == gzip.decompress(path.read_bytes()).decode(encoding).replace(
        "\r\n", "\n"
    )


def test_the_default_corpus_is_the_standard_library():
    files = corpus.files(None)
    assert {"argparse.py", "typing.py"} <= {file.name for file in files}
    assert 8e6 < sum(file.stat().length for file in files) < 16e6
