"""A program as Python source."""

from __future__ import annotations

import ast
import keyword
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array, read_only
from ..core.registry import numpy_name
from .graph import CAST, Node, Program, Slot, python_key, results_of
from .lowering import REDUCTIONS, scattered, updated
from .schedule import schedule
from .tracer import ShapeError

_OPERATORS = {
    np.add: "+", np.subtract: "-", np.multiply: "*", np.divide: "/", np.power: "**",
    np.less: "<", np.less_equal: "<=", np.greater: ">", np.greater_equal: ">=",
    np.equal: "==", np.not_equal: "!=", np.bitwise_and: "&", np.bitwise_or: "|",
}  # fmt: skip
_METHODS = {ufunc: function.__name__.removeprefix("a") if function in (np.amax, np.amin)
            else function.__name__ for function, ufunc in REDUCTIONS.items()}  # fmt: skip
_LONGEST_INLINED = 56
_LARGEST_SHOWN = 12


class Names:
    """Distinct identifiers, and the objects that source refers to by them."""

    def __init__(self) -> None:
        self.scope: dict[str, Any] = {"np": np}
        self._taken = dict.fromkeys(["np", "ValueError", "Exception", "slice", *keyword.kwlist], 1)
        self._bound: dict[int, str] = {}

    def fresh(self, hint: str = "") -> str:
        """Hints can be users' text, of which only letters, digits and underscores get through."""
        stem = re.sub(r"\W+", "_", str(hint), flags=re.ASCII).lstrip("_0123456789")[:32]
        name, stem = stem, stem or "t"
        while not name or name in self._taken:
            self._taken[stem] = count = self._taken.get(stem, 0) + 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{count}"
        self._taken[name] = 1
        return name

    def bind(self, item: Any, hint: str = "") -> str:
        if id(item) not in self._bound:
            name = self._bound[id(item)] = self.fresh(hint or getattr(item, "__name__", "fixed"))
            self.scope[name] = item
        return self._bound[id(item)]

    def refer(self, item: Any, hint: str = "") -> str:
        return self.bind(item, hint)

    def define(self, lines: Sequence[str], name: str) -> Callable[..., Any]:
        exec(compile("\n".join(lines), "<tinygrad_bp program>", "exec"), self.scope)
        return self.scope.pop(name)  # type: ignore[no-any-return]


class _PublicNames(Names):
    def refer(self, item: Any, hint: str = "") -> str:
        owner = getattr(item, "__self__", None)
        if isinstance(owner, np.ufunc):
            return f"{self.refer(owner)}.{item.__name__}"
        public = numpy_name(item) if hasattr(item, "__name__") else ""
        return public if re.fullmatch(r"np(\.[a-z]\w*)+", public) else self.bind(item, hint)


def expression(node: Node, args: Sequence[str], names: Names) -> str:
    """NumPy code for `node`, given code for its operands."""
    x, attr = args[0], node.attr
    match node.kind:
        case "map" if attr is CAST:
            dtype = names.refer(node.dtype.type if node.dtype.isnative else node.dtype)
            return f"{x}.astype({dtype})" if node.shape else f"{names.refer(node.dtype.type)}({x})"
        case "map" if attr in _OPERATORS and (attr is not np.power or node.dtype.kind == "f"):
            return f"({x} {_OPERATORS[attr]} {args[1]})"
        case "map":
            return f"(-{x})" if attr is np.negative else f"{names.refer(attr)}({', '.join(args)})"
        case "reduce":
            ufunc, axes = attr
            ndim = len(node.args[0].shape)
            options = [f"axis={axes[0] if len(axes) == 1 else axes}"] * (len(axes) < ndim)
            options += ["keepdims=True"] * (len(node.shape) == ndim > 0)
            return f"{x}.{_METHODS[ufunc]}({', '.join(options)})"
        case "matmul":
            return f"({x} @ {args[1]})"
        case "reshape":
            return f"{x}.reshape({node.shape})"
        case "transpose":
            return f"{x}.T" if attr == (1, 0) else f"{x}.transpose({attr})"
        case "broadcast":
            return f"{names.refer(np.broadcast_to)}({x}, {node.shape})"
        case "slice":
            return f"{x}[{subscript(attr, node.args[0].shape)}]"
        case "gather":
            return f"{x}[{args[1]}]"
        case "scatter":
            return f"{names.refer(scattered)}({', '.join(args)})"
        case "update":
            return f"{names.refer(updated)}({x}, np.s_[{subscript(attr, node.shape)}], {args[1]})"
        case "concatenate":
            return f"{names.refer(np.concatenate)}([{', '.join(args)}], {attr})"
        case "item":
            return f"{x}[{attr}]"
    positional, named = attr.arguments
    texts = [_literal(item, args, names) for item in positional]
    if attr.function is operator.getitem:
        return f"{texts[0]}[{texts[1]}]"
    texts += [
        f"{key}={_literal(item, args, names)}"
        if key.isidentifier() and not keyword.iskeyword(key)
        else f"**{_literal({key: item}, args, names)}"
        for key, item in named.items()
    ]
    return f"{names.refer(attr.function, attr.foreign)}({', '.join(texts)})"


