"""The ring all-reduce: its two halves, and one step of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.patches import Patch, Rectangle

from ddpkit.plots.marks import arrow
from ddpkit.plots.style import GREY, Picture, canvas, device_colour, ink_on

_COPY: dict[str, Any] = {"fc": "#F0F0F0", "ec": "#C4C4C4", "hatch": "///"}


def ring_halves(numbers: Any) -> Picture:
    """What a reduce-scatter and then an all-gather make of `numbers[device, chunk]`."""
    numbers = np.asarray(numbers)
    n, sums = len(numbers), numbers.sum(axis=0)
    figure, panels = canvas(1, 3, (7.4, 2.9), sharey=True)
    titles = ("each device's array", "after the reduce-scatter", "after the all-gather")
    for stage, (axes, title) in enumerate(zip(panels, titles, strict=True)):
        _grid(axes, n, title)
        for device, chunk in np.ndindex(n, n):
            text = f"{sums[chunk] if stage else numbers[device, chunk]:g}"
            look: dict[str, Any] = {"fc": device_colour(device)}
            if stage and device != chunk:
                look, text = (_COPY, text) if stage == 2 else ({"fc": "white", "ec": GREY}, "")
            axes.add_patch(Rectangle((chunk - 0.48, device - 0.38), 0.96, 0.76, **look))
            axes.text(chunk, device, text, ha="center", va="center", color=ink_on(look["fc"]))
    key = [Patch(label="a copy of another device's sum", **_COPY)]
    figure.legend(handles=key, loc="outside lower right", frameon=False)
    return Picture(
        figure,
        "Three grids of devices by chunks. Each device starts with an array of its own. After the "
        "reduce-scatter, device i has the sum of chunk i. After the all-gather, all have all sums.",
    )


def ring_step(
    values: Sequence[Any], sources: Sequence[Any], step: int, chunk: int | None = None
) -> Picture:
    """The ring after `step` steps, with that step's messages; or only those of one `chunk`.

    `values[step][device, chunk]` is the number that a chunk holds, and
    `sources[step][device, chunk, source]` is nonzero once it includes that of device `source`.
    """
    now, held = np.asarray(values[step]), np.asarray(sources[step]) != 0
    n, adding = len(now), step < len(now)
    changed = np.argwhere((held != (np.asarray(sources[max(step - 1, 0)]) != 0)).any(axis=-1))
    messages = [((d - 1) % n, d, c) for d, c in changed if chunk in (None, c)]
    half = f"reduce-scatter, step {step}" if adding else f"all-gather, step {step - n + 1}"
    figure, (ring, grid) = canvas(1, 2, (7.6, 3.9), width_ratios=(1, 1.8))
    _circle(ring, n, messages)
    _grid(grid, n, f"after {half} of {n - 1}" if step else "at the start")

    for device, column in np.ndindex(n, n):
        alpha = 1 if chunk in (None, column) else 0.2
        left, top = column - 0.46, device - 0.3
        for source in np.flatnonzero(held[device, column]):
            stripe = Rectangle((left + 0.92 * source / n, device + 0.1), 0.92 / n, 0.2, alpha=alpha)
            grid.add_patch(stripe).set_facecolor(device_colour(int(source)))
        edge, width = ("black", 2) if held[device, column].all() else ("#999999", 0.8)
        grid.add_patch(Rectangle((left, top), 0.92, 0.6, fc="none", ec=edge, lw=width, alpha=alpha))
        text = f"{now[device, column]:g}"
        if arrived := [sender for sender, *to in messages if to == [device, column]]:
            before = np.asarray(values[step - 1])[:, column]
            text = f"{before[device]:g} + {before[arrived[0]]:g} = {text}" if adding else text
        style: dict[str, Any] = {"alpha": alpha, "weight": "bold" if arrived else None}
        grid.text(column, device - 0.09, text, ha="center", va="center", size=9, **style)
    for sender, receiver, column in messages:
        colour = device_colour(sender)
        arrow(grid, (column, receiver - 0.7), (column, receiver - 0.3), colour=colour, lw=2.2)
        if sender > receiver:  # it leaves at the bottom, and comes back in at the top
            arrow(grid, (column, sender + 0.3), (column, sender + 0.7), colour=colour, lw=2.2)
    grid.set_ylim(n - 0.25, -0.75)
    return Picture(figure, _caption(messages, adding, int(held.all(axis=-1).sum()), n))


def _caption(messages: list[tuple[int, int, int]], adding: bool, complete: int, n: int) -> str:
    if not messages:
        return "Nothing has been sent: each chunk holds its own device's number alone."
    who = "Each device sends one chunk to the next device"
    if len(messages) == 1:
        sender, receiver, chunk = messages[0]
        who = f"Device {sender} sends chunk {chunk} to device {receiver}"
    does = "adds it to its own" if adding else "keeps it in place of its own"
    return f"{who}, which {does}. Complete sums: {complete} of {n * n}."


def _grid(axes: Any, n: int, title: str) -> None:
    axes.set(xlim=(-0.55, n - 0.45), ylim=(n - 0.5, -0.5), xlabel="chunk", xticks=range(n))
    axes.set_yticks(range(n), [f"device {i}" for i in range(n)])
    axes.set_title(title, size=11)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _circle(axes: Any, n: int, messages: list[tuple[int, int, int]]) -> None:
    def at(place: float, radius: float = 1) -> tuple[float, float]:
        return radius * np.sin(2 * np.pi * place / n), radius * np.cos(2 * np.pi * place / n)

    axes.plot(*np.transpose([at(place) for place in np.linspace(0, n, 90)]), color=GREY, zorder=0)
    for device in range(n):
        colour = device_colour(device)
        axes.scatter(*at(device), 900, colour)
        axes.text(*at(device), device, ha="center", va="center", size=12, color=ink_on(colour))
    for sender, _, chunk in messages:
        start, end = at(sender + n / 22), at(sender + 1 - n / 22)
        arc = f"arc3,rad={-np.tan(np.pi * (1 / n - 1 / 11) / 2)}"
        arrow(axes, start, end, colour=device_colour(sender), lw=2.2, connectionstyle=arc)
        axes.text(*at(sender + 0.5, 0.6), f"chunk {chunk}", ha="center", va="center", size=9)
    axes.set(xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), aspect="equal")
    axes.set_title("messages in this step", size=11)
    axes.set_axis_off()
