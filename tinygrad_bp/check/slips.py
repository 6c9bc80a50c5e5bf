"""Naming the mistake behind a wrong gradient, where the numbers support one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.value import Value
from .comparison import WRONG, Input
from .differences import RESOLVED

# A mistake, and the gradients (element, weighting) that undoing it gives.
Repair = tuple[str, Array]
MOST_REPAIRS = 20


def name_slip(found: Input, repairs: Iterable[Repair] = ()) -> str:
    """The likely mistake in the gradient of one input, or "" if nothing fits."""
    claimed, wrong = found.claimed, found.verdicts == WRONG
    if not wrong.any():
        return ""
    if not np.isfinite(claimed[wrong]).all():
        return "NaN or infinity where the slope is finite (0 times infinity?)"
    if claimed.shape[1] > 1 and claimed.any() and (claimed == claimed[:, :1]).all():
        return "the incoming gradient g is ignored"
    if not claimed.any():
        return "the gradient is zero everywhere"
    for slip, candidate in chain(_rescalings(found), _rearrangements(found), repairs):
        if _fits(found, candidate):
            return slip
    return _some_elements(found)


def _fits(found: Input, candidate: Array) -> bool:
    seen = np.isfinite(found.error)
    numeric, error = found.numeric[seen], found.error[seen]
    return bool((abs(candidate[seen] - numeric) <= 2 * error + 1e-6 * abs(numeric)).all())


def _resolved(found: Input) -> Array:
    return (found.error < RESOLVED * abs(found.numeric)).any(axis=1)


def _rescalings(found: Input) -> Iterator[Repair]:
    yield "flipped sign", -found.claimed
    surest = np.where(found.verdicts == WRONG, abs(found.numeric) / found.error, -1).argmax()
    factor = found.claimed.flat[surest] / found.numeric.flat[surest]
    if not 1e-12 < abs(factor) < 1e12:
        return
    size = max(abs(factor), 1 / abs(factor))
    whole = round(size) if 1.5 < size < 1e7 and abs(size - round(size)) < 1e-6 * size + 1e-5 else 0
    if whole or _resolved(found).sum() > 1:  # one number alone is some multiple of any other
        times = f"1/{whole}" if whole and abs(factor) < 1 else f"{abs(factor):.7g}"
        slip = f"a constant factor: {times} times the true gradient{_origin_of(whole, found)}"
        yield f"flipped sign, and {slip}" if factor < 0 else slip, found.claimed / factor


def _origin_of(factor: int, found: Input) -> str:
    if factor <= 2:
        return ""
    if factor == found.x.size:
        return f" ({factor} is the number of elements: a sum mixed up with a mean?)"
    subject = found.comparison.subject
    if any(x.shape[:1] == (factor,) for x in (*subject.point, *subject.outputs)):
        return f" ({factor} is the length of a first axis: the batch size?)"
    return f" (is {factor} the batch size, or the length of an axis?)"


def _rearrangements(found: Input) -> Iterator[Repair]:
    shape, claimed = found.x.shape, found.claimed
    for rows, columns in {shape[-2:], shape[:-3:-1]} if len(shape) > 1 else ():
        turned = claimed.reshape(-1, rows, columns, claimed.shape[1]).swapaxes(1, 2)
        yield "the gradient is transposed", turned.reshape(claimed.shape)
    for other, theirs in enumerate(found.comparison.claims):
        is_ours = theirs.shape == claimed.shape and _fits(found, theirs)
        if is_ours and Input(found.comparison, other).verdict == WRONG:
            yield "swapped inputs: another input is given this gradient", theirs


def _some_elements(found: Input) -> str:
    wrong = (found.verdicts == WRONG).any(axis=1)
    right = ~wrong & _resolved(found)
    if not right.any():
        return ""
    text = f"only some elements are wrong ({wrong.sum()} of {found.measured.sum()} measured)"
    for side, on_side in [("negative", found.flat < 0), ("positive", found.flat > 0)]:
        if wrong.sum() > 1 and on_side[wrong].all() and not on_side[right].any():
            return f"{text}: those where the input is {side}"
    return text


def rule_repairs(found: Input, node: Value, position: int) -> Iterator[Repair]:
    """The repairs that call a rule with its operands changed."""
    op: Any = node._op
    gs = [weights.reshape(node.shape) for weights in found.comparison.weights]
    for slip, turn, out, inputs in islice(_other_operands(node, position), MOST_REPAIRS):
        try:
            pulled = [op.pull(turn(g), out, inputs, node._params, [position])[0] for g in gs]
        except Exception:  # the rule was not written for these operands
            continue
        yield slip, np.array([np.ravel(gradient) for gradient in pulled]).T


def _other_operands(node: Value, position: int) -> Iterator[tuple[str, Any, Array, list[Array]]]:
    out, inputs = node._out, node._saved

    def replaced(changes: dict[int, Array]) -> list[Array]:
        return [changes.get(at, x) for at, x in enumerate(inputs)]

    if _is_square(out):
        yield "a transpose of g", np.matrix_transpose, out, replaced({})
    for at, x in enumerate(inputs):
        if _is_square(x):
            yield f"a transpose of input {at}", np.asarray, out, replaced({at: x.mT})
        if at != position and np.shape(x) == inputs[position].shape:
            swapped = replaced({at: inputs[position], position: x})
            yield f"swapped inputs {position} and {at}", np.asarray, out, swapped
        if np.shape(x) == out.shape:
            yield f"input {at} and the output are mixed up", np.asarray, x, replaced({at: out})


def _is_square(x: Array) -> bool:
    return np.ndim(x) > 1 and x.shape[-1] == x.shape[-2] > 1
