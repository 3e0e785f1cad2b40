"""The folder that `fit` writes: metrics and checkpoints, under a lock."""

import contextlib
import errno
import itertools
import json
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from ddpkit.errors import UsageError
from ddpkit.processes import is_leader
from ddpkit.training.checkpoint_files import SUBFOLDER, list_checkpoints, local_path
from ddpkit.training.logs import MetricsLog, Record, as_lines, write_atomically

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Folder:
    """Every process may read the folder; only the leader calls the methods that write."""

    def __init__(self, path: str | Path) -> None:
        self.path = local_path(path)
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "tensorboard"
        self.checkpoints = self.path / SUBFOLDER
        self._lock = filelock.FileLock(self.path / ".lock", timeout=0)  # its holder may re-enter

    def require_unused(self) -> None:
        """Refuse a folder in which a new run would write over something."""
        if self._log_bytes().strip() or list_checkpoints(self.checkpoints):
            raise UsageError(
                f"{self.path} already holds a run: pass resume=True to go on with it, or choose "
                "another out"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second run out. The system releases the lock however the process ends."""
        if self.path.is_file():
            raise UsageError(f"{self.path} is a file: give a new folder")
        with self._explaining_a_full_disk(), contextlib.ExitStack() as stack:
            if is_leader():
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    if _supports_locks(self.path):
                        stack.enter_context(self._lock)
                except filelock.Timeout:
                    raise UsageError(
                        f"another process is training in {self.path}: stop it first, or choose "
                        "another folder"
                    ) from None
            yield

    def set_aside_after(self, resumed_from: Path) -> None:
        """Rename the later checkpoints. They are damaged, or the run would have resumed there."""
        # Compare numbers and not steps, since `save` may number a checkpoint above its step.
        for path in list_checkpoints(self.checkpoints):
            if int(path.name) > int(resumed_from.name):
                path.rename(_unused(path, ".damaged{}"))

    def open_log(self, step: int) -> MetricsLog:
        """Open the logs to go on from `step`. Whatever they hold beyond that is set aside."""
        history, stored = self.history(step), self._log_bytes()
        kept = as_lines(history)
        if not stored.startswith(kept):
            write_atomically(copy := _unused(self.metrics, ".damaged{}.jsonl"), stored)
            warnings.warn(
                f"{self.metrics} is damaged or was edited: going on with the {len(history)} "
                f"records that can be read, and keeping the file as it was in {copy.name}",
                stacklevel=3,
            )
        elif stored != kept:  # steps that no checkpoint holds, and that will be taken again
            write_atomically(_unused(self.metrics, ".unsaved{}.jsonl"), stored.removeprefix(kept))
        return MetricsLog(self.metrics, self.events, history)

    def history(self, last_step: float = float("inf")) -> list[Record]:
        """The records up to `last_step`, in order. Malformed lines are left out."""
        records = filter(None, map(_parse_record, self._log_bytes().splitlines()))
        by_step = {record["step"]: record for record in records}
        return [by_step[step] for step in sorted(by_step) if step <= last_step]

    def _log_bytes(self) -> bytes:
        return self.metrics.read_bytes() if self.metrics.exists() else b""

    @contextlib.contextmanager
    def _explaining_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_SPACE:
                raise
            explained = UsageError(
                f"could not write in {self.path} ({error.strerror}): the disk is full, so free "
                "some space and resume; earlier checkpoints are untouched"
            )
            vars(explained).update(vars(error))  # `fit` attaches the last good state to its errors
            raise explained from error


def _supports_locks(folder: Path) -> bool:
    """Some clusters' file systems have no `flock`, and a run there goes without a lock.

    filelock would fall back to a marker file, which outlives a crash and locks a requeued job out.
    """
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


def _parse_record(line: bytes) -> Record | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        record = json.loads(line)
        if isinstance(record["step"], int) and isinstance(record["loss"], int | float):
            return dict(record) if record["step"] > 0 else None
    return None


def _unused(path: Path, suffix: str) -> Path:
    names = (path.with_suffix(suffix.format(i or "")) for i in itertools.count())
    return next(name for name in names if not name.exists())
