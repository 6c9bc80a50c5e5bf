"""Pictures of graphs and of training. They need the `plot` extra."""

from .graph import draw
from .plots import plot_deltas

__all__ = ["draw", "plot_deltas"]
