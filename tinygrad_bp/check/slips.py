"""Naming the mistake behind a wrong gradient, where the numbers support one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.value import Value
from .comparison import WRONG, Input
from .differences import RESOLVED

# A mistake, and the gradients (element, weighting) that undoing it gives.
Repairs = Iterable[tuple[str, Array]]


def name_slip(found: Input, repairs: Repairs = ()) -> str:
    """The likely mistake in the gradient of one input, or "" if nothing fits."""
    seen = found.measured[:, None] & np.isfinite(found.error)
    claimed, numeric, error = found.claimed[seen], found.numeric[seen], found.error[seen]
    wrong = found.verdicts[seen] == WRONG
    if not wrong.any():
        return ""
    if not np.isfinite(claimed[wrong]).all():
        return "it gives NaN or infinity where the slope is finite (0 times infinity?)"
    if not found.claimed.any():
        return "the gradient is zero everywhere: a missing term"

    def fits(candidate: Array) -> bool:
        return candidate.shape == found.claimed.shape and bool(
            (abs(candidate[seen] - numeric) <= 2 * error + 1e-6 * abs(numeric)).all()
        )

    if found.claimed.shape[1] > 1 and (found.claimed == found.claimed[:, :1]).all():
        return "the incoming gradient g is ignored"
    if fits(-found.claimed):
        return "flipped sign"
    for slip, candidate in (*_transposes(found), *repairs):
        if fits(candidate):
            return slip
    surest = np.argmax(np.where(wrong, abs(numeric) / error, 0))
    factor = claimed[surest] / numeric[surest]
    witnesses = (seen & (found.error < RESOLVED * abs(found.numeric))).any(axis=1).sum()
    if factor and witnesses and fits(found.claimed / factor):
        whole = _whole_factor(abs(factor), found)
        if whole or witnesses > 1:  # any one number is some multiple of any other
            sign = "flipped sign, and " if factor < 0 else ""
            return (
                f"{sign}a constant factor: {whole or f'{abs(factor):.7g} times the true gradient'}"
            )
    return _some_elements(found)


def _whole_factor(factor: float, found: Input) -> str:
    n = round(max(factor, 1 / factor)) if 1e-9 < factor < 1e9 else 0
    if n < 2 or abs(max(factor, 1 / factor) / n - 1) > 1e-5:
        return ""
    subject = found.comparison.subject
    shapes = [x.shape for x in (found.x, *subject.point, *subject.outputs)]
    if n == found.x.size and n > 2:
        hint = f" ({n} is the number of elements: a sum mixed up with a mean?)"
    elif any(shape[:1] == (n,) for shape in shapes) and n > 2:
        hint = f" ({n} is the length of the first axis: the batch size?)"
    else:
        hint = " (the 2 of a square?)" if n == 2 else f" (is {n} the batch size?)"
    return f"{n if factor > 1 else f'1/{n}'} times the true gradient{hint}"


def _some_elements(found: Input) -> str:
    wrong = (found.verdicts == WRONG).any(axis=1)
    right = found.measured & ~wrong & (found.error < RESOLVED * abs(found.numeric)).any(axis=1)
    if not right.any():
        return ""
    text = f"only some elements are wrong ({wrong.sum()} of {found.measured.sum()} measured)"
    for side, sign in [("negative", -1), ("positive", 1)]:
        on_side = found.flat * sign > 0
        if wrong.sum() > 1 and on_side[wrong].all() and not on_side[right].any():
            return f"{text}: those where the input is {side}"
    return text


def _transposes(found: Input) -> Iterator[tuple[str, Array]]:
    shape, claimed = found.x.shape, found.claimed
    if len(shape) > 1:
        turned = claimed.reshape(*shape[:-2], shape[-1], shape[-2], -1).swapaxes(-2, -3)
        yield "the gradient is transposed", turned.reshape(claimed.shape)


def swaps(found: Input) -> Iterator[tuple[str, Array]]:
    """The repairs that take the gradient claimed for another input."""
    for position, claimed in enumerate(found.comparison.claims):
        yield f"swapped inputs: the right gradient is given for input {position}", claimed


def rule_repairs(found: Input, node: Value, position: int) -> Iterator[tuple[str, Array]]:
    """The repairs that call a rule with its operands changed."""
    op: Any = node._op
    out, inputs = node._out, list(node._saved)
    gs = [weights.reshape(out.shape) for weights in found.comparison.weights]
    trials = []
    for at, x in enumerate(inputs):
        before, after = inputs[:at], inputs[at + 1 :]
        if _square(x):
            trials.append(
                (f"a transpose of input {at}", gs, out, [*before, x.mT, *after], position)
            )
        if at != position and np.shape(x) == found.x.shape:
            swapped = inputs.copy()
            swapped[at], swapped[position] = inputs[position], x
            slip = f"swapped inputs {min(at, position)} and {max(at, position)}"
            trials.append((slip, gs, out, swapped, position))
            if op.variadic or op.rules[at]:
                trials.append((slip, gs, out, inputs, at))
        if np.shape(x) == out.shape:
            slip = f"input {at} and the output are mixed up"
            trials.append((slip, gs, x, [*before, out, *after], position))
    if _square(out):
        trials.append(("a transpose of g", [g.mT for g in gs], out, inputs, position))
    for slip, given, *operands, rule in trials[:20]:
        try:
            pulled = [op.pull(g, *operands, node._params, [rule])[0].ravel() for g in given]
        except Exception:  # the rule was not written for these operands
            continue
        yield slip, np.array(pulled).T


def _square(x: Array) -> bool:
    return np.ndim(x) > 1 and x.shape[-1] == x.shape[-2] > 1
