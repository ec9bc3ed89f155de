"""The `Poll` option: checks each fetch's output against the condition, and schedules the next fetch."""

from decimal import Decimal, InvalidOperation
from typing import Any

from perdure._shared.enums import StageStatus
from perdure._shared.validation import poll_interval
from perdure.v1 import pipeline_pb2
from perdure_server.core import json_paths
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.kinds.handler import HandlerKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage

_LITERALS = {None: "null", True: "true", False: "false"}


def condition_is_met(poll: pipeline_pb2.Poll, fetches: int, output_json: str) -> bool:
    """Return whether this output ends the poll. `fetches` counts the successful fetches, including this one."""
    if fetches < poll.min_attempts:
        return False

    try:
        value = json_paths.follow(json_paths.DECODER.decode(output_json), poll.path)
    except LookupError:
        return False
    return _equals(value, poll.equals) if poll.HasField("equals") else _is_nonempty(value)


def sleep_until_next(
    run: Run, stage: Stage, poll: pipeline_pb2.Poll, output_json: str, ctx: DecisionContext
) -> None:
    """Store a fetch's output, reset the count of retries, and let the stage sleep until the poll's next fetch."""
    transitions.save_output(run, stage, output_json, ctx)
    state = HandlerKind.of(stage)
    state.retries_in_a_row = state.loss_count = 0
    transitions.move(run, stage, StageStatus.SLEEPING, ctx, due_at=ctx.now + poll_interval(poll))


def _equals(value: Any, wanted: str) -> bool:
    if isinstance(value, dict | list):
        return False
    if isinstance(value, json_paths.Number) and _is_same_number(value, wanted):
        return True
    text: str = value if isinstance(value, str) else _LITERALS[value]
    return text.casefold() == wanted.casefold()


def _is_same_number(one: str, other: str) -> bool:
    try:
        return Decimal(one) == Decimal(other)
    except InvalidOperation:
        return False


def _is_nonempty(value: Any) -> bool:
    return bool(value.strip() if isinstance(value, str) else value)
