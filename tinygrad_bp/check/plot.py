"""The picture of a report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .report import Curve, Report, Row

MOST_MAPS = 3


def plot_report(report: Report, ax: Axes | Sequence[Axes] | None) -> list[Axes]:
    row, curve = report.worst, report.curve
    if row is None or curve is None:
        raise ValueError(f"nothing was measured, so there is nothing to plot: {report.reason}")
    axes: Any = ax if ax is None else np.ravel(np.asarray(ax, object))
    most = MOST_MAPS if axes is None else len(axes) - 1
    rows = [row for row in report.worst_rows(most) if row.worst is not None]
    if axes is None:
        count = 1 + len(rows)
        pyplot = import_extra("matplotlib.pyplot", "plot")
        axes = pyplot.subplots(1, count, figsize=(4 * count, 3.4), layout="constrained")[1]
    _plot_steps(axes[0], row, curve)
    for place, shown in zip(axes[1:], rows, strict=False):
        _plot_elements(place, shown)
    return list(axes)


def _plot_steps(ax: Axes, row: Row, curve: Curve) -> None:
    """A right gradient follows the V of the differences' own error; a wrong one stays above it."""
    at: Any = row.worst
    for target, style, label in [(row.numeric, "--", "numeric"), (row.analytic, "o-", "analytic")]:
        gaps = abs(curve.slopes - target[at])
        gaps[gaps == 0] = np.nan
        ax.plot(curve.steps, gaps, style, markersize=3, label=f"from the {label} value")
        if (gaps > 0).any():
            ax.set_yscale("log")
    ax.set(xscale="log", xlabel="step size", ylabel="distance of the central difference")
    ax.set_title(f"Worst element\n{row.element}", parse_math=False)
    ax.legend(loc="lower left", fontsize="small")


def _plot_elements(ax: Axes, row: Row) -> None:
    """One mark for each measured element, in its place in the tensor."""
    shape = row.wrong.shape
    width = shape[-1] if shape else 1
    measured = np.flatnonzero(~np.isnan(row.uncertainty))
    analytic, numeric = row.analytic.ravel()[measured], row.numeric.ravel()[measured]
    wrong = row.wrong.ravel()[measured]
    with np.errstate(all="ignore"):
        sizes = np.maximum(abs(analytic), abs(numeric))
        errors = abs(analytic - numeric) / np.where(wrong, sizes, np.fmax.reduce(sizes) or 1)
    errors = np.clip(np.nan_to_num(errors, nan=1), 1e-16, 1)
    down, across = np.divmod(measured, width)
    if len(shape) < 2:
        down = errors
        ax.scatter(across, errors, s=12)
        ax.set(yscale="log", ylim=(3e-17, 10), xlabel="index", ylabel="relative error")
    else:
        height = math.prod(shape[:-1])
        size = np.clip(120 / max(height, width), 5, 16) ** 2
        marks = ax.scatter(across, down, size, errors, marker="s", norm="log", vmin=1e-16, vmax=1)
        ax.figure.colorbar(marks, ax=ax, label="relative error")
        ax.set(ylim=(height - 0.5, -0.5), xlabel="column", ylabel="row")
        ax.locator_params(axis="y", integer=True, min_n_ticks=1)
    if wrong.any():
        ax.scatter(across[wrong], down[wrong], 24, "red", marker="x", linewidths=1)
    ax.set_xlim(-0.5 - width / 50, width - 0.5 + width / 50)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    counts = f"{wrong.sum()} wrong of {len(measured)} measured"
    ax.set_title(f"{row.name}: {row.status}\n{counts}", parse_math=False)
