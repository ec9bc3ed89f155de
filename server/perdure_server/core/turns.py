"""What the result of a workflow's turn does to its run."""

import json
from collections.abc import Sequence

from perdure import _limits as limits
from perdure._enums import AttemptOutcome, ErrorCode, StageStatus
from perdure._errors import InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1 import workflow_pb2 as wire
from perdure.v1.worker_service_pb2 import ContextPatch, Failure, TurnResult
from perdure_server.core import (
    cancelling,
    context,
    definitions,
    failures,
    graph,
    leases,
    repair,
    runs,
    stages,
    waits,
)
from perdure_server.core.model import NO_ENTRY, Run, Stage, Step, Workflow
from perdure_server.core.moment import Moment, Payload

_MOST_PATCHES = 250
_LONGEST_STALL_SECONDS = 60
_SUFFIX_ROOM = len("#1000000")

_KIND_OF_WAIT = {
    None: wire.STEP_KIND_HANDLER,
    "sleep_seconds": wire.STEP_KIND_SLEEP,
    "wait_for_signal": wire.STEP_KIND_SIGNAL,
    "approval": wire.STEP_KIND_APPROVAL,
}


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
    planned = _plan(run, stage, new_steps)

    context.apply(run, patch, moment)
    workflow.consumed, workflow.last_turn = turn.consumed, stage.attempt_count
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
    if any(not 1 <= each.step <= len(stage.children) + new_steps for each in turn.cancels):
        raise InvalidRequest("cancels names a step that there is not")

    limits.check_count(len(workflow.patches) + len(turn.patches), _MOST_PATCHES, "patches")
    for patch_id in turn.patches:
        limits.check_name(patch_id, "a patch's id")

    if turn.output_json:
        limits.check_json(turn.output_json, "output")
    if turn.continue_input_json:
        limits.check_json(turn.continue_input_json, "the input of continue_as_new")


def _plan(run: Run, stage: Stage, new_steps: Sequence[wire.NewStep]) -> list[definitions.Planned]:
    if run.stage_count + len(new_steps) > limits.STAGES:
        raise InvalidRequest(
            f"the run would have {run.stage_count + len(new_steps)} stages, over the limit of {limits.STAGES}; "
            "a workflow that goes on for long should call continue_as_new"
        )

    specs, taken = [], set[str]()
    for new in new_steps:
        spec = pipeline_pb2.Stage()
        spec.CopyFrom(new.stage)
        spec.name = _free_name(run, spec.name[: limits.NAME_LENGTH - _SUFFIX_ROOM], taken)
        spec.depends_on.Clear()
        spec.depends_on.SetInParent()
        spec.continue_on_failure = False
        if new.HasField("start_run"):
            spec.handler = "start"
        specs.append(spec)
    return definitions.plan(run, specs, stage)


def _free_name(run: Run, wanted: str, taken: set[str]) -> str:
    name, count = wanted, run.name_counts.get(wanted, 1)
    while name in run.by_name or name in taken:
        count += 1
        name = f"{wanted}#{count}"

    run.name_counts[wanted] = count
    taken.add(name)
    return name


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

    recorded = len(stage.children)
    graph.advance(
        run,
        _cancel_steps(run, stage, [each for each in turn.cancels if each.step <= recorded], moment),
        moment,
    )
    _hold_back_compensation(run, workflow, turn, planned)

    changed = _add_steps(run, stage, workflow, turn, planned, moment)
    changed += _cancel_steps(run, stage, [each for each in turn.cancels if each.step > recorded], moment)
    graph.advance(run, changed, moment)
    graph.deliver_unread_signals(run, moment)


def _hold_back_compensation(
    run: Run, workflow: Workflow, turn: TurnResult, planned: list[definitions.Planned]
) -> None:
    """`gather` raises when its first step has stopped, so the await alone would not keep the order."""
    unstopped = (run.stages.get(position) for position in workflow.unstopped)
    workflow.unstopped = [
        step.position
        for step in unstopped
        if step and step.step and step.step.given_up_at and not step.settled
    ]

    for new, place in zip(turn.steps, planned, strict=True):
        if new.may_compensate and new.stage.handler and workflow.unstopped:
            place.waits_for, place.spec.run_if_failed = list(workflow.unstopped), True


