"""Giving each array of a program its place: an argument, or a part of the arena."""

from __future__ import annotations

from collections.abc import Mapping

from ...core.arrays import Shape
from ..graph import Node, Program
from ..schedule import overwrites
from .machine import Target
from .memory import ALIGNMENT, Arena, Ref, contiguous
from .plan import Step, fused, is_reordering
from .threads import MAILBOX_WORDS


class Layout:
    """The steps of `program`, and where their arrays lie. `strides` gives inputs that have others.

    The arguments are the inputs, then a loop's log or a plain program's arrays to return.
    """

    def __init__(
        self, program: Program, strides: Mapping[int, Shape], target: Target, threads: int
    ) -> None:
        self.program, self.threads = program, threads
        self.arena = Arena(target, self.mailbox(threads))
        self.loops = program.carries is not None
        self.once, self.body = fused(program)
        self.returned = [] if self.loops else [node for node in program.outputs if node.shape]
        self._unpadded = {node.args[0] for node in program.nodes if is_reordering(node)}
        self.refs: dict[Node, Ref] = {}
        carried = program.carried
        for at, node in enumerate(program.inputs + self.returned):
            own = strides.get(at, contiguous(node.shape))
            self.refs[node] = Ref(at, 0, node.dtype, node.shape, own)
        for node in program.nodes:
            if node.kind == "const" or node in carried:
                self._take(node)
        for new, old in overwrites(program, [step.nodes for step in self.body]).items():
            if new not in self._unpadded:
                self.refs[new] = self.refs[old]
        self._place_temporaries()

    @staticmethod
    def mailbox(thread: int) -> int:
        """Where its mailbox is in the arena. Before the first are a loop's counters."""
        return ALIGNMENT + 8 * MAILBOX_WORDS * thread

    def ref(self, node: Node) -> Ref:
        views = []
        while node not in self.refs:
            views.append(node)
            node = node.args[0]
        for view in reversed(views):
            self.refs[view] = self.refs[view.args[0]].viewed_as(view)
        return self.refs[views[0] if views else node]

    def arrays_of(self, step: Step) -> dict[Node, Ref]:
        """What a step reads from memory, and what it leaves there."""
        return {node: self.ref(node) for node in (*step.operands(), *self._stored(step))}

    def _stored(self, step: Step) -> list[Node]:
        own, program = set(step.nodes), self.program
        needed = [x for x in step.nodes if x in program.returned or set(program.users[x]) - own]
        return [x for x in needed if x.dtype != object]

    def _take(self, node: Node) -> None:
        self.refs[node] = self.arena.take(node, padded=node not in self._unpadded)

    def _place_temporaries(self) -> None:
        refs = self.refs
        kept = {*refs, *self.program.outputs, *(x for step in self.once for x in step.nodes)}
        last_use = {x.root: step for step in self.body for x in step.operands()}
        for step in self.once + self.body:
            roots = dict.fromkeys(x.root for x in step.operands() if x.dtype != object)
            dying = [x for x in roots if x not in kept and last_use.get(x) is step]
            for node in self._stored(step):
                if node in refs:
                    continue
                if step.native and self._updates_in_place(node, dying):
                    refs[node] = refs[node.args[0]]
                    dying.remove(node.args[0])
                else:
                    self._take(node)
            for node in dying:
                self.arena.release(refs[node])

    def _updates_in_place(self, node: Node, dying: list[Node]) -> bool:
        if node.kind not in ("update", "scatter") or node in self._unpadded:
            return False
        whole, *others = node.args
        return whole in dying and all(x.root is not whole for x in others)
