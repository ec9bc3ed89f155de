"""How a workflow's code ended, and whether it may end like that where it did."""

import asyncio
import traceback

from perdure._errors import HistoryMismatch
from perdure._workflow.execution import ContinueAsNew, Execution


def continuation(error: BaseException | None) -> ContinueAsNew | None:
    """Also from inside a task group."""
    while isinstance(error, BaseExceptionGroup):
        found = error.subgroup(ContinueAsNew)
        error = found.exceptions[0] if found else None
    return error if isinstance(error, ContinueAsNew) else None


def ended_by_cancellation(execution: Execution) -> bool:
    return execution.was_cancelled and isinstance(execution.error, asyncio.CancelledError)


def refuse_error_in_replay(execution: Execution) -> None:
    """The code got past this point before, so an error here means that it has changed."""
    error = execution.error
    if error is None or not execution.is_replaying or continuation(error) or ended_by_cancellation(execution):
        return

    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if "/perdure/_" not in frame.filename
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    raise HistoryMismatch(
        f"workflow {execution.handler.name!r} raised in replay, after step {execution.recorded_steps}: "
        f"{type(error).__name__}: {error}{place}"
    ) from error
