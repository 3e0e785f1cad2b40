import jax
import pytest

from ddpkit.cli import main
from ddpkit.cluster import health, machine


def test_doctor_reports_versions_devices_links_and_the_all_reduce(capsys, monkeypatch, tmp_path):
    (tmp_path / "node0").mkdir()
    (tmp_path / "node0/cpulist").write_text("0-15\n")
    answers = {"topo": "\tGPU0\tGPU1\nGPU0\tX\tNV12"}
    monkeypatch.setattr(machine, "NUMA", tmp_path)
    monkeypatch.setattr(machine, "nvidia_smi", lambda first, *_: answers.get(first, ""))
    monkeypatch.setenv("https_proxy", "http://me:secret@127.0.0.1:1")
    with pytest.raises(SystemExit) as stop:
        main(["doctor", "--devices", "4"])
    printed = capsys.readouterr().out
    assert stop.value.code == 0
    for fact in (f"jax {jax.__version__}", "4 simulated", "NV12", "NUMA node 0, cores 0-15"):
        assert fact in printed
    assert "OK: all 4 devices" in printed
    assert "https_proxy" in printed
    assert "secret" not in printed


def test_a_wrong_sum_is_unhealthy(devices, monkeypatch):
    monkeypatch.setattr(jax.lax, "psum", jax.lax.pmax)
    with pytest.raises(health.Unhealthy, match="wrong sum"):
        health.check_all_reduce(devices[:2], 300)
