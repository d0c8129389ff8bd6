"""The files of a user's own encodings and task, and the modules of theirs that those import.

A run keeps a copy of each, and knows it by its content.
"""

import dataclasses
import functools
import logging
import re
from collections.abc import Mapping
from pathlib import Path

from etils import epath

from pe_jax import objects, storage, user_modules
from pe_jax.config.sections import Config
from pe_jax.digests import sha256
from pe_jax.encodings import parse
from pe_jax.errors import UserError, require

log = logging.getLogger(__name__)

KEYS = ("model.encoding", "task.name")  # that may name a file

_MODULES = "code/modules"
_DIGITS = 12  # of a file's digest


class Stored:
    """The code that a run was trained with. Opening it imports nothing.

    Args:
        modules: What `store_modules` gave, or None for a run that has no record of them.
    """

    def __init__(self, config: Config, folder: epath.Path, modules: Mapping[str, str] | None) -> None:
        self._folder, self._modules = folder, modules
        self._config, self._copies = config, _copies(config, folder)
        self._contents = {file: copy.read_bytes() for file, copy in self._copies.items() if copy.exists()}

    def by_content(self) -> dict[str, str]:
        """`model.encoding` and `task.name`, with each file as its name and a digest of its content and its imports."""
        imports = repr(sorted(self._modules.items())).encode() if self._modules else b""
        names = {
            file: f"{Path(file).name}@{sha256(code + imports, _DIGITS)}"
            for file, code in self._contents.items()
        }
        values = _renamed(self._config, names)
        if not imports:
            return values
        return {
            key: objects.NAME.sub(rf"\g<0>@{sha256(imports, _DIGITS)}", value)
            for key, value in values.items()
        }

    def config(self) -> Config:
        """The config, which names the run's copy of each file that has since been edited, moved or deleted."""
        places = {
            file: str(self._importable(file))
            for file, content in self._contents.items()
            if not Path(file).is_file() or parse.source(file) != content
        }
        return _with(self._config, _renamed(self._config, places))

    def named_in(self, config: Config) -> Config:
        """Another config with the same code, which names its files as `code/` has them."""
        return _with(config, _renamed(self._config, {}))

    def require_whole(self) -> None:
        for file, copy in self._copies.items():
            require(
                file in self._contents,
                f"{copy} is missing, so the run's code is not known. If {file} is that code, copy it there",
            )

    def require_same_modules(self) -> None:
        """Imports the run's files, and raises unless the modules that they import are those of its training."""
        config = self.config()
        try:
            modules = modules_of(config)
        except Exception as error:  # a module that is missing, or that has been edited so that the file fails
            if not self._modules:
                raise
            raise UserError(
                f"the code of {self._folder} cannot be imported: {error!r} {self._remedy()}"
            ) from None
        if self._modules is None and modules:
            _warn_of_no_record(self._folder, ", ".join(modules))
        changes = self._module_changes(modules)
        require(not changes, f"{self._folder} was trained with other code: {'; '.join(changes)}")

    def changes(self, config: Config) -> list[str]:
        """How the encoding and the task of `config` differ from the run's. Their files may lie anywhere."""
        self.require_whole()
        theirs = {file: sha256(content, _DIGITS) for file, content in self._contents.items()}
        ours = {file: sha256(parse.source(file), _DIGITS) for file in config.code_files}
        edited = [
            f"{file} has been edited (to go on, name {self._importable(file)} in its place)"
            for file in ours
            if ours[file] != theirs.get(file, ours[file])
        ]
        old, new, same = (
            _renamed(self._config, {}),
            _renamed(config, {}),
            _renamed(self._config, theirs).items(),
        )
        differing = [key for key, value in _renamed(config, ours).items() if (key, value) not in same]
        named = [f"{key} is {old[key]} there and {new[key]} here" for key in differing]
        return edited or named or self._module_changes(modules_of(config))

    def _module_changes(self, modules: Mapping[str, user_modules.Module]) -> list[str]:
        if self._modules is None:
            return []
        digests = digests_of(modules)
        differing = [
            f"{modules[place].path} has been edited" if place in modules else f"{place} is missing"
            for place, digest in self._modules.items()
            if digests.get(place) != digest
        ]
        return [f"{' and '.join(differing)} {self._remedy()}"] if differing else []

    def _remedy(self) -> str:
        return f"(to go on, restore the modules in {self._folder / _MODULES}, and start Python again)"

    def _importable(self, file: str) -> epath.Path:
        copy, content = self._copies[file], self._contents[file]
        if not storage.is_local(copy):
            copy = epath.Path(storage.cache(), "code", sha256(content, _DIGITS), copy.name)
            storage.write(copy, content)
        return storage.resolved(copy)


def require_current(config: Config) -> None:
    """Raises if this process imported a file before its last edit, since it would train with the old code."""
    for file in config.code_files:
        is_current = parse.source(file) == Path(file).read_bytes()
        require(is_current, f"{file} has been edited since it was imported: start Python again")
    for module in modules_of(config).values():
        require(
            module.is_current(), f"{module.path} has been edited since it was imported: start Python again"
        )


def modules_of(config: Config) -> dict[str, user_modules.Module]:
    """The user's modules that the encoding and the task import. Their files run first, as one may extend `sys.path`."""
    names = [name for text in config.objects for name in objects.imports(objects.find(text))]
    for file in config.code_files:
        parse.import_file(Path(file).resolve())
        names += user_modules.of_source(parse.source(file))
    return user_modules.find(names)


def digests_of(modules: Mapping[str, user_modules.Module]) -> dict[str, str]:
    return {
        place: sha256(module.source, _DIGITS)
        for place, module in modules.items()
        if module.source is not None
    }


def store_modules(config: Config, folder: epath.Path) -> dict[str, str]:
    """Copies the modules that the config's code imports, and gives the digest of each."""
    modules = modules_of(config)
    for place, module in modules.items():
        storage.write(folder / _MODULES / place, module.source or b"")
    return digests_of(modules)


def store(config: Config, folder: epath.Path) -> None:
    for file, copy in _copies(config, folder).items():
        storage.write(copy, parse.source(file))


@functools.cache
def _warn_of_no_record(folder: epath.Path, modules: str) -> None:
    log.warning("%s has no record of %s, so an edit since its training cannot be seen.", folder, modules)


def _copies(config: Config, folder: epath.Path) -> dict[str, epath.Path]:
    return {file: folder / f"code/{n}-{Path(file).name}" for n, file in enumerate(config.code_files)}


def _renamed(config: Config, names: Mapping[str, str]) -> dict[str, str]:
    """The values of `KEYS`, with these names in the place of files."""
    encoding, task = config.model.encoding, config.task.name
    if escaped := {parse.escaped(file): parse.escaped(name) for file, name in names.items()}:
        pattern = "|".join(map(re.escape, sorted(escaped, key=len, reverse=True)))
        encoding = re.sub(pattern, lambda found: escaped[found[0]], encoding)
    if (file := config.task_file) and file in names:
        task = names[file] + task.removeprefix(file)
    return dict(zip(KEYS, (encoding, task), strict=True))


def _with(config: Config, values: Mapping[str, str]) -> Config:
    model = dataclasses.replace(config.model, encoding=values["model.encoding"])
    return dataclasses.replace(
        config, model=model, task=dataclasses.replace(config.task, name=values["task.name"])
    )
