"""A process's rank, the world size and the coordinator's address, from flags or a scheduler.

JAX's cluster detection supplies the coordinator. It cannot supply the rest: it does not know how
many processes share a machine, takes a Slurm batch script for a whole job, and lacks Open MPI 5.
"""

import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ddpkit.errors import UsageError
from ddpkit.utils import compat

LOOPBACK = "127.0.0.1"
JOIN_SECONDS = 45.0  # how long the first worker to arrive waits for the last


@dataclass(frozen=True)
class Job:
    """One process's place in a distributed run. Rank 0 listens at `coordinator`."""

    processes: int = 1  # the world size
    process_id: int = 0  # the rank
    coordinator: str = ""
    local_processes: int = 1  # the number of processes on this machine
    local_id: int = 0  # the local rank
    timeout: float = JOIN_SECONDS

    @property
    def worker_name(self) -> str:
        """What error messages call this process."""
        return f"worker {self.process_id} on {socket.gethostname()}"

    def variables(self) -> dict[str, str]:
        """The environment variables through which `ddpkit launch` passes this job to a worker."""
        return {name: str(getattr(self, field)) for field, name in _LAUNCH.items()}


_LAUNCH = {
    "processes": "DDPKIT_PROCESSES",
    "process_id": "DDPKIT_PROCESS_ID",
    "local_processes": "DDPKIT_LOCAL_PROCESSES",
    "local_id": "DDPKIT_LOCAL_ID",
    "coordinator": "DDPKIT_COORDINATOR",
    "timeout": "DDPKIT_JOIN_TIMEOUT",
}
_OPEN_MPI = {
    "processes": "OMPI_COMM_WORLD_SIZE",
    "process_id": "OMPI_COMM_WORLD_RANK",
    "local_processes": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "local_id": "OMPI_COMM_WORLD_LOCAL_RANK",
}
# Only srun sets the STEP variables. A batch script itself is one process, whatever its --ntasks.
_SLURM = {
    "processes": "SLURM_STEP_NUM_TASKS",
    "process_id": "SLURM_PROCID",
    "local_id": "SLURM_LOCALID",
}


def find_job(
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    timeout: float | None = None,
) -> Job:
    """This process's job. Omitted arguments come from `ddpkit launch`, Open MPI or Slurm."""
    if processes == 1 and not process_id:
        return Job()
    job, scheduler = _from_environment()
    if job is None:
        if coordinator is None and processes is None and process_id is None:
            return Job()
        if coordinator is None or processes is None or process_id is None:
            raise UsageError(
                "--coordinator, --processes and --process-id go together: give all three, or "
                "start the processes with `ddpkit launch --processes N -- ...`, srun or mpirun"
            )
        job = Job()
    given = {
        "coordinator": coordinator,
        "processes": processes,
        "process_id": process_id,
        "timeout": timeout,
    }
    job = replace(job, **{name: x for name, x in given.items() if x is not None})  # type: ignore[arg-type]
    if scheduler and job.processes > 1 and not job.coordinator:
        job = replace(job, coordinator=_detect_coordinator(scheduler, job))
    return validated(job)


def validated(job: Job) -> Job:
    """Return `job`, or raise an error that names the flag with an impossible value."""
    if job.processes < 1:
        raise UsageError(f"--processes is {job.processes}: use 1 or more")
    if not 0 <= job.process_id < job.processes:
        raise UsageError(f"--process-id is {job.process_id}: use 0 to {job.processes - 1}")
    if not 0 < job.timeout <= 86_400:
        raise UsageError(f"--join-timeout is {job.timeout:g}: use seconds above 0, up to a day")
    if job.processes > 1:
        split_address(job.coordinator)
    return job


def split_address(address: str) -> tuple[str, int]:
    """The host and port of "node1:8476" or "[::1]:8476"."""
    found = re.fullmatch(
        r"(?:\[([\da-fA-F:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*)):(\d{1,5})", address
    )
    if not found or not 0 < int(found[3]) < 2**16:
        raise UsageError(
            f"--coordinator is {address!r}: use HOST:PORT, with the machine of process 0 and a "
            "free port, as in node1:8476"
        )
    return found[1] or found[2], int(found[3])


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach `host`."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listening_host(host: str) -> str:
    """Where rank 0 listens: at an IP address if `host` is one, or else on all interfaces."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:  # Debian resolves a machine's own name to loopback, so do not resolve it
        return LOOPBACK if host == "localhost" else "0.0.0.0"


def _from_environment() -> tuple[Job | None, str | None]:
    """The job, and JAX's name for its scheduler. Slurm is last, as srun may start a launcher."""
    if job := _read(_LAUNCH):
        return job, None
    if job := _read(_OPEN_MPI):
        return job, "ompi"
    if job := _read(_SLURM):
        return replace(job, local_processes=_slurm_local_processes()), "slurm"
    return None, None


def _read(names: Mapping[str, str]) -> Job | None:
    if not (names["processes"] in os.environ and names["process_id"] in os.environ):
        return None
    values = {}
    for field, name in names.items():
        default = getattr(Job, field)
        try:
            values[field] = type(default)(os.environ.get(name, default))
        except ValueError:
            raise UsageError(f"{name} is {os.environ[name]!r}: set a number, or unset it") from None
    return Job(**values)


def slurm_gpus_per_task() -> int:
    """The value of `--gpus-per-task` if this process is itself a Slurm task, or else 0."""
    if _from_environment()[1] != "slurm":
        return 0
    asked = os.environ.get("SLURM_GPUS_PER_TASK", "")  # "2", or "a100:2"
    resources = os.environ.get("SLURM_TRES_PER_TASK", "")  # "cpu=8,gres/gpu:a100=2"
    found = re.search(r"(\d+)$", asked) or re.search(r"gpu\b[^,]*?[:=](\d+)(?:,|$)", resources)
    return int(found[1]) if found else 0


def _slurm_local_processes() -> int:
    """Slurm writes "2(x3),1" for two tasks on each of three machines and one on the fourth."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    tasks = [int(count) for count, machines in groups for _ in range(int(machines or 1))]
    return tasks[int(os.environ.get("SLURM_NODEID", 0))]


def _detect_coordinator(scheduler: str, job: Job) -> str:
    address = compat.detected_coordinator(scheduler)
    if address is None:
        raise UsageError(
            f"this is process {job.process_id} of {job.processes}, but JAX cannot tell where "
            "process 0 is (Open MPI 5 does not say): add --coordinator HOST:PORT"
        )
    host, _, port = address.rpartition(":")
    if job.local_processes == job.processes:  # a job on one machine opens no port to the network
        host = LOOPBACK
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
