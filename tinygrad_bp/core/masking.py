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

from .arrays import Array, Traced, unbroadcast

if TYPE_CHECKING:
    from .value import Value


class MaskedPull:
    """Pulls gradients through nodes as `Op.pull` does, with dead elements held at zero."""

    def __init__(
        self, roots: Sequence[Value], operands: Callable[[Value], tuple[Array, Sequence[Array]]]
    ) -> None:
        self.operands = operands
        self.live: dict[Value, Array] = dict.fromkeys(roots)  # None: all of it
        self.finite = reduce(np.logical_and, [np.isfinite(root).all() for root in roots])

    @staticmethod
    def matters(node: Value) -> bool:
        op: Any = node._op
        return op.selects is not None or op.overflows in node._edges

    def __call__(self, node: Value, g: Array, edges: Sequence[int]) -> list[Array]:
        op: Any = node._op
        live = self.live.pop(node)
        out, inputs = self.operands(node)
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
            if position == op.overflows:
                part = _keep(~(np.isinf(node._out) & (g == 0) & self.finite), part)
            part = part if op.selects else _keep(mask, part)
            gradients.append(op.fit(part, x, node._out, position, node._saved))
            self._mark(node._inputs[position], None if mask is None else _any_to(mask, x.shape))
        return gradients

    def _mark(self, parent: Value, live: Array) -> None:
        if parent in self.live:
            earlier = self.live[parent]
            live = None if live is None or earlier is None else live | earlier
        self.live[parent] = None if _surely_all(live) else live


def _through_structure(
    node: Value, live: Array, out: Array, inputs: Sequence[Array], edges: Sequence[int]
) -> tuple[list[Array], Array, list[Array]]:
    """Masks for the inputs of any op, and its operands without their dead NaNs.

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

    def nans(g: Array, at_out: Array, at_inputs: Sequence[Array]) -> list[Array]:
        return [np.isnan(part) for part in op.run_rules(g, at_out, at_inputs, node._params, probed)]

    zeros = np.zeros(node._out.shape, node._out.dtype)
    marked = np.where(live, np.nan, zeros)
    rng = np.random.default_rng(0)
    harmless_out, *harmless = (
        rng.uniform(0.25, 0.75, x.shape).astype(x.dtype) if at < 0 or at in probed else x
        for at, x in enumerate((node._out, *saved), -1)
    )
    reached, undefined = nans(marked, node._out, saved), nans(zeros, node._out, saved)
    defined = all(_surely_all(~mask) for mask in undefined)
    in_general = reached if defined else nans(marked, harmless_out, harmless)
    masks = {
        at: np.where(*choice)
        for at, *choice in zip(probed, undefined, in_general, reached, strict=True)
    }
    cleaned = list(inputs)
    for at in probed:
        needed = _any_to(masks[at], saved[at].shape)
        cleaned[at] = _keep(needed | np.isfinite(saved[at]), inputs[at], harmless[at])
    out = _keep(live | np.isfinite(node._out), out, harmless_out)
    return [masks[at] for at in edges], out, cleaned


def _is_float(x: Array) -> bool:
    return hasattr(x, "dtype") and x.dtype.kind == "f"


def _surely_all(mask: Array) -> bool:
    return mask is None or (not isinstance(mask, Traced) and bool(mask.all()))


def _keep(mask: Array, x: Array, otherwise: Array = 0) -> Array:
    return x if _surely_all(mask) else np.where(mask, x, otherwise)


def _any_to(mask: Array, shape: tuple[int, ...]) -> Array:
    return mask if mask.shape == shape else unbroadcast(mask, shape) > 0
