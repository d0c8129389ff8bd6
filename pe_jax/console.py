"""Where output goes: results to standard output, and everything else to standard error."""

from collections.abc import Iterable
from typing import Any

import rich.console
from rich.segment import Segment
from rich.text import Text

from pe_jax import waiting
from pe_jax.errors import printable


class Console(rich.console.Console):
    """A name from the user prints as it is: it is not markup, and its control characters are escaped."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, soft_wrap=True, **options)

    def print(self, *objects: Any, **options: Any) -> None:
        waiting.note_output()
        super().print(*objects, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def render(self, *arguments: Any, **options: Any) -> Iterable[Segment]:
        """Also escapes what was never a plain string, such as a progress bar's label."""
        for each in super().render(*arguments, **options):
            yield each if each.control else each._replace(text=printable(each.text))


stdout, stderr = Console(), Console(stderr=True)
