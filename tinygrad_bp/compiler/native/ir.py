"""Writing LLVM IR: functions, counted loops, and vectors in memory."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .machine import Target
from .memory import ARENA, Ref

Index = str | int  # a loop variable, or its value where there is no loop


class Vector(NamedTuple):
    """A value in a register. As text, it is an operand with its type."""

    name: str
    dtype: np.dtype[Any]
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {element_type(self.dtype)}>"

    @property
    def suffix(self) -> str:
        return f"v{self.lanes}{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def element_type(dtype: np.dtype[Any]) -> str:
    return {"f": "float", "d": "double", "?": "i1"}.get(dtype.char, f"i{8 * dtype.itemsize}")


def constant(number: Any, dtype: np.dtype[Any], lanes: int) -> Vector:
    if dtype.kind == "f":
        exact = float(dtype.type(number)) if number == number else np.nan
        text = "0x" + struct.pack(">d", exact).hex()
    else:
        text = str(int(number))
    return Vector(f"splat ({element_type(dtype)} {text})", dtype, lanes)


def first_lanes(count: int, lanes: int) -> Vector:
    bits = ", ".join(f"i1 {int(lane < count)}" for lane in range(lanes))
    return Vector(f"<{bits}>", np.dtype(bool), lanes)


class Module:
    """Functions with the same text are compiled once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, None] = {}
        self._functions: dict[tuple[str, str], str] = {}

    def define(self, returns: str, rest: str) -> str:
        return self._functions.setdefault((returns, rest), f"@kernel{len(self._functions)}")

    def text(self, driver: str) -> str:
        kernels = [
            f"define internal {t} {name}{rest}" for (t, rest), name in self._functions.items()
        ]
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
        return "\n".join([*self.declarations, *kernels, driver, attributes])


