import json
import subprocess
import sys

import pytest

from ddpkit.bench.train import Speed, table
from ddpkit.models.description import step_flops
from ddpkit.models.gpt import preset


def test_a_step_of_tiny_is_the_published_amount_of_arithmetic():
    assert 16 * 64 * step_flops(preset("tiny", 65)) == pytest.approx(5.3e9, rel=0.01)


def test_speeds_leave_out_compilation_and_take_medians():
    def run(step):
        clock = [7, 9, 10, 11, 11 + step, 11 + 2 * step, 30]
        return {"clock": clock, "tokens": 100, "flops": 50, "devices": 2, "peak_bytes": 3e6}

    speed = Speed.of("ddp", [run(0.25), run(0.5), run(2)], flops_per_s=400)
    assert speed == Speed("ddp", 2, 200, 50, 400, 500, 7, 3, 0.25)
    assert "50 - 400" in table([speed])


@pytest.mark.system
def test_the_command_times_what_can_run_and_says_what_cannot(tmp_path):
    flags = "bench train --strategies tensor,single --devices 3 --steps 2 --batch-size 2 --json"
    command = [sys.executable, "-m", "ddpkit", *flags.split(), "--out", tmp_path]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [(speed["name"], speed["devices"]) for speed in result["speeds"]] == [("single", 1)]
    assert "4 heads do not split over 3" in result["skipped"][0]
    assert result["simulated"] and "same cores" in result["note"]
    assert result == json.loads((tmp_path / "train.json").read_text())
    assert (tmp_path / "train.png").read_bytes().startswith(b"\x89PNG")
