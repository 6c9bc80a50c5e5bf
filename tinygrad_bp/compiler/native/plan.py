"""Which nodes go native, and which of those share a loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..graph import CAST, VIEWS, Graph, Node, Program
from ..passes import rewrite
from ..schedule import schedule, with_own_outputs
from .elementwise import can_map, instructions
from .memory import squeezed
from .threads import FIRST_POINTER, MAILBOX_WORDS, MOST_THREADS, WORK_TO_START_THREADS

MAX_NODES = 4000  # LLVM needs about a second for every thousand
# Multiplications above which BLAS is faster: with its threads against one, and on equal terms.
_LARGEST_PRODUCT_ALONE, _LARGEST_PRODUCT = 2**21, 2**25
CACHED_BYTES = 2**19  # a right operand this small keeps the kernel fast for any number of rows
_SMALLEST_SHARED_PRODUCT, _SMALLEST_SHARED_ARRAY = 2**19, 2**15
_LARGEST_KERNEL = 200  # instructions that may be fused, counting each unrolled copy


@dataclass
class Step:
    """Nodes that one kernel computes. At most one of them is not a map: the `core`."""

    nodes: list[Node]
    core: Node | None
    native: bool = True

    def operands(self) -> list[Node]:
        """The nodes that it reads from memory."""
        own = set(self.nodes)
        args = dict.fromkeys(arg for node in self.nodes for arg in node.args)
        return [arg for arg in args if arg not in own and not (self.native and self._literal(arg))]

    def _literal(self, arg: Node) -> bool:
        return arg.number is not None and (self.core is None or arg not in self.core.args)


def work(node: Node) -> int:
    """How many elements, or multiplications, a node goes through."""
    if node.kind == "matmul":
        return node.size * node.args[1].shape[0]
    return node.args[0].size if node.kind == "reduce" else node.size


def lowers(node: Node) -> bool:
    for x in (node, *node.args):
        if (
            not x.size
            or not x.dtype.isnative
            or (x.dtype.char not in "fd" and x.dtype.kind not in "iub")
        ):
            return False
    if node.kind == "matmul":
        a, b = node.args
        tall = a.kind != "transpose" and b.size * b.dtype.itemsize <= CACHED_BYTES
        return node.attr is None and (work(node) <= _LARGEST_PRODUCT or tall)
    if node.kind == "reduce":
        return node.dtype != bool or node.attr[0] in (np.logical_and, np.logical_or)
    return can_map(node) if node.kind == "map" else node.kind not in ("call", "item")


def runs_to_repay(program: Program) -> float:
    """After how many runs native code has made up for compiling it. The figures are seconds."""
    nodes = [node for node in program.nodes if node.args and node.kind not in VIEWS]
    saved = sum(
        4e-7 + work(node) * (5e-12 if node.kind == "matmul" else 1e-10) if lowers(node) else -1e-6
        for node in nodes
    )
    if saved <= 1e-6 or len(nodes) > MAX_NODES:
        return math.inf
    return (0.06 + 1e-3 * len(nodes)) / saved


def is_reordering(node: Node) -> bool:
    """Whether `node` is a reshape that needs its operand contiguous."""
    return node.kind == "reshape" and squeezed(node.shape) != squeezed(node.args[0].shape)


def threads_for(program: Program, cores: int) -> int:
    """How many threads of its own help `program`. They would fight with those of BLAS."""
    nodes = [node for node in program.nodes if node.args and node.kind not in VIEWS]
    largest = max((work(node) for node in nodes if node.kind == "matmul"), default=0)
    if not all(map(lowers, nodes)) or (cores > 2 * MOST_THREADS and largest > _LARGEST_PRODUCT):
        return 1
    least = WORK_TO_START_THREADS if program.carries is None else _SMALLEST_SHARED_PRODUCT
    return min(cores, MOST_THREADS) if largest >= least else 1


def is_shared(step: Step) -> bool:
    node = step.core or step.nodes[-1]
    if len(step.nodes) + len(step.operands()) > MAILBOX_WORDS - FIRST_POINTER:
        return False
    if node.kind == "matmul":
        return work(node) >= _SMALLEST_SHARED_PRODUCT
    divisible = (
        not is_transposing(step)
        if node.kind == "map"
        else node.kind == "gather" and bool(node.args[1].shape)
    )
    return divisible and node.size >= _SMALLEST_SHARED_ARRAY


def prepared(program: Program, strided: Sequence[int], outnumbered: bool) -> Program:
    """`program` in the forms that kernels are good at.

    `strided` lists such inputs, and `outnumbered` says that it has one thread and BLAS several.
    """

    def rule(graph: Graph, node: Node, old: Node) -> Node | None:
        if is_reordering(node):
            (x,) = node.args
            if x.kind in VIEWS or old.args[0] in [program.inputs[at] for at in strided]:
                return graph.reshape(graph.map(CAST, x), node.shape)
        if node.kind != "matmul" or not lowers(node):
            return None
        if outnumbered and work(node) > _LARGEST_PRODUCT_ALONE:
            return graph.add("matmul", node.args, np.matmul, node.shape, node.dtype)
        return _product_form(graph, node)

    return with_own_outputs(rewrite(program, rule))


def _product_form(graph: Graph, node: Node) -> Node | None:
    """The product kernel reads its right operand along the rows of the result."""
    a, b = node.args
    depth = b.shape[0]
    rows, columns = a.size // depth, b.size // depth
    if depth == 1:
        outer = graph.map(np.multiply, graph.reshape(a, (rows, 1)), graph.reshape(b, (columns,)))
        return graph.reshape(outer, node.shape)
    if columns == 1 and (rows == 1 or a.kind != "transpose"):
        matrix, vector = graph.reshape(a, (rows, depth)), b
    elif rows == 1 and b.kind == "transpose":
        matrix, vector = b.args[0], a
    else:
        return (
            graph.matmul(a, graph.map(CAST, b)) if b.kind == "transpose" and columns > 1 else None
        )
    terms = graph.map(np.multiply, matrix, graph.reshape(vector, (depth,)))
    return graph.reduce(np.add, terms, [1], node.shape)


def fused(program: Program) -> tuple[list[Step], list[Step]]:
    """The steps before a loop's first pass, and those of each pass."""
    once, body, updates = schedule(program)
    if program.carries is None:
        return [], _fuse(program, body + updates)
    # No update may join an earlier step, or it could not overwrite the state.
    return _fuse(program, once), _fuse(program, body) + _fuse(program, updates)