def checked_expression(node: Node, args: Sequence[str], names: Names) -> str:
    """As `expression`. A call is held to the traced shape, and to memory of its own."""
    if node.kind == "call" and node.attr.foreign:
        args = [f"{names.bind(read_only)}({arg})" for arg in args]
    text = expression(node, args, names)
    if node.kind == "call" and node.dtype == object:
        return f"{names.bind(results_of)}({text})"
    if node.kind in ("call", "item"):
        return f"{names.bind(_checker(node))}({text})"
    return text


def _checker(node: Node) -> Callable[[Any], Array]:
    shape, dtype = node.shape, node.dtype
    call = (node if node.kind == "call" else node.args[0]).attr
    cause = f"op {call.foreign!r}" if call.foreign else numpy_name(call.function)

    def check(result: Any) -> Array:
        array = np.asarray(result)
        if array.shape != shape or not np.can_cast(array.dtype, dtype, "same_kind"):
            raise ShapeError(cause)
        array = array.astype(dtype, copy=bool(call.foreign) or array.base is not None)
        return array if shape else array[()]

    return check


def subscript(key: Sequence[Any], shape: Sequence[int]) -> str:
    parts, sizes = [], iter(shape)
    for part in python_key(key):
        size = None if part is None else next(sizes)
        if isinstance(part, slice):
            start = "" if (part.start, part.step) == (0, 1) else part.start
            stop = "" if part.stop in (None, size) else part.stop
            part = f"{start}:{stop}" + (f":{part.step}" if part.step != 1 else "")
        parts.append(str(part))
    return ", ".join(parts) or "()"


def _literal(item: Any, args: Sequence[str], names: Names) -> str:
    if isinstance(item, Slot):
        return args[item.position] + ".item()" * item.weak
    if type(item) in (list, tuple):
        text = "".join(f"{_literal(part, args, names)}, " for part in item)
        return f"[{text}]" if type(item) is list else f"({text})"
    if type(item) is dict:
        pairs = [f"{_literal(k, args, names)}: {_literal(v, args, names)}" for k, v in item.items()]
        return f"{{{', '.join(pairs)}}}"
    if isinstance(item, tuple):
        return f"{names.refer(type(item))}(*{_literal(tuple(item), args, names)})"
    if type(item) is slice:
        return f"slice{_literal((item.start, item.stop, item.step), args, names)}"
    if item is ...:
        return "..."
    if (
        item is None
        or type(item) in (bool, int, str)
        or (type(item) is float and math.isfinite(item))
    ):
        return repr(item)
    return names.refer(item)


def _numbers(array: Array) -> str:
    if array.ndim:
        return f"[{', '.join(map(_numbers, array))}]"
    return re.sub("(inf|nan)", r"np.\1", str(array[()]))


def listing(program: Program, title: str) -> str:
    """The program as a person would write it, with what is used once written where it is used."""
    names = _PublicNames()
    title = names.fresh(title)
    text = {node: names.fresh(node.name) for node in program.inputs}
    lines = [f"def {title}({', '.join(text.values())}):"]
    notes = []
    for node in program.nodes:
        if node.kind == "const":
            dtype = names.refer(node.dtype.type)
            if not node.shape:
                text[node] = f"{dtype}({_numbers(node.array)})"
            elif 0 < node.size <= _LARGEST_SHOWN:
                text[node] = f"np.array({_numbers(node.array)}, {dtype})"
            else:
                text[node] = names.fresh("constant")
                notes.append(f"# {text[node]} is an array of {node.dtype}, of shape {node.shape}")

    def operand(arg: Node, user: Node) -> str:
        typed = any(x.dtype == arg.dtype and not x.constant for x in user.args)
        bare = user.kind == "map" and typed and arg.number is not None
        return f"({_numbers(arg.array)})" if bare else text[arg]

    for node in (node for part in schedule(program) for node in part):
        args = [operand(arg, node) for arg in node.args]
        if node.kind == "require":
            lines += [f"    if not {args[0]}:", f"        raise ValueError({node.attr!r})"]
            continue
        code = expression(node, args, names)
        short = len(code) <= _LONGEST_INLINED
        once = program.used_once(node) and program.users[node][0].args.count(node) == 1
        if short and (node.kind == "transpose" or (once and not node.name)):
            text[node] = code
        else:
            text[node] = names.fresh(node.name)
            lines.append(f"    {text[node]} = {code}")
    lines.append(f"    return {', '.join(text[node] for node in program.outputs)}")
    return "\n".join([*notes, ast.unparse(ast.parse("\n".join(lines))), ""])
