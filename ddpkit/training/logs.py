"""A run's metrics, as JSON lines and as TensorBoard events."""

import errno
import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

Record: TypeAlias = dict[str, Any]  # one step's line of metrics.jsonl


def as_json(metrics: Mapping[str, Any]) -> Record:
    """Metrics as JSON can hold them: numbers or lists, and None for what is not finite."""
    values = {name: np.asarray(x, float) for name, x in metrics.items()}
    return {name: x.tolist() if np.isfinite(x).all() else None for name, x in values.items()}


def as_lines(records: Sequence[Record]) -> bytes:
    """Records as metrics.jsonl holds them."""
    return "".join(json.dumps(record) + "\n" for record in records).encode()


class MetricsLog:
    """Both logs, rewritten from `history` so that a resumed run holds each step once."""

    def __init__(self, lines: Path, events: Path, history: Sequence[Record]) -> None:
        from tensorboardX import RecordWriter

        write_atomically(lines, as_lines(history))
        self._count = len(history)
        self._lines = lines.open("ab", buffering=0)
        events.mkdir(exist_ok=True)
        for old in events.glob("events.out.tfevents.*.ddpkit"):
            old.unlink()
        # Not SummaryWriter: a full disk kills its background thread, and then it blocks for ever.
        name = f"events.out.tfevents.{time.time():.0f}.ddpkit"
        self._events = RecordWriter(str(events.resolve() / name))
        self._events.write(_event(file_version="brain.Event:2").SerializeToString())
        for record in history:
            self._write_event(record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._lines.close()
        finally:
            self._events.close()

    def catch_up(self, history: Sequence[Record]) -> None:
        """Append the records that are new, where `tail -f` and TensorBoard see them at once."""
        for record in history[self._count :]:
            line, start = as_lines([record]), self._lines.seek(0, os.SEEK_END)
            if self._lines.write(line) < len(line):
                self._lines.truncate(start)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._count += 1
            self._write_event(record)
            self._events.flush()

    def sync(self) -> None:
        """Force the lines to disk, so that no checkpoint is ever ahead of them."""
        os.fsync(self._lines.fileno())

    def _write_event(self, record: Record) -> None:
        event = _event(step=record["step"])
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float):
                event.summary.value.add(tag=name, simple_value=value)
        self._events.write(event.SerializeToString())


def write_atomically(path: Path, text: str | bytes) -> None:
    """Replace a file atomically, so that a crash leaves the old one or the new, never half."""
    unfinished = path.with_name(f".{path.name}.tmp")
    try:
        with unfinished.open("wb") as file:
            file.write(text.encode() if isinstance(text, str) else text)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _event(**fields: Any) -> Any:
    from tensorboardX.proto import event_pb2

    return event_pb2.Event(wall_time=time.time(), **fields)
