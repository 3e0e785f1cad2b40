"""What `ddpkit train` does to start quickly, and what it says of its speed."""

import gzip
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest

from ddpkit.cli import main
from ddpkit.costs.gpus import GPUS
from ddpkit.training import compilation_cache, runs
from ddpkit.training.profiling import profiled

TRAIN = "train --layers 1 --heads 1 --width 8 --context 8 --data text.txt --strategy single"


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("abc" * 100)


@pytest.mark.system
def test_a_run_says_that_it_compiles_and_leaves_a_trace_and_its_share(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(runs, "identify", lambda _: replace(GPUS["T4"], tflops_32=1e-6))
    with pytest.raises(SystemExit) as stop:
        main(f"{TRAIN} --steps 3 --dropout 0.1 --out run --profile trace".split())
    assert stop.value.code == 0
    printed, bar = capsys.readouterr()
    assert "compiling" in bar
    assert "compiling" not in bar.split("\r")[-1]

    (trace,) = tmp_path.glob("trace/**/perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert any("dot" in event.get("name", "") for event in events)

    summary = json.loads((tmp_path / "run/summary.json").read_text())
    flops = 6 * (12 * 8 * 8 + 3 * 8) + 12 * 8 * 8  # 6 for each weight of a product, and attention
    assert summary["peak_share"] == pytest.approx(summary["tokens_per_s"] * flops / 1e6, rel=1e-3)
    assert f"{summary['peak_share']:.1%} of the peak" in printed
    assert json.loads((tmp_path / "run/run.json").read_text())["model"]["dropout_masks"] == "hash"


def test_a_run_too_short_to_profile_says_so(tmp_path):
    with pytest.warns(UserWarning, match="use more --steps"), profiled(tmp_path):
        pass


@pytest.mark.system
def test_the_second_run_finds_its_step_on_disk(tmp_path):
    settings = {name: x for name, x in os.environ.items() if "COMPILATION_CACHE" not in name}
    settings |= {"DDPKIT_CACHE": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    command = [sys.executable, "-m", "ddpkit", *TRAIN.split(), "--steps", "2"]
    first, second = (
        subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert "cache hit" not in first.stderr
    step = max((tmp_path / "compiled").glob("*-cache"), key=lambda file: file.stat().st_size)
    assert re.search(f"cache hit .*{step.name.removesuffix('-cache')}", second.stderr)
    assert first.stdout.split("A step")[0] == second.stdout.split("A step")[0]


@pytest.mark.parametrize("case", ["own folder", "turned off", "several processes", "no folder"])
def test_where_programs_are_not_kept(case, tmp_path, monkeypatch):
    monkeypatch.setenv("DDPKIT_CACHE", "text.txt" if case == "no folder" else "cache")
    processes = 2 if case == "several processes" else 1
    monkeypatch.setattr(compilation_cache.compat, "joined_processes", lambda: processes)
    values = {
        "jax_compilation_cache_dir": "mine" if case == "own folder" else None,
        "jax_enable_compilation_cache": case != "turned off",
    }
    config = mock.Mock(values=values)
    monkeypatch.setattr(compilation_cache, "jax", mock.Mock(config=config))
    compilation_cache.keep_compiled_programs()
    config.update.assert_not_called()
    assert not (tmp_path / "cache").exists()
