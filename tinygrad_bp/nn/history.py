"""What `fit` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(repr=False)
class History:
    """The course of one `fit`.

    `loss` has one entry an epoch: the mean of its batches' costs, weighted by their sizes and
    each taken before its update. `val_loss` is the cost on the validation data after each epoch.
    `backend` is "eager", "numpy" or "native".
    """

    loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    backend: str = "eager"

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the cost curves on `ax`, or on new axes. A wide range gets a logarithmic scale."""
        if ax is None:
            ax = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
        for label, costs in (("training", self.loss), ("validation", self.val_loss)):
            if costs:
                marker = "." if len(costs) <= 50 else None  # a lone point would not show
                ax.plot(range(1, len(costs) + 1), costs, marker=marker, label=label)
        costs = self.loss + self.val_loss
        if costs and 0 < 10 * min(costs) < max(costs):
            ax.set_yscale("log")
        ax.set(xlabel="epoch", ylabel="cost")
        if ax.get_xscale() == "linear":
            ax.locator_params(axis="x", integer=True)
        if self.val_loss:
            ax.legend()
        return ax

    def __repr__(self) -> str:
        curves = (("loss", self.loss), ("val_loss", self.val_loss))
        last = "".join(f", {name}={costs[-1]:.4g}" for name, costs in curves if costs)
        return f"History(epochs={len(self.loss)}{last}, backend={self.backend!r})"
