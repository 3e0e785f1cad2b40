"""Where a training step's memory goes, and the three trades that shrink it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.patches import Rectangle

from ddpkit.plots.marks import arrow
from ddpkit.plots.style import Picture, canvas, ink_on, series_colour

_INPUT, _INSIDE = series_colour(0), series_colour(1)
_WIDE, _NARROW = series_colour(0), series_colour(5)


def kept_for_backward(*, recompute: bool = False) -> Picture:
    """What three layers hand from the forward pass to the backward pass."""
    figure, axes = _sheet((7.4, 2.9), (-0.75, 9.5), (-0.55, 3.55))
    for i, x in enumerate((1, 3.8, 6.6), 1):
        _box(axes, x, 3, f"layer {i}: forward", "white", (2.3, 0.9))
        back = f"layer {i}: forward\nagain, then backward" if recompute else f"layer {i}: backward"
        _box(axes, x, 0, back, "white", (2.3, 0.9))
        kept = {0: ("input", _INPUT)}
        if not recompute:
            kept = {-1: ("input", _INPUT), 1: ("slope", _INSIDE)}
        for side, (name, colour) in kept.items():
            at = x + 0.55 * side
            _box(axes, at, 1.5, name, colour, (0.95, 0.6))
            arrow(axes, (at, 2.55), (at, 1.8), colour=colour, lw=1.4)
            arrow(axes, (at, 1.2), (at, 0.45), colour=colour, lw=1.4)
        arrow(axes, (x + 1.15, 3), (x + 1.65, 3), colour="black", lw=1.4)
        arrow(axes, (x + 1.65, 0), (x + 1.15, 0), colour="black", lw=1.4)
    _box(axes, 8.8, 1.5, "loss", "white", (1.1, 3.9))
    for y, name in ((3, "h"), (1.5, "kept"), (0, "g")):
        axes.text(-0.3, y, name, ha="right", va="center", style="italic")
    what = "only its input, and runs again in" if recompute else "its input and its slope for"
    return Picture(
        figure,
        f"Three layers run forward, then backward in reverse order. Each keeps {what} "
        "its backward pass.",
    )


def activations_over_time(layers: int, pieces: int) -> Picture:
    """Arrays held during one gradient, if a layer keeps two and backward takes twice forward."""
    up, down = range(1, layers + 1), range(layers, 0, -1)
    plain = [(1, i, i) for i in up] + [(2, i, i) for i in down]  # (time, inputs, slopes)
    plans = {
        "plain": np.array(plain),
        f"accumulation, {pieces} pieces": np.tile(plain, (pieces, 1)) / pieces,
        "recomputation": np.array([(1, i, 0) for i in up] + [(3, i, 1) for i in down]),
    }
    figure, panels = canvas(1, 3, (7.6, 2.8), sharex=True, sharey=True)
    for axes, (name, plan) in zip(panels, plans.items(), strict=True):
        time, inputs, slopes = plan.T
        edges = np.cumsum([0, *time])
        axes.stairs(inputs + slopes, edges, fill=True, color=_INSIDE, label="slopes")
        axes.stairs(inputs, edges, fill=True, color=_INPUT, label="layers' inputs")
        axes.set_title(f"{name}\npeak: {max(inputs + slopes):g}", size=10)
        axes.set(xlabel="time, in forward passes")
        axes.set_xticks(layers * np.arange(5), range(5))
    panels[0].set_ylabel("whole-batch arrays held")
    axes.legend(frameon=False, loc="upper right", fontsize=9, borderaxespad=0)
    return Picture(
        figure,
        f"Activations of {layers} layers over time. Plain: one tall peak. Accumulation: {pieces} "
        "small peaks in the same time. Recomputation: about half the height, a third longer.",
    )


def mixed_precision_step() -> Picture:
    """Which arrays of a mixed-precision step have 32 bits, and which 16."""
    figure, axes = _sheet((7.4, 2.6), (-1.25, 8.3), (-0.55, 2.55))
    _box(axes, 0, 2, "master weights\nfloat32: 4 bytes", _WIDE, (2.4, 1))
    _box(axes, 0, 0, "Adam's two averages\nfloat32: 8 bytes", _WIDE, (2.4, 1))
    _box(axes, 3.8, 2, "weights\n16 bits: 2 bytes", _NARROW, (2, 1))
    _box(axes, 3.8, 0, "gradients\n16 bits: 2 bytes", _NARROW, (2, 1))
    _box(axes, 7.2, 1, "activations\nmostly 16 bits", _NARROW, (2, 3))
    moves = {
        "round": ((1.2, 2), (2.8, 2)),
        "forward": ((4.8, 2), (6.2, 2)),
        "backward": ((6.2, 0), (4.8, 0)),
        "widen": ((2.8, 0), (1.2, 0)),
    }
    for name, (start, end) in moves.items():
        arrow(axes, start, end, colour="black", lw=1.4)
        axes.text((start[0] + end[0]) / 2, start[1] + 0.12, name, ha="center")
    arrow(axes, (0, 0.5), (0, 1.5), colour="black", lw=1.4)
    axes.text(0.12, 1, "update", va="center")
    return Picture(
        figure,
        "A loop: float32 master weights are rounded to 16 bits for the forward and backward "
        "passes, and the gradients are widened again for Adam to update the master weights.",
    )


def memory_budget(
    budgets: Mapping[str, Mapping[str, float]], capacities: Mapping[str, float], *, title: str
) -> Picture:
    """A bar of bytes for each way of training, part by part, against what devices can hold."""
    figure, axes = canvas(size=(7.6, 1.7 + 0.45 * len(budgets)))
    end = 1.15 * max(capacities.values()) / 1e9
    parts = np.array([list(budget.values()) for budget in budgets.values()]) / 1e9
    totals, lefts = parts.sum(axis=1), parts.cumsum(axis=1) - parts
    names = list(next(iter(budgets.values())))
    for i, name in enumerate(names):
        axes.barh(list(budgets), parts[:, i], 0.62, lefts[:, i], label=name, fc=series_colour(i))
    for row, total in enumerate(totals):
        # The last part is named in words, since a long bar leaves it beyond the edge.
        size, last = f"{'→ ' * int(total > end)}{total:,.1f} GB", parts[row, -1] / total
        axes.text(1.02 * end, row, f"{size}\n{last:.0%} {names[-1]}", va="center", size=9)
    for device, room in capacities.items():
        axes.axvline(room / 1e9, color="black", lw=1, ls="--")
        axes.text(room / 1e9, -0.6, device, ha="center", va="bottom", size=9)
    axes.set(xlim=(0, end), ylim=(len(budgets) - 0.45, -0.55), xlabel="GB on one device")
    figure.suptitle(title, size=11)
    figure.legend(loc="lower center", ncols=parts.shape[1], frameon=False, fontsize=9)
    figure.set_layout_engine(None)  # fixed margins keep the axes still as the totals change
    inches = figure.get_figheight()
    axes.set_position((0.18, 0.85 / inches, 0.64, 1 - 1.5 / inches))
    least, name = min(zip(totals, budgets, strict=True))
    fits = [device for device, size in capacities.items() if 1e9 * least < size]
    verdict = f"Room for it: {', '.join(fits)}" if fits else "None of these has room for it"
    return Picture(figure, f"{title}. The least is {least:,.1f} GB ({name}). {verdict}.")


def _sheet(size: tuple[float, float], xlim: Any, ylim: Any) -> tuple[Any, Any]:
    figure, axes = canvas(size=size)
    axes.set(xlim=xlim, ylim=ylim)
    axes.set_axis_off()
    return figure, axes


def _box(axes: Any, x: float, y: float, text: str, colour: str, size: tuple[float, float]) -> None:
    axes.add_patch(Rectangle((x - size[0] / 2, y - size[1] / 2), *size, fc=colour, ec="#444444"))
    axes.text(x, y, text, ha="center", va="center", color=ink_on(colour))
