"""The Palmer penguins: measurements of 344 birds. data/README.md gives the credit."""

import csv

import numpy as np

from ddpkit.resources import bundled

MEASUREMENTS = ("bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g")
MISSING = "NA"


def load() -> dict[str, np.ndarray]:
    """Each column of the table by name, with no row left out.

    A missing measurement is NaN and a missing word is "": what to do about them is up to you.
    """
    with (bundled("data") / "penguins.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: _column(name, [row[name] for row in rows]) for name in rows[0]}


def _column(name: str, cells: list[str]) -> np.ndarray:
    if name in MEASUREMENTS:
        return np.array([np.nan if cell == MISSING else float(cell) for cell in cells])
    if name == "year":
        return np.array(cells, int)
    return np.array(["" if cell == MISSING else cell for cell in cells])
