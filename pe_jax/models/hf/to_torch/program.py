"""A function in torch that is being written, one expression at a time, and its source text."""

import ast
import builtins
import collections
import keyword
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

Shape = tuple[Any, ...]  # of integers and symbolic sizes

_REFERENCE = re.compile(r"\$(\d+)")
_VIEW = re.compile(r"[$\w]+(\['\w*'\])?(\[(:|None|0|, )+\])+")  # it costs nothing, so it needs no name
_LONGEST_INLINED = 56  # characters
_RESERVED = {"torch", "functional", "math", "device", "self", "on", *keyword.kwlist, *dir(builtins)}
_DTYPES = (
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
)


class Untranslatable(Exception):
    """Its text names what has no counterpart in torch."""


class Value(NamedTuple):
    """An array. It is broadcast only when it must be, so its `shape` may be () or have ones where JAX's has not."""

    shape: Shape
    dtype: Any
    code: str = ""  # an argument, or a reference to an expression of the program
    constant: Any = None  # the array, if it is known when the program is written

    @classmethod
    def known(cls, array: Any) -> "Value":
        if not jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
            array = np.asarray(array)
            if array.size and (array == array.flat[0]).all():
                array = np.asarray(array.flat[0])
        return cls(array.shape, array.dtype, constant=array)

    @property
    def is_number(self) -> bool:
        return self.constant is not None and self.shape == ()


class Program:
    """Expressions refer to earlier ones as $0, $1 and so on. `body` gives those names, or writes them in place.

    Attributes:
        label: The variable that the JAX source assigns to where it is now being read, if any.
        constants: The source of each constant tensor, with its name. The functions of one file share them.
    """

    def __init__(self, constants: dict[str, str]) -> None:
        self.label: str | None = None
        self.constants = constants
        self._numbers: dict[str, int] = {}
        self._labels: list[str | None] = []
        self._arrays: dict[int, np.ndarray] = {}

    def add(self, expression: str) -> str:
        """A reference to the expression. One that is added twice is computed once."""
        if _REFERENCE.fullmatch(expression):
            return expression
        if expression not in self._numbers:
            self._numbers[expression] = len(self._labels)
            self._labels.append(self.label)
        return f"${self._numbers[expression]}"

    def operand(self, value: Value) -> str:
        """The value as an operator takes it, which may be as a Python number."""
        return f"({number(value.constant)})" if value.is_number else self.tensor(value)

    def tensor(self, value: Value, shape: Shape | None = None) -> str:
        """The value as a tensor, which is broadcast to `shape` if that is given."""
        shape = value.shape if shape is None else shape
        if value.is_number:
            dtype = dtype_of(value.dtype)
            return self.add(
                f"torch.full({sizes(shape)}, {number(value.constant)}, dtype={dtype}, device=device)"
            )
        code = value.code
        if value.constant is not None:
            dtype_of(value.dtype)
            code = self.add(f"constant {value.dtype} {value.shape} {value.constant.tobytes().hex()}")
            self._arrays[int(code[1:])] = value.constant
        return code if shape == value.shape else self.add(f"{code}.expand({sizes(shape)})")

    def body(self, result: str, arguments: Iterable[str]) -> list[str]:
        """The statements that compute and return `result`, without those that it does not need."""
        expressions = list(self._numbers)
        views = {index for index, expression in enumerate(expressions) if _VIEW.fullmatch(expression)}
        users = collections.defaultdict(list)  # for each expression, the label of each use of it
        for index in _references(result):
            users[index].append(self._labels[index])
        for index in reversed(range(len(expressions))):
            for used in _references(expressions[index]) if index in users else ():
                users[used] += users[index] if index in views else [self._labels[index]]

        statements, taken = [], _RESERVED | set(arguments)
        written: dict[int, str] = {}

        def filled(expression: str) -> str:
            text = _REFERENCE.sub(lambda match: f"({written[int(match[1])]})", expression)
            return ast.unparse(_JoinViews().visit(ast.parse(text)))  # without needless parentheses

        for index in sorted(users):
            label = self._labels[index]
            if index in self._arrays:
                written[index] = f"on({self._constant(self._arrays[index])}, device)"
                continue
            text = filled(expressions[index])
            is_part = len(users[index]) == 1 and label in (None, users[index][0])
            if index in views or (is_part and len(text) <= _LONGEST_INLINED):
                written[index] = text
            else:
                written[index] = _fresh(_name(text, label), taken)
                statements.append(f"{written[index]} = {text}")
        return [*statements, f"return {filled(result)}"]

    def _constant(self, array: np.ndarray) -> str:
        if np.array_equal(array.ravel(), np.arange(array.size)):
            source = f'torch.arange({array.size}, dtype={dtype_of(array.dtype)}, device="cpu")'
        else:
            numbers = textwrap.fill(", ".join(map(number, array.ravel())), 100, break_on_hyphens=False)
            listed = f"[\n{textwrap.indent(numbers, '    ')}\n]"
            source = f'torch.tensor({listed}, dtype={dtype_of(array.dtype)}, device="cpu")'
        source += f".reshape({sizes(array.shape)})" if array.ndim != 1 else ""
        return self.constants.setdefault(source, f"TABLE_{len(self.constants)}")


