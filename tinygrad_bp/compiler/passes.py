"""Rewrites of a program that keep its results, to rounding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from .graph import BOOL, CAST, Graph, Node, Program

# Gets the new graph, a node in it, and the same node in the old program. None keeps the node.
Rule = Callable[[Graph, Node, Node], Node | None]

NEEDS_MASKS = "a gradient is NaN, and may not be once unselected elements are masked"


def rewrite(program: Program, rule: Rule) -> Program:
    graph = Graph()
    new: dict[Node, Node] = {}
    for old in program.nodes:
        node = graph.add(old.kind, [new[arg] for arg in old.args], old.attr, old.shape, old.dtype)
        node = new[old] = rule(graph, node, old) or node
        node.name = node.name or old.name
    inputs, outputs = ([new[x] for x in nodes] for nodes in (program.inputs, program.outputs))
    return Program(graph, inputs, outputs, program.carries)


def optimise(program: Program, *, masked: bool) -> Program:
    """Simplify `program`. Unless `masked`, it skips masks, and fails if they turn out to matter."""
    if any(node.kind == "rescue" for node in program.nodes):
        program = rewrite(program, partial(_choose_gradient, masked))
    return rewrite(program, _simplify)


def _choose_gradient(masked: bool, graph: Graph, node: Node, old: Node) -> Node | None:
    if node.kind != "rescue":
        return None
    plain, careful = node.args
    if not masked:
        squares = graph.map(np.multiply, plain, plain)  # their sum is NaN only if an element is
        total = graph.reduce(np.add, squares, range(len(plain.shape)), ())
        graph.require(graph.map(np.equal, total, total, dtype=BOOL), NEEDS_MASKS)
    return careful if masked else plain


def _simplify(graph: Graph, node: Node, old: Node) -> Node | None:
    if not node.args:
        return None
    x = node.args[0]
    if x.kind == "broadcast" and x.args[0].shape == () and node.root is not node:
        return graph.broadcast(x.args[0], node.shape)
    if node.kind == "map":
        # A ufunc broadcasts by itself, so work on the small arrays and stretch the result.
        args = [arg.args[0] if arg.kind == "broadcast" else arg for arg in node.args]
        small = graph.map(node.attr, *args, dtype=node.dtype)
        return graph.broadcast(_arithmetic(graph, small) or small, node.shape)
    if node.kind == "reshape" or (node.kind == "reduce" and node.size == x.size > 0):
        return graph.reshape(x, node.shape)
    if node.kind == "transpose":
        return graph.transpose(x, node.attr)
    if node.kind == "slice" and node.attr == tuple(map(range, x.shape)):
        return x
    return None


def _arithmetic(graph: Graph, node: Node) -> Node | None:
    function, x, y = node.attr, node.args[0], node.args[-1]
    if function is CAST:
        return graph.cast(x, node.dtype)
    if node.dtype.kind != "f":
        return None
    if function in (np.multiply, np.divide, np.power) and y.number == 1 or function is np.positive:
        return x
    if function is np.multiply and x.number == 1:
        return y
    if function is np.negative and x.maps(np.negative):
        return x.args[0]
    if function is np.square or (function is np.power and y.number in (2, 3, 4)):
        return reduce(partial(graph.map, np.multiply), [x] * int(2 if x is y else y.number))
    if function is np.power and y.number == 0.5:
        return graph.map(np.sqrt, x)
    if function is np.add:
        for total, other in ((x, y), (y, x)):
            if other.maps(np.negative):
                return graph.map(np.subtract, total, other.args[0])
            # Adding a few elements among zeros touches those alone, or n reads would cost n².
            if other.kind == "update" and total.shape == other.shape and _zero(other.args[0]):
                part = other.args[1]
                there = graph.add("slice", (total,), other.attr, part.shape, part.dtype)
                args = (total, graph.map(np.add, there, part))
                return graph.add("update", args, other.attr, node.shape, node.dtype)
    return None


def _zero(node: Node) -> bool:
    return node.constant and node.root.number == 0
