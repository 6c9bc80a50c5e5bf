"""The picture of the main training results."""

from pathlib import Path

from .networks import MAIN
from .tables import figure


def save(path, rows, ours, peers):
    """A panel for each network, with a bar for each contender's time a step."""
    from matplotlib.figure import Figure

    picture = Figure(figsize=(3 * len(rows) + 1, 2.9), dpi=130, layout="constrained")
    panels = picture.subplots(1, len(rows), sharey=True, squeeze=False)[0]
    for ax, (workload, row) in zip(panels, rows.items(), strict=True):
        names = [name for name in [*reversed(ours), *peers] if name in row]
        times = [row[name].amount * 1e6 for name in names]
        bars = ax.barh(names, times, color=["#1f6fb4" if x in ours else "#b4b4b4" for x in names])
        ax.bar_label(bars, list(map(figure, times)), padding=3)
        ax.set_title(f"{workload}\n{MAIN[workload]}", fontsize=9)
        ax.set(xlim=(0, 1.25 * max(times)), xticks=[])
        ax.tick_params(left=False)
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    picture.suptitle("Microseconds a training step (shorter is better)")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.savefig(path)
