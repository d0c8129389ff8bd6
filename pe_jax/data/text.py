"""The one way to open a user's text file: compressed or not, and however an editor saved it."""

import contextlib
import functools
import io
import itertools
import logging
import re
from collections.abc import Iterator
from typing import IO, Any

import chardet
import jiter
import xopen
from etils import epath

from pe_jax import storage
from pe_jax.data import rules
from pe_jax.errors import UserError, require

log = logging.getLogger(__name__)

COMPRESSIONS = ".gz", ".zst", ".zstd", ".xz", ".bz2"

_BLOCK = 1 << 16  # characters; a block then runs on to the end of its line
_LONGEST_LINE = 1 << 28  # in running text, FASTA and JSON
LONGEST_ROW = 1 << 24  # in a file whose lines are cut into fields or words
_LARGEST = 1 << 28  # characters, in a file that is read whole
_MOST_MARKS = 1 << 24  # commas, colons and opening brackets in one JSON value, which bound its memory
_SAMPLE = 1 << 13  # bytes, of lines that are not ASCII, by which an encoding is known
_COMMONEST = "windows-1252"  # of the code pages. chardet names none for a few accents among names or symbols
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LINE_PARTS = re.compile(rb"[^\n]{1,512}\n?")
_UNDECODED = re.compile("[\udc80-\udcff]")


def stem(path: epath.Path) -> str:
    """The file's name without the suffixes of its format and its compression."""
    return _uncompressed(path).stem


def suffix(path: epath.Path) -> str:
    """What says the file's format, in lower case."""
    return _uncompressed(path).suffix.lower()


def read(path: epath.Path, most: int = _LARGEST) -> str:
    """The whole text, of up to `most` characters. See `blocks`."""
    parts, size = [], 0
    for block in blocks(path, longest=most):
        require((size := size + len(block)) <= most, f"{path} is too large: it has over {most:,} characters")
        parts.append(block)
    return "".join(parts)


def read_json(path: epath.Path) -> Any:
    """A file that is one JSON value. See `blocks`."""
    return parse_json(read(path), str(path))


def parse_json(content: str, where: str) -> Any:
    """The value of JSON text. A message about a fault starts with `where`."""
    is_small = len(content) <= _MOST_MARKS or sum(map(content.count, ",:[{")) <= _MOST_MARKS
    require(
        is_small, f"{where} is too large: it has over {_MOST_MARKS:,} of , : [ and {{. Save it as JSON Lines"
    )
    try:
        # It also bounds the nesting, and refuses half a surrogate pair.
        return jiter.from_json(content.encode())
    except ValueError as error:
        fault, _, place = str(error).rpartition(" at line ")
        line = f", line {place.partition(' ')[0]}" if "\n" in content else ""
        raise UserError(f"{where}{line}: not valid JSON ({fault})") from None


def json_records(path: epath.Path) -> Iterator[tuple[str, Any]]:
    """The value of each line, or each member if the file was saved as one array, beside where it is."""
    if next((found[0] for block in blocks(path) if (found := re.search(r"\S", block))), "") == "[":
        return ((f"{path}, record {number}", each) for number, each in enumerate(read_json(path), 1))
    name, numbered = str(path), lines(path, _LONGEST_LINE)
    return ((where := f"{name}, line {number}", parse_json(line, where)) for number, line in numbered)


def is_json_lines(path: epath.Path) -> bool:
    """Whether a file starts as plain JSON Lines in UTF-8 does, so that it can be read from any line."""
    return re.match(rb'(\xef\xbb\xbf)?\s*{\s*"', storage.read(path, 0, 256)) is not None


def json_records_between(path: epath.Path, start: int, stop: int) -> Iterator[tuple[str, Any]]:
    """As `json_records`, for the lines that start between two bytes of a file that `is_json_lines`.

    It reads only UTF-8, and its messages name no line.
    """
    name = str(path)
    with opened(path, sniff=False) as file:
        file.seek(max(start - 1, 0))
        place = start and start - 1 + len(file.readline(_LONGEST_LINE))
        while place < stop and (content := file.read(min(stop - place, 4 * _BLOCK))):
            if not content.endswith(b"\n"):
                content += file.readline(_LONGEST_LINE)
            require(len(content) < _LONGEST_LINE, f"{path} has a line of over {_LONGEST_LINE:,} bytes")
            block = content.decode("utf-8" if place else "utf-8-sig").replace("\r", "\n")
            place += len(content)
            yield from ((name, parse_json(line, name)) for line in block.split("\n") if line.strip())


