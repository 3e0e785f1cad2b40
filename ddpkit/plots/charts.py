"""Line and bar charts for any numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from ddpkit.plots.style import LINE_STYLES, Picture, canvas, device_colour, series_colour


def curves(
    series: Mapping[str, Any],
    *,
    title: str,
    x: Any = None,
    xlabel: str = "step",
    ylabel: str = "loss",
    logx: bool = False,
    logy: bool = False,
    per_device: bool = False,
) -> Picture:
    """One line for each series: values over `x` (by default 1, 2, ...), or a mapping of x to y.

    With `per_device`, series `i` takes the colour of device `i`.
    """
    figure, axes = canvas()
    integer_x = True
    for i, (label, values) in enumerate(series.items()):
        if isinstance(values, Mapping):
            xs, values = list(values), list(values.values())
        else:
            xs = list(range(1, len(values) + 1) if x is None else x)
        integer_x &= np.issubdtype(np.asarray(xs).dtype, np.integer)
        axes.plot(
            xs,
            np.asarray(values),
            label=label,
            color=(device_colour if per_device else series_colour)(i),
            linestyle="-" if per_device else LINE_STYLES[i % len(LINE_STYLES)],
            marker="osD^vP"[i % 6] if len(values) <= 12 else None,
            markersize=4,
        )
    axes.set(title=title, xlabel=xlabel, ylabel=ylabel, yscale="log" if logy else "linear")
    if logx:
        axes.set_xscale("log")
    elif integer_x:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    if len(series) > 1:
        axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return Picture(figure, f"{title}. Lines of {ylabel} against {xlabel}: {', '.join(series)}.")


def bars(
    series: Mapping[str, Sequence[float]],
    labels: Sequence[str],
    *,
    title: str,
    xlabel: str,
    stacked: bool = False,
) -> Picture:
    """A row for each label, with a horizontal bar for each series, side by side or stacked."""
    bars_per_row = 1 if stacked else len(series)
    figure, axes = canvas(size=(7.0, 1.4 + len(labels) * (0.14 + 0.22 * bars_per_row)))
    rows, left, height = np.arange(len(labels)), np.zeros(len(labels)), 0.8 / bars_per_row
    for i, (name, values) in enumerate(series.items()):
        offset = 0 if stacked else (i - (bars_per_row - 1) / 2) * height
        drawn = axes.barh(
            rows + offset, values, height, left, label=name, color=series_colour(i), ec="white"
        )
        ends = left + np.asarray(values, float)
        if not stacked or i == len(series) - 1:
            texts = [f"{end:,.0f}" if abs(end) >= 100 else f"{end:.3g}" for end in ends]
            axes.bar_label(drawn, texts, padding=3, fontsize=9)
        if stacked:
            left = ends
    axes.set_yticks(rows, labels)
    axes.invert_yaxis()
    axes.set(title=title, xlabel=xlabel)
    axes.set_xlim(right=axes.get_xlim()[1] * 1.1)
    if len(series) > 1:
        axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return Picture(figure, f"{title}. Bars of {xlabel} for {', '.join(labels)}.")
