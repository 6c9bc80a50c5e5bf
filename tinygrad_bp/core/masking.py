"""The two cases in which zero times infinity is zero.

What `where` did not select has no effect on the result, so its gradient is zero whatever the
slopes beneath it. That is a fact of structure, not of a gradient that happens to be zero, so it
travels beside the gradient as a mask of the *live* elements. And an overflowed `exp` stands for
a finite number, so it passes zero on as zero, provided that the result is finite.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Array, surely_none, unbroadcast

if TYPE_CHECKING:
    from .value import Value


# Ranges of which at least one should lie in the domain of any op.
_HARMLESS = [(0.25, 0.75), (1.25, 1.75), (-0.75, -0.25), (10, 100), (-100, -10)]


def matters(node: Value) -> bool:
    """Whether this `where` or `exp` may have to turn a NaN into zero."""
    op: Any = node._op
    if op.selects is not None:
        return True
    return op.overflows in node._edges and not surely_none(np.isinf(node._out))


class MaskedPull:
    """Pulls gradients through nodes as `Op.pull` does, with dead elements held at zero."""

    def __init__(
        self,
        roots: Sequence[Value],
        masks: Sequence[Value],
        operands: Callable[[Value], tuple[Array, Sequence[Array]]],
    ) -> None:
        self.operands = operands
        self.selects = any(node._op.selects for node in masks)  # type: ignore[union-attr]
        self.overflows = {node for node in masks if not node._op.selects}  # type: ignore[union-attr]
        self.live: dict[Value, Array] = dict.fromkeys(roots)  # None: all of it
        results = [root._data if root._op is None else root._out for root in roots]
        self.finite = reduce(np.logical_and, [np.isfinite(result).all() for result in results])

    def __call__(self, node: Value, g: Array, edges: Sequence[int]) -> list[Array]:
        op: Any = node._op
        out, inputs = self.operands(node)
        if op.pull_reads is not None:
            self.mark_reads([node])
            return op.pull(g, out, inputs, node._params, edges)  # type: ignore[no-any-return]
        live = self.live.pop(node)
        masks: Sequence[Array] = [live] * len(edges)
        if op.selects is not None:
            chosen = [
                np.broadcast_to(op.selects(node._saved[0], at), node._out.shape) for at in edges
            ]
            masks = [mask if live is None else mask & live for mask in chosen]
        elif live is not None and not op.elementwise:
            masks, out, inputs = _through_structure(node, live, out, inputs, edges)
        parts = op.run_rules(g, out, inputs, node._params, edges)
        gradients = []
        for position, part, mask in zip(edges, parts, masks, strict=True):
            x = node._saved[position]
            if position == op.overflows and node in self.overflows:
                part = _keep(~(np.isinf(node._out) & (g == 0) & self.finite), part)
            part = part if op.selects else _keep(mask, part)
            gradients.append(op.fit(part, x, node._out, position, node._saved))
            self._mark(node._inputs[position], None if mask is None else _any_to(mask, x.shape))
        return gradients

    def mark_reads(self, readers: Sequence[Value]) -> None:
        """Of a value that is read in parts, only what a live element read is live."""
        reads = [(node, self.live.pop(node)) for node in readers]
        live = None
        if self.selects:
            counts = [
                (node, np.ones_like(node._out) if mask is None else mask.astype(node._out.dtype))
                for node, mask in reads
            ]
            live = readers[0]._op.pull_reads(None, counts) > 0  # type: ignore[union-attr, misc]
        self._mark(readers[0]._inputs[0], live)

    def _mark(self, parent: Value, live: Array) -> None:
        if parent in self.live:
            earlier = self.live[parent]
            live = None if live is None or earlier is None else live | earlier
        self.live[parent] = None if _surely_all(live) else live


def _through_structure(
    node: Value, live: Array, out: Array, inputs: Sequence[Array], edges: Sequence[int]
) -> tuple[list[Array], Array, list[Array]]:
    """Masks for the inputs of any op, and its operands with their dead elements disarmed.

    A rule is linear in g, so a NaN put into each live element of g comes out at just those
    inputs that a live element depends on. Where the op's own slope is undefined a NaN comes out
    anyway, so there the question is asked again at harmless numbers.
    """
    op: Any = node._op
    saved = node._saved
    probed = [
        at
        for at, x in enumerate(saved)
        if _is_float(x) and (op.variadic or op.rules[at] is not None)
    ]

    def nans(g: Array, at_out: Array, *at_inputs: Array) -> list[Array]:
        return [np.isnan(part) for part in op.run_rules(g, at_out, at_inputs, node._params, probed)]

    zeros = np.zeros(node._out.shape, node._out.dtype)
    marked = np.where(live, np.nan, zeros)
    masks, undefined = nans(marked, node._out, *saved), nans(zeros, node._out, *saved)
    idle_out, idle = node._out, list(saved)  # what dead elements will hold
    if not all(map(surely_none, undefined)):
        rng, unknown = np.random.default_rng(0), undefined
        for low, high in _HARMLESS:
            harmless = [
                rng.uniform(low, high, x.shape).astype(x.dtype) if at < 0 or at in probed else x
                for at, x in enumerate((node._out, *saved), -1)
            ]
            masks = list(map(np.where, unknown, nans(marked, *harmless), masks))
            still = nans(zeros, *harmless)
            if all(map(surely_none, still)):
                break
            unknown = list(map(np.logical_and, unknown, still))
        for at, bad in zip(probed, undefined, strict=True):
            sound = np.isfinite(saved[at]) & ~_any_to(bad, saved[at].shape)
            idle[at] = _keep(sound, saved[at], harmless[at + 1])
        idle_out = _keep(np.isfinite(idle_out), idle_out, harmless[0])
    # As constants, dead elements also stay out of the next derivative.
    by_position, cleaned = dict(zip(probed, masks, strict=True)), list(inputs)
    for at, mask in by_position.items():
        if idle[at] is not inputs[at]:
            cleaned[at] = _keep(_any_to(mask, saved[at].shape), inputs[at], idle[at])
    numbers = node._out if idle_out is node._out else _keep(live, node._out, idle_out)
    out = numbers if out is node._out else op.record(numbers, cleaned, node._params)
    return [by_position[at] for at in edges], out, cleaned


def _is_float(x: Array) -> bool:
    return hasattr(x, "dtype") and x.dtype.kind == "f"


def _surely_all(mask: Array) -> bool:
    return mask is None or surely_none(~mask)


def _keep(mask: Array, x: Array, otherwise: Array = 0) -> Array:
    return x if _surely_all(mask) else np.where(mask, x, otherwise)


def _any_to(mask: Array, shape: tuple[int, ...]) -> Array:
    return mask if mask.shape == shape else unbroadcast(mask, shape) > 0
