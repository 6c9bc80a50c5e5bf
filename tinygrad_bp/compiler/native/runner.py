"""The Python around a compiled program: its memory, its arguments, and NumPy's stages."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ...core.arrays import Array
from ..graph import VIEWS, Node, Program
from ..source import Names, checked_expression, expression
from . import machine, threads
from .driver import DONE, WRONG_INPUT, Driver
from .layout import Layout
from .memory import ARENA
from .plan import MAX_NODES, prepared, threads_for, work

_WORK_TO_RELEASE_THE_GIL = 10**5


def build(program: Program, examples: Sequence[Array]) -> Callable[[], Callable[..., Any]] | None:
    """A maker of functions that run `program`, or None if it is too long to compile.

    The first inputs will be laid out as `examples` are, and are read where they lie.
    """
    if sum(len(node.args) for node in program.nodes if node.kind not in VIEWS) > 2 * MAX_NODES:
        return None
    strides = {
        at: tuple(stride // x.itemsize for stride in x.strides)
        for at, x in enumerate(examples)
        if at and not x.flags.c_contiguous and not any(stride % x.itemsize for stride in x.strides)
    }
    target = machine.host()
    cores = threads.available()
    own = threads_for(program, cores)
    outnumbered = own == 1 and cores > 1
    layout = Layout(prepared(program, list(strides), outnumbered), strides, target, own)
    driver = Driver(layout, target)
    code = machine.compiled(driver.text, target)
    return lambda: _Runner(driver, code).function()


class _Runner:
    def __init__(self, driver: Driver, code: machine.Code) -> None:
        self.driver, self.layout, self.names = driver, driver.layout, Names()
        self.program, self.loops = self.layout.program, self.layout.loops
        self.code, self.memory = code, self.layout.arena.allocate()
        self.counters = self.memory[:16].view(np.int64)
        boxes = self.memory[self.layout.mailbox(1) : self.layout.mailbox(self.layout.threads)]
        self.mailboxes = boxes.view(np.int64).reshape(-1, threads.MAILBOX_WORDS)
        self.work = sum(
            work(node) for node in self.program.nodes if node.root is node and node.args
        )
        long = self.loops or self.work > _WORK_TO_RELEASE_THE_GIL
        kind = ctypes.CFUNCTYPE if long else ctypes.PYFUNCTYPE
        self.call = kind(ctypes.c_int64, ctypes.py_object, ctypes.c_int64)(code.run)
        for node in self.program.nodes:
            if node.kind == "const":
                self._array(node)[...] = node.array
        self.state = {at: self._array(self.program.inputs[at]) for at in self.program.carries or ()}
        self.objects: dict[Node, str] = {}
        self.stages = [self._stage(nodes) for nodes in driver.stages]

    def function(self) -> Callable[..., Any]:
        if self.loops:
            return self._run_loop
        names = Names()
        outputs = {node: names.fresh() for node in self.layout.returned}
        results = [
            outputs.get(node) or f"{names.bind(self._array(node))}[()]"
            for node in self.program.outputs
        ]
        empty, added = names.bind(np.empty), [*outputs.values(), names.bind(self.memory)]
        lines = [
            "def _run(*_inputs):",
            *(
                f" {name} = {empty}({x.shape}, {names.bind(x.dtype)})"
                for x, name in outputs.items()
            ),
            f" _arguments = _inputs + ({', '.join(added)},)",
            f" if _status := {names.bind(self.call)}(_arguments, 0):",
            f"  {names.bind(self._finish)}(_arguments, _status)",
            f" return [{', '.join(results)}]",
        ]
        run = names.define(lines, "_run")
        return threads.helping(self.code.help, self.mailboxes)(run) if self.mailboxes.size else run

    def _run_loop(self, rows: Array, *inputs: Array) -> tuple[Array, list[Array]]:
        rows, log = np.ascontiguousarray(rows, np.int64), np.empty(len(rows))
        if not len(rows) or rows.shape[1:] != self.program.inputs[0].shape:
            raise ValueError(f"this loop cannot take batches of shape {rows.shape}")
        arguments = (rows, *inputs, log, self.memory)
        for at, array in self.state.items():
            array[...] = arguments[at]
        self.counters[0], self.counters[1] = 0, len(rows)
        helped = self.mailboxes.size and len(rows) * self.work > threads.WORK_TO_START_THREADS
        try:
            with threads.helping(self.code.help, self.mailboxes) if helped else nullcontext():
                if status := self.call(arguments, 0):
                    self._finish(arguments, status)
        except Exception:  # the caller repeats that step, to raise with its cause
            log = log[: self.counters[0]]
        return log, [array.copy()[()] for array in self.state.values()]

    def _finish(self, arguments: tuple[Any, ...], status: int) -> None:
        if status == WRONG_INPUT:
            arguments = tuple(self._laid_out(at, x) for at, x in enumerate(arguments))
            status = self.call(arguments, 0)
        if status > DONE:
            with np.errstate(all="ignore"):
                while status > DONE:
                    self.stages[status](arguments)
                    status = self.call(arguments, status)
        if status == WRONG_INPUT:
            raise ValueError("an array does not have the shape that the program was compiled for")
        if status != DONE:
            node = self.driver.failures[WRONG_INPUT - status - 1]
            if node.kind != "require":
                raise IndexError(
                    f"an index is out of bounds for axis 0 with size {node.args[0].shape[0]}"
                )
            raise ValueError(node.attr)

    def _laid_out(self, position: int, x: Array) -> Array:
        ref = self.driver.checked.get(position)
        if ref is None or x.dtype != ref.dtype:
            return x
        if not ref.shape:
            return ref.dtype.type(x)
        if x.strides != tuple(stride * x.itemsize for stride in ref.strides):
            x = np.ascontiguousarray(x)
        return x.view(np.dtype(ref.dtype.type), np.ndarray)

    def _array(self, node: Node) -> Array:
        return self.layout.ref(node).array_in(self.memory)

    def _operand(self, node: Node) -> str:
        if node.dtype == object:
            return self.objects[node]
        place = self.layout.ref(node).place
        if place == ARENA:
            return self.names.bind(self._array(node), "buffer")
        if node.kind in VIEWS:
            return expression(node, [self._operand(node.args[0])], self.names)
        row = f"[{self.names.bind(self.counters)}[0]]" if self.loops and place == 0 else ""
        return f"_arguments[{place}]{row}"

    def _stage(self, nodes: list[Node]) -> Callable[..., Any]:
        names, lines = self.names, ["def _stage(_arguments):", " pass"]
        for node in nodes:
            args = [
                self._operand(arg) + "[()]" * (not arg.shape and arg.dtype != object)
                for arg in node.args
            ]
            if node.dtype == object:
                self.objects[node] = f"{names.bind([None])}[0]"
                lines.append(f" {self.objects[node]} = {checked_expression(node, args, names)}")
            elif node.kind == "matmul" or (node.kind == "map" and isinstance(node.attr, np.ufunc)):
                function = names.bind(node.attr or np.matmul)
                lines.append(f" {function}({', '.join(args)}, out={self._operand(node)})")
            elif node.kind == "require":
                lines.append(f" if not {args[0]}: raise ValueError({names.bind(node.attr)})")
            else:
                target = f"{self._operand(node)}[...] = " if node in self.layout.refs else ""
                lines.append(f" {target}{checked_expression(node, args, names)}")
        return names.define(lines, "_stage")
