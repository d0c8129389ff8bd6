"""Tokenizers behind one interface, and how a name or a folder leads to one."""

import contextlib
import logging
from collections.abc import Iterator

from etils import epath

from pe_jax import storage
from pe_jax.data import hub
from pe_jax.data.tokenizers import published
from pe_jax.data.tokenizers.base import Tokenizer
from pe_jax.data.tokenizers.base import Tokens as Tokens
from pe_jax.data.tokenizers.base import shared_length as shared_length
from pe_jax.data.tokenizers.fixed import Bytes, Symbols
from pe_jax.data.tokenizers.hugging_face import HuggingFace
from pe_jax.data.tokenizers.sentence_piece import SentencePiece
from pe_jax.errors import UserError, require

log = logging.getLogger(__name__)

_KINDS: dict[str, type[Tokenizer]] = {
    ".json": HuggingFace,
    ".model": SentencePiece,
    ".bytes": Bytes,
    ".symbols": Symbols,
}


def supplied(name: str) -> Tokenizer:
    """The tokenizer that `name` stands for: "bytes", `hf:NAME`, a file, or a folder that holds one.

    A public model's `config.json`, such as `hf:NAME/config.json`, stands for its tokenizer as that model uses it.
    A file is read as it stands. `hf:NAME` and a model's folder give the ids that transformers gives.
    """
    if name == "bytes":
        return Bytes()
    if name.endswith(f"/{hub.CONFIG}"):
        tokenizer: Tokenizer = of_model(name.rpartition("/")[0])
    elif name.startswith(hub.PREFIX) or (storage.is_local(name) and _has_settings(name)):
        with _reading(name, HuggingFace):
            tokenizer = HuggingFace(published.Published(name).content())
    else:
        path = storage.path(name)
        require(
            path.exists(), f"the tokenizer {name} is not sentencepiece, bytes, hf:NAME or an existing file"
        )
        tokenizer = (
            stored(path) if path.is_dir() else _read(_KINDS.get(path.suffix.lower(), SentencePiece), path)
        )
    if tokenizer.changes_text:
        log.warning("The tokenizer %s changes some text, so bits per byte are approximate.", name)
    return tokenizer


def of_model(name: str) -> HuggingFace:
    """The tokenizer of `hf:NAME` or of a folder, with transformers' ids and the model's own first token."""
    with _reading(f"{name}/{HuggingFace.filename}", HuggingFace):
        files = published.Published(name)
        files.require_known_class()
        return HuggingFace(files.content(), name)


def stored(folder: epath.Path) -> Tokenizer:
    """The tokenizer that was saved in `folder`."""
    for kind in _KINDS.values():
        if (folder / kind.filename).exists():
            return _read(kind, folder / kind.filename)
    raise UserError(f"{folder} holds no tokenizer")


def _has_settings(folder: str) -> bool:
    """Whether a local folder has a `tokenizer.json`, and a file beside it that transformers would also read."""
    has_others = any(hub.find(folder, filename) for filename in (published.CONFIG, hub.CONFIG))
    return has_others and hub.find(folder, HuggingFace.filename) is not None


def _read(kind: type[Tokenizer], path: epath.Path) -> Tokenizer:
    with _reading(str(path), kind):
        return kind(path.read_bytes())


@contextlib.contextmanager
def _reading(name: str, kind: type[Tokenizer]) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises the base class itself
        raise UserError(f"{name} is not a {kind.__name__} tokenizer: {error}") from None
