"""Finding the op behind a wrong gradient, by checking each at the numbers that it saw."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.op import Op, RuleError
from ..core.sweep import Sweep
from ..core.value import Value
from .comparison import AGREES, KINK, WRONG, Comparison
from .report import Culprit
from .slips import name_slip, rule_repairs
from .subjects import Graph, of_node


def culprit(name: str, position: int, rule: Callable[..., Any] | None, slip: str) -> Culprit:
    """A `Culprit`, with the place where `rule` is written."""
    while isinstance(rule, functools.partial):
        rule = rule.func
    code = getattr(inspect.unwrap(rule), "__code__", None) if rule else None
    code = code or getattr(type(rule).__call__, "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else ("<compiled>", 0)
    return Culprit(name, position, file, line, slip)


def _of_op(op: Op, position: int, slip: str) -> Culprit:
    return culprit(op.name, position, op.rules[0 if op.variadic else position], slip)


def from_error(error: RuleError) -> Culprit | None:
    """The rule that the engine itself refused."""
    return _of_op(error.op, error.position, "") if error.op else None


def blame(graph: Graph, weights: Array, rng: np.random.Generator) -> Culprit | list[str]:
    """The first op whose own check fails, or else what might explain the failure."""
    gradients = graph.gradients(weights)
    undecided: dict[str, int] = {}
    for node, positions in _suspects(graph):
        op: Any = node._op
        g = np.nan_to_num(np.ravel(gradients[node]), posinf=0, neginf=0)
        local = Comparison(of_node(node, positions), rng, [g] if g.any() else [])
        for position, found in zip(positions, local.inputs(), strict=True):
            if found.verdict == WRONG and local.subject.repeats(2):
                return _of_op(op, position, name_slip(found, rule_repairs(found, node, position)))
            if found.verdict != AGREES:
                undecided[op.name] = max(found.verdict, undecided.get(op.name, AGREES))
    return _explanations(graph, undecided)


def blame_second_order(graph: Graph, rng: np.random.Generator) -> Culprit | None:
    """The first op whose rules give the right numbers, but have the wrong derivative."""
    for node, positions in _suspects(graph):
        for position in positions:
            local = of_node(node, positions)
            both = local.backward(rng.uniform(0.5, 1, local.out.size), positions.index(position))
            if any(found.verdict == WRONG for found in Comparison(both, rng).inputs()):
                slip = "the rule is right but its derivative is not: is a part of it held constant?"
                return _of_op(node._op, position, slip)  # type: ignore[arg-type]
    return None


def _suspects(graph: Graph) -> list[tuple[Value, list[int]]]:
    """The nodes between inputs and outputs, users' ops first, with the inputs that matter."""
    edges = graph.sweep.edges or {}
    nodes = [node for node in graph.sweep.nodes if edges[node]]
    nodes.sort(key=lambda node: node._op.builtin)  # type: ignore[union-attr]
    return [(node, list(edges[node])) for node in nodes]


def _explanations(graph: Graph, undecided: dict[str, int]) -> list[str]:
    notes = ["No op is wrong on its own." if undecided else "Every op is right on its own."]
    cuts = {how: None for value, how in graph.cuts if Sweep([value], graph.values).leaves}
    notes += [f"The graph is cut by {how}" for how in list(cuts)[:3]]
    if any(node._edges and node._index < graph.born for node in graph.sweep.nodes):
        notes.append("f uses a result computed before it was called: compute that inside f.")
    for name, verdict in list(undecided.items())[:3]:
        where = (
            "on a kink, where its rule is a convention"
            if verdict == KINK
            else "at a point where differences cannot check it"
        )
        notes.append(f"Op {name!r} is {where}.")
    if len(notes) == 1:
        notes.append("Look for a cut in the graph: .detach(), .data, or an array kept from before.")
    return notes
