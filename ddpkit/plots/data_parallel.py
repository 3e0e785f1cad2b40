"""Diagrams of the way from one point to a data-parallel step."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ddpkit.plots.marks import WIDTH, arrow, box, label, sheet
from ddpkit.plots.style import GREY, Picture, device_colour, series_colour

LANES = 4
MARGIN = 1.9  # inches on the left, for the notes
PITCH, TALL = 0.62, 0.38  # from one row to the next, and of a box
PARAMS_AT, BATCH_AT = -0.2, 0.33  # from the middle of a lane, as shares of its width


class _Row(NamedTuple):
    """A box across all the lanes, or in each lane a copy, its own value, or a copy and a shard."""

    note: str
    kind: Literal["across", "copy", "own", "inputs"]
    text: str | Sequence[str] = ""  # one for each lane, or one in which {i} stands for the lane


def forward_and_backward() -> Picture:
    """The two passes of `jax.grad` through a linear layer and its loss."""
    title = "Forward to the loss, backward to the gradient"
    figure, axes = sheet(2.0, title)
    forward = ["x, W, b", "ŷ = xW + b", "e = ŷ − y", "L = Σ e²"]
    backward = ["∂L/∂W = xᵀ 2e\n∂L/∂b = 2e", "∂L/∂ŷ = 2e", "∂L/∂e = 2e", "∂L/∂L = 1"]
    xs = [1.6 + 1.55 * i for i in range(4)]
    for y, name, texts, way in [(0.4, "forward", forward, 1), (1.55, "backward", backward, -1)]:
        label(axes, (0.5, y), f"{name}\npass")
        for x, text in zip(xs, texts, strict=True):
            box(axes, (x, y), (1.2, 0.5), text)
        for x in xs[::way][:-1]:
            arrow(axes, (x + 0.6 * way, y), (x + 0.95 * way, y))
    arrow(axes, (xs[3], 0.65), (xs[3], 1.3))
    for x, kept in [(xs[0], "x"), (xs[2], "e")]:
        arrow(axes, (x, 0.65), (x, 1.3), colour=series_colour(3))
        label(axes, (x + 0.08, 0.95), f"{kept} is kept", ha="left", color=series_colour(3))
    alt = "Each backward step mirrors a forward one, and x and e are kept from one for the other."
    return Picture(figure, f"{title}. {alt}")


def over_points() -> Picture:
    """What `vmap` computes for a batch of four points."""
    rows = [
        _Row("passed in", "across", "params, and xs and ys with a row for each point"),
        _Row("in_axes=None: all of it\nin_axes=0: one row", "inputs"),
        _Row("written for one point", "own", "loss of\npoint {i}"),
        _Row("returned", "across", "the losses, stacked: shape (4,)"),
    ]
    return _lanes("What vmap computes, for 4 points", rows, lane="point")


def over_devices() -> Picture:
    """What `pmap` computes for a batch of eight points on four devices."""
    rows = [
        _Row("on the host", "across", "params, and a batch of 8 points"),
        _Row("replicate the parameters,\nshard the batch", "inputs"),
        _Row("one program,\non every device", "own", "2 losses"),
        _Row("returned", "across", "one array of shape (4, 2), whose row i stays on device i"),
    ]
    return _lanes("What pmap computes, for 8 points on 4 devices", rows)


def data_parallel_step(*, optimizer_state: bool = False) -> Picture:
    """One step on four devices: which values differ, which are equal, and where they meet."""
    updated = "new params\nand state" if optimizer_state else "new params"
    rows = [
        _Row("a copy of the parameters,\na shard of the batch", "inputs"),
        _Row("grad:\ndifferent on each device", "own", "gradient {i}"),
        _Row("the only messages", "across", "all-reduce: lax.pmean"),
        _Row("the same on each device", "copy", "mean gradient"),
        _Row("the same update,\nso still copies", "copy", updated),
    ]
    return _lanes("The data-parallel step, on 4 devices", rows)


def summed_twice(gradients: Sequence[float]) -> Picture:
    """What becomes of the devices' own `gradients` under `shard_map`'s check and a `pmean`."""
    total, count = sum(gradients), len(gradients)
    rows = [
        _Row("each shard's gradient", "own", [f"{gradient:g}" for gradient in gradients]),
        _Row("hidden inside jax.grad", "across", "psum, which JAX inserts when the check is on"),
        _Row("what jax.grad returns", "copy", f"{total:g}"),
        _Row("our line", "across", "pmean, of numbers that are already equal"),
        _Row(f"it should be the mean, {total / count:g}", "copy", f"{total:g}"),
    ]
    return _lanes("A gradient that is reduced twice", rows, count=count)


def loss_shares(counts: Sequence[int]) -> Picture:
    """A mean over devices that hold `counts` real examples, as a sum of their shares."""
    total = sum(counts)
    rows = [
        _Row("real examples", "own", [str(count) for count in counts]),
        _Row("count them all first", "across", f"psum: {total}"),
        _Row("a device's share:\none divisor for all", "own", f"its sum / {total}"),
        _Row("add up the shares,\nor their gradients", "across", "psum"),
        _Row("as on one device", "copy", f"mean of {total}"),
    ]
    return _lanes("The loss as a sum of shares", rows, count=len(counts))


def _lanes(title: str, rows: list[_Row], lane: str = "device", count: int = LANES) -> Picture:
    figure, axes = sheet(PITCH * len(rows) + 0.15, title)
    span = WIDTH - MARGIN - 0.1
    wide = span / count - 0.12
    for i in range(count):
        label(axes, (MARGIN + span * (i + 0.5) / count, 0.12), f"{lane} {i}")
    for at, row in enumerate(rows):
        y = 0.45 + PITCH * at
        label(axes, (MARGIN - 0.05, y), row.note, ha="right")
        if row.kind == "across":
            box(axes, (MARGIN + span / 2, y), (span - 0.12, TALL), str(row.text))
        for i in range(count):
            x = MARGIN + span * (i + 0.5) / count
            text = row.text.format(i=i) if isinstance(row.text, str) else row.text[i]
            colour = device_colour(i) if lane == "device" else series_colour(1)
            if at:
                two = "inputs" in (row.kind, rows[at - 1].kind)
                for source in (x + wide * PARAMS_AT, x + wide * BATCH_AT) if two else (x,):
                    arrow(axes, (source, y - PITCH + TALL / 2), (source, y - TALL / 2))
            if row.kind == "inputs":
                _inputs(axes, x, y, wide, (i, count), colour)
            elif row.kind != "across":
                box(axes, (x, y), (wide, TALL), text, GREY if row.kind == "copy" else colour)
    steps = "; ".join(row.note.replace("\n", " ") for row in rows)
    return Picture(figure, f"{title}. A column for each {lane}, read downwards: {steps}.")


def _inputs(axes: Any, x: float, y: float, wide: float, part: tuple[int, int], colour: str) -> None:
    """The parameters, beside the outline of the batch with this lane's part of it."""
    index, count = part
    box(axes, (x + wide * PARAMS_AT, y), (wide * 0.6, TALL), "params", GREY)
    box(axes, (x + wide * BATCH_AT, y), (wide * 0.34, TALL))
    middle = y + TALL * ((index + 0.5) / count - 0.5)
    box(axes, (x + wide * BATCH_AT, middle), (wide * 0.34, TALL / count), colour=colour)