def number(x: Any) -> str:
    """The shortest text that gives this number again, in its own dtype."""
    x = np.asarray(x)[()]
    if np.iscomplexobj(x):
        return f"complex({number(x.real)}, {number(x.imag)})"
    text = str(x if x.dtype.itemsize > 2 or x.dtype.kind in "biu" else np.float32(x))
    return re.sub("inf|nan", r"math.\g<0>", text)


def size(dimension: Any) -> str:
    text = str(dimension).replace("^", "**")
    if "floordiv" in text or "mod" in text:
        raise Untranslatable(f"an array of the size {text}")
    return text


def sizes(shape: Iterable[Any]) -> str:
    return f"({''.join(f'{size(dimension)}, ' for dimension in shape).rstrip()})"


def subscripted(x: str, subscripts: Iterable[str]) -> str:
    subscripts = list(subscripts)
    while subscripts and subscripts[-1] == ":":
        subscripts.pop()
    return f"{x}[{', '.join(subscripts)}]" if subscripts else x


def permuted(x: str, order: Sequence[int]) -> str:
    return x if list(order) == sorted(order) else f"{x}.permute{sizes(order)}"


def shape_of(variable: Any) -> Shape:
    """Of a variable of a jaxpr."""
    return variable.aval.shape


def dtype_of(dtype: Any) -> str:
    if str(dtype) not in _DTYPES:
        raise Untranslatable(f"the dtype {dtype}")
    return f"torch.{dtype}"


def _references(expression: str) -> list[int]:
    return [int(index) for index in _REFERENCE.findall(expression)]


def _name(text: str, label: str | None) -> str:
    """For the result of an expression: `cos` for that of a variable, or else its label or its last function."""
    if simple := re.fullmatch(r"(?:torch|functional)\.(\w+)\(\w+\)", text):
        return simple[1]
    expression = ast.parse(text, mode="eval").body
    return label or getattr(getattr(expression, "func", None), "attr", "term")


class _JoinViews(ast.NodeTransformer):
    """Writes x[:, None][:, 0, None] as x[:, None]. Mapping a hook over the heads leaves many such chains."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Likewise, two permutations are one."""
        self.generic_visit(node)
        twice = re.fullmatch(r"(.*)\.permute\(([\d, ]+)\)\.permute\(([\d, ]+)\)", ast.unparse(node))
        if twice is None:
            return node
        first, second = (ast.literal_eval(order) for order in twice.group(2, 3))
        return ast.parse(permuted(twice[1], [first[axis] for axis in second]), mode="eval").body

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(inner := node.value, ast.Subscript):
            return node
        first, second = ([ast.unparse(x) for x in getattr(s.slice, "elts", [s.slice])] for s in (inner, node))
        if not (set(first) <= {":", "None"} and set(second) <= {":", "None", "0"}):
            return node
        joined = []
        for subscript in second:
            axis = first.pop(0) if first and subscript != "None" else ":"
            if (axis, subscript) != ("None", "0"):
                joined.append(axis if subscript == ":" else subscript)
        return ast.parse(subscripted(f"({ast.unparse(inner.value)})", joined + first), mode="eval").body


def _fresh(name: str, taken: set[str]) -> str:
    fresh, count = name, 1
    while fresh in taken:
        count += 1
        fresh = f"{name}_{count}"
    taken.add(fresh)
    return fresh
