"""Diagrams of two ways to spare a slow network: sum inside each machine first, and send early."""

from itertools import product
from typing import Any

from matplotlib.patches import Patch, Rectangle

from ddpkit.plots.marks import arrow
from ddpkit.plots.style import GREY, Picture, canvas, device_colour, series_colour

_COPY: dict[str, Any] = {"facecolor": GREY, "edgecolor": "#999999", "hatch": "///"}


def two_level_all_reduce() -> Picture:
    """A hierarchical all-reduce on two machines of three devices: what each holds, in turn."""
    steps = [
        "Each device has\nits own gradient",
        "1. Reduce-scatter\ninside each machine",
        "2. All-reduce each\nshard between them",
        "3. All-gather\ninside each machine",
    ]
    figure, axes = canvas(size=(7.0, 3.9))
    lefts = [0, 1.2, 2.4, 4.6, 5.8, 7.0]
    for left, name in [(lefts[0], "machine 0"), (lefts[3], "machine 1")]:
        axes.add_patch(Rectangle((left - 0.15, -0.65), 3.7, 4.1, fill=False, edgecolor="grey"))
        axes.text(left + 1.7, -0.75, name, ha="center", fontsize=10)
    for (row, step), (device, left) in product(enumerate(steps), enumerate(lefts)):
        look = {"facecolor": device_colour(device)} if row < 2 else _COPY
        start, width = (left + device % 3 / 3, 1 / 3) if row in (1, 2) else (left, 1)
        axes.add_patch(Rectangle((start, row - 0.17), width, 0.34, **look))
        axes.add_patch(Rectangle((left, row - 0.17), 1, 0.34, fill=False))
        if row == 0:
            axes.text(left + 0.5, -0.3, f"device {device}", ha="center", fontsize=9)
        if device == 0:
            axes.text(-2.75, row, step, va="center", fontsize=9)
    for shard in range(3):
        a, b = (lefts[device] + (shard + 0.5) / 3 for device in (shard, shard + 3))
        top = 1.72 - 0.14 * shard
        axes.plot([a, a, b, b], [1.83, top, top, 1.83], color=series_colour(3), lw=1.5)
    axes.set(xlim=(-2.8, 8.2), ylim=(3.5, -1.0))
    axes.set_axis_off()
    key = [
        Patch(label="a device's own", facecolor=device_colour(0)),
        Patch(label="a copy of the finished sum", **_COPY),
        Patch(label="crosses the slow link", facecolor=series_colour(3)),
    ]
    figure.legend(handles=key, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return Picture(
        figure,
        "Two machines of three devices. A reduce-scatter inside each machine leaves each device a "
        "third of its machine's sum. Only those thirds cross the slow link, to be added to their "
        "counterparts. An all-gather inside each machine gives every device the whole sum.",
    )


def gradient_buckets(layers: int, per_bucket: int) -> Picture:
    """Which layers' gradients each bucket's all-reduce has to wait for."""
    figure, axes = canvas(size=(7.0, 2.4))

    def box(left: float, width: float, y: float, label: str, **look: Any) -> None:
        axes.add_patch(Rectangle((left + 0.12, y - 0.25), width - 0.24, 0.5, **look))
        axes.text(left + width / 2, y, label, ha="center", va="center", fontsize=9)

    for i in range(layers):
        box(i, 1, 2, f"layer {layers - 1 - i}", facecolor=series_colour(1))
        arrow(axes, (i + 0.5, 1.75), (i + 0.5, 1.25), colour="black")
        if i:
            arrow(axes, (i - 0.12, 2), (i + 0.12, 2), colour="black")
    for number, left in enumerate(range(0, layers, per_bucket)):
        width = min(per_bucket, layers - left)
        box(left, width, 1, f"bucket {number}", fill=False)
        arrow(axes, (left + width / 2, 0.75), (left + width / 2, 0.25), colour="black")
        box(left, width, 0, "all-reduce", facecolor=(series_colour(2), 0.5))
    for y, name in [(2, "backward pass"), (1, "gradients"), (0, "network")]:
        axes.text(-1.15, y, name, va="center", fontsize=10)
    axes.set(xlim=(-1.2, layers), ylim=(-0.35, 2.35))
    axes.set_axis_off()
    return Picture(
        figure,
        f"The backward pass runs from layer {layers - 1} to layer 0. The gradients of each "
        f"{per_bucket} layers fill a bucket, which goes to an all-reduce. No arrow leads from an "
        "all-reduce back to the backward pass.",
    )
