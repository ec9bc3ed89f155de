"""Finds steps that the code made and never awaited, which would otherwise be skipped with no error."""

import asyncio
import dis
import sys
import warnings
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from perdure._shared.enums import ErrorCode
from perdure._shared.errors import Failure
from perdure._util import running_workflow
from perdure._workflow.bytecode import cached_for_code
from perdure._workflow.state import WorkflowState

_ON_VARIABLES = frozenset([*dis.haslocal, *dis.hasfree])


@dataclass(slots=True)
class CallSite:
    """Where and when the code made a step or a coroutine."""

    what: str
    filename: str
    line: int
    entry: int
    # How many failed steps and cancels the workflow had seen when this call was made.
    interruptions: int = 0

    def __str__(self) -> str:
        return f"{self.what} is never awaited ({self.filename}, line {self.line})"

    def failure(self) -> Failure:
        advice = "write `await` before it, or call its close() if it is not meant to run, and then rerun"
        return Failure(f"{self}, so it would be skipped; {advice}", code=ErrorCode.INVALID_STATE)


class UnawaitedSteps:
    """Tells a forgotten `await` from a step that the code meant to await later.

    An interruption, which is a failed step or a cancel, may keep the code from reaching the steps that it has
    collected. So an unawaited step does not fail the workflow if there was an interruption after it was made.
    """

    def __init__(self, state: WorkflowState) -> None:
        self._state = state
        # By call number: the steps that have not been awaited yet.
        self.calls: dict[int, CallSite] = {}
        # The first step that the code clearly threw away, for example by ignoring the call's result.
        self.discarded: CallSite | None = None
        # The steps that were garbage collected before they were awaited.
        self._dropped: list[CallSite] = []
        self._gathers: dict[asyncio.Future[Any], CallSite] = {}
        self._interruptions = 0

    def note_call(self, number: int, what: str, caller: FrameType) -> None:
        call = CallSite(
            what, caller.f_code.co_filename, caller.f_lineno, self._state.entries, self._interruptions
        )
        self.calls[number] = call
        if _use_of_result(caller.f_code, caller.f_lasti) == "never read":
            self.note_discarded(call)

    def note_gather(self, gather: "asyncio.Future[Any]", caller: FrameType) -> None:
        """Remember a `gather` whose result is unused.

        Its steps run even with no await, so it is an error only if they are unfinished when the code returns.
        """
        if _use_of_result(caller.f_code, caller.f_lasti):
            self._gathers = {each: call for each, call in self._gathers.items() if not each.done()}
            self._gathers[gather] = CallSite(
                "gather()", caller.f_code.co_filename, caller.f_lineno, self._state.entries
            )

    def note_unawaited_coroutine(self, name: str, frame: FrameType) -> bool:
        """Record a coroutine that was never awaited, if `frame` is discarding it. Return whether it was recorded."""
        if self._state.rules == 1 or not _is_discarding_a_result(frame):
            return False
        self.note_discarded(
            CallSite(f"{name}()", frame.f_code.co_filename, frame.f_lineno, self._state.entries)
        )
        return True

    def note_return(self) -> None:
        """The code has returned, so a remembered `gather` that has not finished was forgotten."""
        for gather, call in self._gathers.items():
            if not gather.done():
                self.note_discarded(call)

    def note_discarded(self, call: CallSite) -> None:
        self.discarded = self.discarded or call

    def note_interruption(self) -> None:
        self._interruptions += 1

    def note_drop(self, number: int, frame: FrameType | None) -> None:
        """Record that the last reference to a step has gone, while `frame` was running."""
        if (call := self.calls.pop(number, None)) is None:
            return
        if call.interruptions == self._interruptions and _is_discarding_a_result(frame):
            self.note_discarded(call)
        else:
            self._dropped.append(call)

    def take_dropped(self, *, code_has_ended: bool) -> tuple[list[CallSite], list[CallSite]]:
        """Remove the steps that can no longer be awaited, and return two lists.

        The first has the steps whose `await` was forgotten. The second has those that a later failure or
        cancel may have kept the code from reaching.
        """
        dropped, self._dropped = self._dropped, []
        if code_has_ended:
            dropped += self.calls.values()
            self.calls.clear()
        return (
            [call for call in dropped if call.interruptions == self._interruptions],
            [call for call in dropped if call.interruptions != self._interruptions],
        )

    @property
    def has_dropped(self) -> bool:
        return bool(self._dropped)


def _use_of_result(code: CodeType, offset: int) -> str:
    """Return "dropped" or "never read" if the result of the call at this offset is unused, and otherwise ""."""
    return _unused_results(code).get(offset, "")


@cached_for_code
def _unused_results(code: CodeType) -> dict[int, str]:
    instructions = list(dis.get_instructions(code))
    # One instruction can load two variables, or store one and load another.
    read = {
        name
        for each in instructions
        if "LOAD" in each.opname and each.opcode in _ON_VARIABLES
        for name in (each.argval if isinstance(each.argval, tuple) else [each.argval])
    }

    unused: dict[int, str] = {}
    for call, following in pairwise(instructions):
        is_dead_store = following.opname == "STORE_FAST" and following.argval not in read
        if call.opname.startswith("CALL") and (is_dead_store or following.opname == "POP_TOP"):
            use = "never read" if is_dead_store else "dropped"
            unused.update(dict.fromkeys(range(call.offset, following.offset), use))
    return unused


def _is_discarding_a_result(frame: FrameType | None) -> bool:
    """Return whether the frame is dropping or testing a call's result, as in `charge(order)` or `if approved():`."""
    if frame is None:
        return False
    for previous, current in pairwise(dis.get_instructions(frame.f_code)):
        if current.offset == frame.f_lasti:
            return previous.opname.startswith("CALL") and current.opname.startswith(
                ("POP_", "TO_BOOL", "UNARY")
            )
    return False


def _warn_unawaited_coroutine(coroutine: Any, _warn: Any = warnings._warn_unawaited_coroutine) -> None:  # type: ignore[attr-defined]
    """Replaces the hook that Python calls for a coroutine that was never awaited, such as a bare
    `asyncio.sleep(60)`.
    """
    unawaited = getattr(running_workflow.find(), "unawaited", None)
    frame = sys._getframe().f_back
    if (
        unawaited is None
        or frame is None
        or not unawaited.note_unawaited_coroutine(coroutine.__name__, frame)
    ):
        _warn(coroutine)


warnings._warn_unawaited_coroutine = _warn_unawaited_coroutine  # type: ignore[attr-defined]
