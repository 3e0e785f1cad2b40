"""Have a notebook draw the reports that it shows. They know nothing of pictures themselves."""

from typing import Any

from ddpkit import plots


def draw_reports() -> None:
    """Tell the running IPython, if there is one, to show a `Traffic` with its picture."""
    from IPython import get_ipython

    if shell := get_ipython():
        showing = shell.display_formatter.ipython_display_formatter
        showing.for_type_by_name("ddpkit.costs.messages", "Traffic", _show_traffic)


def _show_traffic(report: Any) -> None:
    from IPython.display import display

    display({"text/plain": repr(report), "text/html": report._repr_html_()}, raw=True)
    if report.bytes_sent:
        display(plots.messages(report))
