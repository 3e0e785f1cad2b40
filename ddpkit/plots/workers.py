"""What independent workers did: stale gradients, and the trials of a search."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator, NullLocator

from ddpkit.plots.style import Picture, canvas, device_colour, ink_on, series_colour


def staleness(updates: Sequence[Any], *, title: str) -> Picture:
    """A bar for each of a run's first `updates`, from the version pulled to the version made."""
    workers = max(update.worker for update in updates) + 1
    figure, axes = canvas(size=(7.0, 1.4 + 0.4 * workers))
    for version, update in enumerate(updates):
        colour, width = device_colour(update.worker), update.staleness + 1
        bar = axes.barh(update.worker, width, 0.7, version + 1 - width, color=colour, ec="white")
        axes.bar_label(bar, [update.staleness], label_type="center", color=ink_on(colour))
    axes.set_yticks(range(workers), [f"worker {i}" for i in range(workers)])
    axes.invert_yaxis()
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title=title, xlabel="version of the weights (updates applied)")
    return Picture(
        figure, f"{title}. A row a worker, with a bar from each pull to its push and its staleness."
    )


def halving(rungs: Mapping[int, Mapping[int, float]], best: int, *, title: str) -> Picture:
    """A line for each trial of a search, which ends at the rung where the trial was dropped."""
    figure, axes = canvas()
    for trial in next(iter(rungs.values())):
        path = {steps: losses[trial] for steps, losses in rungs.items() if trial in losses}
        winner = {"color": series_colour(0), "lw": 2.5, "zorder": 3, "label": "the winner"}
        look = winner if trial == best else {"color": "#888888", "lw": 1}
        axes.plot(list(path), list(path.values()), marker="o", markersize=4, **look)
    positive = not any(loss <= 0 for losses in rungs.values() for loss in losses.values())
    axes.set(xscale="log", yscale="log" if positive else "linear")
    axes.set(title=title, xlabel="steps trained (trials left)", ylabel="validation loss")
    axes.set_xticks(list(rungs), [f"{steps} ({len(losses)})" for steps, losses in rungs.items()])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.legend(frameon=False)
    return Picture(figure, f"{title}. Validation loss against steps, a line for each trial.")
