"""Rewrites that make a program take fewer NumPy calls, or cheaper ones."""

from __future__ import annotations

from functools import partial

import numpy as np

from .graph import CAST, Graph, Node, Program
from .passes import rewrite

SMALL = 4096  # below this many elements, the cost of a call outweighs its arithmetic


def for_numpy(program: Program) -> Program:
    for rule in (_sum_as_product, _scale_operand):
        program = rewrite(program, partial(rule, program))
    return rewrite(program, _stretch_operands)


def _sum_as_product(program: Program, graph: Graph, node: Node, old: Node) -> Node | None:
    """BLAS sums several times faster than np.add.reduce."""
    if node.kind != "reduce" or node.attr[0] is not np.add or node.dtype.char not in "fd":
        return None
    (x,), axes = node.args, node.attr[1]
    count = x.size // max(node.size, 1)
    if not x.size or count > (SMALL if x.dtype == np.float32 else SMALL**2):  # less accurately
        return None
    if node.size == 1 and x.maps(np.multiply) and program.used_once(old.args[0]):
        a, b = x.args
        if a.shape == b.shape:
            total = graph.matmul(graph.reshape(a, (count,)), graph.reshape(b, (count,)))
            return graph.reshape(total, node.shape)
    if count > SMALL or x.root is not x:
        return None
    ones = graph.add("const", (), np.ones(count, x.dtype).tobytes(), (count,), x.dtype)
    if not node.shape:
        total = graph.matmul(graph.reshape(x, (count,)), ones)
    elif node.size == 1 or axes == tuple(range(len(axes))):
        total = graph.matmul(ones, graph.reshape(x, (count, node.size)))
    elif axes == tuple(range(len(x.shape) - len(axes), len(x.shape))):
        total = graph.matmul(graph.reshape(x, (node.size, count)), ones)
    else:
        return None
    return graph.reshape(total, node.shape)


def _scale_operand(program: Program, graph: Graph, node: Node, old: Node) -> Node | None:
    """Move a factor, such as the learning rate, from a product to the smallest array in it."""
    if not node.maps(np.multiply) or not node.shape:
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


def _stretch_operands(graph: Graph, node: Node, old: Node) -> Node | None:
    """A small ufunc call that broadcasts costs more than a copy and a call that does not."""
    if node.kind != "map" or not isinstance(node.attr, np.ufunc) or node.size > SMALL:
        return None
    args = [
        graph.map(CAST, graph.broadcast(x, node.shape)) if x.shape and x.size < node.size else x
        for x in node.args
    ]
    return graph.map(node.attr, *args, dtype=node.dtype)
