"""The collectives of a program, as messages between devices, and the report that lists them."""

import html
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ddpkit.costs.hlo import Buffer, Groups
from ddpkit.utils.tables import format_table

PERMUTE = "collective-permute"
# As a ring of p devices, each collective takes this many rounds of p - 1 steps.
RING_ROUNDS = {"all-reduce": 2, "reduce-scatter": 1, "all-gather": 1, "all-to-all": 1}


class Message(NamedTuple):
    """Bytes that go from one device to another. Devices are numbered in the mesh's order."""

    sender: int
    receiver: int
    bytes: float


@dataclass(frozen=True)
class Collective:
    """One operation of a compiled program in which devices exchange data."""

    kind: str  # PERMUTE, or a key of RING_ROUNDS
    groups: Groups  # its replica groups, or the (sender, receiver) pairs of a permute
    buffers: tuple[Buffer, ...]  # unsharded: after an all-gather, before a reduce-scatter
    asked: tuple[Buffer, ...]  # the same buffers, in the dtypes that the source asked for
    inserted: bool = False  # whether the compiler inserted it, with no such call in the source
    source: str = ""
    count: int = 1  # how often it runs in one call
    # On GPUs, this names the JAX operations of the matrix products that overlap the collective.
    products_beside: tuple[str, ...] = field(default=(), compare=False)

    @property
    def bytes(self) -> int:
        """The size of its arrays."""
        return sum(buffer.bytes for buffer in self.buffers)

    @property
    def dtype(self) -> str:
        return _type_names(self.buffers)

    @property
    def asked_dtype(self) -> str:
        return _type_names(self.asked)

    @property
    def bytes_sent(self) -> int:
        """The most that one device sends for it, over all the times that it runs."""
        return int(self.sent_by(1 + max(map(max, self.groups), default=0)).max()) * self.count

    def steps(self) -> list[list[Message]]:
        """The messages of one run, step by step. A built-in collective is modelled as a ring."""
        if self.kind == PERMUTE:
            sends = [Message(a, b, self.bytes) for a, b in self.groups if a != b]
            return [sends] if sends else []
        rounds, largest = RING_ROUNDS[self.kind], max(map(len, self.groups))
        steps: list[list[Message]] = [[] for _ in range(rounds * (largest - 1))]
        for group in self.groups:
            n = len(group)
            for step in range(rounds * (n - 1)):
                hop = step + 1 if self.kind == "all-to-all" else 1  # An all-to-all sends directly.
                steps[step] += [
                    Message(group[i], group[(i + hop) % n], self.bytes / n) for i in range(n)
                ]
        return steps

    def sent_by(self, devices: int) -> np.ndarray:
        """The bytes that each device sends in one run."""
        sent = np.zeros(devices, np.int64)
        for group in self.groups:
            if self.kind != PERMUTE:
                n = len(group)
                sent[list(group)] = math.ceil(RING_ROUNDS[self.kind] * (n - 1) * self.bytes / n)
            elif group[0] != group[1]:
                sent[group[0]] += self.bytes
        return sent


class Loop(NamedTuple):
    """Collectives and inner loops, in the order in which they run, `trips` times over."""

    trips: int
    body: Sequence["Collective | Loop"]

    def counted(self, outer_trips: int = 1) -> Iterator[Collective]:
        """Each collective once, with the number of times that it runs."""
        for part in self.body:
            if isinstance(part, Loop):
                yield from part.counted(outer_trips * self.trips)
            else:
                yield replace(part, count=outer_trips * self.trips)

    def steps(self) -> Iterator[list[Message]]:
        for _ in range(self.trips):
            for part in self.body:
                yield from part.steps()


