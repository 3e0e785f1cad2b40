"""ZeRO in pictures: what each stage shards, how a model is cut, and a step layer by layer."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.patches import Patch, Rectangle

from ddpkit.costs.messages import Loop
from ddpkit.plots.interactive import Explorer, explorer
from ddpkit.plots.marks import arrow
from ddpkit.plots.shards import COPY, OUTLINE
from ddpkit.plots.style import Picture, canvas, device_colour, ink_on

DRAWN = 4  # devices in a diagram


def zero_stages() -> Picture:
    """What four devices hold of the weights, the gradient and the optimizer's state."""
    figure, axes = _sheet(7.0, 3.7)
    parts = ["weights", "gradient", "optimizer"]
    for stage, name in enumerate(["data\nparallel", "stage 1", "stage 2", "stage 3"]):
        top = 0.35 + 0.75 * stage
        _label(axes, 0.4, top + 0.27, name, weight="bold")
        for row, part in enumerate(parts):
            y = top + 0.19 * row
            _label(axes, 1.55, y + 0.08, part, ha="right")
            for device in range(DRAWN):
                box = (1.65 + 1.33 * device, y, 1.2, 0.16)
                _vector(axes, box, device if row >= len(parts) - stage else None)
    for device in range(DRAWN):
        _label(axes, 2.25 + 1.33 * device, 0.18, f"device {device}")
    _key(axes)
    alt = (
        "Four devices under data parallelism hold copies of the weights, the gradient and the "
        "optimizer's state. Stage 1 shards the optimizer's state, stage 2 the gradient too, and "
        "stage 3 all three."
    )
    return Picture(figure, alt)


