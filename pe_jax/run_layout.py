"""The names of the files in a run's directory, and what their presence says. Nothing here imports JAX."""

from etils import epath

from pe_jax import storage

FORMAT = 1
ADAPTED = 2  # the format of a LoRA run, whose checkpoints lack the frozen weights. It is the newest.
MANIFEST, CONFIG = "run.json", "config.yaml"
METRICS, CHECKPOINTS, RESULTS = "metrics.jsonl", "checkpoints", "results"


def is_run(folder: epath.Path) -> bool:
    return folder.is_dir() and (folder / MANIFEST).exists()


def has_progress(folder: epath.Path) -> bool:
    """Whether a run has a checkpoint or a result."""
    return bool(saved_steps(folder / CHECKPOINTS) or storage.children(folder / RESULTS))


def saved_steps(checkpoints: epath.Path) -> list[int]:
    """The steps that have a finished checkpoint in this folder, oldest first. Nothing is changed."""
    return sorted(int(path.name) for path in storage.children(checkpoints) if is_finished_checkpoint(path))


def is_finished_checkpoint(path: epath.Path) -> bool:
    """A local checkpoint gets its name when it is finished. A bucket cannot rename, so there it is marked."""
    return path.name.isdecimal() and (storage.is_local(path) or (path / "commit_success.txt").exists())
