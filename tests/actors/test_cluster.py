import importlib
import ipaddress
import operator
import os
import socket
import sys
import urllib.error
import urllib.request

import jax
import psutil
import pytest

from ddpkit import UsageError, actors

pytestmark = pytest.mark.system


def test_workers_are_spawned_processes_that_cannot_see_a_gpu(client):
    pids = set(client.run(os.getpid).values())
    assert len(pids - {os.getpid()}) == 3
    for pid in pids:
        process = psutil.Process(pid)
        assert "spawn_main" in " ".join(process.cmdline())
        at_birth = process.environ()  # so before the user's script is imported again
        assert (at_birth["JAX_PLATFORMS"], at_birth["CUDA_VISIBLE_DEVICES"]) == ("cpu", "")
    assert client.submit(lambda: jax.config.jax_platforms).result() == "cpu"


def test_the_callers_environment_is_left_alone(started):
    before, after = started.environments
    assert before == after


def test_every_port_is_on_loopback(client):
    for pid in [os.getpid(), *client.run(os.getpid).values()]:
        sockets = psutil.Process(pid).net_connections("inet")
        hosts = {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
        assert hosts
        assert all(ipaddress.ip_address(host).is_loopback for host in hosts)


@pytest.mark.parametrize(
    "page", ["status", pytest.param("json/identity.json", marks=pytest.mark.long)]
)
def test_there_is_no_dashboard(client, page):
    port = client.cluster.scheduler.http_server.port
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="404"):
        direct.open(f"http://127.0.0.1:{port}/{page}", timeout=60)


def test_leaving_a_scheduler_joined_by_address_keeps_it_running(client):
    with actors.connect(3, address=client.scheduler.address) as guest:
        assert actors.map_reduce(guest, abs, operator.add, [-1, 2, -3]) == 6
    assert client.submit(abs, -7).result() == 7


def test_too_few_workers_at_an_address(client):
    with pytest.raises(UsageError, match="has 3 of the 4 workers"):
        actors.connect(4, address=client.scheduler.address, timeout=2)


def test_no_scheduler_at_an_address():
    with socket.socket() as reserved:  # ours, and not listening
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="no Dask scheduler answered"):
            actors.connect(address=f"tcp://127.0.0.1:{reserved.getsockname()[1]}", timeout=1)


@pytest.mark.parametrize("workers", [0, -1, 1.5, "2", True])
def test_bad_worker_count(workers):
    with pytest.raises(UsageError, match="whole number of 1 or more"):
        actors.connect(workers)


def test_missing_dask_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "ddpkit.actors.cluster", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[actors\]"'):
        importlib.import_module("ddpkit.actors.cluster")
