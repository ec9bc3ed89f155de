"""Turns what a workflow's code did into the result of its turn."""

from perdure import _limits as limits
from perdure._errors import InvalidRequest
from perdure._levels import wire_level
from perdure._worker import outcomes
from perdure._workflow import endings
from perdure._workflow.execution import Execution, Told
from perdure.v1 import worker_service_pb2 as wire

_STEPS_BYTES = 16 * limits.MIB
_LOGS_BYTES = 4 * limits.MIB


def stalled(why: str) -> wire.Result:
    return wire.Result(turn=wire.TurnResult(stalled=limits.cut(why, limits.ERROR_MESSAGE_BYTES)))


def turn_result(execution: Execution) -> wire.Result:
    result, values = wire.Result(), execution.values_in_use
    turn = result.turn
    turn.consumed = execution.entries
    try:
        if values is not None:
            if not execution.is_replaying and (patch := values.patch()):
                result.patch.CopyFrom(patch)
            values.rebase()

        if execution.has_ended:
            _add_ending(execution, turn)
        else:
            _add_steps(execution, turn)
    except InvalidRequest as error:
        turn.failure.CopyFrom(outcomes.describe(error))

    if values is not None:
        values.mask_secrets()
    told = execution.told
    if told.cancels or told.patches or told.logs or told.secrets:
        unsent = [each for each in told.cancels if each.step > execution.recorded_steps]
        execution.told = Told(unsent, {}, [], [])

        turn.cancels.extend(each for each in told.cancels if each.step <= execution.recorded_steps)
        turn.patches.update(told.patches)
        _add_notes(told, result.notes)
    return result


def _add_steps(execution: Execution, turn: wire.TurnResult) -> None:
    room = _STEPS_BYTES
    while execution.unrecorded and room > 0:
        asked = execution.unrecorded.popleft()
        turn.steps.append(asked.new)
        room -= asked.new.ByteSize()

    execution.recorded_steps += len(turn.steps)
    turn.more = bool(execution.unrecorded)


def _add_ending(execution: Execution, turn: wire.TurnResult) -> None:
    assert execution.main is not None
    error = execution.error

    if error is None:
        output = execution.handler._signature.output.pack(execution.main.result(), "output")
        output.check_size("output")
        turn.output_json, turn.output_hints = output
    elif continued := endings.continuation(error):
        continued.input.check_size("the input of continue_as_new")
        turn.continue_input_json, turn.continue_input_hints = continued.input
    elif endings.ended_by_cancellation(execution):
        turn.cancelled.SetInParent()
    else:
        turn.failure.CopyFrom(outcomes.describe(error))
        turn.failed_at = execution.met_at(error)


def _add_notes(told: Told, notes: wire.Notes) -> None:
    """They go with the result, so the lines of a turn that is lost and taken again are stored once."""
    notes.secrets_json.extend(told.secrets)
    room = _LOGS_BYTES
    for message, level in told.logs:
        if (room := room - limits.size_of(message)) < 0:
            notes.logs.add(message=f"too much was logged in one turn{limits.CUT_MARKER}")
            return
        notes.logs.add(message=message, level=wire_level(level))
