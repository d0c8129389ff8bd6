"""Many processes as one job."""

import contextlib
import importlib.util
import ipaddress
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pe_jax.errors import RunError, optional, require


def connect(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Joins the job that is given by hand, or else the one that Slurm, MPI or a Cloud TPU describes."""
    if (coordinator, count, index) != (None, None, None):
        require(
            None not in (coordinator, count, index), "give --coordinator, --hosts and --host-index together"
        )
        assert coordinator is not None and count is not None and index is not None
        host, _, port = coordinator.rpartition(":")
        require(host and port.isdigit(), f"--coordinator must be HOST:PORT, not {coordinator!r}")
        require(0 <= index < count, f"--host-index must be from 0 to {count - 1}, not {index}")
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if _is_loopback(host) else None,
        )
    elif launcher := detect():
        if launcher == "mpi4py":
            optional("mpi4py", "mpi")
        jax.distributed.initialize(cluster_detection_method=None if launcher == "tpu" else launcher)


def detect() -> str | None:
    """What launched this job, if it may have several processes. It looks only at this machine."""
    counts = {"ompi": "OMPI_COMM_WORLD_SIZE", "slurm": "SLURM_STEP_NUM_TASKS", "mpi4py": "PMI_SIZE"}
    for launcher, variable in counts.items():
        if int(os.environ.get(variable) or 1) > 1:
            return launcher
    if not _may_use_tpu():
        return None
    if workers := os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "tpu" if "," in workers else None
    return "tpu" if any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*")) else None


def is_leader() -> bool:
    """Whether this is the one host that writes logs and results."""
    return jax.process_index() == 0


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Ends on every host at once, and fails on all if it fails on one."""
    try:
        yield
    except Exception:
        gather(1)
        raise
    if (failed := np.flatnonzero(gather(0))).size:
        raise RunError(f"host {failed[0]} failed; its output says why")


def gather(value: int) -> np.ndarray:
    """Each host's value, in order. It waits for all of them."""
    if jax.process_count() == 1:
        return np.array([value])
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(np.int32(value))


def maximum(mesh: Mesh) -> Callable[[int], jax.Array | int]:
    """A function for the greatest of the hosts' values, which does not wait until its result is read."""
    if jax.process_count() == 1:
        return int
    spread = NamedSharding(mesh, P(mesh.axis_names))
    reduce = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, P()))
    return lambda value: reduce(
        jax.make_array_from_callback((mesh.size,), spread, lambda _: np.full(1, value, np.int32))
    )


def _may_use_tpu() -> bool:
    allowed = "tpu" in (jax.config.values["jax_platforms"] or "tpu")
    return allowed and importlib.util.find_spec("libtpu") is not None


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
