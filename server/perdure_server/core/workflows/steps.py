"""Names, adds and cancels a workflow's steps, as the result of a turn asks."""

import json
from collections.abc import Sequence
from functools import lru_cache

from google.protobuf.struct_pb2 import ListValue

from perdure._shared import limits, step_identity, validation
from perdure._shared.enums import StageStatus
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1 import workflow_pb2 as wire
from perdure.v1.worker_service_pb2 import TurnResult
from perdure_server.core import hints
from perdure_server.core.attempts import failures, leases
from perdure_server.core.changes import Inheritance
from perdure_server.core.coordination import definitions
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import cancelling, planning, progress, specs, transitions
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.kinds.run_start import RunStartKind
from perdure_server.core.kinds.workflow import WorkflowKind
from perdure_server.core.model.admission import queue_of_key
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import CancelState, LostTurn, Step, Workflow
from perdure_server.core.payloads import Payload
from perdure_server.core.runs import starting, streams
from perdure_server.core.waits import taken_signals
from perdure_server.core.workflows import compensations, history, inherited_labels

# A workflow that reaches its run's limit in bytes is stopped, and may use this much more to compensate.
_CLEANUP_BYTES = 8 * limits.MIB
_DIGEST_LENGTH = 12


def plan(run: Run, stage: Stage, asked: Sequence[wire.NewStep], consumed: int) -> list[planning.Planned]:
    """Validate and name the steps that code which has seen `consumed` entries asks for, without adding them."""
    if run.stage_count + len(asked) > limits.STAGES + limits.CLEANUP_STAGES:
        raise too_many_stages(run, len(asked))

    if len(asked) > 1:
        # Limit the total stages of the runs that this turn starts. A pipeline that is too large by itself is left out
        # of the total, because only its own step fails, and the code can catch that.
        counts = (len(new.start_run.stages) for new in asked)
        started = sum(count for count in counts if count <= limits.STAGES)
        validation.check_count(
            started, limits.STAGES_STARTED_BY_TURN, "the stages of the runs that one turn starts"
        )

    last = run.stages[stage.children[-1]].step if stage.children else None
    number, asked_at = (last.number, last.asked_at) if last else (0, 1)
    planned, taken = [], set[str]()
    for index, new in enumerate(asked):
        number, asked_at = number + 1, min(max(asked_at, new.entry), consumed)
        planned.append(_plan_one(run, stage, new, number, asked_at, index, taken))
    if planned:
        planning.check_run_size(run, planned, spare=_CLEANUP_BYTES)
    return planned


def _plan_one(
    run: Run, stage: Stage, new: wire.NewStep, number: int, asked_at: int, index: int, taken: set[str]
) -> planning.Planned:
    """Validate and name the step at this index in a turn. `taken` has the names of the turn's earlier steps."""
    given, starts_a_run = new.stage, new.HasField("start_run")
    data, input_json = specs.without_input(given)
    read = _read_small if len(data) <= specs.SMALL_BYTES else _read
    spec, target = read(data, starts_a_run)

    child = planning.checked(spec, input_json, run, index)
    step_kind = wire.STEP_KIND_START if starts_a_run else child.kind.step_kind
    if given.HasField("run_request") and given.run_request.HasField("start") != starts_a_run:
        raise InvalidRequest(f"step {spec.name!r}: run_request.start and start_run need each other")
    if starts_a_run:
        if new.start_run.key:
            validation.check_name(new.start_run.name, "the pipeline's name")
            validation.check_name(new.start_run.key, "key")
        target = new.start_run.name[: limits.NAME_LENGTH]
        child.kind = child.kind if given.HasField("run_request") else RunStartKind()
    elif not step_kind:
        raise InvalidRequest(f"step {spec.name!r}: a workflow cannot await this kind of stage")

    child.name = _free_name(run, spec.name, taken)
    child.step = Step(
        number,
        step_kind,
        target,
        asked_at,
        hints.size_with(input_json),
        place=step_identity.stored_place(new.place) or str(number),
        input_digest=step_identity.digest(input_json)[:_DIGEST_LENGTH],
        continuation=WorkflowKind.of(stage).continuations,
        is_cleanup=new.cleanup,
        may_compensate=new.may_compensate,
        undoes_nothing=new.undoes_nothing,
    )
    return child


