"""Who sends what to whom, and when."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from ddpkit.costs.messages import Traffic
from ddpkit.costs.timeline import Timeline
from ddpkit.plots.charts import curves
from ddpkit.plots.marks import arrow
from ddpkit.plots.style import GREY, Picture, canvas, device_colour, series_colour

MOST_STEPS = 32


def messages(reports: Traffic | Mapping[str, Traffic]) -> Picture:
    """An arrow for each message, step by step, beside the bytes that each device sends.

    Several named reports are drawn one below the other, to the same scale.
    """
    named = {"Who sends to whom": reports} if isinstance(reports, Traffic) else reports
    shown = {name: list(islice(report.steps(), MOST_STEPS)) for name, report in named.items()}
    largest = max((m.bytes for steps in shown.values() for s in steps for m in s), default=1)
    devices = max(len(report.bytes_by_device) for report in named.values())
    end = max(1, *map(len, shown.values())) + 0.5
    height = 1.0 + len(named) * (0.4 + min(0.2 * devices, 4))
    figure, rows = canvas(
        len(named), 2, (8.5, height), squeeze=False, sharex="col", sharey=True, width_ratios=(4, 1)
    )
    for (name, report), (arrows, totals) in zip(named.items(), rows, strict=True):
        arrows.hlines(range(devices), 0.5, end, GREY, lw=0.8, zorder=0)
        for number, step in enumerate(shown[name], 1):
            for sender, receiver, size in step:
                ends = (number - 0.42, sender), (number + 0.42, receiver)
                width = 0.5 + 1.7 * size / largest
                arrow(arrows, *ends, colour=device_colour(sender), lw=width, mutation_scale=9)
        cut = f": first {MOST_STEPS} of {report.step_count:,} steps"
        title = (
            name + cut * (report.step_count > MOST_STEPS) + " (incomplete)" * bool(report.uncounted)
        )
        arrows.set_title(title, loc="left", fontsize=11)
        arrows.set(ylabel="device", xlim=(0.5, end), ylim=(devices - 0.4, -0.6))
        arrows.set_yticks(range(0, devices, -(-devices // 16)))
        arrows.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
        sent = report.bytes_by_device
        totals.barh(range(len(sent)), sent, color=[device_colour(i) for i in range(len(sent))])
        totals.xaxis.set_major_locator(MaxNLocator(3))
        totals.xaxis.set_major_formatter(EngFormatter(sep=""))
    ops = [op for report in named.values() for op in report.ops]
    as_ring = "; built-in collectives modelled" * any("permute" not in op.kind for op in ops)
    arrows.set_xlabel(f"step (from the compiled program{as_ring}; thickest: {largest:,.0f} bytes)")
    totals.set_xlabel("bytes sent")
    return Picture(
        figure,
        f"{', '.join(named)}: an arrow from sender to receiver for each message, step by step, "
        "and a bar of the bytes that each device sends.",
    )


def ring_progress(stages: Mapping[str, Any]) -> Picture:
    """A panel for each stage of an all-reduce, showing whose values each chunk has summed so far.

    A stage is an array whose `[device, chunk, source]` is nonzero once that device's copy of that
    chunk holds the part of device `source`.
    """
    columns = min(len(stages), 4)
    rows = -(-len(stages) // columns)
    figure, panels = canvas(rows, columns, (9.5, 2.4 * rows), squeeze=False, sharey=True)
    for axes in panels.flat[len(stages) :]:
        axes.set_visible(False)
    for axes, (title, stage) in zip(panels.flat, stages.items(), strict=False):
        held = np.asarray(stage) != 0
        n = len(held)
        for source in range(n):
            device, chunk = np.nonzero(held[..., source])
            left = chunk - 0.44 + 0.88 * source / n
            axes.barh(device, 0.88 / n, 0.8, left, color=device_colour(source))
        device, chunk = np.indices((n, n)).reshape(2, -1)
        edges = ["black" if whole else GREY for whole in held.all(-1).ravel()]
        axes.barh(device, 0.88, 0.8, chunk - 0.44, fill=False, edgecolor=edges, lw=1)
        axes.set(xlabel="chunk", xticks=range(n), yticks=range(n))
        axes.set(xlim=(-0.6, n - 0.4), ylim=(n - 0.4, -0.6))
        axes.set_title(title, fontsize=10)
    for axes in panels[:, 0]:
        axes.set_ylabel("device")
    key = [Patch(color=device_colour(i), label=str(i)) for i in range(n)]
    figure.legend(handles=key, title="values of\ndevice", loc="outside right center", frameon=False)
    return Picture(
        figure,
        f"Grids of devices by chunks: {', '.join(stages)}. A chunk has a stripe for each device "
        "whose values it has summed, and a black frame once it has them all.",
    )


def timelines(steps: Mapping[str, Timeline]) -> Picture:
    """Each step's computation above its communication. What is modelled is hatched."""
    figure, rows = canvas(len(steps), 1, (8.5, 0.9 + 1.05 * len(steps)), squeeze=False, sharex=True)
    works: Sequence[str] = ("forward", "backward", "all-reduce")
    key = {}
    for (name, timeline), (axes,) in zip(steps.items(), rows, strict=True):
        for work, start, end, measured in timeline.spans:
            colour = series_colour(works.index(work))
            look: dict[str, Any] = {"facecolor": colour, "edgecolor": "white"}
            if not measured:
                look = {"facecolor": "white", "edgecolor": colour, "hatch": "////"}
            axes.barh(int(work == "all-reduce"), 1e3 * (end - start), 0.8, 1e3 * start, **look)
            label = f"{work} ({'measured' if measured else 'modelled'})"
            key[label] = Patch(label=label, **look)
        axes.axvline(1e3 * timeline.seconds, color="black", lw=1)
        axes.set_title(f"{name}: {1e3 * timeline.seconds:.3g} ms", loc="left", fontsize=11)
        axes.set_yticks([0, 1], ["device", "network"])
        axes.set_ylim(1.6, -0.6)
    axes.set_xlabel("time from the start of the step (ms)")
    figure.legend(handles=list(key.values()), loc="outside lower center", ncols=3, frameon=False)
    return Picture(figure, f"Timelines of one step, {', '.join(steps)}: {', '.join(key)}.")


def collective_times(benchmark: Any) -> Picture:
    """From `time_collectives`: each median time against size, in a band with half the calls."""
    names = list(dict.fromkeys(timing.algorithm for timing in benchmark.timings))
    rows = {name: [t for t in benchmark.timings if t.algorithm == name] for name in names}
    picture = curves(
        {name: {t.bytes: t.median_ms for t in row} for name, row in rows.items()},
        title=f"All-reduce, measured on\n{benchmark.hardware}",
        xlabel="size of the array (bytes)",
        ylabel="median time and middle half (ms)",
        logx=True,
        logy=True,
    )
    for i, row in enumerate(rows.values()):
        size, low, high = np.transpose([(t.bytes, t.low_ms, t.high_ms) for t in row])
        picture.figure.axes[0].fill_between(size, low, high, fc=series_colour(i), alpha=0.2)
    return picture
