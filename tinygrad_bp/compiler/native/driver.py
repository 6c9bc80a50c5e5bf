"""The one function that Python calls: `run(arguments, stage)`, with a tuple of arrays.

It checks the arrays, then calls kernels until it is done or comes to work that NumPy must do.
For that it returns the number of the next stage, with which Python calls it again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import numpy as np

from ...core.arrays import Shape
from ..graph import Node, Program
from ..schedule import overwrites
from . import kernels
from .ir import Function, Module
from .machine import Target
from .memory import ARENA, Arena, Ref, contiguous
from .plan import Step, fused, is_reordering, is_transposing
from .product import product

DONE, WRONG_INPUT = 0, -1  # lower numbers stand for the node that failed

# After the object header, an ndarray holds these, a word each. A NumPy scalar holds its number.
_DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE = range(
    object.__basicsize__, object.__basicsize__ + 48, 8
)
_TYPE = object.__basicsize__ - 8

_KERNELS: dict[str, Callable[[Function, Step, kernels.Refs], None]] = {
    "matmul": product,
    "reduce": kernels.reduce,
    "gather": kernels.gather,
    "update": kernels.update,
    "concatenate": kernels.concatenate,
    "require": kernels.require,
}


class Driver:
    """A loop's arguments end with its log. A plain program's end with the arrays it returns."""

    def __init__(self, program: Program, strides: Mapping[int, Shape], target: Target) -> None:
        self.program, self.arena = program, Arena(target)
        self.stages: list[list[Node]] = [[]]  # NumPy's work before each stage
        self.failures: list[Node] = []
        self.refs: dict[Node, Ref] = {}
        self.checked: dict[int, Ref] = {}  # the inputs that kernels read
        once, body = fused(program)
        self._place(once, body, strides)

        self._module = Module(target)
        self._f = f = Function(self._module)
        self._bases: dict[int, str] = {}
        self._resumed: list[str] = []
        touched = {
            self.ref(x).place
            for step in once + body
            if step.native
            for x in (*step.operands(), *self._stored(step))
        }
        self._count = len(program.inputs) + (
            1 if program.carries is not None else sum(bool(x.shape) for x in program.outputs)
        )
        for place in sorted(touched | {ARENA}):
            self._bases[place] = self._base(place)
        switch, start = len(f.lines), f.label()
        f.begin(start)
        self._run(once)
        if program.carries is None:
            self._run(body)
        else:
            self._loop(body)
        f.lines.append(f"ret i64 {DONE}")
        f.lines.insert(switch, f"switch i64 %stage, label %{start} [{' '.join(self._resumed)}]")
        self.text = self._module.text("define i64 @run" + f.body(["ptr %arguments", "i64 %stage"]))

    def ref(self, node: Node) -> Ref:
        views = []
        while node not in self.refs:
            views.append(node)
            node = node.args[0]
        for view in reversed(views):
            self.refs[view] = self.refs[node].viewed_as(view)
            node = view
        return self.refs[node]

    def _stored(self, step: Step) -> list[Node]:
        own, program = set(step.nodes), self.program
        return [
            node
            for node in step.nodes
            if node.dtype != object
            and (node in program.returned or not own.issuperset(program.users[node]))
        ]

    def _place(self, once: list[Step], body: list[Step], strides: Mapping[int, Shape]) -> None:
        program, refs, arena, carried = self.program, self.refs, self.arena, self.program.carried
        unpadded = {node.args[0] for node in program.nodes if is_reordering(node)}
        for at, node in enumerate(program.inputs):
            if node not in carried:
                refs[node] = Ref(
                    at, 0, node.dtype, node.shape, strides.get(at, contiguous(node.shape))
                )
        if program.carries is None:
            arrays = [node for node in program.outputs if node.shape]
            for at, node in enumerate(arrays, len(program.inputs)):
                refs[node] = Ref(at, 0, node.dtype, node.shape, contiguous(node.shape))
        for node in program.nodes:
            if node.kind == "const" or node in carried:
                refs[node] = arena.take(node, padded=node not in unpadded, fresh=True)
        for new, old in overwrites(program, [step.nodes for step in body]).items():
            if new not in unpadded:
                refs[new] = refs[old]

        kept = {*refs, *program.outputs, *(node for step in once for node in step.nodes)}
        last_use = {x.root: step for step in body for x in step.operands() if x.root not in kept}
        for step in once + body:
            dying = [
                x
                for x in dict.fromkeys(x.root for x in step.operands())
                if last_use.get(x) is step and x in refs
            ]
            for node in self._stored(step):
                first = node.args[0] if node.args else None
                if node.kind == "update" and step.native and first in dying and node not in refs:
                    if node.args[1].root is not first and node not in unpadded:
                        refs[node] = refs[first]
                        dying.remove(first)
                if node not in refs:
                    refs[node] = arena.take(node, padded=node not in unpadded)
            for node in dying:
                arena.release(refs[node])

    def _field(self, f: Function, pointer: str, offset: int, kind: str) -> str:
        return f(
            f"load {kind}, ptr {f(f'getelementptr i8, ptr {pointer}, i64 {offset}')}", pure=False
        )

    def _base(self, place: int) -> str:
        """The address of an argument's numbers. The caller's own arrays are checked first."""
        f, position = self._f, self._count if place == ARENA else place
        item = self._field(f, "%arguments", tuple.__basicsize__ + 8 * position, "ptr")
        is_rows = place == 0 and self.program.carries is not None
        if is_rows or not 0 <= place < len(self.program.inputs):
            return self._field(f, item, _DATA, "ptr")
        self.checked[place] = ref = self.refs[self.program.inputs[place]]
        base = f(f"call ptr {self._checker(ref)}(ptr {item})")
        f.return_unless(f(f"icmp ne ptr {base}, null"), f"i64 {WRONG_INPUT}")
        return base

    def _checker(self, ref: Ref) -> str:
        f = Function(self._module)

        def expect(pointer: str, offset: int, number: int, kind: str = "i64") -> None:
            found = self._field(f, pointer, offset, kind)
            f.return_unless(f(f"icmp eq {kind} {found}, {number}"), "ptr null")

        expect("%item", _TYPE, id(np.ndarray if ref.shape else ref.dtype.type))
        if ref.shape:
            expect("%item", _DTYPE, id(np.dtype(ref.dtype.type)))
            expect("%item", _NDIM, len(ref.shape), "i32")
            shape, strides = (self._field(f, "%item", at, "ptr") for at in (_SHAPE, _STRIDES))
            for axis, size in enumerate(ref.shape):
                expect(shape, 8 * axis, size)
                if size > 1:
                    expect(strides, 8 * axis, ref.strides[axis] * ref.dtype.itemsize)
            base = self._field(f, "%item", _DATA, "ptr")
        else:
            base = f(f"getelementptr i8, ptr %item, i64 {_DATA}")
        f.lines.append(f"ret ptr {base}")
        return self._module.define("ptr", f.body(["ptr %item"]))

    def _loop(self, body: list[Step]) -> None:
        """The arena's first two words count the steps taken and the steps wanted."""
        f, program, arena = self._f, self.program, self._bases[ARENA]
        top, end = f.label(), f.label()
        f.lines.append(f"br label %{top}")
        f.begin(top)
        self._run(body)
        for old, new in program.carried.items():
            if self.refs[old] != self.refs[new]:
                self._call(
                    lambda f, old=old, new=new: kernels.copy(f, self.refs[old], self.refs[new])
                )
        taken = self._field(f, arena, 0, "i64")
        logged = self._field(f, arena, self.refs[program.outputs[0]].offset, "double")
        log = self._field(f, "%arguments", tuple.__basicsize__ + 8 * len(program.inputs), "ptr")
        slot = f(f"getelementptr double, ptr {self._field(f, log, _DATA, 'ptr')}, i64 {taken}")
        taken = f(f"add i64 {taken}, 1")
        f.lines += [f"store double {logged}, ptr {slot}", f"store i64 {taken}, ptr {arena}"]
        more = f(f"icmp slt i64 {taken}, {self._field(f, arena, 8, 'i64')}")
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
            f.begin(label)

    def _kernel(self, step: Step) -> None:
        refs = {node: self.ref(node) for node in (*step.operands(), *self._stored(step))}
        write = kernels.transpose if is_transposing(step) else kernels.maps
        write = write if step.core is None else _KERNELS[step.core.kind]
        succeeded = self._call(lambda f: write(f, step, refs))
        if step.core is not None and step.core.kind in ("require", "gather"):
            self.failures.append(step.core)
            self._f.return_unless(succeeded, f"i64 {WRONG_INPUT - len(self.failures)}")

    def _call(self, write: Callable[[Function], None]) -> str:
        f, kernel = self._f, Function(self._module)
        write(kernel)
        kernel.lines.append("ret i1 true")
        name = self._module.define("i1", kernel.body(f"ptr {p}" for p in kernel.pointers.values()))
        pointers = []
        for place, offset in kernel.pointers:
            base = self._bases[place]
            if place == 0 and self.program.carries is not None:
                taken = self._field(f, self._bases[ARENA], 0, "i64")
                base = f(
                    f"getelementptr [{self.program.inputs[0].size} x i64], ptr {base}, i64 {taken}"
                )
            pointers.append("ptr " + f(f"getelementptr i8, ptr {base}, i64 {offset}", pure=False))
        return f(f"call i1 {name}({', '.join(pointers)})", pure=False)
