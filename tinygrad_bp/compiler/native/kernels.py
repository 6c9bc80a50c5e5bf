"""The loops for each kind of step, other than products. A kernel returns false if it fails."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.arrays import Shape
from ..graph import CAST, Node
from .elementwise import cast, lowering, select
from .ir import Function, Index, Vector, constant, first_lanes
from .memory import Ref
from .plan import Step

Refs = Mapping[Any, Ref]

_FLOAT32_SUM = 4096  # longer sums are kept in float64, to be as accurate as NumPy's pairwise ones


def moved(refs: Refs, axis: int, index: Index, scale: int = 1) -> Refs:
    return {key: ref.moved(axis, index, scale) for key, ref in refs.items()}


def widest(nodes: Iterable[Node]) -> int:
    return max(x.dtype.itemsize for node in nodes for x in (node, *node.args))


def compute(
    f: Function,
    nodes: Sequence[Node],
    refs: Refs,
    lanes: int,
    count: int,
    known: dict[Node, Vector],
) -> dict[Node, Vector]:
    """One vector of each of the map `nodes`. Those in `refs` are stored, after all the loads."""
    for node in nodes:
        if node not in known:
            for arg in node.args:
                if arg.number is not None:
                    known[arg] = constant(arg.number, arg.dtype, lanes)
                elif arg not in known:
                    known[arg] = f.load(refs[arg], lanes, count)
            args = [known[arg] for arg in node.args]
            if node.attr is CAST:
                known[node] = cast(f, args[0], node.dtype)
            else:
                known[node] = lowering(node.attr, args[-1].dtype)(f, *args)
    for node in nodes:
        if node in refs:
            f.store(refs[node], known[node], count)
    return known


def _merged(refs: Refs, shape: Shape) -> Refs:
    """`refs` over `shape`, in as few axes as can walk them all."""
    refs = {key: ref.broadcast(shape) for key, ref in refs.items()}
    sizes, axes = [1], [-1]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        last = axes[-1]
        if last < 0 or all(x.strides[last] == x.strides[axis] * size for x in refs.values()):
            sizes[-1], axes[-1] = sizes[-1] * size, axis
        else:
            sizes, axes = [*sizes, size], [*axes, axis]
    return {
        key: ref._replace(
            shape=tuple(sizes), strides=tuple(ref.strides[at] if at >= 0 else 0 for at in axes)
        )
        for key, ref in refs.items()
    }


def _nest(
    f: Function, refs: Refs, axes: Sequence[int], lanes: int, body: Callable[..., Any],
    carried: Sequence[Vector] = (), count: int = 1,
) -> Sequence[Vector]:  # fmt: skip
    """Run `body(refs, count, *carried)` all along `axes`; along the last of all, by vectors."""
    if not axes:
        return body(refs, count, *carried) or ()
    shape, (axis, *inner) = next(iter(refs.values())).shape, axes
    size = lanes if axis == len(shape) - 1 else 1

    def block(index: Index, filled: int, *now: Vector) -> Sequence[Vector]:
        return _nest(f, moved(refs, axis, index, size), inner, lanes, body, now, max(filled, count))

    return f.blocks(shape[axis], size, block, carried)


def _everywhere(f: Function, refs: Refs, itemsize: int, body: Callable[..., Any]) -> None:
    shape = next(iter(refs.values())).shape
    lanes = f.target.lanes(shape[-1], itemsize)
    _nest(f, refs, range(len(shape)), lanes, lambda here, count: body(here, lanes, count))


def copy(f: Function, target: Ref, source: Ref) -> None:
    def body(refs: Refs, lanes: int, count: int) -> None:
        f.store(refs["target"], f.load(refs["source"], lanes, count), count)

    if all(target.shape):
        refs = _merged({"target": target, "source": source}, target.shape)
        _everywhere(f, refs, target.dtype.itemsize, body)


def maps(f: Function, step: Step, refs: Refs) -> None:
    def body(here: Refs, lanes: int, count: int) -> None:
        compute(f, step.nodes, here, lanes, count, {})

    refs = _merged(refs, step.nodes[-1].shape)
    own = f.share(next(iter(refs.values())).shape)
    _everywhere(f, {x: ref.sliced(own) for x, ref in refs.items()}, widest(step.nodes), body)


def transpose(f: Function, step: Step, refs: Refs) -> None:
    """Copy a transposed matrix, by shuffling square blocks in registers."""
    (node,) = step.nodes
    target, source = refs[node], refs[node.args[0]].transposed((1, 0))
    side = min(f.target.lanes(min(node.shape), node.dtype.itemsize), 8)
    zipped = [lane // 2 + lane % 2 * side for lane in range(2 * side)]

    def block(row: Index, height: int, column: Index, width: int) -> None:
        start, end = (
            source.moved(0, column, side).moved(1, row, side),
            target.moved(0, row, side).moved(1, column, side),
        )
        rows = [f.load(start.moved(0, at), side, height) for at in range(width)]
        rows += [constant(0, node.dtype, side)] * (side - width)
        for _ in range(side.bit_length() - 1):
            pairs = zip(rows, rows[side // 2 :], strict=False)
            rows = [
                f.shuffle(a, b, half) for a, b in pairs for half in (zipped[:side], zipped[side:])
            ]
        for at in range(height):
            f.store(end.moved(0, at), rows[at], width)

    rows, columns = node.shape
    f.blocks(rows, side, lambda *row: f.blocks(columns, side, lambda *column: block(*row, *column)))


def reduce(f: Function, step: Step, refs: Refs) -> None:
    *terms, node = step.nodes
    (x,), (ufunc, axes) = node.args, node.attr
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    refs = _merged({**refs, node: refs[node].reshaped(kept)}, x.shape)
    shape, strides = refs[node].shape, refs[node].strides
    summed = [axis for axis, stride in enumerate(strides) if not stride]
    across_lanes = not strides[-1]
    long = ufunc is np.add and x.dtype == np.float32 and x.size > _FLOAT32_SUM * node.size
    dtype = np.dtype(np.float64) if long else x.dtype
    lanes = f.target.lanes(shape[-1], max(widest(step.nodes), dtype.itemsize))
    combine, neutral = lowering(ufunc, dtype), constant(_neutral(ufunc, dtype), dtype, lanes)

    def add_term(here: Refs, count: int, total: Vector) -> list[Vector]:
        term = (
            compute(f, terms, here, lanes, count, {})[x] if terms else f.load(here[x], lanes, count)
        )
        term = cast(f, term, dtype) if long else term
        if across_lanes and count < lanes:
            term = select(f, first_lanes(count, lanes), term, neutral)
        return [combine(f, total, term)]

    def result(here: Refs, count: int) -> None:
        (total,) = _nest(f, here, summed, lanes, add_term, [neutral], count)
        while across_lanes and total.lanes > 1:
            half = total.lanes // 2
            halves = (f.shuffle(total, total, range(at, at + half)) for at in (0, half))
            total = combine(f, *halves)
        f.store(here[node], cast(f, total, x.dtype) if long else total, count)

    _nest(f, refs, [axis for axis in range(len(shape)) if axis not in summed], lanes, result)


def _neutral(ufunc: np.ufunc, dtype: np.dtype[Any]) -> Any:
    if ufunc.identity is not None:
        return ufunc.identity
    low, high = (
        (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return low if ufunc is np.maximum else high


def _each_row(
    f: Function, table: Ref, indices: Ref, parts: Ref, body: Callable[[Ref, Ref], None]
) -> None:
    """Run `body` on the row of `table` that each index names, and on that index's part."""

    def inner(ref: Ref, index: Index) -> Ref:
        return ref.moved(0, index)._replace(shape=ref.shape[1:], strides=ref.strides[1:])

    if indices.shape:
        f.repeat(
            indices.shape[0],
            lambda at: _each_row(f, table, inner(indices, at), inner(parts, at), body),
        )
        return
    index = f(f"load i64, ptr {f.address(indices)}, align 1", pure=False)
    from_end, negative = f(f"add i64 {index}, {table.shape[0]}"), f(f"icmp slt i64 {index}, 0")
    index = f(f"select i1 {negative}, i64 {from_end}, i64 {index}")
    f.return_unless(f(f"icmp ult i64 {index}, {table.shape[0]}"), "i1 false")
    body(inner(table, index), parts)


