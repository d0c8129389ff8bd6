"""Digests of what each host reads for itself, for `hosts.agree`. A bucket is the same for all, and has none."""

import glob
from collections.abc import Iterable
from pathlib import Path

import jax

from pe_jax import __version__, _xla_flags, storage
from pe_jax.digests import sha256_of_file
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
    sources = sorted(package.rglob("*.py"))
    code = {f"pe_jax/{path.relative_to(package)}": sha256_of_file(path, 12) for path in sources}
    options = {name: jax.config.values[name] for name in _JAX_OPTIONS}
    options["XLA's faulty fusion"] = _xla_flags.came_too_late
    return {"pe_jax": __version__, "jax": jax.__version__, **options, **code}


def of_files(name: str) -> dict[str, str]:
    """Of a file, a folder, a glob, or the prefix of a pair of files."""
    path = str(storage.path(name))
    matches = [path] if Path(path).exists() else glob.glob(path, recursive=True) or glob.glob(f"{path}.*")  # noqa: PTH207
    below = (file for match in map(Path, matches) for file in (match, *match.rglob("[!.]*")))
    return _digests(file for file in below if file.suffix != ".pyc")


def of_model(name: str) -> dict[str, str]:
    """Of a run, a sweep's runs or a public model. A checkpoint's metadata holds a checksum of its weights."""
    if name.startswith(public.PREFIX):
        return {f"the revision of {name}": public.PublicModel(name).config_file.parent.name}
    if not storage.is_local(name):
        return {}
    if public.is_public(name):
        return _digests(
            path for kind in ("json", "safetensors") for path in Path(storage.path(name)).glob(f"*.{kind}")
        )
    facts: dict[str, str] = {}
    for folder in run.find(name):
        step = max(checkpoints.steps(folder / run.CHECKPOINTS), default=None)
        facts[f"the last step of {folder}"] = str(step)
        patterns = run.MANIFEST, run.CONFIG, "tokenizer*", f"{run.CHECKPOINTS}/{step}/_CHECKPOINT_METADATA"
        facts |= _digests(path for pattern in patterns for path in Path(folder).glob(pattern))
    return facts


def _digests(paths: Iterable[Path]) -> dict[str, str]:
    home = f"{Path.home()}/"  # which need not be the same on every host
    return {
        f"the digest of {str(path).replace(home, '~/', 1)}": sha256_of_file(path, 12)
        for path in sorted(paths)
        if path.is_file()
    }
