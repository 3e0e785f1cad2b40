"""What a function really sends between devices, read from its compiled program."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ddpkit.costs import hlo
from ddpkit.costs.messages import PERMUTE, RING_ROUNDS, Collective, Loop, Traffic
from ddpkit.costs.overlap import products_beside
from ddpkit.errors import UsageError

_COMMUNICATES = re.compile(r"(all|collective|ragged-all)-.*|send|recv")
# Hand-written kernels and library calls may send messages that the program does not show.
_OPAQUE_TARGET = re.compile(
    r"nccl|nvshmem|mosaic|tpu_custom_call|collective|all.?(reduce|gather|to.?all)|reduce.?scatter",
    re.IGNORECASE,
)
_TPU_TILES = re.compile(r"\]\{[\d,]*:T\(\d")  # in a layout, as in f32[8,128]{1,0:T(8,128)}
USE_SIMULATED_DEVICES = "start Python with JAX_PLATFORMS=cpu, and measure on simulated devices"


class UncountedTraffic(UserWarning):
    """A program communicates in a way that `traffic` cannot count."""


def traffic(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Traffic:
    """What one call of `fn(*args)` communicates. This compiles `fn` and does not run it.

    `fn` is a result of `jax.jit` or `jax.pmap`, a strategy's `step`, or anything that `jax.jit`
    accepts. What cannot be counted is named in a warning, and in the result's `uncounted`.
    """
    if not callable(fn):
        raise UsageError(
            f"traffic needs a function, not {type(fn).__name__}: write traffic(fn, x), "
            "not traffic(fn(x))"
        )
    staged: Any = fn if hasattr(fn, "lower") else jax.jit(fn)
    lowered = staged.lower(*args, **kwargs)
    compiled = lowered.compile().as_text() or ""
    if _TPU_TILES.search(compiled):  # Its loops have no trip count, and fusions hide collectives.
        raise UsageError(f"traffic cannot read a TPU's programs: {USE_SIMULATED_DEVICES}")
    report = read_traffic(compiled, lowered.as_text("hlo"))
    for what in report.uncounted:
        warnings.warn(f"traffic did not count {what}", UncountedTraffic, stacklevel=2)
    return report


def read_traffic(compiled: str, source: str | None = None) -> Traffic:
    """The traffic in HLO text. `source`, the text before compilation, shows what was asked for."""
    try:
        program = hlo.parse(compiled)
        reader = _Reader(program, None if source is None else hlo.parse(source))
    except hlo.Unreadable as reason:
        return Traffic(Loop(1, []), (0,), 0, (f"anything, because {reason}",))
    body, (sent, asked) = reader.computation(program.entry)
    return Traffic(
        Loop(1, body),
        tuple(sent.tolist()),
        int(asked.max()),
        tuple(dict.fromkeys(reader.uncounted)),
        reader.upper_bound,
    )


class _Tally(NamedTuple):
    """The collectives in a part of a program, and the bytes that each device sends for them."""

    body: list[Collective | Loop]
    sent: np.ndarray  # (2, devices): bytes in the compiled types, and in the types asked for


class _Reader:
    """Walks a program from its entry, into every call, loop and branch."""

    def __init__(self, program: hlo.Program, source: hlo.Program | None) -> None:
        self.program = program
        self.requests = None if source is None else _SourceCollectives(source, program.devices)
        self.uncounted: list[str] = []
        self.upper_bound = False

    def computation(self, name: str) -> _Tally:
        scope = self.program.computations[name]
        parts = []
        for label, instruction in scope.items():
            try:
                found = self.instruction(instruction, scope)
                if found and instruction.opcode.endswith("-start"):
                    found = _with_overlap(found, products_beside(self.program, scope, label))
                parts += found
            except hlo.Unreadable as reason:
                self.uncounted.append(f"one {instruction.opcode}{_where(instruction)}: {reason}")
        sent = sum((part.sent for part in parts), np.zeros((2, self.program.devices), np.int64))
        return _Tally([item for part in parts for item in part.body], sent)

    def instruction(self, it: hlo.Instruction, scope: dict[str, hlo.Instruction]) -> list[_Tally]:
        if it.opcode.endswith(("-done", "-update")):  # An asynchronous op is counted at its start.
            return []
        if op := _collective(it, scope, self.program.devices):
            op = self.requests.annotate(op) if self.requests else op
            both = [op, replace(op, buffers=op.asked)]
            sent = np.stack([version.sent_by(self.program.devices) for version in both])
            return [_Tally([op], sent)] if sent.any() else []
        if it.opcode == "while":
            return self.loop(it)
        if it.opcode == "conditional":
            return [self.conditional(it)]
        if _may_communicate(it):
            raise hlo.Unreadable("this operation's messages are unknown")
        return [self.computation(name) for name in it.called]

    def loop(self, it: hlo.Instruction) -> list[_Tally]:
        condition, body = (
            self.computation(str(it.find(rf"\b{part}=%?([\w.\-]+)")))
            for part in ["condition", "body"]
        )
        if not (condition.body or body.body):
            return []
        known = it.find(r'known_trip_count\\?":\{\\?"n\\?":\\?"(\d+)')
        if known is None:
            self.uncounted.append(f"any pass but the first of a loop of unknown length{_where(it)}")
        trips = int(known or 1)
        loop = Loop(trips, condition.body + body.body)
        passes = _Tally([loop], trips * (condition.sent + body.sent))
        return [passes, condition]  # The condition runs once more than the body.

    def conditional(self, it: hlo.Instruction) -> _Tally:
        branches = [self.computation(name) for name in it.called]
        most = np.max([branch.sent for branch in branches], axis=0)
        self.upper_bound |= any((branch.sent != most).any() for branch in branches)
        return _Tally(max(branches, key=lambda branch: branch.sent[0].max()).body, most)


class _SourceCollectives:
    """The collectives of the program before compilation, to compare with the compiled ones."""

    def __init__(self, source: hlo.Program, devices: int) -> None:
        self.asked: dict[Any, list[hlo.Buffer]] = defaultdict(list)
        for scope in source.computations.values():
            for instruction in scope.values():
                try:
                    op = _collective(instruction, scope, devices)
                except hlo.Unreadable:  # `_Reader` reports it when it reads the compiled program.
                    continue
                if op:
                    self.asked[op.kind, frozenset(op.groups)] += op.buffers

    def annotate(self, op: Collective) -> Collective:
        """The compiler merges and renames collectives, so arrays are matched by their length."""
        requests = self.asked.get((op.kind, frozenset(op.groups)), [])
        asked = []
        for buffer in op.buffers:
            alike = [request for request in requests if _may_become(request, buffer)]
            if len(alike) > 1:  # The last match stays, in case its function is inlined twice.
                requests.remove(alike[0])
            asked.append(alike[0] if alike else buffer)
        return replace(op, asked=tuple(asked), inserted=not requests)


def _with_overlap(tallies: list[_Tally], products: tuple[str, ...]) -> list[_Tally]:
    def marked(part: Collective | Loop) -> Collective | Loop:
        return part if isinstance(part, Loop) else replace(part, products_beside=products)

    return [_Tally(list(map(marked, body)), sent) for body, sent in tallies]


def _may_become(request: hlo.Buffer, compiled: hlo.Buffer) -> bool:
    """Whether `compiled` is the requested buffer, or the same buffer upcast by the compiler."""
    is_float = "float" in request.dtype and "float" in compiled.dtype
    return request == compiled or (
        is_float and request.elements == compiled.elements and request.bytes < compiled.bytes
    )


def _collective(
    it: hlo.Instruction, scope: dict[str, hlo.Instruction], devices: int
) -> Collective | None:
    kind = it.opcode.removesuffix("-start")
    if kind != PERMUTE and kind not in RING_ROUNDS:
        return None
    groups = hlo.device_groups(it, devices)
    if any(device >= devices for group in groups for device in group):
        raise hlo.Unreadable(f"it names more devices than the program's {devices}")
    # Sizes come from the operands: the result of a "-start" also holds them, and scratch space.
    copies = len(groups[0]) if kind == "all-gather" else 1
    buffers = tuple(
        hlo.Buffer(dtype, elements * copies)
        for operand in it.operands
        for dtype, elements in scope[operand].buffers
    )
    if kind == "all-to-all" and len(set(buffers)) == 1:  # They are one array's chunks.
        buffers = (hlo.Buffer(buffers[0].dtype, buffers[0].elements * len(buffers)),)
    return Collective(kind, groups, buffers, buffers, source=it.source)


def _may_communicate(it: hlo.Instruction) -> bool:
    if "is_host_transfer=true" in it.rest:
        return False
    target = it.find(r'custom_call_target="([^"]*)"') or ""
    return bool(
        _COMMUNICATES.fullmatch(it.opcode)
        or _OPAQUE_TARGET.search(target)
        or it.find(r"\b(replica_groups|source_target_pairs)=")
    )


def _where(it: hlo.Instruction) -> str:
    return f" at {it.source}" if it.source else ""
