"""Run a program as one NumPy call a node, writing into buffers that are reused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..core.arrays import Array
from .graph import CAST, VIEWS, Graph, Node, Program
from .passes import rewrite
from .schedule import overwrites, schedule, with_own_outputs
from .source import Names, checked_expression, subscript

_SMALL = 4096  # below this many elements, the cost of a call outweighs its arithmetic


def build(program: Program) -> Callable[[], Callable[..., Any]]:
    """A maker of functions that run `program`, each with buffers of its own."""
    program = rewrite(program, partial(_sum_as_product, program))
    program = with_own_outputs(rewrite(program, partial(_scale_operand, program)))
    return lambda: np.errstate(all="ignore")(_Writer(program).function())


def _sum_as_product(program: Program, graph: Graph, node: Node, old: Node) -> Node | None:
    """BLAS sums several times faster than np.add.reduce."""
    if node.kind != "reduce" or node.attr[0] is not np.add or node.dtype.char not in "fd":
        return None
    (x,), axes = node.args, node.attr[1]
    count = x.size // max(node.size, 1)
    if not x.size or count > (_SMALL if x.dtype == np.float32 else _SMALL**2):  # less accurately
        return None
    if node.size == 1 and x.maps(np.multiply) and program.used_once(old.args[0]):
        a, b = x.args
        if a.shape == b.shape:
            total = graph.matmul(graph.reshape(a, (count,)), graph.reshape(b, (count,)))
            return graph.reshape(total, node.shape)
    if count > _SMALL or x.root is not x:
        return None
    ones = graph.add("const", (), np.ones(count, x.dtype).tobytes(), (count,), x.dtype)
    if node.size == 1:
        total = graph.matmul(graph.reshape(x, (count,)), ones)
    elif axes == tuple(range(len(axes))):
        total = graph.matmul(ones, graph.reshape(x, (count, node.size)))
    elif axes == tuple(range(len(x.shape) - len(axes), len(x.shape))):
        total = graph.matmul(graph.reshape(x, (node.size, count)), ones)
    else:
        return None
    return graph.reshape(total, node.shape)


def _scale_operand(program: Program, graph: Graph, node: Node, old: Node) -> Node | None:
    """Move a factor, such as the learning rate, from a product to the smallest array in it."""
    if not node.maps(np.multiply):
        return None
    for at in (0, 1):
        product, factor = node.args[at], node.args[1 - at]
        if product.kind == "matmul" and not factor.shape and program.used_once(old.args[at]):
            a, b = product.args
            scaled = graph.nodes.get(("map", (factor, b), np.multiply, b.shape, b.dtype))
            if scaled or b.size <= max(min(a.size, product.size), 64):
                return graph.matmul(a, graph.map(np.multiply, factor, b))
            if a.size < product.size:
                return graph.matmul(graph.map(np.multiply, factor, a), b)
    return None


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program, self.names = program, Names()
        self.once, body, updates = schedule(program)
        self.body = body + updates
        self.text = {node: self.names.fresh() for node in program.inputs}
        self.buffers: dict[Node, Array] = {}  # of nodes, and views, whose memory is known now
        self.free: dict[Any, list[Array]] = defaultdict(list)
        self.last_use = {arg.root: node for node in self.body for arg in node.args}
        for kept in (*program.inputs, *program.outputs, *self.once):
            self.last_use.pop(kept, None)
        self.in_place = overwrites(program, [[node] for node in self.body])
        for node in program.nodes:
            if node.kind == "const":
                self._hold(node, node.array.copy())

    def function(self) -> Callable[..., Any]:
        program, text = self.program, self.text
        parameters = [text[node] for node in program.inputs]
        if program.carries is None:
            lines = self._statements(self.body)
            lines.append(f"return [{', '.join(map(self._result, program.outputs))}]")
            header = f"def _run({', '.join(parameters)}):"
            return self.names.define([header, *(f" {line}" for line in lines)], "_run")

        start, carried = [], program.carried
        for state in carried:
            if state.shape:
                given = text[state]
                self._hold(state, np.empty(state.shape, state.dtype))
                start.append(f"{text[state]}[...] = {given}")
        start += self._statements(self.once)
        # A ufunc takes a 0-d array faster than a NumPy scalar.
        for node in (*program.inputs[1:], *self.once):
            users = program.users[node]
            if not node.shape and node not in carried and users and all(x.shape for x in users):
                start += [f"{text[node]} = np.asarray({text[node]})"] * (node.dtype != object)
        step = self._statements(self.body)
        step.append(f"_log[_step] = {text[program.outputs[0]]}")
        for old, new in carried.items():
            if text[old] != text[new]:
                step.append(f"{text[old]}{'[...]' * bool(old.shape)} = {self._result(new)}")
        finals = ", ".join(text[old] + ".copy()" * bool(old.shape) for old in carried)
        lines = [
            f"def _run(_rows, {', '.join(parameters[1:])}):",
            " _step, _log = 0, np.empty(len(_rows))",
            " try:",
            *(f"  {line}" for line in start),
            f"  for _step, {parameters[0]} in {self.names.bind(enumerate)}(_rows):",
            *(f"   {line}" for line in step),
            " except Exception:",
            "  _log = _log[:_step]",
            f" return _log, [{finals}]",
        ]
        return self.names.define(lines, "_run")

    def _result(self, node: Node) -> str:
        maybe_array = node.kind == "update" or node.maps(np.where)  # the rest give NumPy scalars
        return self.text[node] + "[()]" * (maybe_array and not node.shape)

    def _hold(self, node: Node, array: Array) -> None:
        self.buffers[node], self.text[node] = array, self.names.bind(array, "buffer")

    def _statements(self, nodes: list[Node]) -> list[str]:
        lines = []
        for node in nodes:
            lines += self._compute(node)
            for root in dict.fromkeys(arg.root for arg in node.args):
                if self.last_use.get(root) is node and root.kind != "const":
                    if root not in self.buffers:
                        lines += [f"del {self.text[root]}"] * (root.size > _SMALL)
                    elif self.buffers[root] is not self.buffers.get(node):
                        self.free[root.shape, root.dtype].append(self.buffers[root])
        return lines

    def _compute(self, node: Node) -> list[str]:
        names, kind = self.names, node.kind
        args = [
            names.bind(arg.array[()])
            if arg.number is not None and not node.shape
            else self.text[arg]
            for arg in node.args
        ]
        if kind == "require":
            return [f"if not {args[0]}: raise ValueError({names.bind(node.attr)})"]
        code = checked_expression(node, args, names)
        if kind in VIEWS and node.args[0] in self.buffers:
            view = eval(code, names.scope)
            if np.may_share_memory(view, self.buffers[node.args[0]]):
                self._hold(node, view)
                return []
        elif kind == "gather":  # take is faster, but would first copy an array that is strided
            code = f"{args[0]}.take({args[1]}, 0) if {args[0]}.flags.c_contiguous else {code}"
        elif kind == "matmul" and node.size < _SMALL:
            code = f"{args[0]}.dot({args[1]})"
        returned = node in self.program.returned and self.program.carries is None
        buffered = kind in ("map", "reduce", "matmul", "update") and not node.maps(np.where)
        if not buffered or not node.shape or returned:
            self.text[node] = names.fresh()
            return [f"{self.text[node]} = {code}"]

        self._hold(node, self._buffer(node))
        out, x = self.text[node], args[0]
        if kind == "update":
            copy = [f"{out}[...] = {x}"] * (out != x)
            return [*copy, f"{out}[{subscript(node.attr, node.shape)}] = {args[1]}"]
        if kind == "matmul":
            return [
                f"{x}.dot({args[1]}, {out})"
                if node.size < _SMALL
                else f"np.matmul({x}, {args[1]}, {out})"
            ]
        if kind == "reduce":
            ufunc, axes = node.attr
            keepdims = len(node.shape) == len(node.args[0].shape)
            return [f"{names.bind(ufunc.reduce)}({x}, {axes}, None, {out}, {keepdims})"]
        if node.attr is CAST:
            return [f"{out}[...] = {x}"]
        keyword = "out=" * (node.attr in (np.maximum, np.minimum))  # they refuse it by position
        return [f"{names.bind(node.attr)}({', '.join(args)}, {keyword}{out})"]

    def _buffer(self, node: Node) -> Array:
        if node in self.in_place:
            return self.buffers[self.in_place[node]]
        for arg in {"map": node.args, "update": node.args[:1]}.get(node.kind, ()):
            dying = self.last_use.get(arg) is node and arg in self.buffers and arg.args
            if dying and (arg.shape, arg.dtype) == (node.shape, node.dtype):
                return self.buffers[arg]
        free = self.free[node.shape, node.dtype]
        return free.pop() if free else np.empty(node.shape, node.dtype)
