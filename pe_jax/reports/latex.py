"""A report's tables as LaTeX. They compile with any engine, and a name from the user is only ever text."""

import re
import string
import unicodedata
from collections.abc import Sequence

from pe_jax.reports.formats import Section, marked, one_line

_PREAMBLE = r"""% Needs \usepackage{booktabs}. With \usepackage{graphicx}, a table that is too wide shrinks to fit.
\providecommand{\resizebox}[3]{#3}"""
_TABLE = string.Template(r"""\begin{table}[htbp]
\centering
\caption{$caption}
\label{tab:$name}
\smallskip
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
\begin{tabular}{$columns}
\toprule
$header
\midrule
$body
\bottomrule
\end{tabular}}
\end{table}""")
_FLOATS = 16  # tables between page breaks, as LaTeX holds only so many that wait for a place

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi "
    "psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_SYMBOLS = {
    unicodedata.lookup(
        f"greek {'small' if name.islower() else 'capital'} letter {name.replace('mbd', 'md')}"
    ): name
    for name in _GREEK.split()  # Unicode spells it "lamda"
}
_SYMBOLS |= {"\u00b1": "pm", "\u00d7": "times", "\u00b7": "cdot", "\u00b5": "mu", "\u2020": "dagger"}
_SYMBOLS |= {"\u221e": "infty", "\u2192": "rightarrow", "\u2264": "leq", "\u2265": "geq", "\u2248": "approx"}
_SYMBOLS |= {"\u221a": "surd"}
_ESCAPES = {
    **{character: f"\\{character}" for character in "&%#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},  # arguments after \\, and a ligature
    **{character: f"$\\{name}$" for character, name in _SYMBOLS.items()},
    "$": r"$\mathdollar$",  # as \$ takes a font that may be a bitmap
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\u2212": "$-$",
    "\u00b2": "$^2$",
}

# What pdfLaTeX can set with its default fonts, beside ASCII: these, and most letters with one of the accents.
_PLAIN = (
    "\u00df\u00e6\u00c6\u00f8\u00d8\u0153\u0152\u0142\u0141\u0131\u2013\u2014\u2018\u2019\u201c\u201d\u2026"
)
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")


def tables(sections: Sequence[Section], warnings: Sequence[str]) -> str:
    """Tables to `\\input` in a document that uses booktabs. Each has the label `tab:NAME`."""
    blocks = ["\n".join([_PREAMBLE, *(f"% Warning: {one_line(warning)}" for warning in warnings)])]
    for number, (grid, name, _) in enumerate(sections, 1):
        columns = "l" * grid.labels + "r" * (len(grid.header) - grid.labels)
        if grid.labels == len(grid.header):  # the last is running text
            columns = columns[:-1] + r"p{0.6\linewidth}"
        header, *rows = marked(grid, escape, r"\textbf{{{}}}")
        rows = [row[: grid.labels] + list(map(_signed, row[grid.labels :])) for row in rows]
        caption = f"{grid.title.removesuffix('.')}. {grid.note}".strip()
        body = "\n".join(map(_row, rows))
        table = _TABLE.substitute(
            caption=escape(caption), name=name, columns=columns, header=_row(header), body=body
        )
        blocks.append(table + "\n\\clearpage" * (number % _FLOATS == 0))
    return "\n\n".join(blocks) + "\n"


def escape(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(map(_character, unicodedata.normalize("NFC", one_line(text)))))


def _character(character: str) -> str:
    """One that pdfLaTeX has no font for is itself with XeLaTeX and LuaLaTeX, and otherwise its number."""
    if character in _ESCAPES:
        return _ESCAPES[character]
    is_accented = character < "\u0180" and _ACCENTED.fullmatch(unicodedata.normalize("NFD", character))
    if character.isascii() or character in _PLAIN or is_accented:
        return character
    return rf"{{\ifdefined\Umathchar{{{character}}}\else[U+{ord(character):04X}]\fi}}"


def _signed(figure: str) -> str:
    return "--" if figure == "-" else re.sub(r"-(?=\d|inf)", "$-$", figure)


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
