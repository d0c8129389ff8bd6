"""Which code a run's encoding and task are: what their classes use of the user's files, and of their modules."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

from etils import epath

from pe_jax import objects, used_code, user_modules
from pe_jax.config.sections import Config
from pe_jax.digests import sha256
from pe_jax.encodings import parse

KEYS = ("model.encoding", "task.name")  # that may name a file
MODULES = "code/modules"  # in a run
DIGITS = 12


@dataclasses.dataclass(frozen=True)
class Code:
    """The user's code that a config is made with.

    Attributes:
        files: The content of each file that the config names.
        modules: The content of each module of the user's own that those import, by its place under `sys.path`.
    """

    config: Config
    files: Mapping[str, bytes]
    modules: Mapping[str, bytes]

    @classmethod
    def current(cls, config: Config) -> "Code":
        """The code that this process would train with. It imports the files."""
        modules = {place: module.source or b"" for place, module in modules_of(config).items()}
        return cls(config, {file: parse.source(file) for file in config.code_files}, modules)

    @classmethod
    def stored(cls, config: Config, folder: epath.Path, digests: Mapping[str, str] | None) -> "Code":
        """The copies that a run keeps. It imports nothing. `digests` are those of its modules, if it has a record."""
        files = {file: copy.read_bytes() for file, copy in copies(config, folder).items() if copy.exists()}
        modules = {}
        for place, digest in (digests or {}).items():
            copy = folder / MODULES / place
            modules[place] = copy.read_bytes() if copy.exists() else f"raise LookupError({digest!r})".encode()
        return cls(config, files, modules)

    def names(self, *, with_files: bool = True) -> dict[str, str]:
        """The values of `KEYS`, with a digest after each file's name. Equal text means equal code.

        Without the files' names, the text stays the same when a file is renamed.
        """
        encoding, task = self.config.model.encoding, self.config.task.name

        def named(file: str, class_name: str) -> str:
            digest = used_code.digest(self.files[file], frozenset({class_name}), self.modules)[:DIGITS]
            return f"{Path(file).name if with_files else ''}@{digest}:{class_name}"

        if files := {parse.escaped(file): file for file in self.files}:
            pattern = rf"(?<![^\s,+*])({'|'.join(map(re.escape, files))}):(\w+)"
            encoding = re.sub(
                pattern, lambda match: parse.escaped(named(files[match[1]], match[2])), encoding
            )
        if self.config.task_file in self.files:
            task = named(str(self.config.task_file), task.rpartition(":")[2])
        if (
            self.config.objects and self.modules
        ):  # a fingerprint does not cover what a function imports as it runs
            imports = used_code.digest_of_whole(self.modules)[:DIGITS]
            encoding, task = (objects.NAME.sub(rf"\g<0>@{imports}", text) for text in (encoding, task))
        return dict(zip(KEYS, (encoding, task), strict=True))

    def digest(self) -> str:
        """The same for any two configs whose encodings and tasks are the same code, wherever their files are."""
        return sha256(repr(self.names(with_files=False)), DIGITS)


def is_same(config: Config, stored: Code, digests: Mapping[str, str] | None) -> bool:
    """Whether `config` names a run's code. `digests` are those of the run's modules, if it has a record of them."""
    current = Code.current(config)
    return current.digest() == with_unedited(stored, current, digests).digest()


def with_unedited(stored: Code, current: Code, digests: Mapping[str, str] | None) -> Code:
    """A run's code, with the current modules wherever they are not known to differ from its own."""
    unedited = {
        place: source
        for place, source in current.modules.items()
        if digests is None or digests.get(place) == sha256(source, DIGITS)
    }
    return dataclasses.replace(stored, modules={**stored.modules, **unedited})


def modules_of(config: Config) -> dict[str, user_modules.Module]:
    """The user's modules that the encoding and the task import. Their files run first, as one may extend `sys.path`."""
    names = [name for text in config.objects for name in objects.imports(objects.find(text))]
    for file in config.code_files:
        parse.import_file(Path(file).resolve())
        names += user_modules.of_source(parse.source(file))
    return user_modules.find(names)


def copies(config: Config, folder: epath.Path) -> dict[str, epath.Path]:
    """Where a run keeps its copy of each file."""
    return {file: folder / f"code/{n}-{Path(file).name}" for n, file in enumerate(config.code_files)}
