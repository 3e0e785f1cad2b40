"""A run's metrics, as JSON lines and as TensorBoard events."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

Record: TypeAlias = dict[str, Any]  # one step's line of metrics.jsonl


class MetricsLog:
    """Both logs, begun again from `history` so that a resumed run holds each step once."""

    def __init__(self, lines: Path, events: Path, history: Sequence[Record]) -> None:
        from tensorboardX import RecordWriter

        write_whole(lines, "".join(json.dumps(record) + "\n" for record in history))
        self._lines = lines.open("a", encoding="utf-8")
        events.mkdir(exist_ok=True)
        for old in events.glob("events.out.tfevents.*"):
            old.unlink()
        # Not SummaryWriter: a full disk kills its background thread, and then it blocks for ever.
        name = f"events.out.tfevents.{time.time():.0f}.ddpkit"
        self._events = RecordWriter(str(events.resolve() / name))
        self._events.write(_event(file_version="brain.Event:2").SerializeToString())
        for record in history:
            self._write_event(record)

    def write(self, record: Record) -> None:
        """Add a step, where `tail -f` and TensorBoard see it at once."""
        self._lines.write(json.dumps(record) + "\n")
        self._lines.flush()
        self._write_event(record)
        self._events.flush()

    def sync(self) -> None:
        """Force the lines to disk, so that no checkpoint is ever ahead of them."""
        os.fsync(self._lines.fileno())

    def close(self) -> None:
        try:
            self._lines.close()
        finally:
            self._events.close()

    def _write_event(self, record: Record) -> None:
        event = _event(step=record["step"])
        for name, value in record.items():
            if name != "step" and value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        self._events.write(event.SerializeToString())


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one move, so that a crash leaves the old one or the new, never half."""
    unfinished = path.with_name(f".{path.name}.tmp")
    with unfinished.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def _event(**fields: Any) -> Any:
    from tensorboardX.proto import event_pb2

    return event_pb2.Event(wall_time=time.time(), **fields)
