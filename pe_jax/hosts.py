"""How the processes of one job wait for each other, agree, and fail together.

They talk through the store of JAX's coordinator. Unlike a collective on the devices, that has no time limit
and lets signals through.
"""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import distributed
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pe_jax.digests import sha256
from pe_jax.errors import RunError, UserError, require

_ENDING = "pe_jax/ending"
_job: Any = distributed.global_state
_rounds = itertools.count()


class Ending(NamedTuple):
    """Why a job ends early."""

    host: int
    status: int
    message: str


def count() -> int:
    return _job.num_processes


def index() -> int:
    """This host's number. Host 0 runs the coordinator; on a TPU pod it need not be the leader."""
    return _job.process_id


def is_leader() -> bool:
    """Whether this is the one host that writes logs and results."""
    return jax.process_index() == 0


def exchange(value: Any = None, topic: str = "waiting") -> list[Any]:
    """Each host's value, which must fit in JSON, in order. It waits for all of them, however long they take."""
    if count() == 1:
        return [json.loads(json.dumps(value))]
    key, pause = f"pe_jax/{next(_rounds)}", 0.002
    _job.client.key_value_set(f"{key}/values/{index()}", json.dumps([index(), topic, value]))
    tally(f"{key}/arrived", 1)
    while tally(f"{key}/arrived") < count():
        if cause := ending():
            raise RunError(f"host {cause.host}: {cause.message}")
        time.sleep(pause := min(1.5 * pause, 0.25))
    found = sorted(json.loads(text) for _, text in _job.client.key_value_dir_get(f"{key}/values"))
    for host, theirs, _ in found:
        require(
            theirs == found[0][1],
            f"the hosts were not given the same work: host 0 is {found[0][1]}, and host {host} is {theirs}",
        )
    return [each for _, _, each in found]


def gather(value: int) -> np.ndarray:
    """Each host's number, in order."""
    return np.array(exchange(int(value), "comparing numbers"))


def agree(facts: Mapping[str, object]) -> None:
    """Raises on every host, and names what differs, unless all hold the same facts. Their text is compared."""
    own = {name: str(value) for name, value in facts.items()}
    digest = sha256(json.dumps(own, sort_keys=True))
    digests = exchange(digest, "comparing settings")
    other = next((host for host, theirs in enumerate(digests) if theirs != digests[0]), None)
    if other is not None:
        found = exchange(own if index() in (0, other) else None, "comparing settings")
        raise UserError(f"the hosts differ: {_differences(found[0], found[other], other)}")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Ends on every host at once, and fails on all, in the same way, if it fails on one."""
    try:
        yield
    except Exception as error:
        exchange([isinstance(error, UserError), str(error)])
        raise
    for host, failure in enumerate(exchange()):
        if failure:
            raise (UserError if failure[0] else RunError)(f"host {host}: {failure[1]}")


def maximum(mesh: Mesh) -> Callable[[int], jax.Array | int]:
    """A function for the greatest of the hosts' values, which does not wait until its result is read."""
    if count() == 1:
        return int
    spread = NamedSharding(mesh, P(mesh.axis_names))
    reduce = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, P()))
    return lambda value: reduce(
        jax.make_array_from_callback((mesh.size,), spread, lambda _: np.full(1, value, np.int32))
    )


def end(status: int, message: str) -> Ending:
    """Tells the others that this host cannot go on. Returns the first such report, which may be another's."""
    own = Ending(index(), status, message)
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # the key can be set only once
        _job.client.key_value_set(_ENDING, json.dumps(own))
    return ending() or own


def ending() -> Ending | None:
    """What the first host that could not go on has reported."""
    try:
        return Ending(*json.loads(_job.client.key_value_try_get(_ENDING)))
    except jax.errors.JaxRuntimeError:  # the key is not set
        return None


def tally(name: str, add: int = 0) -> int:
    """A count that all hosts share."""
    return _job.client.key_value_increment(name, add)


def _differences(first: dict[str, str], second: dict[str, str], host: int, most: int = 4) -> str:
    found = [
        f"{name} is {first.get(name, 'absent')[:200]} on host 0 and {second.get(name, 'absent')[:200]} on host {host}"
        for name in first | second
        if first.get(name) != second.get(name)
    ]
    return "; ".join(found[:most]) + f"; and {len(found) - most} more" * (len(found) > most)
