import json

import pytest

from ddpkit.bench import collectives as bench
from ddpkit.cli import main


def run(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["bench", "collectives", *map(str, arguments)])
    return stopped.value.code


def test_writes_a_table_a_plot_and_json(tmp_path, capsys):
    options = ["--devices", 2, "--sizes", "1KiB, 0.1kb", "--algorithms", "ring", "--repeats", 3]
    assert run(*options, "--out", tmp_path / "new") == 0
    table = capsys.readouterr().out
    saved = json.loads((tmp_path / "new/collectives.json").read_text())
    assert [(t["bytes"], t["algorithm"]) for t in saved["timings"]] == [
        (size, name) for size in [100, 1024] for name in ["psum", "ring"]
    ]
    for t in saved["timings"]:
        assert t["low_ms"] <= t["median_ms"] <= t["high_ms"]
        assert t["bus_gb_per_s"] == pytest.approx(t["bytes"] / 1e9 / (t["median_ms"] / 1e3))
        assert f"{t['median_ms']:.3f}" in table
    assert ("a message is a copy in memory" in table) == saved["simulated"]
    assert (tmp_path / "new/collectives.png").read_bytes().startswith(b"\x89PNG")


def test_json_is_all_that_is_printed(tmp_path, capsys):
    assert (
        run("--devices", 2, "--sizes", 8, "--algorithms", "psum", "--json", "--out", tmp_path) == 0
    )
    assert json.loads(capsys.readouterr().out)["devices"] == 2


def test_a_wrong_sum_is_not_timed(devices, monkeypatch):
    monkeypatch.setattr(bench, "find_all_reduce", lambda _: lambda x, axis_name: x)
    with pytest.raises(RuntimeError, match="wrong sum"):
        bench.time_collectives(devices[:2], [64])


@pytest.mark.parametrize(
    ("option", "value", "advice"),
    [
        ("--sizes", "big", "such as 4096"),
        ("--sizes", "2", "4 bytes"),
        ("--sizes", "900000GB", "use at most"),
        ("--algorithms", "ring,star", "halving or server"),
        ("--repeats", 0, "1 or more"),
        ("--devices", 1, "2 or more"),
    ],
)
def test_mistakes_exit_with_2_and_write_nothing(tmp_path, capsys, option, value, advice):
    assert run(option, value, "--out", tmp_path / "new") == 2
    assert advice in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