class Function:
    """One function under construction. Calling it adds an instruction and names the result."""

    def __init__(self, module: Module, part: int = 0, parts: int = 1) -> None:
        self.module, self.target = module, module.target
        self.part, self.parts = part, parts
        self.lines = ["entry:"]
        self.pointers: dict[tuple[int, int], str] = {}  # a parameter for each array it touches
        self._block, self._count = "entry", 0
        self._known: dict[str, str] = {}

    def __call__(self, instruction: str, *, pure: bool = True) -> str:
        name = self._known.get(instruction) if pure else None
        if name is None:
            name = self._known[instruction] = f"%{self.label()}"
            self.lines.append(f"{name} = {instruction}")
        return name

    def label(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def resume(self, label: str) -> None:
        """Begin a block that is entered from afar, where earlier results may not exist."""
        self.begin(label)
        self._known = {}

    def body(self, parameters: Iterable[str]) -> str:
        return f"({', '.join(parameters)}) #0 {{\n" + "\n".join(self.lines) + "\n}"

    def finish(self, parameters: Iterable[str]) -> str:
        """End a kernel, and give its name."""
        self.lines.append("ret i1 true")
        return self.module.define("i1", self.body(parameters))

    def return_unless(self, condition: str, result: str) -> None:
        good, bad = self.label(), self.label()
        self.lines += [
            f"br i1 {condition}, label %{good}, label %{bad}",
            f"{bad}:",
            f"ret {result}",
        ]
        self.begin(good)

    def repeat(
        self, count: int, body: Callable[..., Any], carried: Sequence[Vector] = ()
    ) -> Sequence[Vector]:
        """Run `body(index, *carried)`, which returns the next `carried`, `count` times."""
        if count < 2:
            return (body(0, *carried) or ()) if count else carried
        before, known, head, after = self._block, dict(self._known), self.label(), self.label()
        index, inside = f"%{self.label()}", [x._replace(name=f"%{self.label()}") for x in carried]
        self.lines.append(f"br label %{head}")
        self.begin(head)
        top = len(self.lines)
        results: Sequence[Vector] = body(index, *inside) or ()
        following = self(f"add nuw nsw i64 {index}, 1")
        self.lines[top:top] = [
            f"{index} = phi i64 [0, %{before}], [{following}, %{self._block}]",
            *(
                f"{x.name} = phi {x.type} [{first.name}, %{before}], [{last.name}, %{self._block}]"
                for x, first, last in zip(inside, carried, results, strict=False)
            ),
        ]
        self.lines.append(
            f"br i1 {self(f'icmp ne i64 {following}, {count}')}, label %{head}, label %{after}"
        )
        self.begin(after)
        self._known = known
        return results

    def blocks(
        self, length: int, size: int, body: Callable[..., Any], carried: Sequence[Vector] = ()
    ) -> Sequence[Vector]:
        """Run `body(index, count, *carried)` on blocks of `size`, then on what is left over."""
        whole, rest = divmod(length, size)
        carried = self.repeat(whole, lambda index, *now: body(index, size, *now), carried)
        return (body(whole, rest, *carried) or ()) if rest else carried

    def intrinsic(self, name: str, returns: str, *operands: Any) -> str:
        types = [x.type if isinstance(x, Vector) else x.split()[0] for x in operands]
        self.module.declarations[f"declare {returns} @llvm.{name}({', '.join(types)})"] = None
        return f"call {returns} @llvm.{name}({', '.join(map(str, operands))})"

    def shuffle(self, a: Vector, b: Vector, picks: Sequence[int]) -> Vector:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return Vector(self(f"shufflevector {a}, {b}, {mask}"), a.dtype, len(picks))

    def share(self, shape: Sequence[int], axis: int = 0, grain: int = 0) -> list[range]:
        """The key for this function's part of an array. A row is cut between cache lines."""
        key = [range(size) for size in shape]
        grain = grain or (16 if axis == len(shape) - 1 else 1)
        size = -(-shape[axis] // (self.parts * grain)) * grain
        key[axis] = key[axis][self.part * size : (self.part + 1) * size]
        return key

    def field(self, pointer: str, offset: int, kind: str) -> str:
        address = self(f"getelementptr i8, ptr {pointer}, i64 {offset}")
        return self(f"load {kind}, ptr {address}", pure=False)

    def address(self, ref: Ref) -> str:
        pointer = self.pointers.setdefault((ref.place, ref.offset), f"%p{len(self.pointers)}")
        size = ref.dtype.itemsize
        for index, stride in ref.terms:
            offset = self(f"mul i64 {index}, {stride * size}")
            pointer = self(f"getelementptr i8, ptr {pointer}, i64 {offset}")
        if ref.shift:
            pointer = self(f"getelementptr i8, ptr {pointer}, i64 {ref.shift * size}")
        return pointer

    def load(self, ref: Ref, lanes: int, count: int) -> Vector:
        """`count` elements along the last axis. The other lanes hold anything."""
        x = Vector("zeroinitializer", np.dtype(np.uint8) if ref.dtype == bool else ref.dtype, lanes)
        stride, element = ref.strides[-1], element_type(x.dtype)
        if stride == 1 and count > 1:
            pointer = f"ptr {self.address(ref)}"
            instruction = f"load {x.type}, {pointer}, align 1"
            if count < lanes and ref.place != ARENA:
                mask = first_lanes(count, lanes)
                instruction = self.intrinsic(
                    f"masked.load.{x.suffix}.p0", x.type, pointer, "i32 1", mask, x
                )
            x = x._replace(name=self(instruction, pure=False))
        else:
            for lane in range(count if stride else 1):
                pointer = self.address(ref.moved(-1, lane))
                number = self(f"load {element}, ptr {pointer}, align 1", pure=False)
                x = x._replace(name=self(f"insertelement {x}, {element} {number}, i32 {lane}"))
            if not stride and lanes > 1:
                x = x._replace(
                    name=self(
                        f"shufflevector {x}, {x.type} poison, <{lanes} x i32> zeroinitializer"
                    )
                )
        if ref.dtype == bool:
            return Vector(self(f"icmp ne {x}, zeroinitializer"), ref.dtype, lanes)
        return x

    def store(self, ref: Ref, x: Vector, count: int) -> None:
        if x.dtype == bool:
            x = Vector(self(f"zext {x} to <{x.lanes} x i8>"), np.dtype(np.uint8), x.lanes)
        if ref.strides[-1] != 1 or count == 1:
            for lane in range(count):
                number = f"{element_type(x.dtype)} {self(f'extractelement {x}, i32 {lane}')}"
                self.lines.append(
                    f"store {number}, ptr {self.address(ref.moved(-1, lane))}, align 1"
                )
        else:
            if count < x.lanes and ref.shape[-1] != ref.row:  # a masked store is slow on AVX2
                x = self.shuffle(x, x, range(count))
            self.lines.append(f"store {x}, ptr {self.address(ref)}, align 1")
