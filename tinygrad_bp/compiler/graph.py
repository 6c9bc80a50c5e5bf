"""The flat program that tracing produces: typed nodes, each of one of a few kinds.

kind         args            attr
input                        its position
const                        its bytes
map          operands        a ufunc, np.where or CAST; operands have the dtype it works in
reduce       x               (ufunc, axes)
matmul       a, b            (floating-point vectors and matrices only)
reshape      x
transpose    x               the axes
broadcast    x
slice        x               a key of ints, ranges and None
gather       x, indices      (along the first axis)
scatter      x, rows, parts  (x with each part added to its row)
update       x, part         a key, as in slice: x with that part replaced
concatenate  parts           the axis
call         operands        a Call: any other function
item         call            which of its results
require      condition       the message with which to fail
rescue       plain, careful  see core.modes.Recorder
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.arrays import Array, Shape
from ..core.tree import leaves

CAST = "cast"
VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice"})
FALLIBLE = frozenset({"require", "gather", "scatter", "call"})
BOOL = np.dtype(bool)


class TraceError(RuntimeError):
    """A function does something that a compiled program could not repeat."""


class Node:
    """One array of a program."""

    __slots__ = ("_base", "args", "attr", "constant", "dtype", "kind", "name", "shape", "size")

    def __init__(
        self, kind: str, args: tuple[Node, ...], attr: Any, shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        self.kind, self.args, self.attr, self.shape, self.dtype = kind, args, attr, shape, dtype
        self.size = math.prod(shape)
        self.name = ""
        self._base = args[0].root if kind in VIEWS else None  # not self, which would be a cycle
        self.constant = self.root.kind == "const"

    @property
    def root(self) -> Node:
        """The node whose memory it may share."""
        return self._base or self

    @property
    def array(self) -> Array:
        """The numbers of a const."""
        return np.frombuffer(self.attr, self.dtype).reshape(self.shape)

    @property
    def number(self) -> Any:
        """The number in a scalar const, otherwise None."""
        return self.array.item() if self.kind == "const" and not self.shape else None

    def maps(self, function: Any) -> bool:
        return self.kind == "map" and self.attr is function


@dataclass(frozen=True)
class Slot:
    """Where an operand goes in a Call. A weak one is passed as a Python number."""

    position: int
    weak: bool


@dataclass(frozen=True)
class Call:
    """A function that the compiler does not look into, with its fixed arguments."""

    function: Callable[..., Any] = field(compare=False)
    arguments: tuple[Sequence[Any], dict[str, Any]] = field(compare=False)
    key: Hashable
    foreign: str = ""  # names the op, if this is a part of one that could not be traced
    sized_by_data: bool = False  # so it must run, and be checked, even if only its length is used


class Graph:
    """Makes nodes, each only once, which removes repeated work."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}

    def add(
        self, kind: str, args: Iterable[Node], attr: Any, shape: Shape, dtype: np.dtype[Any]
    ) -> Node:
        args = tuple(args)
        # Foreign code is run as often as it was called.
        key = (
            len(self.nodes) if kind == "call" and attr.foreign else (kind, args, attr, shape, dtype)
        )
        node = self.nodes.get(key)
        if node is None:
            node = self.nodes[key] = Node(kind, args, attr, shape, dtype)
        return node

    def const(self, numbers: Any, dtype: Any = None) -> Node:
        array = np.asarray(numbers, dtype)
        data = array.tobytes()
        first = data[: array.itemsize]
        if array.size > 1 and data.endswith(first) and data == first * array.size:
            return self.broadcast(self.add("const", (), first, (), array.dtype), array.shape)
        return self.add("const", (), data, array.shape, array.dtype)

    def map(self, function: Any, *args: Node, dtype: np.dtype[Any] | None = None) -> Node:
        shapes = {arg.shape for arg in args}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        return self.add("map", args, function, shape, args[-1].dtype if dtype is None else dtype)

    def cast(self, x: Node, dtype: np.dtype[Any]) -> Node:
        if x.dtype == dtype:
            return x
        return (
            self.const(x.array.astype(dtype))
            if x.kind == "const"
            else self.map(CAST, x, dtype=dtype)
        )

    def copy(self, x: Node) -> Node:
        """A node of its own, with the numbers of `x`."""
        node = self.nodes[len(self.nodes)] = Node("map", (x,), CAST, x.shape, x.dtype)
        return node

    def reduce(self, ufunc: np.ufunc, x: Node, axes: Iterable[int], shape: Shape) -> Node:
        return self.add("reduce", (x,), (ufunc, tuple(sorted(axes))), shape, x.dtype)

    def matmul(self, a: Node, b: Node) -> Node:
        return self.add("matmul", (a, b), None, a.shape[:-1] + b.shape[1:], a.dtype)

    def reshape(self, x: Node, shape: Shape) -> Node:
        x = x.args[0] if x.kind == "reshape" else x
        return x if x.shape == shape else self.add("reshape", (x,), None, shape, x.dtype)

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        if x.kind == "transpose":
            x, axes = x.args[0], [x.attr[axis] for axis in axes]
        if list(axes) == sorted(axes):
            return x
        return self.add("transpose", (x,), tuple(axes), tuple(x.shape[at] for at in axes), x.dtype)

    def broadcast(self, x: Node, shape: Shape) -> Node:
        x = x.args[0] if x.kind == "broadcast" else x
        return x if x.shape == shape else self.add("broadcast", (x,), None, shape, x.dtype)

    def require(self, condition: Node, message: str) -> Node:
        return self.add("require", (self.cast(condition, BOOL),), message, (), BOOL)