@dataclass(frozen=True, repr=False)
class Traffic:
    """What one call of a compiled function communicates. A notebook shows a table and a picture.

    - `bytes_by_device`: what each device sends, in the order of the mesh.
    - `bytes_asked`: `bytes_sent` in the source's types. The CPU compiler widens bfloat16.
    - `uncounted`: what the figures leave out.
    - `upper_bound`: whether they include a branch that may not run.

    Each of the `ops` has `kind`, `groups`, `bytes` (unsharded), `dtype`, `asked_dtype`,
    `count` (runs in a call), `bytes_sent`, `inserted` (by the compiler) and `source`. On GPUs,
    `products_beside` names the matrix products that run between its start and the wait for it.
    """

    schedule: Loop
    bytes_by_device: tuple[int, ...]
    bytes_asked: int
    uncounted: tuple[str, ...] = ()
    upper_bound: bool = False

    @property
    def ops(self) -> list[Collective]:
        """The collectives, in the program's order."""
        return list(self.schedule.counted())

    @property
    def bytes_sent(self) -> int:
        """The most that one device sends."""
        return max(self.bytes_by_device)

    @property
    def step_count(self) -> int:
        """How many rounds of messages there are. Each costs one latency."""
        return sum(op.count * len(op.steps()) for op in self.ops)

    def steps(self) -> Iterator[list[Message]]:
        """Every message, step by step, with loops unrolled."""
        return self.schedule.steps()

    @property
    def notes(self) -> list[str]:
        """What a reader of the figures needs to know."""
        notes = [f"Not counted: {what}." for what in self.uncounted]
        if self.upper_bound:
            notes.append("This is an upper bound: each conditional counts as its heaviest branch.")
        if self.bytes_asked != self.bytes_sent:
            notes.append(f"In the types asked for it would send {self.bytes_asked:,} bytes.")
        return notes

    def table(self, with_overlap: bool = False) -> list[str]:
        """The lines of the report's table. `with_overlap` adds a column, which only GPUs fill."""
        return format_table(self._rows(with_overlap), left=(0, 1, 2))

    def __repr__(self) -> str:
        return "\n".join([*self.table(), self._summary(), *self.notes])

    def _repr_html_(self) -> str:
        rows = [
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for i, row in enumerate(self._rows())
            for tag in ["td" if i else "th"]
        ]
        table = "<table>\n" + "".join(f"<tr>{row}</tr>\n" for row in rows) + "</table>\n"
        text = html.escape(" ".join([self._summary(), *self.notes]))
        return f"{table if rows else ''}<p>{text}</p>"

    def _summary(self) -> str:
        if not self.ops:
            return "No collective could be counted." if self.uncounted else "Nothing is sent."
        steps = f"{self.step_count:,} step{'s' * (self.step_count != 1)}"
        return f"The busiest device sends {self.bytes_sent:,} bytes. A call takes {steps}."

    def _rows(self, with_overlap: bool = False) -> list[tuple[str, ...]]:
        """A heading, and one row for each set of identical collectives."""
        times: Counter[tuple[Collective, bool]] = Counter()
        for op in self.ops:
            overlaps = with_overlap and bool(op.products_beside)
            times[replace(op, source="", count=1), overlaps] += op.count
        rows: list[tuple[str, ...]] = [
            (
                op.kind + " (by the compiler)" * op.inserted,
                _format_groups(op, len(self.bytes_by_device)),
                op.dtype + f" (asked: {op.asked_dtype})" * (op.asked != op.buffers),
                f"{op.bytes:,}",
                f"{count:,}",
                f"{op.bytes_sent * count:,}",
                "yes" if overlaps else "no",
            )
            for (op, overlaps), count in times.items()
        ]
        head = ("collective", "devices", "type", "array bytes", "times", "bytes sent", "overlaps")
        return [row if with_overlap else row[:-1] for row in (head, *rows)] if rows else []


def _type_names(buffers: Sequence[Buffer]) -> str:
    return ", ".join(sorted({buffer.dtype for buffer in buffers}))


def _format_groups(op: Collective, devices: int) -> str:
    if op.kind == PERMUTE:
        names, noun = [f"{a}→{b}" for a, b in op.groups], "pairs"
    elif len(op.groups[0]) == devices:
        return f"all {devices}"
    else:
        names, noun = ["{" + ",".join(map(str, group)) + "}" for group in op.groups], "groups"
    return " ".join(names if len(names) <= 4 else [*names[:3], f"… ({len(names)} {noun})"])