def lines(path: epath.Path, longest: int = LONGEST_ROW) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, without its line end, beside its number. See `blocks`."""
    numbered = enumerate(_split(blocks(path, longest=longest)), 1)
    return ((number, line) for number, line in numbered if line.strip())


def aligned_lines(path: epath.Path) -> Iterator[str]:
    """Every line, blank or not, as `wc -l` counts them: in a file with any LF, a stray CR is a space."""
    has_lf = "\n" in next(blocks(path, "\n"), "")
    raw_lines = _split(blocks(path, "\n" if has_lf else None, LONGEST_ROW))
    return (line.replace("\r", " ").strip() for line in raw_lines)


def _uncompressed(path: epath.Path) -> epath.Path:
    return epath.Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name)


def _split(parts: Iterator[str]) -> Iterator[str]:
    return (line for block in parts for line in block.removesuffix("\n").split("\n"))


def blocks(path: epath.Path, newline: str | None = None, longest: int = _LONGEST_LINE) -> Iterator[str]:
    """The text in runs of whole lines, in bounded memory.

    It may be compressed. It is UTF-8, or else in the encoding that chardet finds. A byte-order mark is dropped,
    and CRLF and CR become LF unless `newline` is given.
    """
    done, line = 0, 1
    for block in _blocks(path, "utf-8-sig", "surrogateescape", newline, longest):
        if fault := not block.isascii() and _UNDECODED.search(block):
            encoding = _encoding(path, line + block.count("\n", 0, fault.start()))
            rest = _blocks(path, encoding, "strict", newline, longest)
            yield from (_checked(each, path) for each in itertools.islice(rest, done, None))
            return
        yield _checked(block, path)
        done, line = done + 1, line + block.count("\n")


def _checked(block: str, path: epath.Path) -> str:
    require(
        "\0" not in block, f"{path} is not text, or is UTF-16 with no byte-order mark: it holds NUL bytes"
    )
    return block


def _blocks(path: epath.Path, encoding: str, errors: str, newline: str | None, longest: int) -> Iterator[str]:
    with opened(path) as file, io.TextIOWrapper(file, encoding, errors, newline) as stream:
        while block := stream.read(_BLOCK) + stream.readline(longest):
            is_whole = len(block) < _BLOCK + longest
            require(is_whole, f"{path} has a line of over {longest:,} characters")
            yield block


def _encoding(path: epath.Path, line: int) -> str:
    """Of a file whose `line` is not UTF-8. It is judged by its accented lines, wherever in the file they are."""
    sample = b""
    with opened(path) as file:
        for block in iter(lambda: file.read(_BLOCK), b""):
            if block.isascii():
                continue
            require(
                b"\0" in block or not _is_mostly_utf_8(block),
                f"{path}, line {line}: the text is UTF-8, but for some bytes that are damaged or in another encoding",
            )
            if len(sample) < _SAMPLE:
                sample += b"".join(part for part in _LINE_PARTS.findall(block) if not part.isascii())
    encoding = _detected(sample[:_SAMPLE], str(path))
    is_wide = encoding.upper().startswith(("UTF-16", "UTF-32"))
    return encoding if is_wide or rules.version() == rules.LATEST else _COMMONEST


@functools.lru_cache(maxsize=1 << 12)  # since a corpus is read several times
def _detected(sample: bytes, name: str) -> str:
    encoding = chardet.detect(sample)["encoding"] or _COMMONEST
    log.info("Reading %s as %s.", name, encoding)
    return encoding


def _is_mostly_utf_8(block: bytes) -> bool:
    valid, plain = len(block.decode("utf-8", "ignore").encode()), len(block.decode("ascii", "ignore"))
    return valid - plain > len(block) - valid


def require_fetched(path: epath.Path, head: bytes) -> None:
    """Raises if a file that starts with these bytes only stands for one that Git LFS has not fetched."""
    require(
        not head.startswith(_LFS_POINTER),
        f"{path} is a Git LFS pointer, and not the data: run `git lfs pull` in its repository",
    )


@contextlib.contextmanager
def opened(path: epath.Path, *, sniff: bool = True) -> Iterator[IO[bytes]]:
    """The bytes, decompressed. Without `sniff` only the name says that they are compressed, and not the content."""
    try:
        with path.open("rb") as file:
            require_fetched(path, file.read(len(_LFS_POINTER)))
            file.seek(0)
            is_plain = not sniff and path.suffix.lower() not in COMPRESSIONS
            with file if is_plain else xopen.xopen(file, "rb", threads=0) as plain:
                yield plain
    except UserError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise UserError(f"cannot read {path}: {str(error) or type(error).__name__}") from None
