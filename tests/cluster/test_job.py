import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from jax._src.clusters import ClusterEnv, SlurmCluster

from ddpkit import UsageError
from ddpkit.cluster import Job, find_job, launch, launcher
from ddpkit.cluster.job import listening_host, split_address
from ddpkit.cluster.joining import local_gpu_ids
from ddpkit.cluster.launcher import free_address
from ddpkit.cluster.rendezvous import MissingWorker, rendezvous

BATCH_SCRIPT = {"SLURM_JOB_ID": "4097", "SLURM_NTASKS": "5", "SLURM_PROCID": "0"}
SRUN = BATCH_SCRIPT | {
    "SLURM_STEP_NODELIST": "gpu[07-09]",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_PROCID": "3",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "1",
}


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", variables)


def test_srun_is_detected_and_a_batch_script_is_not(environment):
    environment(SRUN)
    assert find_job() == Job(5, 3, "gpu07:61441", local_processes=2, local_id=1)
    assert find_job(coordinator="other:1").coordinator == "other:1"
    assert find_job(processes=1) == Job()
    environment(BATCH_SCRIPT)
    assert find_job() == Job()


def test_only_the_scheduler_in_the_environment_is_asked(environment, monkeypatch):
    for method in ClusterEnv._cluster_types:
        if method is not SlurmCluster:  # some of these would query a cloud's metadata server
            monkeypatch.setattr(method, "is_env_present", lambda: pytest.fail("it was asked"))
    environment(SRUN)
    assert find_job().coordinator == "gpu07:61441"
    environment({})
    assert find_job() == Job()


def test_a_job_on_one_machine_stays_on_loopback(environment):
    environment(SRUN | {"SLURM_STEP_TASKS_PER_NODE": "5", "SLURM_NODEID": "0"})
    assert find_job().coordinator == "127.0.0.1:61441"
    assert listening_host("127.0.0.1") == listening_host("localhost") == "127.0.0.1"
    assert split_address("[::1]:80") == ("::1", 80)


def test_jax_finds_the_coordinator_of_open_mpi_4(environment):
    ranks = {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "2", "LOCAL_RANK": "1"}
    variables = {f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()}
    environment(variables | {"OMPI_MCA_orte_hnp_uri": "8192.0;tcp://node1:34911"})
    assert find_job() == Job(4, 3, "node1:61442", local_processes=2, local_id=1)


def test_open_mpi_5_needs_a_coordinator(environment):
    ranks = {"SIZE": "2", "RANK": "1", "LOCAL_SIZE": "1", "LOCAL_RANK": "0"}
    environment({f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()})
    with pytest.raises(UsageError, match="add --coordinator"):
        find_job()
    assert find_job("node1:80") == Job(2, 1, "node1:80")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((None, 2), "give all three"),
        (("node1", 2, 0), "HOST:PORT"),
        (("node1:99999", 2, 0), "HOST:PORT"),
        (("node1:80", 2, 2), "use 0 to 1"),
        (("node1:80", 2, 0, float("nan")), "--join-timeout"),
    ],
)
def test_bad_flags(environment, flags, message):
    environment({})
    with pytest.raises(UsageError, match=message):
        find_job(*flags)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ([], {}, "train, doctor or SCRIPT.py"),
        (["missing.py"], {}, "no file"),
        (["train"], {"processes": 0}, "1 or more"),
        (["train"], {"machines": 3}, "1, 2 or 4 machines"),
        (["train"], {"machines": 2}, "--coordinator"),
        (["train"], {"machine": 1}, "use 0 to 0"),
        (["train"], {}, "need a GPU each"),
    ],
)
def test_bad_launches(monkeypatch, command, options, message):
    monkeypatch.setattr(launcher, "usable_gpus", lambda: 1)
    with pytest.raises(UsageError, match=message):
        launch(command, **{"processes": 4} | options)


@pytest.mark.parametrize(
    "given",
    [
        {"SLURM_GPUS_PER_TASK": "2"},
        {"SLURM_GPUS_PER_TASK": "a100:2"},
        {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:a100=2"},
        {"SLURM_TRES_PER_TASK": "gres:gpu:2"},
    ],
)
def test_a_slurm_task_uses_all_the_gpus_that_it_was_given(environment, given):
    environment(SRUN)
    assert local_gpu_ids(find_job(), 2) == [1]  # two tasks here, which see the same two
    environment(SRUN | given)
    assert local_gpu_ids(find_job(), 2) is None
    assert local_gpu_ids(find_job(), 4) == [2, 3]  # with --gpu-bind=none each sees the others' too
    environment(SRUN | given | Job(processes=2, process_id=1, local_processes=2).variables())
    assert local_gpu_ids(Job(local_processes=2, local_id=1), 2) == [1]


def test_processes_share_out_a_machines_gpus():
    assert [local_gpu_ids(Job(local_processes=2, local_id=i), 4) for i in (0, 1)] == [
        [0, 1],
        [2, 3],
    ]
    assert local_gpu_ids(Job(local_processes=1), 8) is None
    assert local_gpu_ids(Job(local_processes=4, local_id=3), 1) is None


@pytest.mark.parametrize(
    ("callers", "error", "message"),
    [
        ([(4, 0), (4, 2)], MissingWorker, "worker 1, worker 3 did not arrive"),
        ([(3, 0), (3, 1), (3, 1)], UsageError, "two processes say that they are worker 1"),
        ([(2, 0), (3, 1)], UsageError, "expects 3 processes"),
    ],
)
def test_everyone_at_the_roll_call_hears_what_is_wrong(callers, error, message):
    address, timeout = free_address(), 2 if error is MissingWorker else 60
    with ThreadPoolExecutor(len(callers)) as pool:
        calls = [
            pool.submit(rendezvous, Job(*caller, address, timeout=timeout)) for caller in callers
        ]
    for call in calls:
        with pytest.raises(error, match=message):
            call.result()


def test_the_roll_call_ignores_another_program_that_connects():
    address = free_address()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(rendezvous, Job(2, 0, address))
        while not call.done():
            with contextlib.suppress(ConnectionRefusedError):
                with socket.create_connection(split_address(address)) as browser:
                    browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
                break
        [leader], own_address = rendezvous(Job(2, 1, address))
    [worker], leader_address = call.result()
    leader.close()
    worker.close()
    assert leader.name == f"worker 0 on {socket.gethostname()}"
    assert worker.name == f"worker 1 on {socket.gethostname()}"
    assert own_address == leader_address == "127.0.0.1"


def test_a_port_in_use_is_a_mistake():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(UsageError, match="free port"),
    ):
        rendezvous(Job(2, 0, f"127.0.0.1:{taken.getsockname()[1]}"))
