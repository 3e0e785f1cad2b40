"""Diagrams of a mesh with several axes: who talks to whom, and who holds what."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from matplotlib.patches import FancyBboxPatch, Rectangle

from ddpkit.plots.marks import arrow
from ddpkit.plots.style import GREY, Picture, canvas, device_colour, ink_on

Sizes: TypeAlias = Mapping[str, int]  # a mesh's axes, in order
Spec: TypeAlias = Sequence[str | None]  # the mesh axis that cuts the rows, and the columns
COPY: dict[str, Any] = {"facecolor": GREY, "edgecolor": "#888888", "hatch": "////"}


class _Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    @property
    def centre(self) -> tuple[float, float]:
        return self.left + self.width / 2, self.top + self.height / 2

    def part(self, spec: Spec, sizes: Sizes, device: int) -> "_Box":
        """Where a device's part lies, if this box is the whole matrix."""
        place = dict(zip(sizes, np.unravel_index(device, tuple(sizes.values())), strict=True))
        (row, rows), (column, columns) = [(place[a], sizes[a]) if a else (0, 1) for a in spec]
        width, height = self.width / columns, self.height / rows
        return _Box(self.left + column * width, self.top + row * height, width, height)


def mesh_groups(sizes: Sizes) -> Picture:
    """A mesh of two axes, drawn once for each axis with the groups that talk along it."""
    (down, rows), (across, columns) = sizes.items()
    figure, axes = _sheet(2 * columns + 6, rows + 1.5)
    grid = np.arange(rows * columns).reshape(rows, columns)
    said = []
    for left, name, groups in [(2, across, grid), (columns + 5, down, grid.T)]:
        _text(axes, left + columns / 2, 0.25, f'psum(x, "{name}")', family="monospace", size=11)
        for group in groups:
            row, column = divmod(group[0], columns)
            width, height = (columns, 1) if name == across else (1, rows)
            _ring(axes, _Box(left + column + 0.1, row + 1.3, width - 0.2, height - 0.2))
        for (row, column), device in np.ndenumerate(grid):
            _device(axes, _Box(left + column + 0.22, row + 1.42, 0.56, 0.56), int(device))
        for row in range(rows):
            _text(axes, left - 0.1, row + 1.7, f"{down} {row}", ha="right")
        for column in range(columns):
            _text(axes, left + column + 0.5, 0.95, f"{across} {column}")
        said.append(f"along {name} the groups are {groups.tolist()}")
    return Picture(figure, f"Diagram of a {rows} by {columns} mesh: {'; '.join(said)}.")


def mesh_parts(sizes: Sizes, specs: Mapping[str, Spec]) -> Picture:
    """For each matrix, a mesh of two axes in which every device shows the part that it holds."""
    (down, rows), (across, columns) = sizes.items()
    panel = columns + 0.45
    figure, axes = _sheet(len(specs) * panel + 0.5, 0.72 * rows + 1.9)
    for row in range(rows):
        _text(axes, 0.75, 1.58 + 0.72 * row, f"{down} {row}", ha="right")
    for i, (name, spec) in enumerate(specs.items()):
        left = 0.85 + i * panel
        _text(axes, left + columns / 2, 0.2, name, size=11, weight="bold")
        _text(axes, left + columns / 2, 0.58, _written(spec), family="monospace")
        for column in range(columns):
            _text(axes, left + column + 0.5, 1.05, f"{across} {column}")
        for device in range(rows * columns):
            row, column = divmod(device, columns)
            whole = _Box(left + column + 0.08, 1.3 + 0.72 * row, 0.84, 0.56)
            is_copy = (row and down not in spec) or (column and across not in spec)
            style = COPY if is_copy else {"facecolor": device_colour(device)}
            _fill(axes, whole.part(spec, sizes, device), **style)
            _fill(axes, whole, fill=False)
    key = "Outline: the whole array.   Colour: a device's part.   Hatched: a copy of another's."
    _text(axes, (len(specs) * panel + 0.5) / 2, 0.72 * rows + 1.55, key)
    said = "; ".join(f"{name} has {_in_words(spec)}" for name, spec in specs.items())
    return Picture(figure, f"Diagram of what each device holds: {said}.")


