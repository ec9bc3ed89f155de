"""Converts what a workflow's code did into the result of its turn."""

from perdure._definitions.entity import EntityDefinition
from perdure._definitions.entity_state import EntityState
from perdure._payloads.codec import Packed
from perdure._shared import limits, truncation
from perdure._shared.errors import Failure, InvalidRequest
from perdure._shared.log_levels import wire_level
from perdure._worker import outcomes
from perdure._workflow.failures import errors
from perdure._workflow.instance import WorkflowInstance
from perdure._workflow.state import TurnOutput
from perdure._workflow.values import WorkflowValues
from perdure.v1 import worker_service_pb2 as wire

_STEPS_BYTES = 16 * limits.MIB
# A turn sends no more steps once its `workflow.start` steps have this many stages in all. The step that
# crosses this threshold may add up to STAGES more, so the total stays within STAGES_STARTED_BY_TURN.
_STARTED_STAGES = limits.STAGES_STARTED_BY_TURN - limits.STAGES
_LOGS_BYTES = _ANSWERS_BYTES = 4 * limits.MIB
_NO_OUTPUT = TurnOutput()


def stalled(why: str) -> wire.Result:
    return wire.Result(turn=wire.TurnResult(stalled=truncation.cut(why, limits.ERROR_MESSAGE_BYTES)))


def turn_result(instance: WorkflowInstance) -> wire.Result:
    result, values = wire.Result(), instance.state.values_in_use
    turn = result.turn
    turn.consumed = instance.state.entries
    if checksums := instance.state.renamed_fields.checksums:
        turn.unmatched_names.extend(sorted(checksums))
    try:
        if values is not None:
            if not instance.state.is_replaying and (patch := values.patch()):
                result.patch.CopyFrom(patch)
            values.rebase()
        if isinstance(values, WorkflowValues):
            turn.published.update(values.checksums)

        if instance.state.output.answers:
            _add_answers(instance.state.output.answers, turn)
        if instance.has_ended:
            # The end of a workflow would close the calls whose answers are still to be sent.
            if not turn.more:
                _add_ending(instance, turn)
        else:
            _add_steps(instance, turn)
            if (unretrieved := next(instance.unhandled_errors.unretrieved_errors(), None)) is not None:
                turn.background_error = outcomes.describe(unretrieved).message
    except InvalidRequest as error:
        if instance.state.stalls_on_error:
            return stalled(f"workflow {instance.state.handler.name!r} can't store what it has made: {error}")
        turn.failure.CopyFrom(outcomes.describe(error))

    if values is not None:
        values.mask_secrets()
    if instance.state.output != _NO_OUTPUT:
        _add_output(instance, result)
    return result


def _add_output(instance: WorkflowInstance, result: wire.Result) -> None:
    """Move the instance's output into the result.

    A cancel or a shield of a step that has not been sent yet is kept for a later turn.
    """
    output, turn, recorded = instance.state.output, result.turn, instance.state.recorded_steps
    instance.state.output = TurnOutput(
        cancels=[each for each in output.cancels if each.step > recorded],
        shielded=[number for number in output.shielded if number > recorded],
        answers=output.answers,
    )

    turn.cancels.extend(each for each in output.cancels if each.step <= recorded)
    turn.shielded.extend(number for number in output.shielded if number <= recorded)
    turn.refused_signals.extend(output.refused_signals)
    turn.filled.extend(output.filled)
    turn.chunks.extend(output.chunks)
    turn.patches.update(output.patches)
    turn.labels.update({key: value for key, value in output.labels.items() if value is not None})
    turn.deleted_labels.extend(key for key, value in output.labels.items() if value is None)
    _add_logs_and_secrets(output, result.notes)


def _add_answers(answers: dict[int, Packed | Failure], turn: wire.TurnResult) -> None:
    """Move as many answers into the result as fit. `more` asks the server for another turn for the rest."""
    room = _ANSWERS_BYTES
    for step in list(answers):
        if room <= 0:
            break
        if isinstance(answer := answers.pop(step), Packed):
            added = turn.answers.add(step=step, reply_json=answer.json, reply_hints=answer.hints)
        else:
            added = turn.answers.add(step=step, refusal=outcomes.describe(answer))
        room -= added.ByteSize()
    turn.more = bool(answers)


def _add_steps(instance: WorkflowInstance, turn: wire.TurnResult) -> None:
    """Move as many pending steps into the result as fit. `more` asks the server for another turn for the rest."""
    state, steps = instance.state, turn.steps
    room, stage_room = _STEPS_BYTES, _STARTED_STAGES
    while state.pending_steps and room > 0 and stage_room > 0:
        steps.append(new := state.pending_steps.popleft().new)
        if state.pending_steps:
            room -= new.ByteSize()
            stage_room -= len(new.start_run.stages)

    state.recorded_steps += len(steps)
    turn.more |= bool(state.pending_steps) or state.output.is_full


def _add_ending(instance: WorkflowInstance, turn: wire.TurnResult) -> None:
    assert instance.state.main is not None
    error = instance.ending.error

    if error is None:
        output = instance.state.signature.output.pack(instance.state.main.result(), "output")
        output.check_size("output")
        if isinstance(entity := instance.state.handler, EntityDefinition):
            _add_entity_update(entity, instance.state.entity, turn)
        turn.output_json, turn.output_hints = output
    elif continued := errors.continuation(error):
        turn.continue_input_json, turn.continue_input_hints = continued.input
        turn.continued_before_cancel = instance.ending.was_decided_before_cancel
    elif instance.ending.is_by_cancellation:
        turn.cancelled.SetInParent()
    else:
        turn.failure.CopyFrom(outcomes.describe(error))
        origin = instance.compensation.origin_of(error)
        turn.failed_at, turn.uncompensated = origin.entry, not instance.compensation.has_compensated(origin)


def _add_entity_update(entity: EntityDefinition, state: EntityState | None, turn: wire.TurnResult) -> None:
    assert state is not None
    turn.entity.state_json, turn.entity.state_hints = state.pack()
    if entity.idle_ttl is not None:
        turn.entity.idle_ttl_seconds = entity.idle_ttl


def _add_logs_and_secrets(output: TurnOutput, notes: wire.Notes) -> None:
    """Add the turn's secrets and log lines to its result, so that a repeated turn stores its lines only once."""
    notes.secrets_json.extend(output.secrets)
    room = _LOGS_BYTES
    for message, level in output.logs:
        if (room := room - truncation.size_of(message)) < 0:
            notes.logs.add(message=f"too much was logged in one turn{truncation.CUT_MARKER}")
            return
        notes.logs.add(message=message, level=wire_level(level))