class Program:
    """The nodes of `graph` that the outputs and the checks need, in an order that can be run.

    With `carries` it is the body of a loop: the first input is new at each step, the first
    output is a number to log, and the other outputs become the inputs at those positions.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        carries: Sequence[int] | None = None,
    ) -> None:
        self.inputs, self.outputs, self.carries = list(inputs), list(outputs), carries
        self.users: dict[Node, list[Node]] = {node: [] for node in (*inputs, *outputs)}
        self.nodes: list[Node] = []
        self.returned = set(outputs)  # and unused calls, whose results go to a check of their shape
        for node in reversed(graph.nodes.values()):
            if node.kind == "require":
                self.users[node] = []
            elif node.kind == "call" and node.attr.sized_by_data and node not in self.users:
                self.users[node] = []
                self.returned.add(node)
            if node in self.users:
                self.nodes.append(node)
                for arg in dict.fromkeys(node.args):
                    self.users.setdefault(arg, []).append(node)
        self.nodes.reverse()

    @property
    def carried(self) -> dict[Node, Node]:
        """For each input that a loop updates, its next value."""
        pairs = zip(self.carries or (), self.outputs[1:], strict=False)
        return {self.inputs[position]: node for position, node in pairs}

    def used_once(self, node: Node) -> bool:
        return len(self.users[node]) == 1 and node not in self.returned

    def fingerprint(self) -> Hashable:
        """Equal for programs that do the same work."""
        number = {node: at for at, node in enumerate(self.nodes)}.__getitem__
        steps = [(n.kind, *map(number, n.args), n.attr, n.shape, n.dtype) for n in self.nodes]
        return tuple(steps), tuple(map(number, self.outputs))


def python_key(key: Sequence[Any]) -> tuple[Any, ...]:
    """The key of a slice or update node, as NumPy takes it."""
    return tuple(
        slice(part.start, part.stop if part.stop >= 0 else None, part.step)
        if isinstance(part, range)
        else part
        for part in key
    )


def results_of(returned: Any) -> list[Any]:
    """The arrays in what a Call returned."""
    return leaves(returned) if isinstance(returned, list | tuple) else [returned]
