"""The order in which a back end runs a program, and when it may overwrite a loop's state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .graph import FALLIBLE, Graph, Node, Program


class Schedule(NamedTuple):
    once: list[Node]  # what a loop computes before its first step
    body: list[Node]
    updates: list[Node]  # the last work on the outputs, one output after another


def with_own_outputs(program: Program) -> Program:
    """The program, with each output a computed array that shares memory with no other."""
    graph = Graph()
    graph.nodes = dict(enumerate(program.nodes))
    outputs: dict[Node, None] = {}
    for node in program.outputs:
        shared = node in outputs or node.root is not node or not node.args
        outputs[graph.copy(node) if shared else node] = None
    return Program(graph, program.inputs, list(outputs), program.carries)


def schedule(program: Program) -> Schedule:
    work = [node for node in program.nodes if node.args]
    once: list[Node] = []
    if program.carries is not None:
        varying = {program.inputs[0], *program.carried, *program.outputs}
        for node in work:
            if not varying.isdisjoint(node.args) or (node.kind == "call" and node.attr.foreign):
                varying.add(node)
        once = [node for node in work if node not in varying]
        work = [node for node in work if node in varying]

    # Each late node waits for the first output that needs it. That puts a weight's gradient
    # next to its update, and every update after the last read of the old weights.
    rank = {node: at for at, node in enumerate(program.outputs)}
    late: dict[Node, int] = {}
    for node in reversed(work):
        users = program.users[node]
        if node.kind in ("map", "matmul", "reduce") and all(
            user in late and user.kind == "map" and user.shape == node.shape for user in users
        ):
            late[node] = min([rank.get(node, len(rank)), *(late[user] for user in users)])
    updates = sorted((node for node in work if node in late), key=late.__getitem__)
    return Schedule(once, [node for node in work if node not in late], updates)


def overwrites(program: Program, steps: Sequence[Iterable[Node]]) -> dict[Node, Node]:
    """For each new state that can be written straight over the old one, that old one.

    Nothing may read the old state later, and nothing may fail later: a failed step must leave
    the state as it was.
    """
    made: dict[Node, int] = {}
    earliest: dict[Node, int] = {}
    checked = 0
    for at, step in enumerate(steps):
        for node in step:
            made[node] = at
            checked = at + 1 if node.kind in FALLIBLE else checked
            for arg in node.args:
                in_step = node.kind == "map" and arg is arg.root and arg.shape == node.shape
                earliest[arg.root] = max(earliest.get(arg.root, 0), at if in_step else at + 1)
    return {
        new: old
        for old, new in program.carried.items()
        if new.kind == "map" and made[new] >= max(checked, earliest.get(old, 0))
    }
