"""Find the computation that overlaps each asynchronous collective on a GPU.

A compiled program lists its instructions in the order in which they are launched. A collective is
two of them, a start and a wait, and every instruction between the two overlaps it.
"""

import re
from collections.abc import Iterator

from ddpkit.costs.hlo import Instruction, Program

_SYNCHRONOUS = re.compile(r'is_sync\\?":true')
_LIBRARY_MATMUL = re.compile(r'custom_call_target="__(cublas|cudnn)')


def products_beside(program: Program, scope: dict[str, Instruction], start: str) -> tuple[str, ...]:
    """The sources of the matrix products between the instruction `start` and its wait."""
    if _SYNCHRONOUS.search(scope[start].rest):
        return ()
    names = list(scope)
    found: list[str] = []
    for name in names[names.index(start) + 1 :]:
        if scope[name].opcode.endswith("-done") and start in scope[name].operands:
            return tuple(found)
        found += _matmuls(program, scope[name])
    return ()  # The wait is in another computation, so the overlap is unknown.


def _matmuls(program: Program, instruction: Instruction) -> Iterator[str]:
    if instruction.opcode in ("dot", "convolution") or _LIBRARY_MATMUL.search(instruction.rest):
        yield instruction.source
    elif instruction.opcode in ("fusion", "call", "conditional", "while"):
        for name in re.findall(r"\bbody=%?([\w.\-]+)", instruction.rest) or instruction.called:
            for inner in program.computations[name].values():
                yield from _matmuls(program, inner)
