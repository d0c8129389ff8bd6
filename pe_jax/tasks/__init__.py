"""What can be trained, one task or one family to a file. `TASKS` names them for configs."""

from pe_jax.tasks import algorithms, formal, indexing
from pe_jax.tasks.base import Task
from pe_jax.tasks.classification import Classify, Glue
from pe_jax.tasks.genome import Genome
from pe_jax.tasks.jsb import JSB
from pe_jax.tasks.language import Language
from pe_jax.tasks.masked import Masked
from pe_jax.tasks.midi import Midi
from pe_jax.tasks.retrieval import Retrieval
from pe_jax.tasks.translation import Translation

TASKS: dict[str, type[Task]] = {
    "language": Language,
    "retrieval": Retrieval,
    "masked": Masked,
    "classify": Classify,
    "glue": Glue,
    "translation": Translation,
    "jsb": JSB,
    "midi": Midi,
    "genome": Genome,
    "indirect_indexing": indexing.IndirectIndexing,
    "position_indexing": indexing.PositionIndexing,
    "content_indexing": indexing.ContentIndexing,
    "copy": algorithms.Copy,
    "reverse": algorithms.Reverse,
    "addition": algorithms.Addition,
    "polynomial": algorithms.Polynomial,
    "sorting": algorithms.Sorting,
    "summation": algorithms.Summation,
    "lego": algorithms.Lego,
    "parity": formal.Parity,
    "parity_odd": formal.ParityOdd,
    "first": formal.First,
    "majority": formal.Majority,
    "dyck": formal.Dyck,
}
