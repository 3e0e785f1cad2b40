"""Make a notebook draw each traffic report, so that `costs` need not import `plots`."""

from typing import Any

from ddpkit import plots


def draw_reports() -> None:
    """Tell the running IPython, if there is one, to show a `Traffic` with its picture."""
    from IPython import get_ipython

    if shell := get_ipython():
        formatter = shell.display_formatter.ipython_display_formatter
        formatter.for_type_by_name("ddpkit.costs.messages", "Traffic", _show_traffic)


def _show_traffic(report: Any) -> None:
    from IPython.display import display

    display({"text/plain": repr(report), "text/html": report._repr_html_()}, raw=True)
    if report.bytes_sent:
        display(plots.messages(report))
