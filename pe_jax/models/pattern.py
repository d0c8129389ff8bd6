"""A model's layers as one line of text, such as `3*rope+window(32), nope`."""

import dataclasses
import re
from typing import NamedTuple, TypeVar

from pe_jax import values
from pe_jax.encodings import parse
from pe_jax.encodings.base import Encoding
from pe_jax.encodings.compose import Compose, Composite, walk
from pe_jax.encodings.hope import HoPE
from pe_jax.encodings.nope import NoPE
from pe_jax.encodings.rope import RoPE, with_scaling
from pe_jax.encodings.scalings import Scaling
from pe_jax.errors import require
from pe_jax.kernels.tokens import FARTHEST
from pe_jax.models.mixers import options
from pe_jax.models.mixers.options import Canon, MixerOptions

T = TypeVar("T")

_REPEAT = re.compile(r"(?s)(?:(\d{1,9})\s*\*)?\s*(.*)")
_TERM = re.compile(r"(?is)(window|chunk|conv)\s*(?:\((.*)\))?")


class LayerKind(NamedTuple):
    """What may differ from one layer to the next."""

    encoding: Encoding
    window: int | None  # how many tokens it sees at most, its own included
    chunk: int | None = None  # it sees only the tokens whose position // chunk is its own
    conv: int | None = None  # how many tokens a convolution mixes before attention
    mixer: MixerOptions | None = None  # what it has in place of attention
    canon: Canon | None = None

    @property
    def attends(self) -> bool:
        return self.mixer is None

    @property
    def parts(self) -> tuple[Encoding, ...]:
        return self.encoding.parts if isinstance(self.encoding, Compose) else (self.encoding,)

    @property
    def terms(self) -> list[str]:
        """The text of all that it has beside its encoding. A mixer is only named."""
        sizes = {"window": self.window != self.chunk and self.window, "chunk": self.chunk, "conv": self.conv}
        terms = [self.mixer.name] if self.mixer else []
        terms += [f"{name}({size})" for name, size in sizes.items() if size]
        return [*terms, str(self.canon)] if self.canon else terms

    def __str__(self) -> str:
        encodings = [type(part).__name__ for part in self.parts if self.attends or part != NoPE()]
        return "+".join(encodings + self.terms)


class Entry(NamedTuple):
    """A run of like layers. Its encoding is still text, so that reading a config imports nothing."""

    repeats: int
    encoding: str
    sizes: dict[str, int]  # of its window, chunk and conv
    mixer: MixerOptions | None = None
    canon: Canon | None = None

    def __str__(self) -> str:
        encoding = None if self.mixer and self.encoding == "nope" else self.encoding
        sizes = (f"{name}({size})" for name, size in self.sizes.items())
        terms = "+".join(str(term) for term in (encoding, self.mixer, *sizes, self.canon) if term)
        return terms if self.repeats == 1 else f"{self.repeats}*{terms}"

    def kind(self, length: int, window: int | None, is_causal: bool) -> LayerKind:
        """For sequences of `length` tokens, with `window` unless the entry has its own."""
        window, chunk = self.sizes.get("window", window), self.sizes.get("chunk")
        reach = min(filter(None, (window, chunk)), default=None)
        encoding = parse.parse(self.encoding).at_length(length)
        encoding = encoding if is_causal else encoding.for_encoder()
        return LayerKind(encoding, reach, chunk, self.sizes.get("conv"), self.mixer, self.canon)


def entries(line: str) -> list[Entry]:
    """The entries of a line, each in the form that means the same from anywhere.

    >>> [str(entry) for entry in entries("3 * RoPE + window(1k), conv(4)")]
    ['3*rope+window(1024)', 'nope+conv(4)']
    """
    return [_entry(text) for text in values.split(line)]


def trained_at(line: str, length: int) -> str:
    """The line for a model that goes on from one that was trained at `length`, which HoPE must keep to.

    >>> trained_at("3*hope+window(8), pope", 128)
    '3*hope(length=128)+window(8), pope'
    """

    def pinned(encoding: Encoding) -> Encoding:
        if isinstance(encoding, HoPE):
            return dataclasses.replace(encoding, length=encoding.length or length)
        return encoding.mapped(pinned) if isinstance(encoding, Composite) else encoding

    def pinned_text(term: str) -> str:
        has_hope = re.search(r"(?i)\bhope\b", term) and not parse.files(term)
        return parse.text_of(pinned(parse.parse(term))) if has_hope else term

    def pinned_entry(entry: Entry) -> Entry:
        return entry._replace(encoding="+".join(map(pinned_text, values.split(entry.encoding, "+"))))

    return ", ".join(str(pinned_entry(entry)) for entry in entries(line))


def period(items: tuple[T, ...]) -> tuple[T, ...]:
    """The shortest run that `items` repeats."""
    return next(items[:n] for n in range(1, len(items) + 1) if items[:n] * (len(items) // n) == items)


def scaled(pattern: tuple[LayerKind, ...], scaling: Scaling) -> tuple[LayerKind, ...]:
    """The layers with this scaling in the RoPE of the global layers, and wherever else that RoPE is used.

    Windowed layers that have a RoPE of their own, as Gemma 3's do, keep it: a longer text gives them no longer lag.
    If no global layer has a RoPE, the scaling is for those of the windowed layers.
    """

    def ropes(kind: LayerKind) -> set[Encoding]:
        return {part for part, _ in walk(kind.encoding) if isinstance(part, RoPE)}

    global_ropes = {rope for kind in pattern if kind.window is None for rope in ropes(kind)}

    def with_new_scaling(kind: LayerKind) -> LayerKind:
        if global_ropes and ropes(kind).isdisjoint(global_ropes):
            return kind
        return kind._replace(encoding=with_scaling(kind.encoding, scaling))

    return tuple(map(with_new_scaling, pattern))


def _entry(text: str) -> Entry:
    repeats, terms = _REPEAT.findall(text)[0]
    require(int(repeats or 1) > 0, f"{text!r} has no layers: leave it out")
    encodings, sizes, parts = [], {}, {}
    for term in values.split(terms, "+"):
        if part := options.parse(term):
            role = "canon" if isinstance(part, Canon) else "mixer"
            require(role not in parts, f"{text!r} has two of {role}")
            parts[role] = part
            continue
        if not (found := _TERM.fullmatch(term)):
            encodings.append(parse.canonical(term))
            continue
        require((name := found[1].lower()) not in sizes, f"{text!r} has two of {name}")
        sizes[name], least = values.convert(int, found[2] or "", f"the N of {name}(N)"), 1 + (name == "conv")
        require(sizes[name] >= least, f"the N of {name}(N) must be {least} or more, not {sizes[name]}")
        most = options.LONGEST_CONVOLUTION if name == "conv" else FARTHEST
        require(sizes[name] <= most, f"the N of {name}(N) may be at most {most:,}, not {sizes[name]:,}")
    entry = Entry(int(repeats or 1), "+".join(encodings) or "nope", sizes, **parts)
    if entry.mixer:
        lack = f"{text!r} has {entry.mixer.name} in place of attention"
        require(sizes.keys() <= {"conv"}, f"{lack}, so it can have no window or chunk")
        require(
            not (entry.canon and "B" in entry.canon.sites),
            f"{lack}, so it lacks Canon's site B: write canon(sites=ACD)",
        )
    return entry
