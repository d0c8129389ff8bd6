"""What can be trained, one task or one family to a file. `TASKS` names them for configs."""

from pe_jax import values
from pe_jax.tasks.base import Task

TASKS: dict[str, type[Task]] = values.classes(
    __name__,
    {
        "language": "positions:Text",
        "chat": "chat:Chat",
        "attention_transfer": "attention_transfer:AttentionTransfer",
        "retrieval": "retrieval:Retrieval",
        "masked": "masked:Masked",
        "classify": "classification:Classify",
        "glue": "classification:Glue",
        "translation": "translation:Translation",
        "image": "images:Images",
        "compass": "compass:Compass",
        "jsb": "jsb:JSB",
        "midi": "midi:Midi",
        "genome": "genome:Genome",
        "indirect_indexing": "indexing:IndirectIndexing",
        "position_indexing": "indexing:PositionIndexing",
        "content_indexing": "indexing:ContentIndexing",
        "copy": "algorithms:Copy",
        "reverse": "algorithms:Reverse",
        "addition": "algorithms:Addition",
        "polynomial": "algorithms:Polynomial",
        "sorting": "algorithms:Sorting",
        "summation": "algorithms:Summation",
        "lego": "algorithms:Lego",
        "flip_flop": "flip_flop:FlipFlop",
        "parity": "formal:Parity",
        "parity_odd": "formal:ParityOdd",
        "first": "formal:First",
        "majority": "formal:Majority",
        "dyck": "formal:Dyck",
    },
)
