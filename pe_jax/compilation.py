"""Keeps compiled programs on disk, for the next run of a sweep and for the next process."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from pe_jax import hosts, storage

_WORTH_KEEPING = "jax_persistent_cache_min_compile_time_secs"
_JAX_DEFAULT, _OUR_DEFAULT = 1.0, 0.1  # most of a small model's programs compile in under a second


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Uses JAX's persistent compilation cache inside, unless the user has set it or its folder cannot be written.

    It is not for many hosts: only host 0 writes, and a host that finds a program leaves the others waiting
    for its part in compiling it.
    """
    options = jax.config.values
    is_chosen = (
        options["jax_compilation_cache_dir"] is not None or not options["jax_enable_compilation_cache"]
    )
    if is_chosen or hosts.count() > 1 or (folder := _writable_folder()) is None:
        yield
        return
    ours: dict[str, Any] = {"jax_compilation_cache_dir": folder}
    if options[_WORTH_KEEPING] == _JAX_DEFAULT and _WORTH_KEEPING.upper() not in os.environ:
        ours[_WORTH_KEEPING] = _OUR_DEFAULT
    before = {name: options[name] for name in ours}
    # An entry that another process has half written fails to decompress, and JAX compiles in its place.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    _configure(ours)
    try:
        yield
    finally:
        _configure(before)


def _writable_folder() -> str | None:
    folder = storage.cache() / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # whoever writes here can run code
    return str(folder) if os.access(folder, os.W_OK | os.X_OK) else None


def _configure(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads its options once, at the first program after this
