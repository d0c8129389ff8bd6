"""Saving in the background, and loading onto any mesh."""

import contextlib
import gc
import logging
import sys
import time
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from jaxtyping import PyTree
from orbax.checkpoint import v1 as ocp

from pe_jax import storage
from pe_jax.errors import RunError, UserError
from pe_jax.models import weights
from pe_jax.training import hosts
from pe_jax.training.config import TrainConfig

log = logging.getLogger(__name__)

FORMAT = 1

Items = dict[str, PyTree]  # the parts of a checkpoint, which load separately


def steps(folder: epath.Path) -> list[int]:
    """The steps that have a finished checkpoint, oldest first. Nothing is changed."""
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    return sorted(int(name) for name in names if name.isdigit() and _is_finished(folder / name))


def load_newest(folder: epath.Path, like: Items) -> tuple[int, Items] | None:
    """The newest checkpoint that is whole, laid out as `like`, and its step. None if there never was one."""
    problems: list[str] = []
    for step in reversed(steps(folder)):
        with _failing_quietly() as failures, hosts.together():
            loaded = _load(folder / str(step), like)
        if not failures:
            for problem in problems:
                log.warning("The %s. Falling back to step %d.", problem, step)
            return step, loaded
        problems.append(f"checkpoint {step} in {folder} cannot be read ({failures[0]})")
    if problems:
        raise RunError("; ".join(problems))
    return None


def set_aside_after(folder: epath.Path, step: int) -> None:
    """Moves the checkpoints after `step`, which are damaged, out of the way of those that will replace them."""
    for later in steps(folder):
        if later > step:
            (aside := folder.parent / "damaged").mkdir(exist_ok=True)
            (folder / str(later)).rename(aside / f"{later}-{uuid.uuid4().hex[:8]}")


class Saver:
    """Saves asynchronously. A save that fails raises `RunError` from the next call, and removes no older one."""

    def __init__(self, folder: epath.Path, config: TrainConfig) -> None:
        keep = ocp.training.preservation_policies
        policies: list[Any] = [keep.LatestN(config.keep_checkpoints)]
        if config.keep_every:
            policies.append(keep.EveryNSteps(config.keep_every))
        self._folder, self._pending = folder, False
        self._checkpointer = ocp.training.Checkpointer(
            folder.resolve(),
            save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(
                1
            ),  # the loop decides
            preservation_policy=keep.AnyPreservationPolicy(policies),
            cleanup_tmp_directories=True,
        )

    def save(self, step: int, items: Items) -> None:
        arrays = {name: weights.split(tree)[1] for name, tree in items.items()}
        manifest = {"format": FORMAT, "checksums": _checksums(arrays)}
        with self._reporting():
            self._checkpointer.save_checkpointables_async(step, arrays, force=True, custom_metadata=manifest)
        self._pending = True

    def poll(self) -> None:
        """Raises if the save in the background has failed."""
        if self._pending and not self._checkpointer.is_saving_in_progress():
            self._pending = False
            with self._reporting():
                self._checkpointer.wait()

    def close(self) -> None:
        """Waits for the last save."""
        with self._reporting():
            self._checkpointer.close()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with jax.set_mesh(None):
                yield
        except Exception as error:
            raise RunError(f"saving a checkpoint in {self._folder} failed: {_brief(error)}") from error


@contextlib.contextmanager
def _failing_quietly() -> Iterator[list[str]]:
    """Collects the error of a load that fails, which for a damaged checkpoint may be of almost any kind.

    Orbax then abandons its other reads, and each would print a traceback as it ends.
    """
    failures: list[str] = []
    orbax_log = logging.getLogger("absl")
    hook, disabled = sys.unraisablehook, orbax_log.disabled
    sys.unraisablehook, orbax_log.disabled = lambda _: None, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "coroutine .* was never awaited")
            try:
                yield failures
            except UserError:
                raise
            except Exception as error:
                failures.append(_brief(error))
            if failures:
                time.sleep(1)
                gc.collect()
    finally:
        sys.unraisablehook, orbax_log.disabled = hook, disabled


def _is_finished(path: epath.Path) -> bool:
    """A local checkpoint gets its name when it is finished. A bucket cannot rename, so there it is marked."""
    return storage.is_local(path) or (path / "commit_success.txt").exists()


def _load(path: epath.Path, like: Items) -> Items:
    parts = {name: weights.split(tree) for name, tree in like.items()}
    with jax.set_mesh(None):
        manifest: Any = ocp.checkpointables_metadata(path.resolve()).custom_metadata
        if manifest["format"] > FORMAT:
            raise UserError(f"{path} has format {manifest['format']}: upgrade pe_jax")
        arrays = ocp.load_checkpointables(path.resolve(), {name: part[1] for name, part in parts.items()})
    arrays = {name: arrays[name] for name in like}
    if any(checksum != manifest["checksums"][name] for name, checksum in _checksums(arrays).items()):
        raise ValueError("its arrays do not match their checksum")
    return {name: structure.merge(arrays[name]) for name, (structure, _) in parts.items()}


def _checksums(items: Items) -> dict[str, int]:
    return {name: int(_checksum(tree)) for name, tree in items.items()}


@jax.jit
def _checksum(tree: PyTree) -> jax.Array:
    """A wrapping sum of the bits, which comes out the same however the arrays are sharded."""
    sums = [jax.lax.bitcast_convert_type(x, jnp.uint32).sum(dtype=jnp.uint32) for x in jax.tree.leaves(tree)]
    return jnp.stack(sums).sum(dtype=jnp.uint32)


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0].partition(' [')[0][:400]}"
