"""The API reference is made from the docstrings, so each public one must be whole."""

import dataclasses
import inspect
import re

import pytest

from tests import public

EXPORTED = {name: item for name, item in public.exported() if not inspect.ismodule(item)}
CLASSES = {name: item for name, item in EXPORTED.items() if inspect.isclass(item)}
FUNCTIONS = {name: item for name, item in EXPORTED.items() if name not in CLASSES} | {
    f"{name}.{key}": member
    for name, cls in CLASSES.items()
    for key, member in public.members(cls)
    if inspect.isroutine(member)
}


def described(item):
    """The names that its Args or Attributes describe."""
    sections = re.findall(r"(?m)^(?:Args|Attributes):\n((?:    .*\n?)+)", inspect.getdoc(item) or "")
    return set(re.findall(r"\w+", " ".join(re.findall(r"(?m)^    (\S[^:]*):", "".join(sections)))))


def test_the_manual_shows_every_public_name():
    assert {name.rpartition(".")[2] for name in EXPORTED} - public.shown() == set()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_args_returns_and_an_example(name):
    function, text = FUNCTIONS[name], inspect.getdoc(FUNCTIONS[name]) or ""
    assert inspect.signature(function).parameters.keys() - {"self"} - described(function) == set()
    assert (
        re.search(r"(?m)^(Returns|Yields):$", text) or inspect.signature(function).return_annotation is None
    )
    assert re.search(r"(?m)^ *(>>> |Examples?:$)", text)


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_describes_each_field(name):
    cls = CLASSES[name]
    fields = (
        [x.name for x in dataclasses.fields(cls) if not x.kw_only] if dataclasses.is_dataclass(cls) else []
    )
    assert cls.__doc__
    assert {*fields, *getattr(cls, "_fields", ())} - {
        x for base in cls.__mro__ for x in described(base)
    } == set()
