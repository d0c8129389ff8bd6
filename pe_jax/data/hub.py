"""The files of a model in Hugging Face's format: `hf:NAME`, or a local folder."""

from pathlib import Path
from typing import Any

from etils import epath

from pe_jax.data import text
from pe_jax.errors import UserError, optional, require

PREFIX = "hf:"
CONFIG, GENERATION = "config.json", "generation_config.json"


def find(name: str, filename: str, *, is_needed: bool = False) -> Path | None:
    """The file on this machine, downloaded if need be. None if the model has no such file."""
    if not name.startswith(PREFIX):
        path = Path(name).expanduser() / filename
        return path if path.is_file() else None
    hub, errors = optional("huggingface_hub", "hf"), optional("huggingface_hub.errors", "hf")
    try:
        return Path(hub.hf_hub_download(name.removeprefix(PREFIX), filename))
    except Exception as error:  # the hub's errors share no base class with those of its HTTP client
        if isinstance(error, errors.EntryNotFoundError) and not is_needed:
            return None
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot fetch {filename} of {name}: {reason}") from None


def file(name: str, filename: str) -> Path:
    """As `find`, for a file that must be there."""
    if (path := find(name, filename, is_needed=True)) is None:
        raise UserError(f"{name} has no {filename}")
    return path


def folder(name: str, subfolder: str, pattern: str) -> list[Path]:
    """The files in a subfolder that match a pattern, downloaded if need be."""
    root = Path(name).expanduser()
    if name.startswith(PREFIX):
        download = optional("huggingface_hub", "hf").snapshot_download
        patterns = [CONFIG, f"{subfolder}/{pattern}"]  # the hub warns if no file matches
        try:
            root = Path(download(name.removeprefix(PREFIX), allow_patterns=patterns))
        except Exception as error:  # as in `find`
            raise UserError(f"cannot fetch {subfolder} of {name}: {error}") from None
    return sorted((root / subfolder).glob(pattern))


def settings(path: Path | None) -> dict[str, Any]:
    """What a JSON file holds, or nothing if there is no file."""
    content = {} if path is None else text.read_json(epath.Path(path))
    require(isinstance(content, dict), f"{path} must hold a JSON object")
    return content


def generation_settings(name: str) -> dict[str, Any]:
    """As in transformers, `config.json` counts only if there is no `generation_config.json`."""
    return settings(find(name, GENERATION) or file(name, CONFIG))