def _read(data: bytes, starts_a_run: bool) -> tuple[specs.Spec, str]:
    """Return the spec of the stage for a step with this serialized definition, and the step's target."""
    given, definition = pipeline_pb2.Stage.FromString(data), pipeline_pb2.Stage.FromString(data)
    definition.name = step_identity.stem_of(given.name)
    definition.depends_on.CopyFrom(ListValue())
    definition.continue_on_failure = False
    if given.HasField("wait_for_signal"):
        # The signal's name defaults to the name that the code gave, without the suffix that makes that unique.
        definition.wait_for_signal.signal = given.wait_for_signal.signal or given.name
    if starts_a_run and not given.HasField("run_request"):
        # Such a step has no handler. This placeholder only passes validation, and is not kept as its handler.
        definition.handler = "start"

    spec = specs.read(definition.SerializeToString())
    return spec, spec.kind.step_target(given)


_read_small = lru_cache(maxsize=2_000)(_read)


def too_many_stages(run: Run, new_steps: int) -> InvalidRequest:
    return InvalidRequest(
        f"the run would have {run.stage_count + new_steps} stages, over the limit of {limits.STAGES}; "
        "a workflow that goes on for long should call continue_as_new"
    )


def _free_name(run: Run, wanted: str, taken: set[str]) -> str:
    """Return `wanted`, with a suffix such as `#2` if the name is in use, and add the result to `taken`."""
    name, count = wanted, run.name_counts.get(wanted, 1)
    while name in run.by_name or name in taken:
        count += 1
        name = step_identity.name_of(wanted, count)

    run.name_counts[wanted] = count
    taken.add(name)
    return name


def apply(
    run: Run,
    stage: Stage,
    workflow: Workflow,
    turn: TurnResult,
    planned: list[planning.Planned],
    ctx: DecisionContext,
) -> None:
    """Cancel the steps that the code has cancelled, and add the steps that it has asked for."""
    recorded, cancels = len(stage.children), turn.cancels
    if cancels:
        of_recorded = [each for each in cancels if each.step <= recorded]
        progress.advance(run, cancel(run, stage, of_recorded, ctx), ctx)

    compensations.add_dependencies(run, workflow, turn, planned)
    added = progress.add(run, planned, stage, ctx)
    if workflow.lost_turn is not None and len(added) == 1:
        _record_lost_attempt(run, stage, workflow.lost_turn, added[0], ctx)
    for number in turn.shielded:
        child, step = numbered(run, stage, number)
        step.is_shielded = True
        ctx.touch(run, child)
    for new, planned_step, child in zip(turn.steps, planned, added, strict=True):
        _end_if_decided(run, workflow, child, new, planned_step.former, ctx)
    if workflow.stopping_steps is not None:
        workflow.stopping_steps += [child.position for child in added]

    if cancels:
        added += cancel(run, stage, [each for each in cancels if each.step > recorded], ctx)
    progress.advance(run, added, ctx)


def numbered(run: Run, stage: Stage, number: int) -> tuple[Stage, Step]:
    """Return the workflow's step with this number, as its stage and its `Step` record."""
    child = run.stages[stage.children[number - 1]]
    assert child.step is not None
    return child, child.step


def _record_lost_attempt(run: Run, stage: Stage, lost: LostTurn, child: Stage, ctx: DecisionContext) -> None:
    """Count a lost turn as the first attempt of the step that its worker may have been running as a local step."""
    if child.kind.runs_handler and lost.attempt != stage.attempt_count:
        leases.record_lost_attempt(
            run, child, lost.worker_id, history.time_of(run, stage, lost.entry_count), ctx
        )


