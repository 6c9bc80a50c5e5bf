"""What a gradient check found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Status = Literal["pass", "inconclusive", "fail", "skipped"]
SEVERITY: list[Status] = ["skipped", "pass", "inconclusive", "fail"]
MOST_ROWS = 10


class Culprit(NamedTuple):
    """The rule that is wrong: its op's name, its input's position, and where it is written."""

    op: str
    input: int
    file: str
    line: int
    slip: str = ""  # the likely mistake, where the numbers support one

    def __str__(self) -> str:
        slip = f"\nLikely slip: {self.slip}" if self.slip else ""
        return (
            f"Culprit: {self.op}, the rule for input {self.input}, at {self.file}:{self.line}{slip}"
        )


class Curve(NamedTuple):
    """The plain central difference at one element, for each of `steps`."""

    steps: NDArray[np.float64]
    slopes: NDArray[np.float64]


class Row(NamedTuple):
    """The result for one input. The arrays have its shape, with NaN where nothing was measured.

    They hold the gradient of `weights @ outputs`: the plain sum, unless that hides the fault.
    """

    name: str
    status: Status
    method: str
    analytic: NDArray[np.float64]
    numeric: NDArray[np.float64]
    uncertainty: NDArray[np.float64]
    wrong: NDArray[np.bool_]
    weights: NDArray[np.float64]
    worst: tuple[int, ...] | None = None
    reason: str = ""

    @classmethod
    def unmeasured(cls, name: str, shape: tuple[int, ...], status: Status, why: str) -> Row:
        """A row for an input that got no differences."""
        blank = np.broadcast_to(np.nan, shape)
        return cls(name, status, why, blank, blank, blank, np.zeros(shape, bool), np.ones(0))

    @property
    def error(self) -> float:
        """The gap at the worst element, relative to it if it is wrong and else to the largest.

        It is NaN if nothing was measured, or if the gradient is too small to be measured.
        """
        if (at := self.worst) is None:
            return np.nan
        analytic, numeric = float(self.analytic[at]), float(self.numeric[at])
        if self.wrong[at]:
            return abs(analytic - numeric) / max(abs(analytic), abs(numeric))
        size = float(np.fmax.reduce(abs(self.analytic), axis=None))
        return abs(analytic - numeric) / size if self.uncertainty[at] < 0.05 * size else np.nan

    @property
    def element(self) -> str:
        """The name of the worst element, such as "w[2, 0]"."""
        return f"{self.name}{list(self.worst or ()) or ''}"


@dataclass(repr=False, eq=False)
class Report:
    """The verdict of `gradcheck`, true only for a pass. `report[name]` is one input's `Row`."""

    status: Status
    rows: list[Row]
    reason: str = ""
    culprit: Culprit | None = None
    notes: list[str] = field(default_factory=list)
    curve: Curve | None = None  # at the worst element

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __getitem__(self, key: str | int) -> Row:
        return {row.name: row for row in self.rows}[key] if isinstance(key, str) else self.rows[key]

    @property
    def worst(self) -> Row | None:
        """The row that holds the worst element."""
        measured = [row for row in self.rows if row.worst is not None]
        return max(measured, key=badness, default=None)

    def plot(self, ax: Axes | Sequence[Axes] | None = None) -> list[Axes]:
        """Plot error against step size, and then where in the worst inputs the errors lie.

        Draws on `ax`, which may be several axes, or on a new figure, and returns the axes.
        """
        from .plot import plot_report

        return plot_report(self, ax)

    def worst_rows(self, most: int) -> list[Row]:
        """Up to `most` rows in their order, leaving out the best."""
        ranked = sorted(range(len(self.rows)), key=lambda at: badness(self.rows[at]), reverse=True)
        return [self.rows[at] for at in sorted(ranked[:most])]

    def _table(self) -> list[list[str]]:
        table = [["input", "shape", "verdict", "rel. error", "checked by"]]
        for row in self.worst_rows(MOST_ROWS):
            name = row.name if len(row.name) <= 30 else f"...{row.name[-27:]}"
            error = "-" if np.isnan(row.error) else f"{row.error:.1e}"
            wrong = f" ({row.wrong.sum()} wrong)" if row.wrong.any() else ""
            table.append([name, str(row.wrong.shape), row.status, error, row.method + wrong])
        return table

    def _findings(self) -> list[str]:
        hidden = len(self.rows) - MOST_ROWS
        lines = [f"... and {hidden} more, none of them worse"] if hidden > 0 else []
        if (row := self.worst) is not None and (at := row.worst) is not None:
            weighted = "" if np.isin(row.weights, (0, 1)).all() else " (outputs weighted at random)"
            lines.append(
                f"Worst: {row.element}, analytic {row.analytic[at]:.9g}, "
                f"numeric {row.numeric[at]:.9g} +/- {row.uncertainty[at]:.1e}{weighted}"
            )
        return lines + (str(self.culprit).splitlines() if self.culprit else []) + self.notes

    def _headline(self) -> str:
        return f"gradcheck: {self.status.upper()}" + (f": {self.reason}" if self.reason else "")

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        rows = ["  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([self._headline(), *rows, *self._findings()])

    def _repr_html_(self) -> str:
        colour = {"pass": "#2a8a3e", "fail": "#d1342f"}.get(self.status, "#b57800")
        rows = "".join(
            "<tr>"
            + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
            + "</tr>"
            for at, cells in enumerate(self._table())
            for tag in ["td" if at else "th"]
        )
        return (
            f'<div><b style="color:{colour}">{escape(self._headline())}</b><table>{rows}</table>'
            f"{'<br>'.join(map(escape, self._findings()))}</div>"
        )


def badness(row: Row) -> tuple[int, float]:
    """A key that sorts rows from the best to the worst."""
    unknown = np.inf if row.status == "fail" else -1
    return SEVERITY.index(row.status), unknown if np.isnan(row.error) else row.error
