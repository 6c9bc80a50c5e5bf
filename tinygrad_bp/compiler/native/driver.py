"""The one function that Python calls: `run(arguments, stage)`, with a tuple of arrays.

It checks the arrays, then calls kernels until it is done or comes to work that NumPy must do.
For that it returns the number of the next stage, with which Python calls it again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby
from typing import Any

import numpy as np

from ..graph import FALLIBLE, Node
from . import kernels, threads
from .ir import Function, Module
from .layout import Layout
from .machine import Target
from .memory import ARENA, Ref
from .plan import Step, is_shared, is_transposing
from .product import product

DONE, WRONG_INPUT = 0, -1  # lower numbers stand for the node that failed

# An object's header ends with its type. Next comes a NumPy scalar's number, or these words of an
# ndarray (PyArrayObject_fields, which NumPy's ABI fixes).
_HEADER = object.__basicsize__
_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE = range(_HEADER - 8, _HEADER + 48, 8)

_KERNELS: dict[str, Callable[[Function, Step, kernels.Refs], None]] = {
    "map": kernels.maps,
    "matmul": product,
    "reduce": kernels.reduce,
    "gather": kernels.gather,
    "scatter": kernels.scatter,
    "update": kernels.update,
    "concatenate": kernels.concatenate,
    "require": kernels.require,
}


class Driver:
    """Writes the module for a layout, as `text`."""

    def __init__(self, layout: Layout, target: Target) -> None:
        self.layout = layout
        self.stages: list[list[Node]] = [[]]  # NumPy's work before each stage
        self.failures: list[Node] = []
        self.checked: dict[int, Ref] = {}  # the inputs that kernels read
        self._module = Module(target)
        self._f = f = Function(self._module)
        self._resumed: list[str] = []

        native = [step for step in layout.once + layout.body if step.native]
        places = {ref.place for step in native for ref in layout.arrays_of(step).values()}
        self._bases = {place: self._base(place) for place in sorted(places | {ARENA})}
        switch, start = len(f.lines), f.label()
        f.begin(start)
        self._run(layout.once)
        (self._loop if layout.loops else self._run)(layout.body)
        f.lines.append(f"ret i64 {DONE}")
        f.lines.insert(switch, f"switch i64 %stage, label %{start} [{' '.join(self._resumed)}]")
        self.text = self._module.text("define i64 @run" + f.body(["ptr %arguments", "i64 %stage"]))

    def _argument(self, position: int) -> str:
        return self._f.field("%arguments", tuple.__basicsize__ + 8 * position, "ptr")

    def _base(self, place: int) -> str:
        """The address of an argument's numbers. The caller's own arrays are checked first."""
        f, layout = self._f, self.layout
        inputs = layout.program.inputs
        last = len(inputs) + len(layout.returned) + layout.loops
        item = self._argument(last if place == ARENA else place)
        if not layout.loops <= place < len(inputs):
            return f.field(item, _DATA, "ptr")
        self.checked[place] = ref = layout.refs[inputs[place]]
        base = f(f"call ptr {self._checker(ref)}(ptr {item})")
        f.return_unless(f(f"icmp ne ptr {base}, null"), f"i64 {WRONG_INPUT}")
        return base

    def _checker(self, ref: Ref) -> str:
        """A function that gives the address of an object's numbers, or null if it is not `ref`."""
        f = Function(self._module)

        def expect(pointer: str, offset: int, number: int, kind: str = "i64") -> None:
            found = f.field(pointer, offset, kind)
            f.return_unless(f(f"icmp eq {kind} {found}, {number}"), "ptr null")

        expect("%item", _TYPE, id(np.ndarray if ref.shape else ref.dtype.type))
        if ref.shape:
            expect("%item", _DTYPE, id(np.dtype(ref.dtype.type)))
            expect("%item", _NDIM, len(ref.shape), "i32")
            shape, strides = (f.field("%item", at, "ptr") for at in (_SHAPE, _STRIDES))
            for axis, size in enumerate(ref.shape):
                expect(shape, 8 * axis, size)
                if size > 1:
                    expect(strides, 8 * axis, ref.strides[axis] * ref.dtype.itemsize)
            base = f.field("%item", _DATA, "ptr")
        else:
            base = f(f"getelementptr i8, ptr %item, i64 {_DATA}")
        f.lines.append(f"ret ptr {base}")
        return self._module.define("ptr", f.body(["ptr %item"]))

    def _loop(self, body: Sequence[Step]) -> None:
        """The arena's first two words count the steps taken and the steps wanted."""
        f, arena = self._f, self._bases[ARENA]
        program, refs = self.layout.program, self.layout.refs
        top, end = f.label(), f.label()
        f.lines.append(f"br label %{top}")
        f.begin(top)
        self._run(body)
        for old, new in program.carried.items():
            if refs[old] != refs[new]:
                self._call(kernels.copy, refs[old], refs[new])
        taken = f.field(arena, 0, "i64")
        logged = f.field(arena, refs[program.outputs[0]].offset, "double")
        log = f.field(self._argument(len(program.inputs)), _DATA, "ptr")
        slot = f(f"getelementptr double, ptr {log}, i64 {taken}")
        taken = f(f"add i64 {taken}, 1")
        f.lines += [f"store double {logged}, ptr {slot}", f"store i64 {taken}, ptr {arena}"]
        more = f(f"icmp slt i64 {taken}, {f.field(arena, 8, 'i64')}")
        f.lines.append(f"br i1 {more}, label %{top}, label %{end}")
        f.begin(end)

    def _run(self, steps: Sequence[Step]) -> None:
        f = self._f
        for native, group in groupby(steps, lambda step: step.native):
            if native:
                for step in group:
                    self._kernel(step)
                continue
            label = f.label()
            f.lines.append(f"ret i64 {len(self.stages)}")
            self._resumed.append(f"i64 {len(self.stages)}, label %{label}")
            self.stages.append([step.nodes[0] for step in group])
            f.resume(label)

    def _kernel(self, step: Step) -> None:
        node = step.core or step.nodes[0]
        write = kernels.transpose if is_transposing(step) else _KERNELS[node.kind]
        call = self._shared_call if self.layout.threads > 1 and is_shared(step) else self._call
        succeeded = call(write, step, self.layout.arrays_of(step))
        if node.kind in FALLIBLE:
            self.failures.append(node)
            self._f.return_unless(succeeded, f"i64 {WRONG_INPUT - len(self.failures)}")

    def _call(self, write: Callable[..., None], *args: Any) -> str:
        kernel = Function(self._module)
        write(kernel, *args)
        name = kernel.finish(f"ptr {pointer}" for pointer in kernel.pointers.values())
        pointers = [f"ptr {self._pointer(*array)}" for array in kernel.pointers]
        return self._f(f"call i1 {name}({', '.join(pointers)})", pure=False)

    def _shared_call(self, write: Callable[..., None], *args: Any) -> str:
        f, parts = self._f, self.layout.threads
        self._module.declarations[threads.protocol()] = None
        boxes = [self._pointer(ARENA, self.layout.mailbox(part)) for part in range(parts)]
        for part, box in reversed(list(enumerate(boxes))):
            kernel = Function(self._module, part, parts)
            write(kernel, *args)
            for word, (array, name) in enumerate(kernel.pointers.items(), threads.FIRST_POINTER):
                slot = f"getelementptr ptr, ptr {{}}, i64 {word}"
                f.lines.append(f"store ptr {self._pointer(*array)}, ptr {f(slot.format(box))}")
                loads = [f"{name}.at = {slot.format('%box')}", f"{name} = load ptr, ptr {name}.at"]
                kernel.lines[1:1] = loads
            f.lines.append(f"call void @post(ptr {box}, ptr {kernel.finish(['ptr %box'])})")
        results = [f(f"call i1 @attend(ptr {box}, i1 false)", pure=False) for box in boxes]
        return reduce(lambda one, other: f(f"and i1 {one}, {other}"), results)

    def _pointer(self, place: int, offset: int) -> str:
        f, base = self._f, self._bases[place]
        if place == 0 and self.layout.loops:  # this step's row of the first argument
            row = f"[{self.layout.program.inputs[0].size} x i64]"
            base = f(
                f"getelementptr {row}, ptr {base}, i64 {f.field(self._bases[ARENA], 0, 'i64')}"
            )
        return f(f"getelementptr i8, ptr {base}, i64 {offset}", pure=False)
