"""What `make docs` changes, so that the pages and docstrings can stay as they read best in the repository."""

import re
import textwrap

import griffe

import pe_jax


def on_page_markdown(markdown, **page):
    """A link to a source file has nowhere to lead on the site, so only its text stays."""
    return re.sub(r"\[([^\]]*)\]\(\.\./\.\./[^)]*\)", r"\1", markdown)


class FencedExamples(griffe.Extension):
    """Markdown would read a doctest as a quotation, and an example's lines as a paragraph."""

    def on_instance(self, *, obj, **details):
        if obj.docstring:
            example = r"(?m)^Examples?:\n((?:    .*\n?|\n)+)|^((?:>>> .*\n?)(?:.+\n?)*)"
            obj.docstring.value = re.sub(example, _fenced, obj.docstring.value)


class Exports(griffe.Extension):
    """`pe_jax.__all__` is computed, so it cannot be read from the source."""

    def on_module_members(self, *, mod, **details):
        if mod.path == "pe_jax":
            mod.exports = pe_jax.__all__


def _fenced(found):
    return f"```python\n{textwrap.dedent(found[1] or found[2]).strip()}\n```\n\n"
