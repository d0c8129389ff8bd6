"""Multiple choice: PIQA, ARC, HellaSwag and the Children's Book Test. A file's content tells which it is.

The prompts of the first three are those of lm-evaluation-harness.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from etils import epath

from pe_jax import storage
from pe_jax.data import text
from pe_jax.data.readers import records
from pe_jax.data.readers.records import Record
from pe_jax.errors import UserError, require

_BLANK = "XXXXX"  # where CBT's missing word was


class Question(NamedTuple):
    context: str
    endings: list[str]  # each is what follows the context, with the space between them
    answer: int


class Benchmark(NamedTuple):
    name: str
    questions: list[Question]


def read(pattern: str) -> list[Benchmark]:
    """One benchmark for each file, in a file, folder or glob."""
    benchmarks = [_benchmark(path) for path in records.files(pattern, ".jsonl", ".txt")]
    names = [benchmark.name for benchmark in benchmarks]
    require(len(set(names)) == len(names), f"{pattern} holds two files of the same name and kind: {names}")
    return benchmarks


def _benchmark(path: epath.Path) -> Benchmark:
    where, first = next(records.lines(path), (str(path), ""))
    require(first, f"{path} is empty")
    if re.match(r"\s*1\s", first):
        kind, questions = "cbt", list(_cbt(path))
    elif not first.lstrip().startswith(("{", "[")):
        raise UserError(
            f"{where}: expected JSON Lines of PIQA, ARC or HellaSwag, or the numbered lines of CBT"
        )
    elif (rows := records.json_lines(path))[0].has("goal"):
        kind, questions = "piqa", list(map(_piqa, rows, _piqa_labels(path, rows)))
    elif rows[0].has("question"):
        kind, questions = "arc", list(map(_arc, rows))
    elif rows[0].has("endings"):
        kind, questions = "hellaswag", list(map(_hellaswag, rows))
    else:
        raise UserError(f"{where}: expected PIQA's field 'goal', ARC's 'question' or HellaSwag's 'endings'")
    stem = text.stem(path)
    return Benchmark(stem if stem.lower().startswith(kind) else f"{kind}/{stem}", questions)


def _piqa_labels(path: epath.Path, rows: list[Record]) -> list[Record]:
    """The labels are in a file of their own, unless a copy has moved them into the rows."""
    if rows[0].has("label"):
        return rows
    name = f"{text.stem(path)}-labels.lst"
    beside = [
        file
        for file in storage.children(path.parent)
        if (text.stem(file) + text.suffix(file)).lower() == name.lower()
    ]
    require(beside, f"{path} needs its labels beside it, in {name}")
    labels = [Record({"label": line}, where) for where, line in records.lines(beside[0])]
    require(len(labels) == len(rows), f"{beside[0]} has {len(labels)} labels for {len(rows)} questions")
    return labels


def _piqa(row: Record, label: Record) -> Question:
    endings = [f" {row.get(key, str)}" for key in ("sol1", "sol2")]
    return Question(f"Question: {row.words('goal')}\nAnswer:", endings, _label(label, 2))


def _arc(row: Record) -> Question:
    question = Record(row.get("question", dict), row.where)
    choices = question.each("choices")
    labels, key = [_name(choice, "label") for choice in choices], _name(row, "answerKey")
    require(labels.count(key) == 1, f"{row.where}: the answerKey {key!r} is not one of the labels {labels}")
    endings = [f" {choice.words('text')}" for choice in choices]
    return Question(f"Question: {question.words('stem')}\nAnswer:", endings, labels.index(key))


def _hellaswag(row: Record) -> Question:
    def clean(text: str) -> str:  # of WikiHow's markup
        return re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = (
        f"{row.get('activity_label', str)}: {row.get('ctx_a', str)} {row.get('ctx_b', str).capitalize()}"
    )
    texts = [Record({"ending": each.content}, each.where).get("ending", str) for each in row.each("endings")]
    return Question(clean(context), [f" {clean(text)}" for text in texts], _label(row, len(texts)))


def _cbt(path: epath.Path) -> Iterator[Question]:
    """Twenty numbered sentences, then the query, the answer and the candidates, with tabs between."""
    story: list[str] = []
    for where, line in records.lines(path):
        number, content = [*line.strip().split(maxsplit=1), ""][:2]
        require(number == str(len(story) + 1), f"{where}: expected sentence number {len(story) + 1}")
        if len(story) < 20:
            story.append(content)
            continue
        fields = [field.strip() for field in content.split("\t") if field.strip()]
        require(
            len(fields) == 3 and _BLANK in fields[0],
            f"{where}: expected a query with {_BLANK}, the answer and the candidates, with tabs between",
        )
        before, _, after = fields[0].partition(_BLANK)
        candidates = [word for word in fields[2].split("|") if word]
        require(fields[1] in candidates, f"{where}: the answer {fields[1]!r} is not a candidate")
        context = " ".join([*story, before])
        space = context[len(context.rstrip()) :]
        yield Question(
            context.rstrip(), [space + word + after for word in candidates], candidates.index(fields[1])
        )
        story = []
    require(not story, f"{path} ends in the middle of a question")


def _name(record: Record, key: str) -> str:
    """A label of ARC's, which is a letter or a digit."""
    is_number = record.has(key) and type(record.content[key]) is int
    return str(record.content[key]) if is_number else record.words(key).strip().upper()


def _label(record: Record, count: int) -> int:
    label = record.get("label", int)
    require(0 <= label < count, f"{record.where}: the label must be from 0 to {count - 1}, not {label}")
    return label
