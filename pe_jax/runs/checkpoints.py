"""Saving in the background, and loading onto any mesh."""

import contextlib
import gc
import json
import logging
import os
import re
import shutil
import sys
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from jaxtyping import PyTree
from orbax.checkpoint import utils
from orbax.checkpoint import v1 as ocp

from pe_jax import hosts, storage
from pe_jax.config.sections import TrainConfig
from pe_jax.errors import RunError, UserError, require
from pe_jax.models import weights
from pe_jax.run_layout import is_finished_checkpoint
from pe_jax.run_layout import saved_steps as steps

log = logging.getLogger(__name__)

FORMAT = 1

_KEPT = "kept"  # a file in a checkpoint that is never to be removed

Items = dict[str, PyTree]  # the parts of a checkpoint, which load separately


def place(folder: epath.Path) -> epath.Path:
    """The folder as Orbax is given it. One that Orbax would confuse with another is refused."""
    found = storage.resolved(folder)
    is_local = storage.is_local(found)
    require(is_local or utils.is_gcs_path(found), f"checkpoints cannot be in {found}: use a disk or gs://")
    # TensorStore reads a backslash as a slash. The others would be read as parts of a glob or a URL.
    misread = r"[\\\ud800-\udfff]|" + (r"\[[^/]+\]|gs:(/|$)" if is_local else r"[*?#\[]")
    odd = re.search(misread, os.fspath(found))
    require(odd is None, f"checkpoints cannot be in {found}, which has {odd and odd[0]!a} in it: rename it")
    return found


