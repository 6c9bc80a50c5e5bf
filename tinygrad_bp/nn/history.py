"""What `fit` returns."""

from __future__ import annotations

from dataclasses import dataclass, field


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
