"""What each stage of a pipeline does at each tick."""

from collections.abc import Mapping

import numpy as np
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from ddpkit.errors import UsageError
from ddpkit.plots.style import GREY, Picture, canvas, device_colour, ink_on
from ddpkit.strategies.schedules import BACKWARD, FORWARD, Timetable

MOST_NUMBERED_TICKS = 40  # in a longer table the numbers would not fit their boxes


def timetables(tables: Mapping[str, Timetable]) -> Picture:
    """A row for each stage and a box for each pass, marked with its microbatch. Grey is waiting.

    Pass a pipeline strategy's `timetable`. Several are drawn one below the other, to one scale.
    """
    if not tables:
        raise UsageError('there is no timetable to draw: pass {"name": strategy.timetable}')
    ticks, stages = np.max([table.action.shape for table in tables.values()], axis=0)
    size = (8.5, 0.9 + len(tables) * (0.45 + 0.32 * stages))
    figure, rows = canvas(len(tables), 1, size, squeeze=False, sharex=True)
    titles = [f"{name}: idle {table.bubble:.0%} of the time" for name, table in tables.items()]
    for title, table, (axes,) in zip(titles, tables.values(), rows, strict=True):
        for (tick, stage), action in np.ndenumerate(table.action):
            fill, edge = _colours(action, device_colour(stage))
            axes.add_patch(
                Rectangle((tick - 0.43, stage - 0.4), 0.86, 0.8, fc=fill, ec=edge, lw=1.6)
            )
            if action in (FORWARD, BACKWARD) and ticks <= MOST_NUMBERED_TICKS:
                number = str(table.microbatch[tick, stage])
                axes.text(tick, stage, number, ha="center", va="center", size=9, color=ink_on(fill))
        count = table.action.shape[1]
        axes.set(xlim=(-0.6, ticks - 0.4), ylim=(count - 0.4, -0.6))
        axes.set(ylabel="stage", yticks=range(count))
        axes.set_title(title, loc="left", fontsize=11, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(24, integer=True, steps=[1, 2, 5, 10]))
    axes.set_xlabel("tick (one pass of one microbatch; a place in the order, not a measured time)")
    key = []
    for label, action in (("forward", FORWARD), ("backward", BACKWARD), ("idle", None)):
        fill, edge = _colours(action, "#444444")
        key.append(Patch(fc=fill, ec=edge, lw=1.6, label=label))
    figure.legend(handles=key, loc="outside lower center", ncols=3, frameon=False)
    return Picture(figure, f"Timetables of stages against ticks. {'; '.join(titles)}.")


def _colours(action: int | None, colour: str) -> tuple[str, str]:
    """The fill and the edge of a box."""
    if action == FORWARD:
        return colour, colour
    return ("white", colour) if action == BACKWARD else (GREY, GREY)
