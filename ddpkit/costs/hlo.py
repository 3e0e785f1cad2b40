"""Read HLO, the text in which XLA prints a program. One line is one instruction:

%sum = f32[8,3]{1,0} all-reduce(%x), replica_groups={{0,1},{2,3}}, to_apply=%add
"""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

Groups: TypeAlias = tuple[tuple[int, ...], ...]

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+).*\{\s*$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_ARRAY = re.compile(r"([a-z]\w*)\[([^\]]*)\]")
_CALLED = "calls|to_apply|called_computations|branch_computations|(?:true|false)_computation"
_FAMILIES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}


class Unreadable(Exception):
    """A part of the program is written in a form that this reader does not know."""


class Buffer(NamedTuple):
    """An array's dtype, as NumPy names it, and its number of elements."""

    dtype: str
    elements: int

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.ceil(self.elements * (int(bits[0]) if bits else 8) / 8)


@dataclass(frozen=True)
class Instruction:
    """One line of a program. Its parts stay text until they are asked for."""

    result: str
    opcode: str
    rest: str  # all that follows the opcode's opening bracket

    def find(self, pattern: str) -> str | None:
        """What the first group of a regular expression matches after the opcode."""
        found = re.search(pattern, self.rest)
        return found[1] if found else None

    @property
    def operands(self) -> list[str]:
        # Operands may come with their types and layouts, which hold commas and brackets.
        bare = re.sub(r"\[[^\]]*\]|\{[^}]*\}|/\*.*?\*/", "", self.rest).partition(")")[0]
        return [part.split()[-1].lstrip("%") for part in bare.split(",") if part.strip()]

    @property
    def buffers(self) -> list[Buffer]:
        """The arrays that the instruction makes: several if it returns a tuple."""
        return [_buffer(*array) for array in _ARRAY.findall(self.result)]

    @property
    def called(self) -> list[str]:
        """The computations that a call, a fusion or a conditional runs."""
        lists = re.findall(rf"\b(?:{_CALLED})=(\{{[^}}]*\}}|[%\w.\-]+)", self.rest)
        return re.findall(r"[\w.\-]+", " ".join(lists))

    @property
    def source(self) -> str:
        """The JAX operation that this instruction came from, as in "jit(step)/shard_map/psum"."""
        return self.find(r'op_name="([^"]*)"') or ""


@dataclass(frozen=True)
class Program:
    """Computations (HLO's functions) by name, each a mapping of names to instructions."""

    computations: dict[str, dict[str, Instruction]]
    entry: str
    devices: int


def parse(text: str) -> Program:
    """The program in the text that `compiled.as_text()` returns."""
    computations: dict[str, dict[str, Instruction]] = {}
    body: dict[str, Instruction] = {}
    entry = None
    for line in text.splitlines():
        if found := _INSTRUCTION.match(line):
            body[found[1]] = Instruction(found[2], found[3], found[4])
        elif found := _COMPUTATION.match(line):
            body = computations[found[2]] = {}
            entry = found[2] if found[1] else entry
    if entry is None or not computations[entry]:
        raise Unreadable("the compiler gave no program text")
    counts = re.findall(r"\b(?:replica_count|num_partitions)=(\d+)", text.lstrip().split("\n")[0])
    return Program(computations, entry, math.prod(map(int, counts)))


def device_groups(instruction: Instruction, devices: int) -> Groups:
    """The (sender, receiver) pairs of a permute, or the replica groups of another collective."""
    listed = instruction.find(r"(?:replica_groups|source_target_pairs)=\{((?:\{[\d,]*\},?)*)\}")
    if listed == "" and "source_target_pairs" not in instruction.rest:
        return (tuple(range(devices)),)
    if listed is not None:  # {{0,2},{1,3}}
        return tuple(_numbers(group) for group in re.findall(r"\{([\d,]*)\}", listed))
    if found := re.search(r"replica_groups=\[(\d+),\d+\]<=(\S+)", instruction.rest):
        grid = _iota(found[2]).reshape(int(found[1]), -1)  # [2,2]<=[2,2]T(1,0)
    elif found := re.search(
        r"replica_groups=mesh\[([^\]]*)\](?:, device_ids=\((\S+)\))? \{([^}]*)\}", instruction.rest
    ):
        grid = _along_mesh_axes(*found.groups())  # mesh['x'=2,'y'=2] {'x'}
    else:
        raise Unreadable("its device groups are in an unknown form")
    return tuple(map(tuple, grid.tolist()))


def _along_mesh_axes(mesh: str, order: str | None, axes: str) -> np.ndarray:
    """A row for each set of devices that differ only along `axes`."""
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh)}
    ids = np.arange(math.prod(sizes.values())) if order is None else _iota(order)
    where = np.indices(list(sizes.values())).reshape(len(sizes), -1)
    outside, inside = dict(zip(sizes, where, strict=True)), []
    # 'x':(2)4 is a part of axis x: split it into factors 2, 4 and the rest, and take the 4.
    for name, before, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", axes):
        stride = sizes[name] // (int(before) * int(size)) if size else 1
        inside.append(outside[name] // stride % int(size or sizes[name]))
        outside[name] = outside[name] - inside[-1] * stride
    members = math.prod(int(position.max()) + 1 for position in inside)
    return ids[np.lexsort([*outside.values(), *inside][::-1])].reshape(-1, members)


def _iota(text: str) -> np.ndarray:
    """Device numbers: "[4,2]T(1,0)" is 0 to 7 as 4 by 2, transposed; "3,1,2,0" is itself."""
    found = re.match(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", text)
    if not found:
        return np.array(_numbers(text))
    shape = _numbers(found[1])
    grid = np.arange(math.prod(shape)).reshape(shape)
    return (grid.transpose(_numbers(found[2])) if found[2] else grid).ravel()


def _buffer(hlo_type: str, shape: str) -> Buffer:
    found = re.fullmatch(r"(bf|[fsuc])(\d+)(\w*)", hlo_type)
    if "?" in shape or not (found or hlo_type == "pred"):
        raise Unreadable(f"the size of {hlo_type}[{shape}] is unknown")
    dtype = f"{_FAMILIES[found[1]]}{found[2]}_{found[3]}".rstrip("_") if found else "bool"
    return Buffer(dtype, math.prod(_numbers(shape)))


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
