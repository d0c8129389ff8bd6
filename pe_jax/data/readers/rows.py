"""Files of records with named fields: JSON Lines, Parquet and Arrow."""

import io
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any

from etils import epath

from pe_jax.data import text
from pe_jax.data.readers import split_names
from pe_jax.data.readers.spans import Span
from pe_jax.errors import UserError, optional, require

_ARROW = ".arrow", ".feather"
SUFFIXES = ".jsonl", ".ndjson", ".json", ".parquet", *_ARROW


def has_fields(path: epath.Path) -> bool:
    return text.suffix(path) in SUFFIXES


def has_spans(path: epath.Path) -> bool:
    return text.suffix(path) == ".parquet" or (text.suffix(path) not in _ARROW and text.is_json_lines(path))


def read(
    path: epath.Path,
    wanted: Collection[str],
    span: Span | None = None,
    one_split: split_names.OneSplit | None = None,
) -> Iterator[tuple[str, Any]]:
    """Each record, beside where it is. Columns that are not `wanted` are None, and a table's lists are arrays.

    A file that `has_spans` can be read a `span` at a time. `one_split` is shown each record.
    """
    one_split = one_split or split_names.OneSplit()
    for where, record in _records(path, {*wanted, split_names.FIELD}, span):
        one_split.check(record, where)
        yield where, record


def _records(path: epath.Path, wanted: Collection[str], span: Span | None) -> Iterator[tuple[str, Any]]:
    if text.suffix(path) not in (".parquet", *_ARROW):
        yield from text.json_records_between(path, span.start, span.stop) if span else text.json_records(path)
        return
    arrow, file_name, number = optional("pyarrow", "data"), str(path), 0
    try:
        with path.open("rb") as file:
            text.require_fetched(path, file.read(256))
            file.seek(0)
            for names, batch in _arrow(file) if text.suffix(path) in _ARROW else _parquet(file, wanted, span):
                columns = {name: _values(batch[name]) for name in names if name in wanted}
                for row in range(len(batch)):
                    record = dict.fromkeys(names) | {name: values[row] for name, values in columns.items()}
                    yield f"{file_name}, row {(number := number + 1)}", record
    except (OSError, UnicodeDecodeError, arrow.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def field(record: Any, names: Sequence[str], where: str, key: str) -> str:
    """The first of the names that the record has. `key` is the setting that chooses it."""
    require(isinstance(record, dict), f"{where}: expected an object with a {names[0]!r} field")
    for name in filter(record.__contains__, names):
        return name
    raise UserError(f"{where}: no {names[0]!r} field; set {key} to one of {list(record)}")


def _parquet(file: IO[bytes], wanted: Collection[str], span: Span | None) -> Iterator[tuple[list[str], Any]]:
    """A span has its share of the row groups."""
    table = optional("pyarrow.parquet", "data").ParquetFile(file)
    names = table.schema_arrow.names
    columns = [name for name in names if name in wanted] or names[:1]
    start, stop, size = span or Span(0, 1, 1)
    groups = range(table.num_row_groups * start // size, table.num_row_groups * stop // size)
    batches = (table.iter_batches(256, [group], columns, use_threads=False) for group in groups)
    return ((names, batch) for of_group in batches for batch in of_group)


def _arrow(file: IO[bytes]) -> Iterator[tuple[list[str], Any]]:
    """Arrow has two formats: a file, and the stream that Hugging Face's `datasets` saves."""
    ipc, is_file = optional("pyarrow.ipc", "data"), file.read(6) == b"ARROW1"
    file.seek(0, io.SEEK_SET)
    reader = (ipc.open_file if is_file else ipc.open_stream)(file)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch.validate(full=True)
        yield reader.schema.names, batch


def _values(column: Any) -> Sequence[Any]:
    is_lists = hasattr(column.type, "value_field")
    return column.to_numpy(zero_copy_only=False) if is_lists else column.to_pylist()
