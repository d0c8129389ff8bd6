"""Files of records with named fields: JSON Lines, Parquet and Arrow."""

import io
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any

from etils import epath

from pe_jax.data import text
from pe_jax.data.readers import split_names
from pe_jax.errors import UserError, optional, require

_ARROW = ".arrow", ".feather"
SUFFIXES = ".jsonl", ".ndjson", ".json", ".parquet", *_ARROW


def has_fields(path: epath.Path) -> bool:
    return text.suffix(path) in SUFFIXES


def read(path: epath.Path, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each record, beside where it is. Columns that are not `wanted` are None, and a table's lists are arrays."""
    one_split = split_names.OneSplit()
    for where, record in _records(path, {*wanted, split_names.FIELD}):
        one_split.check(record, where)
        yield where, record


def _records(path: epath.Path, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    if text.suffix(path) not in (".parquet", *_ARROW):
        yield from text.json_records(path)
        return
    arrow, number = optional("pyarrow", "data"), 0
    try:
        with path.open("rb") as file:
            text.require_fetched(path, file.read(256))
            file.seek(0)
            for names, batch in (_arrow if text.suffix(path) in _ARROW else _parquet)(file, wanted):
                columns = {name: _values(batch[name]) for name in names if name in wanted}
                for row in range(len(batch)):
                    record = dict.fromkeys(names) | {name: values[row] for name, values in columns.items()}
                    yield f"{path}, row {(number := number + 1)}", record
    except (OSError, UnicodeDecodeError, arrow.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def field(record: Any, names: Sequence[str], where: str, key: str) -> str:
    """The first of the names that the record has. `key` is the setting that chooses it."""
    require(isinstance(record, dict), f"{where}: expected an object with a {names[0]!r} field")
    for name in filter(record.__contains__, names):
        return name
    raise UserError(f"{where}: no {names[0]!r} field; set {key} to one of {list(record)}")


def _parquet(file: IO[bytes], wanted: Collection[str]) -> Iterator[tuple[list[str], Any]]:
    table = optional("pyarrow.parquet", "data").ParquetFile(file)
    names = table.schema_arrow.names
    columns = [name for name in names if name in wanted] or names[:1]
    return ((names, batch) for batch in table.iter_batches(batch_size=256, columns=columns))


def _arrow(file: IO[bytes], wanted: Collection[str]) -> Iterator[tuple[list[str], Any]]:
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
