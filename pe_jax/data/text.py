"""The one way to open a user's text file: compressed or not, and however an editor saved it."""

import codecs
import contextlib
import gzip
import io
import json
import logging
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from pe_jax.errors import UserError, optional, require

log = logging.getLogger(__name__)

_BLOCK = 1 << 16  # characters; a block then runs on to the end of its line
_LONGEST_LINE = 1 << 28
_LARGEST = 1 << 28  # characters, in a file that is read whole
_DEEPEST = 100  # lists and objects within one another
_UNDECODED = re.compile("[\udc80-\udcff]")

# Windows-1252, which is Latin-1 but for some punctuation in place of control codes that no text uses.
_WINDOWS = {code: bytes([code]).decode("cp1252", "ignore") or chr(code) for code in range(0x80, 0xA0)}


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
    try:
        found = json.loads(content)
        if content.count("[") + content.count("{") > _DEEPEST and _is_too_deep(found):
            raise RecursionError
        return found
    except RecursionError:
        raise UserError(f"{where}: the JSON is nested over {_DEEPEST} deep") from None
    except ValueError as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) and "\n" in content else ""
        raise UserError(f"{where}{line}: not valid JSON ({getattr(error, 'msg', error)})") from None


def json_records(path: epath.Path) -> Iterator[tuple[str, Any]]:
    """The value of each line, or each member if the file was saved as one array, beside where it is."""
    if next(lines(path), (0, ""))[1].lstrip().startswith("["):
        return ((f"{path}, record {number}", each) for number, each in enumerate(read_json(path), 1))
    return ((where := f"{path}, line {number}", parse_json(line, where)) for number, line in lines(path))


def lines(path: epath.Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, without its line end, beside its number. See `blocks`."""
    return ((number, line) for number, line in enumerate(_split(blocks(path)), 1) if line.strip())


def aligned_lines(path: epath.Path) -> Iterator[str]:
    """Every line, blank or not, as `wc -l` counts them: in a file with any LF, a stray CR is a space."""
    has_lf = "\n" in next(blocks(path, "\n"), "")
    return (line.replace("\r", " ").strip() for line in _split(blocks(path, "\n" if has_lf else None)))


def _uncompressed(path: epath.Path) -> epath.Path:
    return epath.Path(re.sub(r"(?i)\.(gz|zst|zstd)$", "", path.name))


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        members = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, list | dict)
        )
        level = [member for own in members for member in own if isinstance(member, list | dict)]
    return bool(level)


def _split(parts: Iterator[str]) -> Iterator[str]:
    return (line for block in parts for line in block.removesuffix("\n").split("\n"))


def blocks(path: epath.Path, newline: str | None = None, longest: int = _LONGEST_LINE) -> Iterator[str]:
    """The text in runs of whole lines, in bounded memory.

    Gzip and zstd are known by their content. UTF-16 is decoded, a byte-order mark is dropped, CRLF and CR
    become LF unless `newline` is given, and a line that is not valid UTF-8 is read as Latin-1, with a warning.
    """
    try:
        with contextlib.ExitStack() as stack:
            raw = _decompressed(path, stack)
            encoding = _encoding(raw.peek(4096))
            errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
            stream = stack.enter_context(io.TextIOWrapper(raw, encoding, errors, newline))
            before, is_first = 0, True
            while block := stream.read(_BLOCK) + (rest := stream.readline(longest)):
                require(len(rest) < longest, f"{path} has a line of over {longest:,} characters")
                require("\0" not in block, f"{path} is not text: it holds NUL bytes")
                if fault := _undecoded(block):
                    if is_first:
                        number = before + 1 + block.count("\n", 0, fault.start())
                        log.warning(
                            "%s, line %d, is not UTF-8. Such lines are read as Latin-1.", path, number
                        )
                    numbered, is_first = enumerate(block.split("\n"), before + 1), False
                    block = "\n".join(_repaired(line, path, number) for number, line in numbered)
                before += block.count("\n")
                yield block
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _decompressed(path: epath.Path, stack: contextlib.ExitStack) -> io.BufferedReader:
    file: Any = stack.enter_context(path.open("rb"))
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        file = stack.enter_context(gzip.GzipFile(fileobj=file))
    elif magic == b"\x28\xb5\x2f\xfd":
        file = stack.enter_context(_unzstd(file))
    return io.BufferedReader(file)


@contextlib.contextmanager
def _unzstd(file: IO[bytes]) -> Iterator[IO[bytes]]:
    zstd = optional("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "data")
    try:
        with zstd.ZstdFile(file) as stream:
            yield stream
    except zstd.ZstdError as error:
        raise OSError(error) from None


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows as zeros in every second byte.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 100:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def _undecoded(text: str) -> re.Match | None:
    return None if text.isascii() else _UNDECODED.search(text)


def _repaired(line: str, path: epath.Path, number: int) -> str:
    if not _undecoded(line):
        return line
    foreign = sum(not each.isascii() for each in line)
    require(
        2 * len(_UNDECODED.findall(line)) >= foreign,
        f"{path}, line {number}: the text is UTF-8, but for some damaged bytes",
    )
    return line.encode("utf-8", "surrogateescape").decode("latin-1").translate(_WINDOWS)
