"""LAMBADA: passages whose last word takes the whole passage to guess (Paperno et al. 2016)."""

from pe_jax.data import text
from pe_jax.data.readers import records
from pe_jax.errors import require


def read(pattern: str) -> list[tuple[str, str]]:
    """Each passage as its context and its last word, which keeps the space before it.

    A file is OpenAI's JSON Lines with a `text` field, or the original `.txt` with a passage to a line.
    """
    passages = []
    for path in records.files(pattern, ".jsonl", ".txt"):
        if text.suffix(path) == ".txt":
            found = list(records.lines(path))
        else:
            found = [(record.where, record.words("text")) for record in records.json_lines(path)]
        require(found, f"{path} is empty")
        for where, passage in found:
            context, space, word = passage.rstrip().rpartition(" ")
            require(context.strip(), f"{where}: a passage needs a context and a last word")
            passages.append((context, space + word))
    return passages
