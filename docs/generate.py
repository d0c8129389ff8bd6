"""Writes the reference pages of the config keys and of the presets: `python docs/generate.py`."""

import collections
import dataclasses
import itertools
import operator
import pathlib
import tomllib

import yaml

from pe_jax import values
from pe_jax.config.sections import Config
from pe_jax.tasks import TASKS

DOCS = pathlib.Path(__file__).parent
PRESETS = DOCS.parent / "pe_jax/presets"

PRESETS_INTRODUCTION = """\
A preset is a config that is installed with the package. Give its name to `pe-jax train`, and then any
[keys](config.md) that you want to change. To build on a preset in a file of your own, write
`extends: NAME`.

```sh
pe-jax train lm_tiny data.path=books/ seed=1
```
"""


def config_page() -> str:
    """Every key, with its default from the dataclasses and its meaning from keys.toml."""
    meanings = tomllib.loads((DOCS / "keys.toml").read_text())
    undescribed = {(None, key) for key in values.keys(Config)}
    undescribed |= {(task, key) for task in TASKS for key in task_defaults(task)}
    lines = [header("Config keys", "docs/keys.toml"), meanings["introduction"]]

    for section in meanings["section"]:
        tasks = section.get("tasks", [])
        lines.append(f"## {section['title']}\n")
        if tasks:
            lines.append(f"For {names(tasks)}.\n")
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        for key, meaning in section["keys"].items():
            default = describe_task_default(key, tasks) if tasks else describe_default(key)
            lines.append(f"| `{key}` | {default} | {meaning} |")
            undescribed -= {(task, key) for task in tasks or [None]}
        lines.append("")

    if undescribed:
        raise ValueError(f"docs/keys.toml does not describe these pairs of a task and a key: {undescribed}")
    return "\n".join(lines)


def describe_default(key: str) -> str:
    return as_typed(operator.attrgetter(key)(Config()))


def task_defaults(task: str) -> dict[str, object]:
    fields = dataclasses.fields(TASKS[task].Config)
    return {f"task.{field.name}": field.default for field in fields if field.name != "name"}


def describe_task_default(key: str, tasks: list[str]) -> str:
    """The key's default, with the names of the tasks where these differ in it or do not all have the key."""
    tasks_by_default = collections.defaultdict(list)
    for task in tasks:
        if key in task_defaults(task):
            tasks_by_default[as_typed(task_defaults(task)[key])].append(task)
    if not tasks_by_default:
        raise ValueError(f"docs/keys.toml describes {key}, which none of {tasks} has")

    *exceptions, (commonest, its_tasks) = sorted(tasks_by_default.items(), key=lambda pair: len(pair[1]))
    if its_tasks == tasks:
        return commonest
    parts = [f"{default} in {names(group)}" for default, group in exceptions]
    all_have_key = sum(map(len, tasks_by_default.values())) == len(tasks)
    parts.append(f"otherwise {commonest}" if all_have_key else f"{commonest} in {names(its_tasks)}")
    return "; ".join(parts)


def presets_page() -> str:
    """Every preset, described by the comment that opens its file."""
    lines = [header("Presets", "the presets' files"), PRESETS_INTRODUCTION]
    lines += ["| Preset | Extends | Description |", "|---|---|---|"]
    for path in sorted(PRESETS.glob("*.yaml")):
        text = path.read_text()
        comment = itertools.takewhile(lambda line: line.startswith("#"), text.splitlines())
        description = " ".join(line.removeprefix("#").strip() for line in comment)
        parent = yaml.safe_load(text).get("extends")
        link = f"[`{path.stem}`](../../pe_jax/presets/{path.name})"
        lines.append(f"| {link} | {f'`{parent}`' if parent else ''} | {description} |")
    return "\n".join([*lines, ""])


def header(title: str, source: str) -> str:
    return (
        f"# {title}\n\n<!-- `python docs/generate.py` writes this page from {source}. Do not edit it. -->\n"
    )


def names(tasks: list[str]) -> str:
    return ", ".join(f"`{task}`" for task in tasks)


def as_typed(value: object) -> str:
    """A value as a YAML file would have it."""
    if isinstance(value, tuple):
        value = value[0] if len(value) == 1 else list(value)
    text = yaml.safe_dump(value, default_flow_style=True)
    return f"`{text.splitlines()[0]}`"


PAGES = {"reference/config.md": config_page, "reference/presets.md": presets_page}

if __name__ == "__main__":
    for name, make_page in PAGES.items():
        (DOCS / name).write_text(make_page())