def _add_steps(
    run: Run,
    stage: Stage,
    workflow: Workflow,
    turn: TurnResult,
    planned: list[definitions.Planned],
    moment: Moment,
) -> list[Stage]:
    last = run.stages[stage.children[-1]].step if stage.children else None
    number, asked_at = (last.number, last.asked_at) if last else (0, 1)
    added = graph.add(run, planned, stage, moment)

    for new, child in zip(turn.steps, added, strict=True):
        number, asked_at = number + 1, min(max(asked_at, new.entry), workflow.consumed)
        child.step = step = Step(number, *_kind_and_target(new), asked_at, child.input_size)

        # The code asked for it before it had heard of its cancellation.
        too_late = workflow.cancel_entry is not None and not 0 < workflow.cancel_entry <= asked_at
        if too_late and step.kind != wire.STEP_KIND_SLEEP:
            step.entry = NO_ENTRY
            stages.end(run, child, StageStatus.CANCELLED, moment)
        elif step.kind == wire.STEP_KIND_START:
            _start_run(run, child, new.start_run, moment)

        if step.kind == wire.STEP_KIND_START:
            child.handler = ""
    return added


def _kind_and_target(new: wire.NewStep) -> tuple[int, str]:
    if new.HasField("start_run"):
        return wire.STEP_KIND_START, new.start_run.name[: limits.NAME_LENGTH]

    spec = new.stage
    kind = _KIND_OF_WAIT[spec.WhichOneof("wait")]
    return (
        kind,
        "" if kind == wire.STEP_KIND_SLEEP else spec.handler or spec.wait_for_signal.signal or spec.name,
    )


def _start_run(run: Run, child: Stage, pipeline: pipeline_pb2.Pipeline, moment: Moment) -> None:
    try:
        started = runs.start(run.app, pipeline, "", moment)
    except InvalidRequest as error:
        child.error = failures.describe(failures.from_refusal(error)).SerializeToString()
        stages.end(run, child, StageStatus.FAILED, moment)
    else:
        moment.changes.inherited_masks.append((started.id, run.id))
        stages.keep_output(run, child, json.dumps(started.id), moment)
        stages.end(run, child, StageStatus.COMPLETED, moment)


def _cancel_steps(run: Run, stage: Stage, cancels: Sequence[wire.CancelStep], moment: Moment) -> list[Stage]:
    unwanted = []
    for each in cancels:
        child = run.stages[stage.children[each.step - 1]]
        if child.step is not None and child.step.given_up_at is None:
            child.step.given_up_at = each.entry
            moment.touch(run, child)
            waits.give_back_signal(run, child, moment)
            unwanted.append(child)
            if stage.workflow is not None and child.handler:
                stage.workflow.unstopped.append(child.position)
    return cancelling.cancel(run, unwanted, moment)


def _end(run: Run, stage: Stage, workflow: Workflow, turn: TurnResult, moment: Moment) -> None:
    changed = _cancel_steps(run, stage, turn.cancels, moment)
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
            repair.restart(run, stage, moment)
    elif turn.HasField("continue_input_json") and may_go_on:
        _continue_as_new(run, stage, turn.continue_input_json, moment)
    else:
        completes = turn.HasField("output_json")
        stages.record_attempt(
            run, stage, AttemptOutcome.SUCCEEDED if completes else AttemptOutcome.CANCELLED, moment
        )
        stage.lease = None
        if completes:
            stages.keep_output(run, stage, turn.output_json or "null", moment)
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
    stage.input_size = limits.size_of(input_json)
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
    repair.restart(run, stage, moment)
    run.former_completions.clear()


def _stall(run: Run, stage: Stage, workflow: Workflow, why: str, moment: Moment) -> None:
    error = failures.describe(Failure(code=ErrorCode.WORKFLOW_STALLED, message=why)).SerializeToString()
    stages.record_attempt(run, stage, AttemptOutcome.STALLED, moment, error)
    stage.lease, stage.error = None, error

    workflow.stalls += 1
    delay = min(2.0 ** min(workflow.stalls - 1, 10), _LONGEST_STALL_SECONDS) * moment.random.uniform(0.8, 1)
    stages.move(run, stage, StageStatus.STALLED, moment, due_at=moment.now + delay)
