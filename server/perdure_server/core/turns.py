"""What the result of a workflow's turn does to its run."""

from perdure import _limits as limits
from perdure._enums import AttemptOutcome, ErrorCode, StageStatus
from perdure._errors import InvalidRequest
from perdure.v1.worker_service_pb2 import ContextPatch, Failure, TurnResult
from perdure_server.core import (
    cancelling,
    context,
    definitions,
    failures,
    graph,
    hints,
    leases,
    reworking,
    stages,
    steps,
    waits,
)
from perdure_server.core.model import Run, Stage, Workflow
from perdure_server.core.moment import Moment, Payload

_MOST_PATCHES = 250
_LONGEST_STALL_SECONDS = 60


def apply(run: Run, stage: Stage, turn: TurnResult, patch: ContextPatch | None, moment: Moment) -> None:
    workflow = stage.workflow
    if workflow is None:
        raise InvalidRequest("only a workflow's turn can have a turn result")

    ending = turn.WhichOneof("end")
    if ending == "stalled":
        _stall(run, stage, workflow, turn.stalled, moment)
        return

    new_steps = () if ending else turn.steps
    _check(stage, workflow, turn, len(new_steps))
    context.check(run, patch)
    planned = steps.plan(run, new_steps)

    context.apply(run, patch, moment)
    workflow.consumed, workflow.last_turn = turn.consumed, stage.attempt_count
    if turn.patches:
        workflow.patches = {**turn.patches, **workflow.patches}
    workflow.stalls = stage.loss_count = 0
    stage.error = None

    if ending:
        _end(run, stage, workflow, turn, moment)
    else:
        _suspend(run, stage, workflow, turn, planned, moment)


def _check(stage: Stage, workflow: Workflow, turn: TurnResult, new_steps: int) -> None:
    if not 1 <= turn.consumed <= workflow.entry_count:
        raise InvalidRequest(f"consumed must be from 1 to {workflow.entry_count}, not {turn.consumed}")
    if turn.consumed < workflow.consumed and not turn.HasField("end"):
        raise InvalidRequest(f"consumed must not go back from {workflow.consumed} to {turn.consumed}")
    if turn.cancels and any(not 1 <= each.step <= len(stage.children) + new_steps for each in turn.cancels):
        raise InvalidRequest("cancels names a step that there is not")

    if turn.patches:
        limits.check_count(len(workflow.patches) + len(turn.patches), _MOST_PATCHES, "patches")
        for patch_id in turn.patches:
            limits.check_name(patch_id, "a patch's id")

    if turn.output_json:
        hints.check(hints.attach(turn.output_json, turn.output_hints), "output")
    if turn.continue_input_json:
        hints.check(
            hints.attach(turn.continue_input_json, turn.continue_input_hints), "the input of continue_as_new"
        )


def _suspend(
    run: Run,
    stage: Stage,
    workflow: Workflow,
    turn: TurnResult,
    planned: list[definitions.Planned],
    moment: Moment,
) -> None:
    stages.record_attempt(run, stage, AttemptOutcome.SUSPENDED, moment)
    stage.lease = None
    is_behind = turn.more or workflow.consumed < workflow.entry_count
    stages.move(run, stage, StageStatus.READY if is_behind else StageStatus.SUSPENDED, moment)

    steps.apply(run, stage, workflow, turn, planned, moment)


def _end(run: Run, stage: Stage, workflow: Workflow, turn: TurnResult, moment: Moment) -> None:
    changed = steps.cancel(run, stage, turn.cancels, moment)
    for child in run.at(stage.children):
        if child.step is not None and (child.step.entry or 0) > workflow.consumed:
            waits.give_back_signal(run, child, moment)

    may_go_on = workflow.cancel_entry is None
    if turn.HasField("failure"):
        workflow.failed_at = (
            min(max(turn.failed_at, 1), workflow.consumed) if turn.failed_at else workflow.consumed
        )
        leases.fail(run, stage, turn.failure, moment)
        if not stage.status.is_terminal:
            reworking.restart(run, stage, moment)
    elif turn.HasField("continue_input_json") and may_go_on:
        _continue_as_new(
            run, stage, hints.attach(turn.continue_input_json, turn.continue_input_hints), moment
        )
    else:
        completes = turn.HasField("output_json")
        stages.record_attempt(
            run, stage, AttemptOutcome.SUCCEEDED if completes else AttemptOutcome.CANCELLED, moment
        )
        stage.lease = None
        if completes:
            stages.keep_output(
                run, stage, hints.attach(turn.output_json, turn.output_hints) or "null", moment
            )
        stages.end(run, stage, StageStatus.COMPLETED if completes else StageStatus.CANCELLED, moment)
        changed += [stage, *cancelling.cancel(run, run.at(stage.children), moment)]

    graph.advance(run, [each for each in changed if not each.removed], moment)
    graph.deliver_unread_signals(run, moment)


def _continue_as_new(run: Run, stage: Stage, input_json: str, moment: Moment) -> None:
    stages.record_attempt(run, stage, AttemptOutcome.SUCCEEDED, moment)
    stage.lease = None

    if stage.step is not None and stage.step.input_size and not stage.step.input_replaced:
        stage.step.input_replaced = True
        moment.copy(
            (run.id, stage.position, Payload.INPUT.value), (run.id, stage.position, Payload.FIRST_INPUT.value)
        )
    stage.input_size = hints.size_with(input_json)
    if input_json:
        moment.keep(run, stage, Payload.INPUT, input_json)

    # Its old steps are deleted, not hidden as by a rerun, so that it can go on for years in bounded space.
    _, *below = run.subtree(stage)
    for each in below:
        each.signal_number = None
        moment.changes.dropped_stages.append((run.id, each.position))
    moment.changes.dropped_attempts.append((run.id, stage.position, stage.attempt_count - limits.TURNS_SHOWN))
    run.era += 1
    stages.move(run, stage, StageStatus.READY, moment)
    reworking.restart(run, stage, moment)
    run.former_completions.clear()


def _stall(run: Run, stage: Stage, workflow: Workflow, why: str, moment: Moment) -> None:
    error = failures.stored(Failure(code=ErrorCode.WORKFLOW_STALLED, message=why))
    stages.record_attempt(run, stage, AttemptOutcome.STALLED, moment, error)
    stage.lease, stage.error = None, error

    workflow.stalls += 1
    delay = min(2.0 ** min(workflow.stalls - 1, 10), _LONGEST_STALL_SECONDS) * moment.random.uniform(0.8, 1)
    stages.move(run, stage, StageStatus.STALLED, moment, due_at=moment.now + delay)
