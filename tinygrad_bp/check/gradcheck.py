"""`gradcheck`: from a function to a report."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..core.arrays import Array, as_array
from ..core.modes import Observer, using
from ..core.op import RuleError
from ..core.tree import leaves, leaves_like, tree_map
from ..core.value import Value, plain
from .arguments import Arguments
from .blame import blame, blame_second_order, culprit, from_error
from .comparison import Comparison, Input
from .report import SEVERITY, Culprit, Report, Row
from .slips import name_slip, swaps
from .subjects import ByHand, Graph, Subject, promoted


def gradcheck(
    f: Callable[..., Any],
    *inputs: Any,
    grad: Callable[..., Any] | None = None,
    wrt: Any = None,
    order: int = 1,
    rng: Any = 0,
) -> Report:
    """Check the gradient of `f(*inputs)` against finite differences, and blame the faulty op.

    With `wrt` (a module, or values that `f` uses), check those in place of the inputs.
    With `grad`, `f` is plain NumPy, and `grad(*inputs)` returns one gradient for each input,
    or None for an input to leave out. `order=2` adds second derivatives and forward mode.
    Inputs, parameters and their `.grad` are left as they were.
    """
    if not callable(f) or not (grad is None or callable(grad)):
        raise TypeError(
            "gradcheck takes functions, not their results: gradcheck(lambda: cost(...))"
        )
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, got {order!r}")
    if order == 2 and grad is not None:
        raise ValueError(
            "order=2 needs a function of values; check hand-written second derivatives with "
            "gradcheck(my_gradient, x, grad=...)"
        )
    rng = np.random.default_rng(rng)
    with _quietly():
        arguments = Arguments(f, inputs, wrt, by_hand=grad is not None)
        with promoted(list(arguments.names)):
            report = _by_hand(arguments, grad, rng) if grad else _by_graph(arguments, order, rng)
    report.rows += arguments.skipped
    return report


@contextmanager
def _quietly() -> Iterator[None]:
    """Steps leave the domain of f on purpose, which is neither a warning nor an anomaly.

    Under an observer, even an idle one, compiled functions run op by op.
    """
    with np.errstate(all="ignore"), warnings.catch_warnings(), using(observer=Observer()):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def _compare(
    subject: Subject, names: Sequence[str], optional: set[Value], rng: np.random.Generator
) -> tuple[Report, Input | None]:
    """A report without blame, and the check of its worst input."""
    random = "f is not deterministic: it gave different results for the same inputs"
    if not subject.repeats(1):
        return _unmeasured(subject, names, "inconclusive", random), None
    try:
        comparison = Comparison(subject, rng)
    except RuleError as error:
        report = _unmeasured(subject, names, "fail", str(error))
        report.culprit = from_error(error)
        return report, None
    checks = list(comparison.inputs())
    rows = [check.row(name) for check, name in zip(checks, names, strict=True)]
    for at, value in enumerate(subject.values):
        if value in optional and rows[at].status == "inconclusive":
            rows[at] = Row.unmeasured(names[at], value.shape, "skipped", "integers")
    report = Report(max((row.status for row in rows), key=SEVERITY.index), rows)
    if not subject.repeats(1 if report else 10):
        return _unmeasured(subject, names, "inconclusive", random), None
    worst = next((c for c, row in zip(checks, rows, strict=True) if row is report.worst), None)
    report.curve = worst.curve() if worst else None
    if report.status != "fail" and not comparison.all_finite:
        report.status, report.reason = "inconclusive", "f is NaN or infinite at this point"
    elif report.status == "inconclusive":
        report.reason = next(row.reason for row in rows if row.reason)
    return report, worst


def _unmeasured(subject: Subject, names: Sequence[str], status: Any, reason: str) -> Report:
    shapes = [x.shape for x in subject.point]
    rows = [Row.unmeasured(*pair, status, "nothing") for pair in zip(names, shapes, strict=True)]
    return Report(status, rows, reason)


def _by_graph(arguments: Arguments, order: int, rng: np.random.Generator) -> Report:
    graph = Graph(lambda: arguments.call(arguments.f), list(arguments.names))
    names = list(arguments.names.values())
    report = _with_blame(graph, names, arguments.integers, rng)
    if report:
        used = set(graph.sweep.leaves)
        unused = [name for x, name in arguments.names.items() if x not in used]
        if unused:
            listed = ", ".join(unused[:5]) + (", ..." if len(unused) > 5 else "")
            report.notes.append(f"f does not depend on {listed}.")
    if order == 1 or not report:
        return report
    backward = graph.backward(
        rng.uniform(0.5, 1, graph.out.size) * rng.choice([-1, 1], graph.out.size)
    )
    names = [*(f"{name} (second order)" for name in names), "forward mode"]
    second = _with_blame(backward, names, arguments.integers, rng)
    if second.status == "fail" and second.culprit is None:
        second.culprit = blame_second_order(graph, rng)
        second.notes = [] if second.culprit else second.notes
    if second:  # so that the worst element stays the one that has the curve
        second.curve = max(report, second, key=lambda r: r.worst.error if r.worst else -1).curve
    second.rows[:0], second.notes[:0] = report.rows, report.notes
    return second


def _with_blame(
    graph: Graph, names: Sequence[str], optional: set[Value], rng: np.random.Generator
) -> Report:
    report, worst = _compare(graph, names, optional, rng)
    if report.status == "fail" and worst is not None:
        found = blame(graph, worst.row("").weights, rng)
        report.culprit, report.notes = (found, []) if isinstance(found, Culprit) else (None, found)
    return report


def _by_hand(arguments: Arguments, grad: Callable[..., Any], rng: np.random.Generator) -> Report:
    gradients = _hand_gradients(arguments, arguments.call(grad))
    for value, name in arguments.names.items():
        if value not in gradients:
            arguments.skipped.append(Row.unmeasured(name, value.shape, "skipped", "no gradient"))
    values = list(gradients)
    names = [arguments.names[value] for value in values]
    subject = ByHand(lambda: arguments.call(arguments.f), values, list(gradients.values()))

    def blamed(value: Value, slip: str) -> Culprit:
        return culprit(getattr(grad, "__name__", "grad"), arguments.positions[value], grad, slip)

    for value, name in zip(values, names, strict=True):
        if (shape := gradients[value].shape) != value.shape:
            reason = f"the gradient of {name} has shape {shape}, not {value.shape}"
            report = _unmeasured(subject, names, "fail", reason)
            report.culprit = blamed(value, "a transpose" if shape[::-1] == value.shape else "")
            return report
    report, worst = _compare(subject, names, arguments.integers, rng)
    if report.status == "fail" and worst is not None:
        report.culprit = blamed(values[worst.position], name_slip(worst, swaps(worst)))
    if subject.out.size > 1:
        report.notes.append("f returns several numbers, so grad was checked against their sum.")
    return report


def _hand_gradients(arguments: Arguments, returned: Any) -> dict[Value, Array]:
    """What `grad` returned for each value under test."""
    checked = arguments.checked
    if len(checked) == 1 and not (
        isinstance(returned, list | tuple)
        and len(returned) == 1
        and not (isinstance(checked[0], list | tuple) and len(checked[0]) == 1)
        and (isinstance(returned, tuple) or np.shape(returned) != np.shape(checked[0]))
    ):
        returned = [returned]
    if not isinstance(returned, list | tuple) or len(returned) != len(checked):
        raise ValueError(
            f"grad must return {len(checked)} gradients, one for each input "
            "(None for an input to leave out)"
        )
    gradients: dict[Value, Array] = {}
    for like, given in zip(checked, returned, strict=True):
        if given is not None and any(isinstance(x, Value) for x in leaves(like)):
            parts = leaves_like(like, given, "result of grad")
            for value, part in zip(leaves(like), parts, strict=True):
                if isinstance(value, Value) and value in arguments.names and part is not None:
                    gradients[value] = gradients.get(value, 0) + as_array(tree_map(plain, part))
    if not gradients:
        raise ValueError("grad returned None: it must return one gradient for each input")
    return gradients
