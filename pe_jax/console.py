"""Where output goes: results to standard output, and everything else to standard error."""

from rich.console import Console

# Without markup, a name from the user prints as it is.
stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
