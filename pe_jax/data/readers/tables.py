"""Tables with a header, as spreadsheets and people save them."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from pe_jax.data import text
from pe_jax.errors import UserError, require

_PREAMBLE = 10  # the most lines that may come before the header
_SEPARATORS = "\t;,"  # a name in a header may hold a later one
_SNIFFED = 1000  # characters
_ESCAPED = re.compile(r'"[^"]*(?:""[^"]*)+"')


def header(path: epath.Path, *wanted: str) -> tuple[int, str] | None:
    """The line and the separator of the header, which is the first line with one of the `wanted` columns."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    for number, line in itertools.islice(text.lines(path), _PREAMBLE):
        with contextlib.suppress(csv.Error):  # as a title has no separator
            separator = sniffer.sniff(line[:_SNIFFED], _SEPARATORS).delimiter
            if set(wanted) & set(map(name_of, line.split(separator))):
                return number, separator
    return None


def rows(path: epath.Path, *wanted: str, columns: Sequence[str] = ()) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row that is not blank, beside where it is. Columns are named in lower case, with _ for a space.

    A file with no header must have `columns`, between tabs. Between tabs, a quotation mark is only text,
    unless the header is quoted too, or the field is quoted with doubled marks inside, as a spreadsheet writes it.
    """
    heading = header(path, *wanted)
    require(heading or columns, f"{path} has no header with a column {' or '.join(wanted)}")
    before, separator = (heading[0] - 1, heading[1]) if heading else (0, "\t")
    blocks = text.blocks(path, longest=text.LONGEST_ROW)
    lines = itertools.islice((line for block in blocks for line in io.StringIO(block)), before, None)
    first = next(lines, "")
    is_quoted = separator != "\t" or (heading and first.startswith('"'))
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    from_header = itertools.chain([first], lines)
    reader = csv.reader(from_header, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    done = 0  # the lines of the rows that have ended
    try:
        names = list(map(name_of, next(reader))) if heading else columns
        for name in wanted:
            require(names.count(name) < 2, f"{path}, line {before + 1}: two columns are named {name!r}")
        done = reader.line_num
        for fields in reader:
            done = reader.line_num
            if any(map(str.strip, fields)):
                where = f"{path}, line {before + done}"
                require(len(fields) == len(names), f"{where}: {len(fields)} fields, for {len(names)} columns")
                values = fields if is_quoted else map(_unescaped, fields)
                yield where, dict(zip(names, map(str.strip, values), strict=True))
    except csv.Error as error:
        where = f"{path}, line {before + done + 1}"
        raise UserError(f"{where}: {error}. Is a quotation mark left open?") from None


def _unescaped(field: str) -> str:
    return field[1:-1].replace('""', '"') if _ESCAPED.fullmatch(field) else field


def name_of(heading: str) -> str:
    return re.sub(r"[\s_]+", "_", heading.strip().strip('"').lower())