def checksum(folder: epath.Path, step: int | None) -> int | None:
    """The checksum that was stored with that step's weights, or None if the checkpoint is gone or damaged."""
    try:
        metadata = json.loads((folder / str(step) / "_CHECKPOINT_METADATA").read_bytes())
        return metadata["custom_metadata"]["checksums"]["weights"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def load_newest(folder: epath.Path, like: Items, only: int | None = None) -> tuple[int, Items] | None:
    """The newest checkpoint that is whole, laid out as `like`, and its step. None if there never was one.

    With `only`, no checkpoint of another step will do.
    """
    problems: list[str] = []
    folder = storage.resolved(folder)
    finished = hosts.exchange(steps(folder))[0]  # beside a live trainer, the hosts' lists may differ
    for step in reversed(finished) if only is None else [only]:
        with _failing_quietly() as failures, jax.set_mesh(None):
            loaded = _load(folder / str(step), like)
        if not failures:
            for problem in problems:
                log.warning("The %s. Falling back to step %d.", problem, step)
            return step, loaded
        problems.append(f"checkpoint {step} in {folder} cannot be read ({failures[0]})")
    if problems:
        place(folder)  # whose name may be the cause
        raise RunError("; ".join(problems))
    return None


def set_aside_after(folder: epath.Path, step: int) -> None:
    """Clears the way for a run that resumes at `step`.

    Saves that never finished are removed. Later checkpoints are damaged, and move to `damaged/`.
    """
    for path in storage.children(folder):
        if not is_finished_checkpoint(path):
            if re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", path.name):
                path.rmtree()
        elif int(path.name) > step:
            storage.move(path, folder.parent / f"damaged/{path.name}-{uuid.uuid4().hex[:8]}")


def keep(folder: epath.Path, kept: Iterable[int]) -> None:
    """Marks these checkpoints, so that no later save removes them."""
    for step in kept:
        storage.write(folder / str(step) / _KEPT, "")


class Saver:
    """Saves asynchronously. A save that fails raises `RunError` from the next call, and removes no older one."""

    def __init__(self, folder: epath.Path, config: TrainConfig) -> None:
        rules = ocp.training.preservation_policies
        marked = [step for step in steps(folder) if (folder / str(step) / _KEPT).exists()]
        policies: list[Any] = [rules.LatestN(config.keep_checkpoints), rules.CustomSteps(marked)]
        if config.keep_every:
            policies.append(rules.EveryNSteps(config.keep_every))
        whenever_asked = ocp.training.save_decision_policies.FixedIntervalPolicy(1)
        self._folder, self._response, self._has_failed = place(folder), None, False
        with contextlib.ExitStack() as stack, self._reporting():
            stack.enter_context(_silenced())
            # Orbax's own cleaning is left off: it takes a folder's marker for an unfinished save of everything.
            self._checkpointer = ocp.training.Checkpointer(
                self._folder,
                save_decision_policy=whenever_asked,
                preservation_policy=rules.AnyPreservationPolicy(policies),
            )
            self._stack = stack.pop_all()

    def save(self, step: int, items: Items) -> None:
        arrays = {name: weights.split(tree)[1] for name, tree in items.items()}
        manifest = {"format": FORMAT, "checksums": _checksums(arrays)}
        with self._reporting():
            self._wait()
            self._response = self._checkpointer.save_checkpointables_async(
                step, arrays, force=True, custom_metadata=manifest
            )

    def poll(self) -> None:
        """Raises if the save in the background has failed."""
        if self._response is not None and not self._checkpointer.is_saving_in_progress():
            with self._reporting():
                self._wait()

    def close(self) -> None:
        """Waits for the last save."""
        try:
            with self._stack, self._reporting(), contextlib.closing(self._checkpointer):
                self._wait()
        finally:
            self._remove_failed()

    def _remove_failed(self) -> None:
        """What a failed save has written would keep a full disk full. Its other writes may still be arriving."""
        if not (self._has_failed and storage.is_local(self._folder) and hosts.is_leader()):
            return
        for _ in range(5):
            if not (drafts := list(self._folder.glob("*.orbax-checkpoint-tmp*"))):
                return
            for draft in drafts:
                shutil.rmtree(draft, ignore_errors=True)
            time.sleep(1)

    def _wait(self) -> None:
        """Each response has a thread and an event loop, which end only when its result is taken."""
        response, self._response = self._response, None
        if response is not None:
            response.result()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with jax.set_mesh(None), _unwrapped():
                yield
        except Exception as error:
            self._has_failed = True
            raise RunError(f"saving a checkpoint in {self._folder} failed: {_brief(error)}") from error


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Orbax logs a failure's traceback from every thread that it passes through, and then raises it."""

    def never(_: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as stack:
        # absl's first message would otherwise give the root logger a handler, for good.
        stack.callback(setattr, logging.root, "handlers", list(logging.root.handlers))
        for logger in map(logging.getLogger, ("absl", "asyncio")):
            logger.addFilter(never)
            stack.callback(logger.removeFilter, never)
        yield


@contextlib.contextmanager
def _failing_quietly() -> Iterator[list[str]]:
    """Collects the error of a load that fails, which for a damaged checkpoint may be of almost any kind.

    Orbax then abandons its other reads, and each would print a traceback as it ends.
    """
    failures: list[str] = []
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        with _silenced(), warnings.catch_warnings():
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
        sys.unraisablehook = hook


@contextlib.contextmanager
def _unwrapped() -> Iterator[None]:
    """Raises the first cause of an error, which Orbax wraps in pages about its own handlers."""
    try:
        yield
    except Exception as error:
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise error from None


def _load(path: epath.Path, like: Items) -> Items:
    """Fails on every host if it fails on one. Orbax's own barriers are off: a host that failed would miss them."""
    parts, alone = {name: weights.split(tree) for name, tree in like.items()}, ocp.Context()
    alone.multiprocessing.active_processes = {jax.process_index()}
    with alone:
        with hosts.together(), _unwrapped():
            manifest: Any = ocp.checkpointables_metadata(path).custom_metadata
            require(manifest["format"] <= FORMAT, f"{path} has format {manifest['format']}: upgrade pe_jax")
        with hosts.together(), _unwrapped():
            arrays = ocp.load_checkpointables(path, {name: part[1] for name, part in parts.items()})
    arrays = {name: arrays[name] for name in like}
    checksums = _checksums(arrays)
    with hosts.together():  # each host sums its own copy of what is not sharded
        if not checksums.items() <= manifest["checksums"].items():
            raise ValueError("its arrays do not match their checksum")
    return {name: structure.merge(arrays[name]) for name, (structure, _) in parts.items()}


def _checksums(items: Items) -> dict[str, int]:
    return {name: int(sum_of_bits(tree)) for name, tree in items.items()}


@jax.jit
def sum_of_bits(tree: PyTree) -> jax.Array:
    """A wrapping sum of the bits, which comes out the same however the arrays are sharded."""
    return jnp.stack([_bits(x).sum(dtype=jnp.uint32) for x in jax.tree.leaves(tree)]).sum(dtype=jnp.uint32)


def _bits(x: jax.Array) -> jax.Array:
    """An optimiser's state may hold narrow floats, flags and random keys."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    return x if x.dtype == bool else jax.lax.bitcast_convert_type(x, f"uint{min(8 * x.dtype.itemsize, 32)}")


def _brief(error: BaseException) -> str:
    """TensorStore buries the system's error, such as that of a full disk, in a long message."""
    if number := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(number[1]))
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0].partition(' [')[0][:400]}"
