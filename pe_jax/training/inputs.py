"""Digests of what each host reads for itself, for `hosts.agree`. A bucket is the same for all, and has none."""

import glob
import hashlib
from collections.abc import Iterable
from pathlib import Path

import jax

from pe_jax import __version__, _xla_flags, storage
from pe_jax.models.hf import public
from pe_jax.runs import checkpoints, run

_JAX_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)


def of_software() -> dict[str, object]:
    """What decides the program that a host compiles, beside its settings."""
    package = Path(__file__).parent.parent
    code = {f"pe_jax/{path.relative_to(package)}": _digest(path) for path in sorted(package.rglob("*.py"))}
    options = {name: jax.config.values[name] for name in _JAX_OPTIONS}
    options["XLA's faulty fusion"] = _xla_flags.came_too_late
    return {"pe_jax": __version__, "jax": jax.__version__, **options, **code}


def of_files(name: str) -> dict[str, str]:
    """Of a file, a folder, a glob, or the prefix of a pair of files."""
    path = str(storage.path(name))
    matches = [path] if Path(path).exists() else glob.glob(path, recursive=True) or glob.glob(f"{path}.*")  # noqa: PTH207
    below = (each for match in map(Path, matches) for each in (match, *match.rglob("[!.]*")))
    return _digests(each for each in below if each.suffix != ".pyc")


def of_model(name: str) -> dict[str, str]:
    """Of a run, a sweep's runs or a public model. A checkpoint's metadata holds a checksum of its weights."""
    if name.startswith(public.PREFIX):
        return {f"the revision of {name}": public.PublicModel(name)._file(public.CONFIG).parent.name}
    if not storage.is_local(name):
        return {}
    if public.is_public(name):
        return _digests(
            path for kind in ("json", "safetensors") for path in Path(storage.path(name)).glob(f"*.{kind}")
        )
    found: dict[str, str] = {}
    for folder in run.find(name):
        step = max(checkpoints.steps(folder / run.CHECKPOINTS), default=None)
        found[f"the last step of {folder}"] = str(step)
        names = run.MANIFEST, run.CONFIG, "tokenizer*", f"{run.CHECKPOINTS}/{step}/_CHECKPOINT_METADATA"
        found |= _digests(path for each in names for path in Path(folder).glob(each))
    return found


def _digests(paths: Iterable[Path]) -> dict[str, str]:
    home = f"{Path.home()}/"  # which need not be the same on every host
    return {
        f"the digest of {str(path).replace(home, '~/', 1)}": _digest(path)
        for path in sorted(paths)
        if path.is_file()
    }


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]
