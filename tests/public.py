"""The public Python names: those in an `__all__`, and those of their members that the manual shows."""

import importlib
import inspect
import re

from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def shown():
    """The words in the manual's code. The API reference does not count, since it is made from the source."""
    manual = "".join(page.read_text() for page in PAGES if page.name != "api.md")
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`\n]+`", manual, re.DOTALL))))


def exported():
    """Each name in an `__all__`, in full, with what it names."""
    for path in sorted((ROOT / "pe_jax").rglob("*.py")):
        if path == ROOT / "pe_jax/__init__.py" or "\n__all__ = " in path.read_text():
            dotted = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            module = importlib.import_module(dotted)
            yield from ((f"{dotted}.{name}", getattr(module, name)) for name in module.__all__)


def members(cls):
    """The methods and properties that the class adds to those of its bases, where the manual shows them."""
    inherited = {name for base in cls.__bases__ for name in dir(base)}
    for name in sorted(vars(cls).keys() & shown() - inherited):
        member = getattr(cls, name)
        if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
            yield name, member
