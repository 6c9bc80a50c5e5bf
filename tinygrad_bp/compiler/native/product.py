"""Matrix products, tile by tile in registers, with the maps that follow them fused in."""

from __future__ import annotations

from functools import partial

from .elementwise import multiply_add
from .ir import Function, Index, Vector, constant
from .kernels import Refs, compute, moved, widest
from .plan import CACHED_BYTES, Step


def product(f: Function, step: Step, refs: Refs) -> None:
    node = step.nodes[0]
    depth = node.args[1].shape[0]
    a, b = (refs[arg] for arg in node.args)
    rows, columns = node.args[0].size // depth, node.args[1].size // depth
    a, b = a.reshaped((rows, depth)), b.reshaped((depth, columns))
    if columns == 1:  # a column is as good as a row, and a row fills vectors
        a, b, rows, columns = b.transposed((1, 0)), a.transposed((1, 0)), 1, rows
    # By columns, each thread keeps its own weights in its cache. A shallow product is mostly
    # stores and a tall one mostly loads, which are both faster by whole rows.
    by_columns = depth >= 16 and columns >= max(32 * f.parts, rows // 16)
    own = f.share((rows, columns), int(by_columns or rows == 1))
    used = {node, *(x for later in step.nodes[1:] for x in (later, *later.args))} & refs.keys()
    refs = {x: refs[x].broadcast(node.shape).reshaped((rows, columns)).sliced(own) for x in used}
    a, b = a.sliced([own[0], range(depth)]), b.sliced([range(depth), own[1]])
    rows, columns = map(len, own)
    if not rows or not columns:
        return
    lanes = f.target.lanes(columns, widest(step.nodes))
    tall, wide = _tile(rows, -(-columns // lanes), f.target.registers)

    def tile(column: Index, width: int, row: Index, height: int) -> None:
        counts = [min(lanes, width - start) for start in range(0, width, lanes)]
        left, right = a.moved(0, row, tall), b.moved(1, column, wide * lanes)

        def add_terms(k: Index, *totals: Vector) -> list[Vector]:
            across = [
                f.load(right.moved(0, k).moved(1, at, lanes), lanes, n)
                for at, n in enumerate(counts)
            ]
            sums: list[Vector] = []
            for at in range(height):
                factor = f.load(left.moved(1, k).moved(0, at)._replace(strides=(0,)), lanes, 1)
                for vector in across:
                    sums.append(multiply_add(f, factor, vector, totals[len(sums)]))
            return sums

        totals = f.repeat(
            depth, add_terms, [constant(0, node.dtype, lanes)] * (height * len(counts))
        )
        corner = moved(moved(refs, 0, row, tall), 1, column, wide * lanes)
        for at, total in enumerate(totals):
            down, along = divmod(at, len(counts))
            here = moved(moved(corner, 0, down), 1, along, lanes)
            compute(f, step.nodes, here, lanes, counts[along], {node: total})

    each_row, each_column = partial(f.blocks, rows, tall), partial(f.blocks, columns, wide * lanes)
    line = depth * node.dtype.itemsize
    # One pass down the rows is best if `b` is tiny, or if `a` would not stay in the cache.
    if columns * line <= 4096 or (rows > columns and rows * line > CACHED_BYTES // 2):
        each_row(lambda *row: each_column(lambda *column: tile(*column, *row)))
    else:
        each_column(lambda *column: each_row(lambda *row: tile(*column, *row)))


def _tile(rows: int, vectors: int, registers: int) -> tuple[int, int]:
    """The tile, in rows and vectors, that should take the fewest cycles."""

    def parts(length: int, size: int) -> list[tuple[int, int]]:
        return [(size, length // size), (length % size, length % size > 0)]

    def cycles(tile: tuple[int, int]) -> tuple[float, int]:
        # Two multiplications or two loads a cycle, and four cycles from one sum to the next.
        total = sum(
            down * along * (max(tall * wide / 2, (tall + wide) / 2, 4) + (tall + wide) / 8)
            for tall, down in parts(rows, tile[0])
            for wide, along in parts(vectors, tile[1])
        )
        return total, tile[0] * tile[1]

    tiles = [
        (tall, wide)
        for wide in range(1, min(vectors, 8) + 1)
        for tall in range(1, min(rows, 12) + 1)
        if (tall + 1) * wide + 1 <= registers
    ]
    return min(tiles, key=cycles)
