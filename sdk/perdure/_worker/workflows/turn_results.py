"""Turns what a workflow's code did into the result of its turn."""

from perdure._shared import limits, truncation
from perdure._shared.errors import InvalidRequest
from perdure._shared.log_levels import wire_level
from perdure._worker import outcomes
from perdure._workflow.failures import errors
from perdure._workflow.instance import Execution, Told
from perdure._workflow.values import WorkflowValues
from perdure.v1 import worker_service_pb2 as wire

_STEPS_BYTES = 16 * limits.MIB
# A turn ends with the start that passes this count, and so stays under the server's limit.
_STARTED_STAGES = limits.STAGES_STARTED_BY_TURN - limits.STAGES
_LOGS_BYTES = 4 * limits.MIB
_NOTHING_TOLD = Told()


def stalled(why: str) -> wire.Result:
    return wire.Result(turn=wire.TurnResult(stalled=truncation.cut(why, limits.ERROR_MESSAGE_BYTES)))


def turn_result(execution: Execution) -> wire.Result:
    result, values = wire.Result(), execution.values_in_use
    turn = result.turn
    turn.consumed = execution.entries
    if checksums := execution.renames.checksums:
        turn.unmatched_names.extend(sorted(checksums))
    try:
        if values is not None:
            if not execution.is_replaying and (patch := values.patch()):
                result.patch.CopyFrom(patch)
            values.rebase()
        if isinstance(values, WorkflowValues):
            turn.published.update(values.checksums)

        if execution.has_ended:
            _add_ending(execution, turn)
        else:
            _add_steps(execution, turn)
            if (untaken := next(execution.leftovers.untaken_errors(), None)) is not None:
                turn.background_error = outcomes.describe(untaken).message
    except InvalidRequest as error:
        turn.failure.CopyFrom(outcomes.describe(error))

    if values is not None:
        values.mask_secrets()
    if execution.told != _NOTHING_TOLD:
        _add_told(execution, result)
    return result


def _add_told(execution: Execution, result: wire.Result) -> None:
    """What concerns a step that is not recorded yet waits for the turn that records it."""
    told, turn, recorded = execution.told, result.turn, execution.recorded_steps
    execution.told = Told(
        cancels=[each for each in told.cancels if each.step > recorded],
        shielded=[number for number in told.shielded if number > recorded],
    )

    turn.cancels.extend(each for each in told.cancels if each.step <= recorded)
    turn.shielded.extend(number for number in told.shielded if number <= recorded)
    turn.refused_signals.extend(told.refused_signals)
    turn.filled.extend(told.filled)
    turn.patches.update(told.patches)
    _add_notes(told, result.notes)


def _add_steps(execution: Execution, turn: wire.TurnResult) -> None:
    room, stage_room = _STEPS_BYTES, _STARTED_STAGES
    while execution.unrecorded and room > 0 and stage_room > 0:
        asked = execution.unrecorded.popleft()
        turn.steps.append(asked.new)
        room -= asked.new.ByteSize()
        stage_room -= len(asked.new.start_run.stages)

    execution.recorded_steps += len(turn.steps)
    turn.more = bool(execution.unrecorded)


def _add_ending(execution: Execution, turn: wire.TurnResult) -> None:
    assert execution.main is not None
    error = execution.ending.error

    if error is None:
        output = execution.handler._signature.output.pack(execution.main.result(), "output")
        output.check_size("output")
        turn.output_json, turn.output_hints = output
    elif continued := errors.continuation(error):
        turn.continue_input_json, turn.continue_input_hints = continued.input
    elif execution.ending.is_by_cancellation:
        turn.cancelled.SetInParent()
    else:
        turn.failure.CopyFrom(outcomes.describe(error))
        origin = execution.reactions.origin_of(error)
        turn.failed_at, turn.uncompensated = origin.entry, not execution.reactions.has_compensated(origin)


def _add_notes(told: Told, notes: wire.Notes) -> None:
    """They go with the result, so the lines of a turn that is lost and taken again are stored once."""
    notes.secrets_json.extend(told.secrets)
    room = _LOGS_BYTES
    for message, level in told.logs:
        if (room := room - truncation.size_of(message)) < 0:
            notes.logs.add(message=f"too much was logged in one turn{truncation.CUT_MARKER}")
            return
        notes.logs.add(message=message, level=wire_level(level))
