"""A chart of the layouts that `ddpkit.plan` compares."""

import numpy as np

from ddpkit.costs.choices import GB
from ddpkit.costs.memory import unit_for
from ddpkit.costs.plan import Plan
from ddpkit.costs.plan_text import shortlist
from ddpkit.plots.style import Picture, canvas, series_colour

_MEMORY_PARTS = ("parameters", "gradients", "optimizer", "activations", "buffers")


def layouts(plan: Plan) -> Picture:
    """Each layout's memory against a device's capacity, beside its traffic. The best is first."""
    choices, problem = shortlist(plan), plan.problem
    rows, labels = np.arange(len(choices)), [choice.label for choice in choices]
    size = (9.0, 1.8 + 0.3 * len(choices))
    figure, (memory_axes, traffic_axes) = canvas(1, 2, size, sharey=True, width_ratios=(3, 2))

    largest = max(choice.memory.total for choice in choices)
    unit, scale = unit_for(largest)
    left = np.zeros(len(choices))
    for i, part in enumerate(_MEMORY_PARTS):
        values = np.array([getattr(choice.memory, part) for choice in choices]) / scale
        if values.any():
            memory_axes.barh(rows, values, 0.7, left, label=part, color=series_colour(i))
        left += values
    limit = problem.memory_gb * GB
    if limit <= 4 * largest:  # A more distant line would make the bars too short to read.
        memory_axes.axvline(limit / scale, color="black", linestyle="--", label="a device's memory")
    memory_axes.set_yticks(rows, labels)
    memory_axes.invert_yaxis()
    memory_axes.set(xlabel=f"{unit} on one device", xlim=(0, 1.04 * memory_axes.get_xlim()[1]))

    unit, scale = unit_for(max(choice.bytes_sent for choice in choices))
    traffic_axes.barh(rows, [choice.bytes_sent / scale for choice in choices], 0.7, color="#777777")
    traffic_axes.set(xlabel=f"{unit} that one device sends in a step", xlim=(0, None))

    title = f"{problem.params:,} parameters on {problem.devices:,} × {problem.memory_gb:g} GB"
    figure.suptitle(f"{title}, best first (modelled)")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    return Picture(figure, f"{title}. Bars of memory and traffic for {'; '.join(labels)}.")