def flat_shards() -> Picture:
    """Three arrays flattened, padded and cut in four; and a stack of such vectors."""
    figure, axes = _sheet(7.0, 3.9)
    side, left = 0.3, 2.3

    def cell(column: float, y: float, number: int, colour: str = "white") -> None:
        x = left + side * column
        axes.add_patch(Rectangle((x, y), side, side, fc=colour, ec="black", lw=0.6))
        _label(axes, x + side / 2, y + side / 2, str(number), color=ink_on(colour))

    for i in range(6):
        cell(i % 3, 0.25 + side * (i // 3), i + 1)
    for i in range(6, 11):
        cell(i - 1 if i < 10 else 11, 0.4, i + 1)
    for column, name in [(1.5, "a matrix"), (7, "a vector"), (11.5, "a scalar")]:
        _label(axes, left + side * column, 0.12, name)
    for i, number in enumerate([*range(1, 12), 0]):
        cell(i, 1.1, number)
        cell(i, 1.7, number, device_colour(i // 3))
    _label(axes, left + 12 * side + 0.08, 1.25, "← padding", ha="left")
    for row, name in enumerate(["layer 0", "layer 1", "layer 2", "layer 3"]):
        _label(axes, left + 12 * side + 0.08, 2.75 + side * row, name, ha="left")
        for device in range(DRAWN):
            corner = (left + 3 * side * device, 2.6 + side * row)
            axes.add_patch(Rectangle(corner, 3 * side, side, fc=device_colour(device), ec="white"))
    for device in range(DRAWN):
        _label(axes, left + side * (3 * device + 1.5), 2.3, f"device {device}")
    steps = {0.55: "one unit", 1.25: "flatten and pad", 1.85: "cut", 3.2: "stack the layers"}
    for y, name in steps.items():
        _label(axes, left - 0.3, y, name, ha="right", weight="bold")
    alt = (
        "A matrix, a vector and a scalar make 11 numbers. They are laid end to end, padded with "
        "one zero, and cut into four runs of three. In a stack of such vectors, one for each "
        "layer, each device holds a column: a piece of every layer."
    )
    return Picture(figure, alt)


def sharded_update() -> Picture:
    """Stage 1: a reduce-scatter, an update of each shard, and an all-gather."""
    figure, axes = _sheet(7.0, 3.3)
    rows = ["gradient of its\nown examples", "summed gradient", "new weights", "new weights"]
    moves = ["reduce-scatter", "update", "all-gather"]
    for row, name in enumerate(rows):
        y = 0.35 + 0.85 * row
        _label(axes, 1.5, y + 0.1, name, ha="right")
        for device in range(DRAWN):
            x = 1.65 + 1.33 * device
            if row == 0:  # whole, but different on each device: neither a copy nor a shard
                axes.add_patch(Rectangle((x, y), 1.2, 0.2, fc=device_colour(device), alpha=0.35))
                _label(axes, x + 0.6, y + 0.1, "whole")
                _label(axes, x + 0.6, 0.18, f"device {device}")
            else:
                _vector(axes, (x, y, 1.2, 0.2), device if row < 3 else None)
            for other in range(DRAWN) if row in (0, 2) else [device] * (row == 1):
                part = 0.15 + 0.3 * (other if row == 0 else device)
                ends = (x + part, y + 0.22), (1.65 + 1.33 * other + part, y + 0.83)
                colour = device_colour(other if row == 0 else device)
                arrow(axes, *ends, colour=colour)
        if row < len(moves):
            _label(axes, 1.5, y + 0.55, moves[row], ha="right", weight="bold")
    alt = (
        "Four devices each start with a whole gradient. A reduce-scatter leaves each with a "
        "quarter of the sum. Each updates its quarter of the weights, and an all-gather gives "
        "every device all the new weights."
    )
    return Picture(figure, alt)


class _Moment(NamedTuple):
    caption: str
    weights: frozenset[str]  # the units whose weights are whole
    gradients: frozenset[str]  # the units whose gradient is whole
    scattered: frozenset[str]  # the units of whose gradient the device has its shard


def gather_and_release(schedule: Loop, devices: int) -> Explorer:
    """A ZeRO-3 step on device 1, collective by collective, from its traffic report's `schedule`.

    The step loops over the layers twice, forward and backward. Other collectives serve the ends.
    """
    depth = max(part.trips for part in schedule.body if isinstance(part, Loop))
    layers = [f"layer {i}" for i in range(depth)]
    units, moments = ["ends", *layers], list(_moments(schedule, layers))
    whole = [len(moment.weights) + len(moment.gradients) for moment in moments]

    def draw(at: int) -> Picture:
        figure, axes = _sheet(7.0, 2.35 + 0.3 * len(units))
        now, floor = moments[at], 1.6 + 0.3 * len(units)
        _label(axes, 2.45, 0.15, "weights on device 1", weight="bold")
        _label(axes, 5.45, 0.15, "gradient on device 1", weight="bold")
        for row, unit in enumerate(units):
            weights, gradient = ((x, 0.35 + 0.3 * row, 2.7, 0.24) for x in (1.1, 4.1))
            _label(axes, 1.0, 0.47 + 0.3 * row, unit, ha="right")
            if unit in now.weights:
                _vector(axes, weights, None)
            _vector(axes, weights, 1, devices, outline=unit not in now.weights)
            axes.add_patch(Rectangle(gradient[:2], *gradient[2:], **OUTLINE))
            if unit in now.gradients:
                axes.add_patch(
                    Rectangle(gradient[:2], *gradient[2:], fc=device_colour(1), alpha=0.35)
                )
                _label(axes, 5.45, 0.47 + 0.3 * row, "whole, of its own examples")
            elif unit in now.scattered:
                _vector(axes, gradient, 1, devices)
        width, unit_height = 5.7 / len(moments), 0.9 / max(whole)
        for i, count in enumerate(whole):
            colour, height = "black" if i == at else "#BBBBBB", max(unit_height * count, 0.02)
            axes.add_patch(Rectangle((1.1 + width * i, floor), 0.85 * width, -height, fc=colour))
        _label(
            axes, 1.1 + width * (at + 0.42), floor - unit_height * whole[at] - 0.1, str(whole[at])
        )
        _label(axes, 1.0, floor - 0.4, "whole\nvectors\nheld", ha="right")
        _label(axes, 3.95, floor + 0.15, "the step, moment by moment →")
        _key(axes, 1)
        return Picture(figure, now.caption)

    alt = (
        "A ZeRO-3 step on one device. Each layer is gathered and released going forward, and "
        "gathered again going backward, where its gradient is reduce-scattered."
    )
    return explorer(draw, {"moment": range(len(moments))}, alt=alt, start={"moment": 2})


def _collectives(schedule: Loop, layers: Sequence[str]) -> Iterator[tuple[str, str, bool]]:
    """(kind, unit, whether it is in the backward loop), in the order in which they run."""
    backward = False
    for part in schedule.body:
        if isinstance(part, Loop):
            for layer in reversed(layers) if backward else layers:
                yield from ((op.kind, layer, backward) for op in part.counted())
            backward = True
        else:
            yield part.kind, "ends", backward


def _moments(schedule: Loop, layers: Sequence[str]) -> Iterator[_Moment]:
    weights: set[str] = set()
    gradients: set[str] = set()
    scattered: set[str] = set()

    def moment(caption: str) -> _Moment:
        return _Moment(caption, frozenset(weights), frozenset(gradients), frozenset(scattered))

    yield moment("Between steps, the device holds its shard of every unit, and nothing whole.")
    for kind, unit, backward in _collectives(schedule, layers):
        if kind == "all-gather":
            weights.add(unit)
            if unit == "ends":
                yield moment("All-gather the ends, and embed the tokens. The head needs them too.")
            elif backward:
                gradients |= {unit, "ends"}  # the head has run, and begun the ends' gradient
                yield moment(f"Backward: all-gather {unit} again, rerun it, and find its gradient.")
            else:
                yield moment(f"Forward: all-gather {unit}, and run it.")
                weights.remove(unit)
                yield moment(f"Release {unit}. Only its input and the shard are kept.")
        elif kind == "reduce-scatter":
            weights.discard(unit)
            gradients.discard(unit)
            scattered.add(unit)
            name = "the ends" if unit == "ends" else unit
            yield moment(f"Reduce-scatter the gradient of {name}, and release the weights.")
    scattered.clear()
    yield moment("Update each shard with its gradient. Nothing is sent.")


def _sheet(width: float, height: float) -> tuple[Any, Any]:
    """A blank figure whose coordinates are inches from the top left corner."""
    figure, axes = canvas(size=(width, height))
    figure.set_layout_engine("none")
    axes.set(position=(0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return figure, axes


def _label(axes: Any, x: float, y: float, text: str, **style: Any) -> None:
    axes.text(x, y, text, **{"ha": "center", "va": "center", "size": 10, **style})


def _vector(
    axes: Any,
    box: tuple[float, float, float, float],
    device: int | None,
    devices: int = DRAWN,
    outline: bool = True,
) -> None:
    """A device's shard within the outline of the whole, or a copy if there is no device."""
    x, y, width, height = box
    if outline:
        axes.add_patch(Rectangle((x, y), width, height, **(COPY if device is None else OUTLINE)))
    if device is not None:
        corner, colour = (x + width * device / devices, y), device_colour(device)
        axes.add_patch(Rectangle(corner, width / devices, height, fc=colour, ec="black", lw=0.4))


def _key(axes: Any, device: int = 0) -> None:
    key = [
        Patch(label="copy", **COPY),
        Patch(label="shard", fc=device_colour(device)),
        Patch(label="not held", **OUTLINE),
    ]
    axes.legend(handles=key, loc="lower center", ncols=3, frameon=False, fontsize=10)