def two_way_cuts(sizes: Sizes, specs: Mapping[str, Spec], gathered_along: str) -> Picture:
    """Matrices cut along both axes of a mesh, and what device 0 has after an all-gather."""
    figure, axes = _sheet(12, 3.5 * len(specs) + 0.2)
    devices = range(int(np.prod(list(sizes.values()))))
    for i, (name, spec) in enumerate(specs.items()):
        top = 1.1 + 3.5 * i
        stored, used = _Box(1.1, top, 3.6, 2.2), _Box(8.2, top, 3.6, 2.2)
        in_use = [None if axis == gathered_along else axis for axis in spec]
        for box, title in [
            (stored, f"{name}, stored: {_written(spec)}"),
            (used, f"on device 0, in use: {_written(in_use)}"),
        ]:
            _text(axes, min(box.centre[0], 9.5), top - 0.75, title, weight="bold")
        _text(axes, stored.centre[0], top - 0.25, f"columns cut along {spec[1]}")
        _text(axes, 0.65, stored.centre[1], f"rows cut\nalong {spec[0]}", rotation=90)
        for device in devices:
            _device(axes, stored.part(spec, sizes, device), device)
            if device and used.part(in_use, sizes, device) == used.part(in_use, sizes, 0):
                borrowed = used.part(spec, sizes, device)
                _fill(axes, borrowed, **COPY)
                _text(axes, *borrowed.centre, str(device), bbox={"fc": "white", "lw": 0, "pad": 2})
        _device(axes, used.part(spec, sizes, 0), 0)
        for box in (stored, used):
            _fill(axes, box, fill=False)
        arrow(axes, (5.0, top + 0.85), (7.9, top + 0.85), colour="black", gap=2)
        _text(axes, 6.45, top + 0.45, f"all-gather\nalong {gathered_along}")
        arrow(axes, (7.9, top + 1.35), (5.0, top + 1.35), colour="black", gap=2)
        _text(axes, 6.45, top + 1.75, "reduce-scatter\nof its gradient")
    said = "; ".join(f"{name} has {_in_words(spec)}" for name, spec in specs.items())
    after = f"An all-gather along {gathered_along} undoes one cut and leaves the other"
    return Picture(figure, f"Diagram of matrices cut two ways: {said}. {after}.")


def three_axes(layers: int) -> Picture:
    """A 2 × 2 × 2 mesh as two pipelines, in which each stage is a pair of devices."""
    figure, axes = _sheet(12, 6.6)
    for data, stage in np.ndindex(2, 2):
        left, top, first = 1.5 + 6.2 * stage, 0.2 + 3.9 * data, stage * layers // 2
        _ring(axes, _Box(left, top, 4.0, 2.3))
        title = f"stage {stage}: layers {first} to {first + layers // 2 - 1}"
        _text(axes, left + 2, top + 0.32, title, weight="bold")
        for tensor in range(2):
            whole = _Box(left + 0.2 + 2.5 * tensor, top + 0.75, 1.1, 1.25)
            part = whole.part((None, "tensor"), {"tensor": 2}, tensor)
            _device(axes, part, 4 * data + 2 * stage + tensor)
            _fill(axes, whole, fill=False)
        arrow(
            axes,
            (left + 1.35, top + 1.3),
            (left + 2.65, top + 1.3),
            heads="<|-|>",
            colour="black",
            gap=2,
        )
        _text(axes, left + 2, top + 1.0, "tensor", weight="bold")
        _text(axes, left + 2, top + 1.62, "f and g")
        if stage == 0:
            half = ("first", "second")[data]
            _text(axes, 0.7, top + 1.15, f"{half}\nhalf of\nthe batch")
            arrow(axes, (5.6, top + 1.05), (7.6, top + 1.05), colour="black", gap=2)
            arrow(axes, (7.6, top + 1.35), (5.6, top + 1.35), colour="black", gap=2)
            _text(axes, 6.6, top + 0.35, "stage", weight="bold")
            _text(axes, 6.6, top + 0.75, "activations")
            _text(axes, 6.6, top + 1.65, "cotangents")
        if data == 0:
            for x in (left + 0.48, left + 3.52):
                arrow(axes, (x, 2.55), (x, 4.05), heads="<|-|>", colour="black", gap=2)
            _text(axes, left + 2, 3.0, "data", weight="bold")
            _text(axes, left + 2, 3.55, "gradients,\nonce a step")
    return Picture(
        figure,
        "Diagram of a 2 by 2 by 2 mesh: devices 0 to 3 are one pipeline and 4 to 7 another. "
        "Each stage is a pair of devices that share its matrices. Activations pass between "
        "stages, and gradients between the pipelines.",
    )


def _sheet(width: float, height: float) -> tuple[Any, Any]:
    """A page 7 inches wide, with square units and y running downwards."""
    figure, axes = canvas(size=(7.0, 7.0 * height / width))
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.axis("off")
    return figure, axes


def _text(axes: Any, x: float, y: float, text: str, **style: Any) -> None:
    axes.text(x, y, text, **{"ha": "center", "va": "center", "size": 9.5} | style)


def _fill(axes: Any, box: _Box, **style: Any) -> None:
    axes.add_patch(Rectangle((box.left, box.top), box.width, box.height, **style))


def _device(axes: Any, box: _Box, device: int) -> None:
    colour = device_colour(device)
    _fill(axes, box, facecolor=colour, edgecolor="white")
    _text(axes, *box.centre, str(device), color=ink_on(colour), size=11)


def _ring(axes: Any, box: _Box) -> None:
    corner, rounded = (box.left, box.top), "round,pad=0,rounding_size=0.18"
    axes.add_patch(FancyBboxPatch(corner, box.width, box.height, rounded, fc="#F6F6F6", ec="#444"))


def _written(spec: Spec) -> str:
    return "P({})".format(", ".join(f'"{axis}"' if axis else "None" for axis in spec))


def _in_words(spec: Spec) -> str:
    sides = zip(("rows", "columns"), spec, strict=True)
    return " and ".join(f"{side} cut along {axis}" for side, axis in sides if axis) or "no cut"
