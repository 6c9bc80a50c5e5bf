"""Reverse mode: walk the graph from its results to its leaves, applying the chain rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Array, Traced
from .masking import MaskedPull
from .modes import Observer, current_mode

if TYPE_CHECKING:
    from .value import Value

Gradients = dict["Value", Array]
Pull = Callable[["Value", Array, Sequence[int]], Sequence[Array]]
Operands = Callable[["Value"], tuple[Array, Sequence[Array]]]

_age = attrgetter("_index")
_float64 = np.float64


def saved_arrays(node: Value) -> tuple[Array, Sequence[Array]]:
    return node._out, node._saved


class Sweep:
    """The part of a graph between `roots` and `targets` (by default, all its leaves)."""

    def __init__(self, roots: Sequence[Value], targets: Sequence[Value] | None = None) -> None:
        self.roots = roots
        oldest = min(map(_age, targets), default=0) if targets is not None else 0
        seen, found = set(roots), list(dict.fromkeys(roots))
        self.masks = False
        for node in found:  # grows as it is read, in place of recursion
            if node._edges and node._index >= oldest:  # older nodes cannot depend on a target
                if node._op.masks:  # type: ignore[union-attr]
                    self.masks = self.masks or MaskedPull.matters(node)
                inputs = node._inputs
                for position in node._edges:
                    parent = inputs[position]
                    if parent not in seen:
                        seen.add(parent)
                        found.append(parent)
        found.sort(key=_age, reverse=True)
        self.nodes = found
        self.edges: dict[Value, Sequence[int]] | None = None
        if targets is None:
            self.leaves = [node for node in found if node._op is None]
            return
        self.leaves = [target for target in targets if target in seen]
        # Whether the roots also depend on a tracked value that the caller can differentiate by.
        self.reaches_outside = any(node._op is None or node._index < oldest for node in found)
        wanted: dict[Value, Sequence[int]] = dict.fromkeys(self.leaves, ())
        for node in reversed(found):
            if node not in wanted:
                edges = [at for at in node._edges if node._inputs[at] in wanted]
                if edges:
                    wanted[node] = edges
        self.nodes, self.edges = [node for node in found if node in wanted], wanted

    def run(self, seeds: Mapping[Value, Array], operands: Operands | None = None) -> Gradients:
        """The gradient at every node, given the gradients `seeds` at the roots.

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
                ends = [gradients[leaf] for leaf in self.leaves]
                traced = mode.trace is not None and any(isinstance(end, Traced) for end in ends)
                if not traced and not any(map(_has_nan, ends)):
                    return gradients
                careful = self._accumulate(seeds, MaskedPull(self.roots, saved_arrays))
            if mode.trace is not None:
                for node, gradient in careful.items():
                    careful[node] = mode.trace.rescue(gradients[node], gradient)
            return careful

        given = operands or saved_arrays

        def pull_given(node: Value, g: Array, edges: Sequence[int]) -> Sequence[Array]:
            return node._op.pull(g, *given(node), node._params, edges)  # type: ignore[union-attr]

        pull = MaskedPull(self.roots, given) if self.masks else pull_given
        with np.errstate(all="ignore" if self.masks or mode.observer else None):
            gradients = self._accumulate(
                seeds, _observed(pull, mode.observer) if mode.observer else pull
            )
        if mode.observer is not None:
            mode.observer.swept(self.roots, {leaf: gradients[leaf] for leaf in self.leaves})
        return gradients

    def _accumulate(self, seeds: Mapping[Value, Array], pull: Pull | None) -> Gradients:
        gradients, pruned = dict(seeds), self.edges
        own: Gradients = {}  # arrays that only this sweep holds, and so may add to in place
        for node in self.nodes:
            edges = node._edges if pruned is None else pruned[node]
            if not edges:
                continue
            g = gradients[node]
            op: Any = node._op
            if pull is None and op.builtin and not op.variadic:
                parts = None  # calling the rules from right here keeps scalar graphs fast
            elif pull is None and op.adds_into is not None:
                _add_in_place(node, g, gradients, own)
                continue
            else:
                parts = iter((pull or _pull)(node, g, edges))
            for position in edges:
                if parts is None:
                    out, saved, params = node._out, node._saved, node._params
                    rule = op.rules[position]
                    part = rule(g, out, *saved, **params) if params else rule(g, out, *saved)
                    if not type(part) is type(saved[position]) is _float64:
                        part = op.fit(part, saved[position], out, position, saved)
                else:
                    part = next(parts)
                parent = node._inputs[position]
                gradients[parent] = gradients[parent] + part if parent in gradients else part
        return gradients


def _pull(node: Value, g: Array, edges: Sequence[int]) -> Sequence[Array]:
    return node._op.pull(g, node._out, node._saved, node._params, edges)  # type: ignore[union-attr]


def _add_in_place(node: Value, g: Array, gradients: Gradients, own: Gradients) -> None:
    """Pull `g` through an op such as indexing. A new array for each of n reads would be O(n²)."""
    parent, (x, *others) = node._inputs[0], node._saved
    total = gradients.get(parent)
    if total is None or total is not own.get(parent):
        total = np.zeros(x.shape, x.dtype) if total is None else np.array(total, order="C")
        gradients[parent] = own[parent] = total
    node._op.adds_into(total, g, *others, **node._params)  # type: ignore[union-attr, misc]


def _observed(pull: Pull, observer: Observer) -> Pull:
    def observed(node: Value, g: Array, edges: Sequence[int]) -> Sequence[Array]:
        parts = pull(node, g, edges)
        for position, part in zip(edges, parts, strict=True):
            observer.pulled(node, position, g, part)
        return parts

    return observed


def _has_nan(x: Array) -> bool:
    largest = x.max() if x.ndim and x.size else x
    return bool(x.size and largest != largest)