def _fuse(program: Program, nodes: list[Node]) -> list[Step]:
    steps: list[Step] = []
    step_of: dict[Node, int] = {}
    waiting: dict[Node, list[Node]] = {}  # maps that will be computed inside their only user
    here = set(nodes)
    for node in nodes:
        if node.kind in VIEWS:
            continue
        tree = [x for arg in node.args for x in waiting.pop(arg, ())] + [node]
        native = lowers(node)
        if native and node.kind == "map" and program.used_once(node) and len(tree) < 32:
            (user,) = program.users[node]
            inside = user.kind == "reduce" or (user.kind == "map" and user.shape == node.shape)
            if inside and user in here and lowers(user):
                waiting[node] = tree
                continue
        step = Step(tree, None if node.kind == "map" else node, native)
        at = _host(step, steps, step_of) if native and step.core is None else None
        if at is None:
            at = len(steps)
            steps.append(step)
        else:
            steps[at].nodes += tree
        step_of.update(dict.fromkeys(tree, at))
    return steps


def _host(maps: Step, steps: list[Step], step_of: dict[Node, int]) -> int | None:
    """An earlier step whose loop can compute `maps` as well."""
    operands = maps.operands()
    latest = max((step_of.get(x.root, -1) for x in operands), default=-1)
    for at in (latest, len(steps) - 1):
        if at < 0 or not steps[at].native or is_transposing(maps) or is_transposing(steps[at]):
            continue
        core, nodes = steps[at].core, steps[at].nodes
        if core is not None and (core.kind != "matmul" or at != latest):
            continue
        copies = 1 if core is None else min(-(-core.size // 4), 24)
        fits = copies * sum(map(instructions, nodes + maps.nodes)) <= _LARGEST_KERNEL
        aligned = all(x is x.root for x in operands if step_of.get(x.root) == at)
        if fits and aligned and nodes[-1].shape == maps.nodes[-1].shape:
            return at
    return None


def is_transposing(step: Step) -> bool:
    node, *others = step.nodes
    x = node.args[0]
    return (
        not others
        and node.maps(CAST)
        and x.kind == "transpose"
        and x.attr == (1, 0)
        and x.dtype == node.dtype
    )
