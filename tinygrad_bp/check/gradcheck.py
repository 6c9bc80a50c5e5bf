"""`gradcheck`: from a function to a report."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..core.modes import Observer, using
from ..core.op import RuleError
from ..core.value import Value
from .arguments import Arguments
from .blame import blame, blame_second_order, culprit, from_error
from .comparison import Comparison, Input
from .report import SEVERITY, Culprit, Report, Row, Status, badness
from .slips import name_slip
from .subjects import ByHand, Graph, Subject, promoted

_RANDOM = "f is not deterministic: it gave different results for the same inputs"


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
        raise TypeError("gradcheck takes functions, not results: gradcheck(lambda: cost(...), ...)")
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, got {order!r}")
    if order == 2 and grad is not None:
        raise ValueError("order=2 needs a function of values, and so cannot go with grad=")
    with _quietly():
        arguments = Arguments(f, inputs, wrt, by_hand=grad is not None)
        check = _Check(arguments, np.random.default_rng(rng))
        with promoted(list(arguments.names)):
            report = check.of_graph(order) if grad is None else check.by_hand(grad)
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


class _Check:
    def __init__(self, arguments: Arguments, rng: np.random.Generator) -> None:
        self.arguments, self.names, self.rng = arguments, arguments.names, rng

    def of_graph(self, order: int) -> Report:
        graph = Graph(self.arguments.call, list(self.names))
        report = self.with_blame(graph, list(self.names.values()))
        used = set(graph.sweep.leaves)
        unused = [name for value, name in self.names.items() if value not in used]
        faint = [row.name for row in report.rows if row.worst is not None and np.isnan(row.error)]
        for text, names in [
            ("f does not depend on", unused),
            ("The gradient is zero to within rounding for", [x for x in faint if x not in unused]),
        ]:
            if report and names:
                report.notes.append(textwrap.shorten(f"{text} {', '.join(names)}.", 100))
        return self.second_order(graph, report) if order == 2 and report else report

    def second_order(self, graph: Graph, first: Report) -> Report:
        """`first`, joined by the checks of second derivatives and of forward mode."""
        by_inputs, by_weights = graph.backward(self.rng.standard_normal(graph.out.size))
        reports = [
            first,
            self.with_blame(by_inputs, [f"{row.name} (second order)" for row in first.rows]),
            self.with_blame(by_weights, ["forward mode"]),
        ]
        report = max(reports, key=lambda x: (SEVERITY.index(x.status), badness(x.worst or x[0])))
        report.rows = [row for part in reports for row in part.rows]
        if report.status == "fail" and report.culprit is None:
            report.culprit = blame_second_order(graph, self.rng)
        if report.status != "fail" or report.culprit:
            report.notes = first.notes
        return report

    def with_blame(self, graph: Graph, names: Sequence[str]) -> Report:
        try:
            report, failure = self.compare(graph, names)
        except RuleError as error:
            report, failure = _unmeasured(graph, names, "fail", str(error)), None
            report.culprit = from_error(error)
        if failure is not None:
            report.culprit, report.notes = blame(graph, failure)
        return report

    def by_hand(self, grad: Callable[..., Any]) -> Report:
        arguments = self.arguments
        gradients = arguments.hand_gradients(grad)
        arguments.skipped += [
            Row.unmeasured(name, value.shape, "skipped", "no gradient given")
            for value, name in self.names.items()
            if value not in gradients
        ]
        values, names = list(gradients), [self.names[value] for value in gradients]
        subject = ByHand(arguments.call, values, lambda: [*arguments.hand_gradients(grad).values()])

        def blamed(value: Value, slip: str) -> Culprit:
            name = getattr(grad, "__name__", "grad")
            return culprit(name, arguments.positions[value], grad, slip)

        for value, name in zip(values, names, strict=True):
            if (shape := gradients[value].shape) != value.shape:
                reason = f"the gradient of {name} has shape {shape}, not {value.shape}"
                report = _unmeasured(subject, names, "fail", reason)
                report.culprit = blamed(value, "a transpose" if shape[::-1] == value.shape else "")
                return report
        report, failure = self.compare(subject, names)
        if failure is not None:
            report.culprit = blamed(values[failure.position], name_slip(failure))
        if subject.out.size > 1:
            report.notes.append("f returns several numbers, so grad was checked against their sum.")
        return report

    def compare(self, subject: Subject, names: Sequence[str]) -> tuple[Report, Input | None]:
        """A report without blame and, if it is a failure, the check of its worst input."""
        if not subject.repeats(1):
            return _unmeasured(subject, names, "inconclusive", _RANDOM), None
        checks = list(Comparison(subject, self.rng).inputs())
        rows = [check.row(name) for check, name in zip(checks, names, strict=True)]
        for at, value in enumerate(subject.values):
            if value in self.arguments.integers and rows[at].status == "inconclusive":
                rows[at] = Row.unmeasured(names[at], value.shape, "skipped", "integers")
        statuses: list[Status] = [row.status for row in rows if row.status != "skipped"]
        report = Report(max(statuses, key=SEVERITY.index, default="inconclusive"), rows)
        if not subject.repeats(1 if report else 20):
            return _unmeasured(subject, names, "inconclusive", _RANDOM), None
        if report.status == "inconclusive":
            report.reason = next((row.reason for row in rows if row.reason), "nothing was checked")
        shown = report.worst
        worst = next((check for check, row in zip(checks, rows, strict=True) if row is shown), None)
        report.curve = worst.curve() if worst else None
        return report, worst if report.status == "fail" else None


def _unmeasured(subject: Subject, names: Sequence[str], status: Status, reason: str) -> Report:
    shapes = [x.shape for x in subject.point]
    rows = [Row.unmeasured(*pair, status, "nothing") for pair in zip(names, shapes, strict=True)]
    return Report(status, rows, textwrap.shorten(reason, 200))
