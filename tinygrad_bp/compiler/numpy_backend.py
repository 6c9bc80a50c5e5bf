"""Run a program as one NumPy call a node, writing into buffers that are reused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..core.arrays import Array
from .graph import CAST, VIEWS, Node, Program
from .numpy_passes import SMALL, for_numpy
from .schedule import overwrites, schedule, with_own_outputs
from .source import Names, checked_expression, subscript

# Batches of so few elements are gathered many to a call, but not so many as to copy the data.
_LARGEST_EARLY_BATCH, _EARLY_BATCHES = 256, 64


def build(program: Program) -> Callable[[], Callable[..., Any]]:
    """A maker of functions that run `program`, each with buffers of its own."""
    program = with_own_outputs(for_numpy(program))
    return lambda: np.errstate(all="ignore")(_Writer(program).function())


def _batches(table: Array, rows: Array) -> Iterator[Array]:
    for start in range(0, len(rows), _EARLY_BATCHES):
        yield from table[rows[start : start + _EARLY_BATCHES]]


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
        self.placed: dict[Node, Array] = {}  # nodes that must be computed into a given buffer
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
        joined, joint_updates = self._join_updates()
        for state in carried:
            if state.shape:
                given = text[state]
                self._hold(state, self._buffer(state))
                start.append(f"{text[state]}[...] = {given}")
        start += self._statements(self.once)
        # A ufunc takes a 0-d array faster than a NumPy scalar.
        for node in (*program.inputs[1:], *self.once):
            users = program.users[node]
            if not node.shape and node not in carried and users and all(x.shape for x in users):
                start += [f"{text[node]} = np.asarray({text[node]})"] * (node.dtype != object)
        early = self._early_gathers()
        text.update({node: self.names.fresh() for node in early})
        done = {*early, *joined}
        step = self._statements([node for node in self.body if node not in done]) + joint_updates
        step.append(f"_log[_step] = {text[program.outputs[0]]}")
        for old, new in carried.items():
            if new not in joined and text[old] != text[new]:
                step.append(f"{text[old]}{'[...]' * bool(old.shape)} = {self._result(new)}")
        finals = ", ".join(text[old] + ".copy()" * bool(old.shape) for old in carried)
        fed = {"_step": f"{self.names.bind(range)}(len(_rows))", parameters[0]: "_rows"}
        for node in early:
            fed[text[node]] = f"{self.names.bind(_batches)}({text[node.args[0]]}, _rows)"
        lines = [
            f"def _run(_rows, {', '.join(parameters[1:])}):",
            " _step, _log = 0, np.empty(len(_rows))",
            " try:",
            *(f"  {line}" for line in start),
            f"  for {', '.join(fed)} in {self.names.bind(zip)}({', '.join(fed.values())}):",
            *(f"   {line}" for line in step),
            " except Exception:",
            "  _log = _log[:_step]",
            f" return _log, [{finals}]",
        ]
        return self.names.define(lines, "_run")

    def _early_gathers(self) -> list[Node]:
        """The small batches that a loop reads from tables which it never changes."""
        rows, *others = self.program.inputs
        tables = set(others) - self.program.carried.keys()
        return [
            node
            for node in self.program.users[rows]
            if node.kind == "gather"
            and node.args[0] in tables
            and node.size <= _LARGEST_EARLY_BATCH
        ]

    def _join_updates(self) -> tuple[list[Node], list[str]]:
        """Lay the states side by side, and their steps too, so that one call subtracts them all."""
        program = self.program
        groups: dict[Any, list[Node]] = defaultdict(list)
        for new, old in self.in_place.items():
            if new.maps(np.subtract) and new.args[0] is old and not program.users[new]:
                step = new.args[1]
                alone = program.used_once(step) and step not in self.once
                small = old.size <= 8 * SMALL  # a large step is best used while it is in the cache
                if alone and small and self._is_buffered(step) and step.shape == old.shape:
                    groups[old.dtype].append(new)
        lines = []
        for dtype, group in groups.items():
            ends = np.cumsum([new.size for new in group])
            states, steps = np.empty((2, ends[-1]), dtype)
            for new, end in zip(group, ends, strict=True):
                for node, memory in zip(new.args, (states, steps), strict=True):
                    self.placed[node] = memory[end - new.size : end].reshape(new.shape)
            lines.append(
                "{0}({1}, {2}, {1})".format(*map(self.names.bind, (np.subtract, states, steps)))
            )
        return [new for group in groups.values() for new in group], lines

    def _result(self, node: Node) -> str:
        maybe_array = node.kind == "update" or node.maps(np.where)  # the rest give NumPy scalars
        return self.text[node] + "[()]" * (maybe_array and not node.shape)

    def _is_buffered(self, node: Node) -> bool:
        takes_out = node.kind in ("map", "reduce", "matmul", "update") and not node.maps(np.where)
        returned = node in self.program.returned and self.program.carries is None
        return takes_out and bool(node.shape) and not returned

    def _is_assignment(self, node: Node) -> bool:
        return node.maps(CAST) and self._is_buffered(node)

    def _hold(self, node: Node, array: Array) -> None:
        self.buffers[node], self.text[node] = array, self.names.bind(array, "buffer")

    def _statements(self, nodes: list[Node]) -> list[str]:
        lines = []
        for node in nodes:
            lines += self._compute(node)
            for root in dict.fromkeys(arg.root for arg in node.args):
                if self.last_use.get(root) is node and root.kind != "const":
                    if root not in self.buffers:
                        lines += [f"del {self.text[root]}"] * (root.size > SMALL)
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
        if kind == "broadcast" and all(map(self._is_assignment, self.program.users[node])):
            self.text[node] = args[0]  # the assignment that casts it can stretch it too
            return []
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
        elif node.maps(np.absolute) and not node.shape:
            code = f"{args[0]}.__abs__()"
        elif kind == "matmul" and node.size < SMALL:
            code = f"{args[0]}.dot({args[1]})"
        if not self._is_buffered(node):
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
                if node.size < SMALL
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
        if node in self.placed:
            return self.placed[node]
        if node in self.in_place:
            return self.buffers[self.in_place[node]]
        for arg in {"map": node.args, "update": node.args[:1]}.get(node.kind, ()):
            dying = self.last_use.get(arg) is node and arg in self.buffers and arg.args
            # On one element, NumPy is slower in place.
            if dying and node.size > 1 and (arg.shape, arg.dtype) == (node.shape, node.dtype):
                return self.buffers[arg]
        free = self.free[node.shape, node.dtype]
        return free.pop() if free else np.empty(node.shape, node.dtype)
