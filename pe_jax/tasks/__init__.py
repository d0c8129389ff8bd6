"""What can be trained, one task to a file. `TASKS` names them for configs."""

from pe_jax.tasks.base import Task
from pe_jax.tasks.language import Language
from pe_jax.tasks.retrieval import Retrieval

TASKS: dict[str, type[Task]] = {
    "language": Language,
    "retrieval": Retrieval,
}
