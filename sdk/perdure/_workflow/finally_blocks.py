"""Tells whether workflow code is in a `finally` block or an `__aexit__`, which a cancel must let it finish.

`sys.exception()` shows clean-up that an error led to. The interpreter does not record that code has reached such a
block with no error, but the bytecode shows it. The compiler emits the block twice: once for the normal path, and
once for the path that only an exception can take.
"""

import asyncio
import dis
from itertools import pairwise
from types import CodeType, FrameType

from perdure._workflow.bytecode import cached_for_code

_LOOP_CODE = asyncio.Handle._run.__code__
_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])
_NEVER_FALL_THROUGH = (
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE_VARARGS",
    "RERAISE",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
)
_AWAITS_AENTER = 1


def is_in_finally(frame: FrameType | None) -> bool:
    """Return whether this frame, or one of its callers in the same task, is in a `finally` block or `__aexit__`."""
    while frame is not None and (code := frame.f_code) is not _LOOP_CODE:
        if frame.f_lasti in _finally_offsets(code):
            return True
        frame = frame.f_back
    return False


@cached_for_code
def _finally_offsets(code: CodeType) -> frozenset[int]:
    """Return the offsets of the instructions on the normal path that have a copy on an exception's path."""
    instructions = list(dis.get_instructions(code))
    # An `async for` ends by an exception although nothing has gone wrong, so the code after it is a normal path too.
    normal = _reached(instructions, [0, *_indexes_of("END_ASYNC_FOR", instructions)])
    in_handlers = _reached(instructions, _indexes_of("PUSH_EXC_INFO", instructions), until="POP_EXCEPT")
    copies = {(each.opname, each.positions) for each in instructions if each.offset in in_handlers}

    offsets: set[int] = set()
    is_entering = False
    for each, following in pairwise(instructions):
        # The await of `__aenter__` is left out. It has the same position in the source as that of `__aexit__`.
        if each.opname == "GET_AWAITABLE":
            is_entering = each.arg == _AWAITS_AENTER
        if each.offset in normal and not is_entering and (each.opname, each.positions) in copies:
            offsets.update(range(each.offset, following.offset))
        if each.opname == "JUMP_BACKWARD_NO_INTERRUPT":
            is_entering = False
    return frozenset(offsets)


def _indexes_of(opname: str, instructions: list[dis.Instruction]) -> list[int]:
    return [index for index, each in enumerate(instructions) if each.opname == opname]


def _reached(instructions: list[dis.Instruction], unvisited: list[int], until: str = "") -> set[int]:
    """Return the offsets that the code can reach, without an exception, from the instructions at these indexes."""
    index_at = {each.offset: index for index, each in enumerate(instructions)}
    reached: set[int] = set()
    while unvisited:
        index = unvisited.pop()
        if index == len(instructions) or (each := instructions[index]).offset in reached:
            continue

        reached.add(each.offset)
        if each.opcode in _JUMPS and each.opname != "END_ASYNC_FOR":
            unvisited.append(index_at[each.argval])
        if not each.opname.startswith(_NEVER_FALL_THROUGH) and each.opname != until:
            unvisited.append(index + 1)
    return reached
