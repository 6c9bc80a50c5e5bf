"""Where each array of a program lives. Views cost nothing: they only change a `Ref`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array, Shape
from ..graph import Node
from .machine import Target

ARENA = -1  # the last argument of the compiled function; the others are inputs and outputs
ALIGNMENT = 64


class Ref(NamedTuple):
    """An array in memory. `offset` counts bytes; strides and `shift` count elements."""

    place: int
    offset: int
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    row: int = 0  # rows of this length are padded, so whole vectors can be stored in them
    terms: tuple[tuple[str, int], ...] = ()  # inside a kernel: loop variables and their strides
    shift: int = 0

    def moved(self, axis: int, index: str | int, scale: int = 1) -> Ref:
        """The same array, seen from `index * scale` places along `axis`."""
        stride = self.strides[axis] * scale
        if isinstance(index, int):
            return self._replace(shift=self.shift + index * stride)
        return self._replace(terms=(*self.terms, (index, stride))) if stride else self

    def transposed(self, axes: Sequence[int]) -> Ref:
        shape, strides = (tuple(sizes[at] for at in axes) for sizes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> Ref:
        own = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))

    def reshaped(self, shape: Shape) -> Ref:
        """Unless only axes of length 1 come or go, the array must be contiguous."""
        if squeezed(shape) != squeezed(self.shape):
            return self._replace(shape=shape, strides=contiguous(shape), row=0)
        kept = (step for n, step in zip(self.shape, self.strides, strict=True) if n != 1)
        return self._replace(shape=shape, strides=tuple(0 if n == 1 else next(kept) for n in shape))

    def sliced(self, key: Sequence[Any]) -> Ref:
        start, axes, given = 0, [], iter(self.strides)
        for part in key:
            stride = 0 if part is None else next(given)
            if isinstance(part, int):
                start += part * stride
            else:
                span = range(1) if part is None else part
                start += span.start * stride
                axes.append((len(span), span.step * stride))
        return self._replace(
            offset=self.offset + start * self.dtype.itemsize,
            shape=tuple(size for size, _ in axes),
            strides=tuple(stride for _, stride in axes),
        )

    def viewed_as(self, node: Node) -> Ref:
        if node.kind in ("slice", "transpose"):
            return self.sliced(node.attr) if node.kind == "slice" else self.transposed(node.attr)
        return self.reshaped(node.shape) if node.kind == "reshape" else self.broadcast(node.shape)

    def array_in(self, arena: Array) -> Array:
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, arena, self.offset, strides)


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def contiguous(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Arena:
    """Scratch memory. It starts with `reserved` bytes and ends with room to read a vector."""

    def __init__(self, target: Target, reserved: int) -> None:
        self._target, self._end = target, reserved
        # By form, so that padding only ever holds numbers of its own type, and no denormals.
        self._free: dict[Any, list[Ref]] = defaultdict(list)

    def take(self, node: Node, *, padded: bool) -> Ref:
        shape = squeezed(node.shape)
        row = shape[-1] if shape and padded and node.size else 0
        free = self._free[node.shape, node.dtype, row]
        if free:
            return free.pop()
        room = shape
        if row:
            lanes = self._target.lanes(row, node.dtype.itemsize)
            pitch = -(-row // lanes) * lanes
            if pitch * node.dtype.itemsize % 256 == 0:  # or a column would fill few sets of a cache
                pitch += ALIGNMENT // node.dtype.itemsize
            room = (*shape[:-1], pitch)
        ref = Ref(ARENA, self._end, node.dtype, shape, contiguous(room), row)
        self._end += -(-math.prod(room) * node.dtype.itemsize // ALIGNMENT) * ALIGNMENT
        return ref.reshaped(node.shape)

    def release(self, ref: Ref) -> None:
        self._free[ref.shape, ref.dtype, ref.row].append(ref)

    def allocate(self) -> Array:
        size = self._end + ALIGNMENT
        memory = np.zeros(size + ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % ALIGNMENT
        return memory[start : start + size]