def _end_if_decided(
    run: Run, workflow: Workflow, child: Stage, new: wire.NewStep, former: Stage | None, ctx: DecisionContext
) -> None:
    """End a new step at once if its result is known already, if it comes too late to run, or if it starts a run."""
    step = child.step
    assert step is not None

    # The workflow is being cancelled, and the code asked for this step before it had seen the cancel entry.
    too_late = (
        workflow.cancel_state is not CancelState.NONE and not 0 < workflow.cancel_entry <= step.asked_at
    )
    if former is not None and former.name == child.name:
        # The chunks of a step whose result was kept still stand, and readers know them by this name.
        child.first_chunk = former.first_chunk
    if former is None or former.step is None or not _is_same(former.step, step):
        former = None
        streams.withdraw_all(run, child, ctx)
    else:
        _take_over_continuation(run, former, child, ctx)

    if former is not None and former.output_size:
        # The step had completed before a retry or a rerun removed it, so its result is reused. See
        # `resetting.remove`.
        output = Payload.OUTPUT.value
        ctx.copy((run.id, former.position, output), (run.id, child.position, output), former.output_size)
        child.output_size, child.approval = former.output_size, former.approval
        transitions.end(run, child, StageStatus.COMPLETED, ctx)
    elif former is not None and former.error:
        # The step had failed, and the code had cleaned up after it. See `rewinding._cleaned_up_after`.
        child.error, child.error_size = former.error, former.error_size
        if former.error_size:
            error = Payload.ERROR.value
            ctx.copy((run.id, former.position, error), (run.id, child.position, error), former.error_size)
        transitions.end(run, child, StageStatus.FAILED, ctx)
    elif too_late and child.is_ended_by_stop:
        step.omit_entry()
        transitions.end(run, child, StageStatus.CANCELLED, ctx)
    elif step.kind == wire.STEP_KIND_START:
        _start_run(run, child, new.start_run, ctx)


def _take_over_continuation(run: Run, former: Stage, child: Stage, ctx: DecisionContext) -> None:
    """Make a child workflow begin at the continuation that the step which it replaces had reached.

    The steps of the earlier continuations have been deleted, so nothing else could keep them from running again.
    """
    if not isinstance(former.kind, WorkflowKind) or not former.kind.continuations:
        return
    kind = WorkflowKind.adopt(child)
    kind.continuations, kind.is_continuing = former.kind.continuations, True
    transitions.prepare_new_input(run, child, ctx)
    child.input_size, payload = former.input_size, Payload.INPUT.value
    if former.input_size:
        ctx.copy((run.id, former.position, payload), (run.id, child.position, payload), former.input_size)


def _is_same(former: Step, step: Step) -> bool:
    """Return whether a new step may reuse the result of the removed step that it replaces.

    The inputs must be equal. A step that starts a run is reused even if they differ, because no idempotency key would
    prevent it from starting a second run.
    """
    return step.kind == wire.STEP_KIND_START or former.input_digest == step.input_digest


def _start_run(run: Run, child: Stage, pipeline: pipeline_pb2.Pipeline, ctx: DecisionContext) -> None:
    """Start the step's separate run, and end the step with that run's id, or with the reason for a refusal.

    If the start depends on other runs, its pipeline is only stored, for the run's follow-up to start.
    """
    if isinstance(child.kind, RunRequestKind):
        child.kind.start_cost = definitions.start_cost(pipeline)
        child.kind.start_queue = queue_of_key(pipeline.name, pipeline.key) if pipeline.key else None
        definitions.store(run, child.position, pipeline, ctx)
        return

    pipeline = inherited_labels.added_to(pipeline, inherited_labels.of(run, child))
    try:
        started = starting.start(run.app, pipeline, ctx, run.traceparent, run.tracestate)
    except InvalidRequest as error:
        failures.set_error(run, child, failures.stored(failures.from_refusal(error)), ctx)
        transitions.end(run, child, StageStatus.FAILED, ctx)
    else:
        ctx.changes.inherited_masks.append(Inheritance(started.id, run.id))
        transitions.save_output(run, child, json.dumps(started.id), ctx)
        transitions.end(run, child, StageStatus.COMPLETED, ctx)


def cancel(run: Run, stage: Stage, cancels: Sequence[wire.CancelStep], ctx: DecisionContext) -> list[Stage]:
    """Cancel the steps that a turn names, and return the stages that changed. The caller then advances the graph."""
    unwanted = []
    for each in cancels:
        child, step = numbered(run, stage, each.step)
        if step.given_up_at is not None:
            continue

        step.given_up_at = each.entry
        ctx.touch(run, child)
        if not child.settled:
            unwanted.append(child)
            if stage.workflow is not None and child.kind.runs_handler:
                stage.workflow.unstopped.append(child.position)
        elif step.is_awaited and not child.kind.runs_handler:
            history.omit_outcome(run, child, ctx)
        else:
            taken_signals.give_back_unused(run, child, ctx)
    return cancelling.cancel(run, unwanted, ctx)
