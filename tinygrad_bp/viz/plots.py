"""The size of the error δ, layer by layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_deltas(
    deltas: Sequence[ArrayLike], ax: Axes | None = None, *, label: str | None = None
) -> Axes:
    """Plot the root mean square of each array from `nn.deltas`, on `ax` or on new axes.

    The scale is logarithmic, so a layer whose δ is exactly zero leaves a gap.
    """
    if not isinstance(deltas, list | tuple) or not deltas:
        raise TypeError("plot_deltas takes the list of arrays that nn.deltas(model, x, y) returns")
    # hypot, since the squares of a vanishing δ underflow long before δ does
    layers = [np.asarray(delta, np.float64).ravel() for delta in deltas]
    sizes = [np.hypot.reduce(delta, initial=0) / max(delta.size, 1) ** 0.5 for delta in layers]
    if ax is None:
        ax = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    ax.plot(range(1, len(sizes) + 1), sizes, marker="o", label=label)
    if any(0 < size < np.inf for size in sizes):
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="layer (1 is nearest the input)", ylabel="root mean square of δ")
    ax.locator_params(axis="x", integer=True)
    if label is not None:
        ax.legend()
    return ax
