"""Reverse mode: walk the graph from its results to its leaves, applying the chain rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Array, surely_none
from .masking import MaskedPull, matters
from .modes import Observer, current_mode

if TYPE_CHECKING:
    from .value import Value

Gradients = dict["Value", Array]
Pull = Callable[["Value", Array, Sequence[int]], Sequence[Array]]
Operands = Callable[["Value"], tuple[Array, Sequence[Array]]]

# The (empty) parameters of a node made from two float64 scalars, whose gradients need no fitting.
TWO_SCALARS: Mapping[str, Any] = {}

_age = attrgetter("_index")


def unchanged(g: Array, out: Array, x: Array, y: Array) -> Array:
    """The rule of an input that is only added."""
    return g


def saved_arrays(node: Value) -> tuple[Array, Sequence[Array]]:
    return node._out, node._saved


class Sweep:
    """The part of a graph between `roots` and `targets` (by default, all its leaves)."""

    def __init__(self, roots: Sequence[Value], targets: Sequence[Value] | None = None) -> None:
        self.roots = roots
        oldest = min(map(_age, targets)) if targets else 0
        seen, found = set(roots), list(dict.fromkeys(roots))
        inner, ends = [], []
        self.masks: list[Value] = []  # nodes at which zero times infinity may be zero
        for node in found:  # grows as it is read, in place of recursion
            if not node._edges or (oldest and node._index < oldest):  # too old to need a target
                ends.append(node)
                continue
            inner.append(node)
            if node._op.masks and matters(node):  # type: ignore[union-attr]
                self.masks.append(node)
            for position in node._edges:
                if (parent := node._inputs[position]) not in seen:
                    seen.add(parent)
                    found.append(parent)
        inner.sort(key=_age, reverse=True)
        self.nodes = inner  # to pull through, youngest first
        self.edges: dict[Value, Sequence[int]] | None = None  # those that lead to a target
        if targets is None:
            self.leaves = [node for node in ends if node._op is None]
            return
        self.leaves = [target for target in targets if target in seen]
        # Whether the roots also depend on a tracked value that the caller can differentiate by.
        self.reaches_outside = any(node._op is None or node._index < oldest for node in ends)
        wanted: dict[Value, Sequence[int]] = dict.fromkeys(self.leaves, ())
        self.edges = wanted
        if set(ends) == wanted.keys():
            wanted.update({node: node._edges for node in inner})
            return
        for node in reversed(inner):
            if node not in wanted and (
                edges := [at for at in node._edges if node._inputs[at] in wanted]
            ):
                wanted[node] = edges
        self.nodes = [node for node in inner if wanted.get(node)]

    def run(self, seeds: Mapping[Value, Array], operands: Operands | None = None) -> Gradients:
        """The gradient at the targets, or else at every node, given `seeds` at the roots.

        Rules get the saved arrays, or what `operands` returns for a node. Given values there or
        in `seeds`, they build a graph of their own, and the result can be differentiated again.
        """
        mode = current_mode()
        if operands is None and mode.observer is None:
            pull: Pull | None = None if mode.trace is None else _pull
            if not self.masks:
                return self._accumulate(seeds, pull)
            # Masks only ever replace a NaN, so a sweep that ends without one had no use for them.
            with np.errstate(all="ignore"):
                gradients = self._accumulate(seeds, pull)
                if all(surely_none(np.isnan(gradients[leaf])) for leaf in self.leaves):
                    return gradients
                careful = self._accumulate(seeds, MaskedPull(self.roots, self.masks, saved_arrays))
            if mode.trace is not None:
                for node, gradient in careful.items():
                    careful[node] = mode.trace.rescue(gradients[node], gradient)
            return careful

        given = operands or saved_arrays

        def pull_given(node: Value, g: Array, edges: Sequence[int]) -> Sequence[Array]:
            return node._op.pull(g, *given(node), node._params, edges)  # type: ignore[union-attr]

        pull = MaskedPull(self.roots, self.masks, given) if self.masks else pull_given
        with np.errstate(all="ignore" if self.masks or mode.observer else None):
            if mode.observer is None:
                return self._accumulate(seeds, pull)
            gradients = self._accumulate(seeds, _observed(pull, mode.observer), observed=True)
        mode.observer.swept(self.roots, {leaf: gradients[leaf] for leaf in self.leaves})
        return gradients

    def _accumulate(
        self, seeds: Mapping[Value, Array], pull: Pull | None, observed: bool = False
    ) -> Gradients:
        gradients, pruned = dict(seeds), self.edges
        scalars = TWO_SCALARS if pull is None else None
        # Reads of parts of one value are pulled together: a new array for each would be O(n²).
        reads: dict[Value, list[tuple[Value, Array]]] = {}
        for node in self.nodes:
            if reads and node in reads:
                gradients[node] = _pull_reads(gradients.get(node), reads.pop(node), pull)
            if pruned is None:
                edges, g = node._edges, gradients[node]
            else:  # no one will ask for this gradient again, so let its memory go
                edges, g = pruned[node], gradients[node] if observed else gradients.pop(node)
            op: Any = node._op
            # The first two branches do what `op.pull` does, spelled out to keep small graphs fast.
            if node._params is scalars:
                x, y = node._inputs
                a, b = node._saved
                by_x, by_y = op.rules
                if not edges[0]:
                    part = g if by_x is unchanged else by_x(g, node._out, a, b)
                    gradients[x] = gradients[x] + part if x in gradients else part
                if edges[-1]:
                    part = g if by_y is unchanged else by_y(g, node._out, a, b)
                    gradients[y] = gradients[y] + part if y in gradients else part
            elif pull is None and op.builtin and not op.variadic:
                args, params = (g, node._out, *node._saved), node._params
                for position in edges:
                    rule, x = op.rules[position], args[position + 2]
                    part = rule(*args, **params) if params else rule(*args)
                    if part.shape != x.shape or part.dtype is not x.dtype:
                        part = op.fit(part, x, node._out, position, node._saved)
                    parent = node._inputs[position]
                    gradients[parent] = gradients[parent] + part if parent in gradients else part
            elif op.pull_reads is not None and not observed:
                reads.setdefault(node._inputs[0], []).append((node, g))
            else:
                for position, part in zip(edges, (pull or _pull)(node, g, edges), strict=True):
                    parent = node._inputs[position]
                    gradients[parent] = gradients[parent] + part if parent in gradients else part
        for leaf, own in reads.items():
            gradients[leaf] = _pull_reads(gradients.get(leaf), own, pull)
        return gradients


def _pull_reads(total: Array, reads: Sequence[tuple[Value, Array]], pull: Pull | None) -> Array:
    if isinstance(pull, MaskedPull):
        pull.mark_reads([reader for reader, _ in reads])
    return reads[0][0]._op.pull_reads(total, reads)  # type: ignore[union-attr, misc]


def _pull(node: Value, g: Array, edges: Sequence[int]) -> Sequence[Array]:
    return node._op.pull(g, node._out, node._saved, node._params, edges)  # type: ignore[union-attr]


def _observed(pull: Pull, observer: Observer) -> Pull:
    def observed(node: Value, g: Array, edges: Sequence[int]) -> Sequence[Array]:
        parts = pull(node, g, edges)
        for position, part in zip(edges, parts, strict=True):
            observer.pulled(node, position, g, part)
        return parts

    return observed
