"""Finds the part of the user's code that a class depends on, by reading it. Nothing is run.

Comments, docstrings and layout never count. Nor does a definition that the class cannot reach. Where it is not plain
that a statement is without effect on the class, the statement counts.
"""

import ast
import contextlib
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from pe_jax.digests import sha256

Names = frozenset[str]

EVERYTHING: Names = frozenset({"*"})

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
# With any of these, code can reach a definition without naming it.
_REFLECTION = {"globals", "eval", "exec", "__import__", "import_module", "modules", "__subclasses__"}
_SCRIPT = "__name__ == '__main__'"


class _Used(NamedTuple):
    """The statements that count in one file, and the names that they need from each module that it imports."""

    text: str
    needs: dict[str, Names]


def digest(source: bytes, names: Names, modules: Mapping[str, bytes]) -> str:
    """A digest of all that some names of a file depend on.

    Args:
        source: The file's content.
        names: What is used of it.
        modules: The content of each module of the user's own that it may import, by its place, such as `kit/rates.py`.

    >>> first = digest(b"RATE = 1\\nclass A: rate = RATE", frozenset("A"), {})
    >>> first == digest(b"RATE = 1  # a comment\\nclass A: rate = RATE\\nclass B: pass", frozenset("A"), {})
    True
    """
    places = {_module_name(place): place for place in modules}
    packages = {name.partition(".")[0] for name in places}
    root = _used(source, names, None, packages)
    texts: dict[str, str] = {}
    wanted: dict[str, Names] = {}
    waiting = list(root.needs.items())
    while waiting:
        module, needed = waiting.pop()
        if module not in places or (module in wanted and needed <= wanted[module]):
            continue
        wanted[module] = wanted.get(module, frozenset()) | needed
        package = _module_name(places[module].rpartition("/")[0])
        used = _used(modules[places[module]], wanted[module], package, packages)
        texts[module] = used.text
        waiting += used.needs.items()
    return sha256(repr((root.text, sorted((module, text) for module, text in texts.items() if text))))


def digest_of_whole(modules: Mapping[str, bytes]) -> str:
    """A digest of every statement in these modules."""
    return sha256(
        repr([(place, _used(modules[place], EVERYTHING, None, set()).text) for place in sorted(modules)])
    )


def _module_name(place: str) -> str:
    return place.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _used(source: bytes, names: Names, package: str | None, users_packages: set[str]) -> _Used:
    try:
        statements = list(_statements(ast.parse(source)))
    except (SyntaxError, ValueError):  # it cannot run, so it is like no code that could
        return _Used(repr(source), {})
    kept = _reachable(statements, names, users_packages)

    needs: dict[str, Names] = {}
    for statement in statements:
        is_kept = statement in kept
        # An import that is not used still runs its module, which may have effects.
        for node in ast.walk(statement) if is_kept else [statement]:
            for module, needed in _needs(node, kept, names, package):
                needs[module] = needs.get(module, frozenset()) | (needed if is_kept else frozenset())
    return _Used("\n".join(map(ast.unparse, kept)), needs)


def _statements(tree: ast.Module) -> Iterator[ast.stmt]:
    """What runs when a file is imported, with no docstrings, and with one name to each import."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)):
            node.body = [statement for statement in node.body if not _is_idle(statement)]
    for statement in tree.body:
        if isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (
                ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names
            )
        elif isinstance(statement, ast.If) and ast.unparse(statement.test) == _SCRIPT:
            yield from statement.orelse
        else:
            yield statement


def _is_idle(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)


def _reachable(statements: list[ast.stmt], names: Names, users_packages: set[str]) -> list[ast.stmt]:
    """The statements that have an effect, and those that define `names` or anything that a kept statement reads."""
    by_user = (statement for statement in statements if not _imports_library(statement, users_packages))
    defined = set().union(*map(_bound, by_user))
    kept = {statement for statement in statements if _has_effect(statement, defined)}
    while True:
        read = set(names).union(*map(_words, kept))
        if read & (_REFLECTION | EVERYTHING):
            return statements
        reached = {statement for statement in statements if _bound(statement) & read}
        if reached <= kept:
            return [statement for statement in statements if statement in kept]
        kept |= reached


def _imports_library(statement: ast.stmt, users_packages: set[str]) -> bool:
    if isinstance(statement, ast.Import):
        return statement.names[0].name.partition(".")[0] not in users_packages
    if isinstance(statement, ast.ImportFrom) and not statement.level:
        return str(statement.module).partition(".")[0] not in users_packages
    return False


def _bound(statement: ast.stmt) -> set[str]:
    """The global names that a statement defines."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return set(map(_local_name, statement.names))
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _local_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _words(statement: ast.AST) -> set[str]:
    """The names that a statement may read. A string may be one, as in an annotation."""
    words = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            words.add(node.id)
        elif isinstance(node, ast.Attribute) and node.attr in _REFLECTION:
            words.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            words |= {node.value} - _REFLECTION
    return words


def _has_effect(statement: ast.stmt, defined: set[str]) -> bool:
    """Whether running a statement may do more than define its names.

    A call of the user's code may change any of its state, and a random draw changes the draws after it.
    """
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__" or statement.names[0].name == "*"
    if not isinstance(statement, (ast.Import, ast.Assign, ast.AnnAssign, *_DEFINITIONS)):
        return True
    for node in _run_at_once(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return True
        for callee in [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", []):
            text = ast.unparse(callee)
            if _words(callee) & {*defined, "setattr"} or ("random." in text and not text.startswith("jax.")):
                return True
    return False


def _run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """As `ast.walk`, without the bodies of functions."""
    yield node
    body = node.body if isinstance(node, _FUNCTIONS) else [node.body] if isinstance(node, ast.Lambda) else []
    for child in ast.iter_child_nodes(node):
        if child not in body:
            yield from _run_at_once(child)


def _needs(
    node: ast.AST, kept: list[ast.stmt], exported: Names, package: str | None
) -> Iterator[tuple[str, Names]]:
    """Each module that an import statement may run, with what is needed of it."""
    for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
        module = alias.name
        if isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import outside a package, which cannot run
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                module = f"{parent}.{alias.name}"  # which need not be a module
        is_passed_on = {_local_name(alias), *EVERYTHING} & exported
        members = EVERYTHING if is_passed_on else _members_read(kept, alias)
        yield module, members
        is_binding_its_package = isinstance(node, ast.Import) and not alias.asname
        while "." in module:
            module, _, member = module.rpartition(".")
            yield module, frozenset({member}) | (members if is_binding_its_package else frozenset())


def _members_read(statements: Iterable[ast.stmt], alias: ast.alias) -> Names:
    """The attributes that are read of an imported module. If the module is passed around whole, that is any."""
    members = set()
    whole_name = alias.asname or alias.name
    for statement in statements:
        nodes = list(ast.walk(statement))
        owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.Name | ast.Attribute) and node not in owners:
                path = ast.unparse(node)
                if path in (whole_name, _local_name(alias)):
                    return EVERYTHING
                if path.startswith(f"{_local_name(alias)}."):
                    members.update(path.split(".")[1:])
    return frozenset(members)
