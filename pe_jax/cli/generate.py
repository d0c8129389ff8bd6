"""Prints a prompt's continuation as it is made, or its translation; or writes it as MIDI."""

import logging
import sys

from etils import epath

from pe_jax import hosts, storage, values, waiting
from pe_jax.api import generation
from pe_jax.api.models import Runs
from pe_jax.cli import commands, common
from pe_jax.data import text
from pe_jax.data.readers import music
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.errors import printable, require
from pe_jax.models.generation import check_size
from pe_jax.models.language import TokenModel

log = logging.getLogger(__name__)


def main(arguments: commands.Generate) -> None:
    scaling = values.split(arguments.scaling)
    runs = Runs(arguments.runs, arguments.mesh, arguments.trust_code, scaling, dtype=arguments.dtype)
    (prompt, piece), shown = _prompt(arguments, runs), 0
    echo = "" if arguments.chat else prompt  # a reply is printed alone
    if arguments.out:
        tokenizer = runs.one(TokenModel).tokenizer()
        check_size(count := arguments.samples or 1, 1)
        paths = _midi_files(arguments.out, count, tokenizer, piece)

    def show(so_far: str) -> None:
        nonlocal shown
        _print((echo + so_far)[shown:])
        shown = len(echo + so_far)

    keys = *generation.CONTINUING, *generation.TRANSLATING
    options = {key: value for key in keys if (value := getattr(arguments, key)) is not None}
    if not arguments.chat:
        del options["chat"]
    rows = generation.generate(runs, prompt, None if arguments.json or arguments.out else show, **options)
    if arguments.out and hosts.is_leader():
        for path, row in zip(paths, rows, strict=True):
            storage.write(path, music.written(f"{prompt} {row['text']}", tokenizer, piece))
            log.info("Wrote %s", path)
    if arguments.json:
        common.print_json(rows)
    elif arguments.out:
        return
    elif "tokens" in rows[0]:
        _print(("\n---\n".join(echo + row["text"] for row in rows) + "\n")[shown:])
    else:
        _print("".join(row["text"].replace("\n", " ") + "\n" for row in rows))


def _print(part: str) -> None:
    """A model may write anything, and a terminal would obey its control characters."""
    print(printable(part, keep="\n\t") if sys.stdout.isatty() else part, end="", flush=True)
    if part:
        waiting.note_output()


def _prompt(arguments: commands.Generate, runs: Runs) -> tuple[str, epath.Path | None]:
    """The prompt, and the MIDI file that it is from, if any."""
    path = None if arguments.prompt_file is None else storage.path(arguments.prompt_file)
    require(path is None or arguments.prompt is None, "give --prompt or --prompt-file, not both")
    if path is not None and music.is_named(path):
        return music.read(path, runs.one(TokenModel).tokenizer(), arguments.bars), path
    require(arguments.bars is None, "--bars needs a MIDI file as --prompt-file")
    return common.checked(arguments.prompt or "", "--prompt") if path is None else text.read(path), None


def _midi_files(name: str, count: int, tokenizer: Tokenizer, prompt: epath.Path | None) -> list[epath.Path]:
    """Where each sample goes. What would stop one being written is raised before any is made."""
    require(music.is_named(path := storage.path(name)), f"--out must name a .mid file, not {name}")
    music.written("", tokenizer)
    paths = [path.parent / f"{path.stem}-{n + 1}{path.suffix}" for n in range(count)] if count > 1 else [path]
    is_safe = prompt is None or storage.resolved(prompt) not in map(storage.resolved, paths)
    require(is_safe, f"--out would replace the prompt, {prompt}")
    return paths
