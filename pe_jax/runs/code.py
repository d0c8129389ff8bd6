"""The files of a user's own encodings and task, and the modules of theirs that those import.

A run keeps a copy of each. `config.identity` says which edits make them other code.
"""

import dataclasses
import functools
import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from etils import epath

from pe_jax import storage, user_modules
from pe_jax.config import identity
from pe_jax.config.identity import DIGITS, KEYS, MODULES, modules_of
from pe_jax.config.sections import Config
from pe_jax.digests import sha256
from pe_jax.encodings import parse
from pe_jax.errors import UserError, require

log = logging.getLogger(__name__)


class OtherModules(UserError):
    """A module that a run's code uses has been edited since its training."""


class Stored:
    """The code that a run was trained with. Opening it imports nothing.

    Args:
        digests: What `store_modules` gave, or None for a run that has no record of its modules.
        named: The files that the user has named. They stand in for the run's copies while they are the same code.
    """

    def __init__(
        self,
        config: Config,
        folder: epath.Path,
        digests: Mapping[str, str] | None,
        named: Collection[str] = (),
    ) -> None:
        self._config, self._folder, self._digests, self._named = config, folder, digests, named
        self._copies = identity.copies(config, folder)
        self._code = identity.Code.stored(config, folder, digests)

    def by_content(self) -> dict[str, str]:
        """`model.encoding` and `task.name`, with each file as its name and a digest of what its class uses."""
        return self._code.names()

    def config(self) -> Config:
        """The config, which names the run's copy of each file that has since been edited, moved or deleted."""
        places = {file: str(self._importable(file)) for file in self._code.files if not self._will_do(file)}
        return _with(self._config, _renamed(self._config, places))

    def named_in(self, config: Config) -> Config:
        """Another config with the same code, which names its files as `code/` has them."""
        return _with(config, _renamed(self._config, {}))

    def require_whole(self) -> None:
        for file, copy in self._copies.items():
            require(
                file in self._code.files,
                f"{copy} is missing, so the run's code is not known. If {file} is that code, copy it there",
            )

    def require_same_modules(self) -> None:
        """Imports the run's files, and raises unless what they use of their modules is as it was in training."""
        config = self.config()
        try:
            modules = modules_of(config)
        except Exception as error:  # a module that is missing, or that has been edited so that the file fails
            if not self._digests:
                raise
            raise OtherModules(
                f"the code of {self._folder} cannot be imported: {error!r} {self._remedy()}"
            ) from None
        if self._digests is None and modules:
            _warn_of_no_record(self._folder, ", ".join(modules))
        if not identity.is_same(config, self._code, self._digests):
            raise OtherModules(f"{self._folder} was trained with other code: {self._module_changes(config)}")

    def changes(self, config: Config) -> list[str]:
        """How the encoding and the task of `config` differ from the run's. Their files may lie anywhere."""
        self.require_whole()
        if identity.is_same(config, self._code, self._digests):
            return []
        edited = [
            f"{file} has been edited (to go on, name {self._importable(file)} in its place)"
            for file in config.code_files
            if file in self._code.files and not self._is_same_code(file)
        ]
        old, new = _renamed(self._config, {}), _renamed(config, {})
        named = [f"{key} is {old[key]} there and {new[key]} here" for key in KEYS if old[key] != new[key]]
        return edited or named or [self._module_changes(config)]

    def _will_do(self, file: str) -> bool:
        """Whether the user's file can be imported in the place of the run's copy."""
        if not Path(file).is_file():
            return False
        return (
            self._is_same_code(file) if file in self._named else parse.source(file) == self._code.files[file]
        )

    def _is_same_code(self, file: str) -> bool:
        now = dataclasses.replace(self._code, files={**self._code.files, file: parse.source(file)})
        return now.digest() == self._code.digest()

    def _module_changes(self, config: Config) -> str:
        modules = modules_of(config)
        digests, recorded = digests_of(modules), self._digests or {}
        differing = [
            f"{modules[place].path} has been edited" if place in modules else f"{place} is missing"
            for place in sorted({*recorded, *digests})
            if digests.get(place) != recorded.get(place)
        ]
        return f"{' and '.join(differing)} {self._remedy()}"

    def _remedy(self) -> str:
        return f"(to go on, restore the modules in {self._folder / MODULES}, and start Python again)"

    def _importable(self, file: str) -> epath.Path:
        copy, content = self._copies[file], self._code.files[file]
        if not storage.is_local(copy):
            copy = epath.Path(storage.cache(), "code", sha256(content, DIGITS), copy.name)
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


def digests_of(modules: Mapping[str, user_modules.Module]) -> dict[str, str]:
    return {
        place: sha256(module.source, DIGITS) for place, module in modules.items() if module.source is not None
    }


def store_modules(config: Config, folder: epath.Path) -> dict[str, str]:
    """Copies the modules that the config's code imports, and gives the digest of each."""
    modules = modules_of(config)
    for place, module in modules.items():
        storage.write(folder / MODULES / place, module.source or b"")
    return digests_of(modules)


def store(config: Config, folder: epath.Path) -> None:
    for file, copy in identity.copies(config, folder).items():
        storage.write(copy, parse.source(file))


@functools.cache
def _warn_of_no_record(folder: epath.Path, modules: str) -> None:
    log.warning("%s has no record of %s, so an edit since its training cannot be seen.", folder, modules)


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
