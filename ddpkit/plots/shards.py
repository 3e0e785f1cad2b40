"""Which device holds which part of an array, read from the array's own shards."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
from matplotlib.patches import Rectangle

from ddpkit.devices import Device
from ddpkit.errors import UsageError
from ddpkit.plots.style import GREY, Picture, canvas, device_colour
from ddpkit.sharding import PyTree, named_leaves

Part: TypeAlias = tuple[range, ...]  # the indices that a device holds, along each axis

MOST_RULED_CELLS = 16  # a longer axis is drawn without lines between its cells


def placement(arrays: PyTree, *, title: str = "What each device holds") -> Picture:
    """A row for each array and a column for each device, with the device's part coloured in.

    `arrays` is one array, or any pytree of them: `{"weights": w, "batch": x}`. Two axes of each
    are drawn, the split ones first; the caption under each part gives all its indices.
    """
    named = _named(arrays)
    parts = {name: _parts(x) for name, x in named.items()}
    devices = sorted({d for held in parts.values() for d in held}, key=_platform_and_number)
    several_platforms = len({device.platform for device in devices}) > 1
    size = (max(5.0, 1.7 + 0.88 * len(devices)), 0.9 + 1.0 * len(named))
    figure, panels = canvas(len(named), len(devices), size, squeeze=False)
    for row, (name, x) in zip(panels, named.items(), strict=True):
        for panel, device in zip(row, devices, strict=True):
            _draw(panel, x.shape, parts[name], device)
        most = max(math.prod(map(len, part)) for part in parts[name].values()) * x.dtype.itemsize
        label = f"{name}\n{x.shape}\n{_bytes(most)} a device"
        row[0].set_ylabel(label, rotation=0, ha="right", va="center", size=9, parse_math=False)
    for panel, device in zip(panels[0], devices, strict=True):
        platform, number = _platform_and_number(device)
        panel.set_title(f"{platform if several_platforms else 'device'} {number}", size=9)
    figure.suptitle(title)
    figure.supxlabel("each box is the whole array; the device holds the coloured part", size=9)
    facts = [f"{name} {x.shape} is {_summary(parts[name])}" for name, x in named.items()]
    return Picture(figure, f"{title}: {'; '.join(facts)}.")


def _named(arrays: PyTree) -> dict[str, jax.Array]:
    # JAX sorts a dict's keys, but the rows should come in the order that the caller wrote.
    groups = [{k: v} for k, v in arrays.items()] if isinstance(arrays, Mapping) else [arrays]
    named = {name or "array": x for group in groups for name, x in named_leaves(group).items()}
    if not named:
        raise UsageError(f"there is no array to draw in {arrays!r}: pass at least one")
    for name, x in named.items():
        if not isinstance(x, jax.Array):
            raise UsageError(
                f"{name} is of type {type(x).__name__}, which lives on no device: pass a JAX "
                "array, such as ddpkit.shard or jax.device_put returns"
            )
    return named


def _parts(x: jax.Array) -> dict[Device, Part]:
    # The index of an array of keys has a further axis, for the numbers inside each key.
    return {
        shard.device: tuple(range(size)[at] for at, size in zip(shard.index, x.shape, strict=False))
        for shard in x.global_shards
    }


def _platform_and_number(device: Device) -> tuple[str, int]:
    return device.platform, jax.devices(device.platform).index(device)


def _draw(panel: Any, shape: tuple[int, ...], parts: dict[Device, Part], device: Device) -> None:
    split = [len({part[axis] for part in parts.values()}) > 1 for axis in range(len(shape))]
    drawn = sorted(sorted(range(len(shape)), key=lambda axis: not split[axis])[:2])
    height, width = [*(max(shape[axis], 1) for axis in drawn), 1, 1][:2]
    panel.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], facecolor=GREY)
    panel.spines[:].set_visible(False)
    if height <= MOST_RULED_CELLS:
        panel.hlines(range(1, height), 0, width, color="white", linewidth=0.5)
    if width <= MOST_RULED_CELLS:
        panel.vlines(range(1, width), 0, height, color="white", linewidth=0.5)
    if device not in parts:
        panel.set_xlabel("nothing", size=8)
        return
    rows, columns = [*(parts[device][axis] for axis in drawn), range(1), range(1)][:2]
    colour = device_colour(_platform_and_number(device)[1])
    panel.add_patch(Rectangle((columns.start, rows.start), len(columns), len(rows), fc=colour))
    panel.set_xlabel(_caption(parts[device], shape), size=8)


def _caption(part: Part, shape: tuple[int, ...]) -> str:
    """The part as an index, such as "[2:4]" or "[:, 0:8]"."""
    words = [
        ":" if len(at) == size else f"{at.start}:{at.stop}"
        for at, size in zip(part, shape, strict=True)
    ]
    while words and words[-1] == ":":
        words.pop()
    text = ", ".join(words)
    if len(text) > 12:  # too wide for its column
        text = ",".join(words)
    if len(text) > 14:
        text = ",\n".join(words)
    return f"[{text}]" if text else "all"


def _summary(parts: dict[Device, Part]) -> str:
    holders, pieces = len(parts), len(set(parts.values()))
    if holders == 1:
        return "on one device"
    if pieces == 1:
        return f"copied whole to {holders} devices"
    if pieces == holders:
        return f"split over {holders} devices"
    return f"split into {pieces} parts, each on {holders // pieces} devices"


def _bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
