"""Where a file has its token ids: bare, after llm.c's or NumPy's header, or as Megatron's index says."""

import codecs
import functools
import io
import re
import struct
from typing import NamedTuple

import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data import rules, text
from pe_jax.errors import UserError, require

SUFFIXES = ".bin", ".npy"
INDEX = ".idx"

_HEAD = 1 << 16  # bytes by which a file is judged
_LLM_C_HEADER = 1024  # bytes: a magic number, a version and the count of ids, as int32
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by that magic number
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # the magic, version, dtype, and counts of sequences and of edges
_MEGATRON_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_NOT_IDS = {
    rb"PK\x03\x04": "a zip archive, as torch.save and np.savez write",
    rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80\x02(\x8a\x0a|[]}]q\0|cnumpy|ctorch)|\x80\x03([]}]q\0|cnumpy)": "a pickle",
    rb'.{4}\0{4}\{"': "a safetensors file",
    rb"GGUF": "a GGUF model",
    rb"\x89HDF": "an HDF5 file",
    rb"PAR1|ARROW1": "a Parquet or Arrow file: give it that extension",
    rb"LITPKDS": "a chunk of Lit-GPT's packed format",
    rb"\x1f\x8b\x08[\0\x08]|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh.1AY": "compressed: add .gz, .zst, .xz or .bz2 to its name",
}
_CONTROLS = re.compile(rb"[\0-\x08\x0e-\x1f]")
_SHORTEST_TEXT = 32  # bytes; fewer ids may read as text by chance


class Layout(NamedTuple):
    dtype: str
    header: int = 0  # bytes before the ids
    stated: int | None = None  # how many ids there are, if the header or the index says
    ends: np.ndarray | None = None  # how many ids precede the end of each document, if they say that too


def index_of(path: epath.Path) -> epath.Path | None:
    """The Megatron index beside a `.bin` file, if there is one."""
    index = path.parent / (text.stem(path) + INDEX)
    may_have_index = text.suffix(path) == ".bin" and rules.version() == rules.LATEST
    return index if may_have_index and index.exists() else None


def of(path: epath.Path, vocab_size: int) -> Layout:
    """The layout of a file of ids. It raises if the file is something else."""
    with text.opened(path, sniff=False) as file:
        head = file.read(_HEAD)
    if index := index_of(path):
        return _of_megatron(index, storage.stamp(index))
    magic, _, count = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
    if magic in _LLM_C_DTYPES:
        return Layout(_LLM_C_DTYPES[magic], _LLM_C_HEADER, count)
    if rules.version() == rules.LATEST:
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            return _of_numpy(path, head)
        _refuse_other_formats(path, head)
    return Layout(_bare_dtype(head, vocab_size))


def _bare_dtype(head: bytes, vocab_size: int) -> str:
    """The ids are as wide as their first ones allow: 16-bit ids, read in pairs, are too large."""
    for dtype in ("<u8", "<u4"):
        is_whole = len(head) % np.dtype(dtype).itemsize == 0
        if is_whole and np.frombuffer(head, dtype).max(initial=0) < max(vocab_size, 2**16):
            return dtype
    if vocab_size <= 2**16:
        return "<u2"
    # No vocabulary needs over 24 bits, so larger ids are pairs of 16-bit ones.
    return "<u4" if np.frombuffer(head[: len(head) // 4 * 4], "<u4").max(initial=0) < 2**24 else "<u2"


def _refuse_other_formats(path: epath.Path, head: bytes) -> None:
    for magic, name in _NOT_IDS.items():
        require(not re.match(magic, head, re.DOTALL), f"{path} is not token ids: it is {name}")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return
    is_text = len(head) >= _SHORTEST_TEXT and not _CONTROLS.search(head)
    require(not is_text, f"{path} is not token ids: it is text. Give it another extension, such as .txt")


def _of_numpy(path: epath.Path, head: bytes) -> Layout:
    """Each row of a matrix ends a document."""
    stream = io.BytesIO(head)
    try:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        shape, is_by_columns, dtype = read_header(stream)
    except ValueError as error:
        raise UserError(f"{path} has a damaged NumPy header: {error}") from None
    require(
        dtype.kind in "iu" and len(shape) in (1, 2),
        f"{path} is a NumPy array of {dtype} with shape {shape}, and token ids are a vector or a matrix of integers",
    )
    require(not is_by_columns, f"{path} is in Fortran order: save np.ascontiguousarray of it")
    ends = shape[1] * np.arange(1, shape[0] + 1) if len(shape) == 2 else None
    return Layout(dtype.str, stream.tell(), int(np.prod(shape)), ends)


@functools.lru_cache(maxsize=1)  # for the many spans of one file
def _of_megatron(index: epath.Path, stamp: tuple) -> Layout:
    """The index has each sequence's length and place in bytes, and the sequences at which documents start."""
    with text.opened(index, sniff=False) as file:
        content = file.read()
    require(
        content.startswith(_MEGATRON_MAGIC) and len(content) >= _MEGATRON_HEADER.size,
        f"{index} is not an index in Megatron's mmap format, so the .bin file beside it cannot be read",
    )
    _, version, code, sequences, edges = _MEGATRON_HEADER.unpack_from(content)
    require(version == 1, f"{index} has version {version} of Megatron's format, and only 1 is known")
    require(code in _MEGATRON_DTYPES, f"{index} is not of token ids: its code for their type is {code}")
    places_start = _MEGATRON_HEADER.size + 4 * sequences
    edges_start = places_start + 8 * sequences
    require(
        len(content) == edges_start + 8 * edges,
        f"{index} is damaged, or is fairseq's or multimodal: its size is not what its header says",
    )
    dtype = _MEGATRON_DTYPES[code]
    lengths = np.frombuffer(content, "<i4", sequences, _MEGATRON_HEADER.size)
    places = np.frombuffer(content, "<i8", sequences, places_start)
    documents = np.frombuffer(content, "<i8", edges, edges_start)
    starts = np.append(0, np.cumsum(lengths, dtype=np.int64))
    is_in_order = lengths.min(initial=0) >= 0 and np.array_equal(
        places, starts[:-1] * np.dtype(dtype).itemsize
    )
    is_in_order = is_in_order and np.diff(documents, prepend=0, append=sequences).min() >= 0
    require(is_in_order, f"{index} is damaged: its sequences or its documents do not follow each other")
    return Layout(dtype, 0, int(starts[-1]), starts[documents])
