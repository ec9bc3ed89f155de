"""A workflow's steps: named, added and cancelled as its turns ask."""

import json
from collections.abc import Sequence

from google.protobuf.struct_pb2 import ListValue

from perdure import _limits as limits
from perdure._enums import StageStatus
from perdure._errors import InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1 import workflow_pb2 as wire
from perdure.v1.worker_service_pb2 import TurnResult
from perdure_server.core import (
    cancelling,
    definitions,
    failures,
    graph,
    hints,
    runs,
    specs,
    stages,
    waits,
)
from perdure_server.core.model import NO_ENTRY, Run, Stage, Step, Workflow
from perdure_server.core.moment import Moment

_SUFFIX_ROOM = len("#1000000")

_NOTHING = ListValue()

_KIND_OF_WAIT = {
    None: wire.STEP_KIND_HANDLER,
    "sleep_seconds": wire.STEP_KIND_SLEEP,
    "wait_for_signal": wire.STEP_KIND_SIGNAL,
    "approval": wire.STEP_KIND_APPROVAL,
}


def plan(run: Run, new_steps: Sequence[wire.NewStep]) -> list[definitions.Planned]:
    if run.stage_count + len(new_steps) > limits.STAGES:
        raise InvalidRequest(
            f"the run would have {run.stage_count + len(new_steps)} stages, over the limit of {limits.STAGES}; "
            "a workflow that goes on for long should call continue_as_new"
        )

    planned, taken = [], set[str]()
    for index, new in enumerate(new_steps):
        spec = pipeline_pb2.Stage()
        spec.CopyFrom(new.stage)
        input_json = hints.attach(spec.input_json, spec.input_hints)
        spec.input_json = spec.input_hints = ""
        spec.name = _free_name(run, spec.name[: limits.NAME_LENGTH - _SUFFIX_ROOM], taken)
        spec.depends_on.CopyFrom(_NOTHING)
        spec.continue_on_failure = False
        if new.HasField("start_run"):
            # It ends as it is added. The name only gets it past the checks, and is then taken away.
            spec.handler = "start"
        planned.append(definitions.checked(specs.read(spec.SerializeToString()), input_json, run, index))
    return planned


def _free_name(run: Run, wanted: str, taken: set[str]) -> str:
    name, count = wanted, run.name_counts.get(wanted, 1)
    while name in run.by_name or name in taken:
        count += 1
        name = f"{wanted}#{count}"

    run.name_counts[wanted] = count
    taken.add(name)
    return name


def apply(
    run: Run,
    stage: Stage,
    workflow: Workflow,
    turn: TurnResult,
    planned: list[definitions.Planned],
    moment: Moment,
) -> None:
    """Cancel the steps that the code gave up, and add those that it asked for."""
    recorded, cancels = len(stage.children), turn.cancels
    if cancels:
        of_recorded = [each for each in cancels if each.step <= recorded]
        graph.advance(run, cancel(run, stage, of_recorded, moment), moment)
    if workflow.unstopped:
        _hold_back_compensation(run, workflow, turn, planned)

    changed = _add_steps(run, stage, workflow, turn, planned, moment)
    if cancels:
        changed += cancel(run, stage, [each for each in cancels if each.step > recorded], moment)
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
            place.waits_for, place.run_if_failed = list(workflow.unstopped), True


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
    if kind == wire.STEP_KIND_SLEEP:
        return kind, ""
    return kind, spec.handler or spec.wait_for_signal.signal or spec.name


def _start_run(run: Run, child: Stage, pipeline: pipeline_pb2.Pipeline, moment: Moment) -> None:
    try:
        started = runs.start(run.app, pipeline, "", moment, run.traceparent)
    except InvalidRequest as error:
        child.error = failures.stored(failures.from_refusal(error))
        stages.end(run, child, StageStatus.FAILED, moment)
    else:
        moment.changes.inherited_masks.append((started.id, run.id))
        stages.keep_output(run, child, json.dumps(started.id), moment)
        stages.end(run, child, StageStatus.COMPLETED, moment)


def cancel(run: Run, stage: Stage, cancels: Sequence[wire.CancelStep], moment: Moment) -> list[Stage]:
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
