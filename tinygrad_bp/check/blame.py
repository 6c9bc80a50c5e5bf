"""Finding the op behind a wrong gradient, by checking each at the numbers that it saw."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core.op import RuleError
from ..core.sweep import Sweep
from ..core.value import Value
from .comparison import AGREES, KINK, WRONG, Comparison, Input
from .report import Culprit
from .slips import name_slip, rule_repairs
from .subjects import Graph, of_node

MOST_USES = 100  # of one built-in op that are checked


def culprit(name: str, position: int, rule: Any, slip: str) -> Culprit:
    """A `Culprit`, with the place where `rule` is written."""
    while isinstance(rule, functools.partial):
        rule = rule.func
    function: Callable[..., Any] = inspect.unwrap(rule)
    code = getattr(function, "__code__", None) or getattr(rule.__call__, "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else ("<compiled code>", 0)
    return Culprit(name, position, file, line, slip)


def _of_op(op: Any, position: int, slip: str) -> Culprit:
    return culprit(op.name, position, op.rules[0 if op.variadic else position], slip)


def from_error(error: RuleError) -> Culprit | None:
    """The rule that the engine itself refused."""
    return _of_op(error.op, error.position, "") if error.op else None


def blame(graph: Graph, failure: Input) -> tuple[Culprit | None, list[str]]:
    """The first op whose own check fails, or else notes on what might explain the `failure`."""
    undecided: dict[str, int] = {}
    for node, position, found in _checks_of_rules(graph, failure):
        op: Any = node._op
        if found.verdict == WRONG and found.comparison.subject.repeats(2):
            return _of_op(op, position, name_slip(found, rule_repairs(found, node, position))), []
        if found.verdict != AGREES:
            undecided[op.name] = max(found.verdict, undecided.get(op.name, AGREES))
    return None, _explanations(graph, undecided)


def blame_second_order(graph: Graph, rng: np.random.Generator) -> Culprit | None:
    """The first op whose rules give the right numbers, but have the wrong derivative."""
    for node, positions in _suspects(graph):
        local = of_node(node, positions)
        for at, position in enumerate(positions):
            for rule in local.backward(rng.uniform(0.5, 1, local.out.size), only=at):
                if any(found.verdict == WRONG for found in Comparison(rule, rng).inputs()):
                    slip = "the rule is right but not its derivative: is part of it held constant?"
                    return _of_op(node._op, position, slip)
    return None


def _checks_of_rules(graph: Graph, failure: Input) -> Iterator[tuple[Value, int, Input]]:
    if graph.is_one_op:  # so the check that failed was the op's own
        node = graph.outputs[0]
        yield node, node._edges[failure.position], failure
        return
    comparison = failure.comparison
    gradients = graph.gradients(comparison.weights[failure.worst()[1]])
    for node, positions in _suspects(graph):
        # A rule may be wrong only for such a g as it really got.
        g = np.nan_to_num(np.ravel(gradients[node]), posinf=0, neginf=0)
        local = Comparison(of_node(node, positions), comparison.rng, [g] if g.any() else [])
        for position, found in zip(positions, local.inputs(), strict=True):
            yield node, position, found


def _suspects(graph: Graph) -> list[tuple[Value, Sequence[int]]]:
    """Users' ops come first, as the likelier to be wrong, and each op once before any twice."""
    uses: Counter[Any] = Counter()
    ranked: list[tuple[bool, int, int, Value, Sequence[int]]] = []
    for node, positions in graph.steps():
        op: Any = node._op
        uses[op] += 1
        if not op.builtin or uses[op] <= MOST_USES:
            ranked.append((op.builtin, uses[op], len(ranked), node, positions))
    return [(node, positions) for *_, node, positions in sorted(ranked)]


def _explanations(graph: Graph, undecided: dict[str, int]) -> list[str]:
    notes = ["No op is wrong on its own." if undecided else "Every op is right on its own."]
    if len(_suspects(graph)) < len(graph.steps()):
        notes[0] += f" (Of each built-in op, the last {MOST_USES} uses were checked.)"
    cuts = {how: None for value, how in graph.cuts if Sweep([value], graph.values).leaves}
    notes += [f"The graph is cut by {how}" for how in list(cuts)[:3]]
    if any(node._index < graph.born for node, _ in graph.steps()):
        notes.append("f uses a result from before it was called: compute that inside f.")
    for name, verdict in list(undecided.items())[:3]:
        if verdict == KINK:
            notes.append(f"Op {name!r} is on a kink, where its rule is only a convention.")
        else:
            notes.append(f"Op {name!r} is at a point where differences cannot check it.")
    if len(notes) == 1:
        notes.append("Look for a cut in the graph: .detach(), .data, np.round, np.sign or a mask.")
    return notes
