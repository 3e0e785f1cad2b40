import hashlib

import numpy as np

from ddpkit.data import penguins
from ddpkit.resources import bundled


def test_the_file_is_the_one_that_the_readme_credits():
    digest = hashlib.sha256((bundled("data") / "penguins.csv").read_bytes()).hexdigest()
    assert digest in (bundled("data") / "README.md").read_text(encoding="utf-8")


def test_every_row_is_kept_and_missing_values_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = penguins.load()
    assert {len(column) for column in table.values()} == {344}
    first = [column[0] for column in table.values()]
    assert first == ["Adelie", "Torgersen", 39.1, 18.7, 181, 3750, "male", 2007]
    for name in penguins.MEASUREMENTS:
        assert np.flatnonzero(np.isnan(table[name])).tolist() == [3, 271]
    assert (table["sex"] == "").sum() == 11