def gather(f: Function, step: Step, refs: Refs) -> None:
    (node,) = step.nodes
    table, indices, target = (refs[x] for x in (*node.args, node))
    if indices.shape:
        key = f.share(indices.shape, grain=1)
        target, indices = target.sliced([*key, *map(range, table.shape[1:])]), indices.sliced(key)
    _each_row(f, table, indices, target, lambda row, part: copy(f, part, row))


def scatter(f: Function, step: Step, refs: Refs) -> None:
    (node,) = step.nodes
    whole, indices, parts = (refs[arg] for arg in node.args)

    def add(here: Refs, lanes: int, count: int) -> None:
        terms = (f.load(ref, lanes, count) for ref in here.values())
        f.store(here["row"], lowering(np.add, node.dtype)(f, *terms), count)

    def add_row(row: Ref, part: Ref) -> None:
        _everywhere(f, _merged({"row": row, "part": part}, row.shape), node.dtype.itemsize, add)

    if whole != refs[node]:
        copy(f, refs[node], whole)
    _each_row(f, refs[node], indices, parts, add_row)


def update(f: Function, step: Step, refs: Refs) -> None:
    (node,) = step.nodes
    whole, part = (refs[arg] for arg in node.args)
    if whole != refs[node]:
        copy(f, refs[node], whole)
    copy(f, refs[node].sliced(node.attr)._replace(row=0), part)


def concatenate(f: Function, step: Step, refs: Refs) -> None:
    (node,) = step.nodes
    key, start = [range(size) for size in node.shape], 0
    for part in node.args:
        key[node.attr] = range(start, start := start + part.shape[node.attr])
        copy(f, refs[node].sliced(key)._replace(row=0), refs[part])


def require(f: Function, step: Step, refs: Refs) -> None:
    condition = f.load(refs[step.nodes[0].args[0]].reshaped((1,)), 1, 1)
    f.return_unless(f(f"extractelement {condition}, i32 0"), "i1 false")
