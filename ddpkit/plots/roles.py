"""Diagrams of workers that do not move in step: who talks to whom, and in what order."""

from collections.abc import Sequence
from typing import Any

from ddpkit.plots.marks import arrow
from ddpkit.plots.style import GREY, Picture, canvas, device_colour, ink_on


def cluster_roles(workers: int) -> Picture:
    """A client, a scheduler and its workers."""
    figure, panel = canvas(size=(7.0, 2.6))
    panel.set(xlim=(0, 10), ylim=(workers - 0.4, -0.6))
    panel.set_axis_off()
    middle = (workers - 1) / 2
    _box(panel, 1.0, middle, "client\n(this notebook)", GREY)
    _box(panel, 5.0, middle, "scheduler\n(hands out tasks)", GREY)
    for text, ends, shift in (("submit(task)", (2.1, 3.8), -0.15), ("result()", (3.8, 2.1), 0.15)):
        y = middle + shift
        arrow(panel, (ends[0], y), (ends[1], y), colour="black", heads="->", gap=2)
        panel.text(2.95, middle + 2.6 * shift, text, size=10, ha="center", va="center")
    for i in range(workers):
        _box(panel, 8.9, i, f"worker {i}", device_colour(i))
        y = middle + 0.1 * (i - middle)
        arrow(panel, (6.2, y), (8.2, i), colour="black", heads="<->", gap=2)
    alt = f"A client submits tasks to a scheduler, which hands them to {workers} workers."
    return Picture(figure, alt)


def pulls_and_pushes(events: Sequence[tuple[str, int]]) -> Picture:
    """Two workers and their server over time, from events such as ("pull", 0) and ("push", 1)."""
    figure, panel = canvas(size=(7.0, 3.0))
    panel.set(xlim=(-1.9, len(events)), ylim=(1.6, -1.6))
    panel.set_axis_off()
    rows = (("worker 0", device_colour(0)), ("server", GREY), ("worker 1", device_colour(1)))
    for y, (name, colour) in enumerate(rows, -1):
        panel.plot([-0.6, len(events) - 0.3], [y, y], color=GREY, zorder=0)
        _box(panel, -1.2, y, name, colour)
    pulled, stale = {}, list[int]()
    start: tuple[float, float]
    end: tuple[float, float]
    for x, (kind, worker) in enumerate(events):
        y, colour = 2 * worker - 1, device_colour(worker)
        if kind == "pull":
            pulled[worker] = (x, len(stale))
            start, end, note = (x, 0.2 * y), (x, y), f"has v{len(stale)}"
        else:
            since, version = pulled[worker]
            panel.plot([since, x], [y, y], color=colour, lw=7, solid_capstyle="butt")
            stale.append(len(stale) - version)
            start, end, note = (x, y), (x, 0.2 * y), f"staleness {stale[-1]}"
        arrow(panel, start, end, colour="black", heads="->", gap=2)
        panel.text(x + 0.07, 0.58 * y, kind, size=10, va="center")
        panel.text(x, 1.27 * y, note, size=9, ha="center", va="center")
        _box(panel, x, 0, f"v{len(stale)}", "white" if kind == "pull" else GREY)
    legend = "Time runs to the right. A bar is a gradient being computed. v: the weights' version."
    figure.supxlabel(legend, size=9)
    alt = f"Two workers pull weights and push gradients. The pushes have the staleness {stale}."
    return Picture(figure, alt)


def _box(panel: Any, x: float, y: float, text: str, colour: str) -> None:
    frame = {"boxstyle": "round,pad=0.35", "fc": colour, "ec": "#666666"}
    panel.text(x, y, text, size=10, ha="center", va="center", color=ink_on(colour), bbox=frame)
