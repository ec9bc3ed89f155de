"""Applies the result of a workflow's turn to its run.

In a turn, a worker feeds new history entries to the workflow's code, and runs the code until it blocks or ends. The
result says how many entries the code has seen, which steps it asked for or cancelled, and how it ended, if it did.
"""

from perdure._shared import limits, truncation, validation
from perdure._shared.enums import AttemptOutcome, StageStatus
from perdure._shared.errors import InvalidRequest, TooLarge
from perdure.v1.worker_service_pb2 import ContextPatch, TurnResult
from perdure.v1.workflow_pb2 import FilledPayload
from perdure_server.core import hints
from perdure_server.core.attempts import failures, leases
from perdure_server.core.coordination import entity_state
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import cancelling, planning, progress, transitions
from perdure_server.core.kinds.signal_wait import taken_by
from perdure_server.core.kinds.workflow import WorkflowKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.model.workflow import CancelState, Workflow
from perdure_server.core.runs import labels, run_context, streams
from perdure_server.core.waits import calls, taken_signals
from perdure_server.core.workflows import completion, emitted_chunks, history, steps

_MAX_CHECKSUMS = 64
_BACKGROUND_ERROR_BYTES = limits.KIB


def apply(
    run: Run,
    stage: Stage,
    turn: TurnResult,
    patch: ContextPatch | None,
    ctx: DecisionContext,
    *,
    keeps_lease: bool,
) -> None:
    """Apply a turn's result, or raise `InvalidRequest` if it does not fit the workflow's history.

    With `keeps_lease`, the turn goes on, unless the result has steps or ends the code.
    """
    _apply(run, stage, turn, patch, keeps_lease, ctx)
    # Ancestor workflows may have been delaying their own entries until this workflow had seen an older signal.
    if run.descendant_signal_waits:
        progress.advance(
            run, [each for each in run.ancestors(stage) if each.position in run.descendant_signal_waits], ctx
        )


def _apply(
    run: Run,
    stage: Stage,
    turn: TurnResult,
    patch: ContextPatch | None,
    keeps_lease: bool,
    ctx: DecisionContext,
) -> None:
    workflow = stage.workflow
    if workflow is None:
        raise InvalidRequest("only a workflow's turn can have a turn result")

    # Between two local steps, a turn usually says only how far the code has come.
    if keeps_lease and patch is None and _says_only_consumed(turn, workflow):
        workflow.consumed, workflow.last_turn = workflow.entry_count, stage.attempt_count
        return

    ending = turn.WhichOneof("end")
    if ending == "stalled":
        leases.stall(run, stage, turn.stalled, ctx)
        return

    asked = () if ending else turn.steps
    _check(stage, workflow, turn, len(asked))
    if turn.labels or turn.deleted_labels:
        labels.check(run, turn.labels, turn.deleted_labels)
    if run.entity_call is not None and stage.position == 0:
        entity_state.check_turn(turn)
    planned = steps.plan(run, stage, asked, turn.consumed) if asked else []
    try:
        run_context.check(run, patch)
    except TooLarge as error:
        _stop_at_limit(run, stage, workflow, error, ctx)
        patch, workflow.published_at = None, turn.consumed
    if planned and run.stage_count + len(planned) > limits.STAGES:
        _stop_at_limit(run, stage, workflow, steps.too_many_stages(run, len(planned)), ctx)
    elif planned:
        try:
            planning.check_run_size(run, planned)
        except TooLarge as error:
            _stop_at_limit(run, stage, workflow, error, ctx)

    note_progress(stage, workflow)
    if ending == "output_json" and _retract_result(run, stage, workflow, turn, ctx):
        return

    _record_turn(run, stage, workflow, turn, patch, ctx)
    if ending:
        changed = steps.cancel(run, stage, turn.cancels, ctx)
        completion.end(run, stage, turn, changed, ctx)
    elif keeps_lease and not planned:
        if turn.cancels or turn.shielded:
            steps.apply(run, stage, workflow, turn, [], ctx)
    else:
        _suspend(run, stage, workflow, turn, planned, ctx)
    workflow.lost_turn = None


def _says_only_consumed(turn: TurnResult, workflow: Workflow) -> bool:
    return (
        turn.consumed == workflow.entry_count
        and len(turn.ListFields()) == 1
        and not (workflow.published or workflow.background_error)
    )


def note_progress(stage: Stage, workflow: Workflow) -> None:
    """Forget the workflow's stalls and lost leases, now that a worker has got its code further."""
    workflow.stalls = WorkflowKind.of(stage).loss_count = 0
    stage.error = None


def end(run: Run, stage: Stage, workflow: Workflow, ctx: DecisionContext) -> None:
    """End the turn with nothing more to store."""
    _suspend(run, stage, workflow, TurnResult(), [], ctx)


def _check(stage: Stage, workflow: Workflow, turn: TurnResult, new_steps: int) -> None:
    if not 1 <= turn.consumed <= workflow.entry_count:
        raise InvalidRequest(f"consumed must be from 1 to {workflow.entry_count}, not {turn.consumed}")
    if turn.consumed < workflow.consumed and not turn.HasField("end"):
        raise InvalidRequest(f"consumed must not go back from {workflow.consumed} to {turn.consumed}")

    recorded = len(stage.children)
    for each in turn.cancels:
        _check_number(each.step, recorded + new_steps, "cancels", "step")
    for number in turn.shielded:
        _check_number(number, recorded + new_steps, "shielded", "step")
    for refused in turn.refused_signals:
        _check_number(refused.step, recorded, "refused_signals", "step")
    for answer in turn.answers:
        _check_number(answer.step, recorded, "answers", "step")
        calls.check(answer)
    for filled in turn.filled:
        _check_number(filled.entry, turn.consumed, "filled", "entry")
        hints.check(hints.attach(filled.value_json, filled.value_hints), "filled")

    if turn.chunks:
        streams.check_of_turn(turn.chunks, turn.consumed)

    validation.check_count(len(turn.unmatched_names), limits.UNMATCHED_NAMES, "unmatched_names")
    if turn.patches or turn.published:
        validation.check_count(len({*workflow.patches, *turn.patches}), limits.PATCHES, "patches")
        validation.check_count(len(turn.published), _MAX_CHECKSUMS, "published")
        for patch_id in turn.patches:
            validation.check_name(patch_id, "a patch's id")
        for name in turn.published:
            validation.check_text(name, "published: a name")

    if turn.output_json:
        hints.check(hints.attach(turn.output_json, turn.output_hints), "output")
    if turn.continue_input_json:
        hints.check(
            hints.attach(turn.continue_input_json, turn.continue_input_hints), "the input of continue_as_new"
        )


def _check_number(number: int, count: int, field: str, noun: str) -> None:
    if not 1 <= number <= count:
        raise InvalidRequest(f"{field} names {noun} {number}, but the workflow has only {count}")


def _stop_at_limit(
    run: Run, stage: Stage, workflow: Workflow, error: InvalidRequest, ctx: DecisionContext
) -> None:
    """Stop a workflow whose turn takes the run over a limit, in the same way as a timeout does.

    The code cannot know what other stages have added to the run, so it gets the chance to compensate.
    """
    # A rerun will resume from the first entry that this turn saw.
    workflow.failed_at = workflow.failed_at or workflow.consumed + 1
    stored = failures.stored(failures.from_refusal(error))
    progress.advance(run, cancelling.stop(run, stage, StopReason.FAIL, ctx, stored), ctx)


def _retract_result(
    run: Run, stage: Stage, workflow: Workflow, turn: TurnResult, ctx: DecisionContext
) -> bool:
    """Discard a turn in which the code returned before it had seen its cancellation, and return whether it did.

    Otherwise the workflow would be stopped without compensating. So the entry on which the code returned is removed
    from the history, and the code is replayed and cancelled at that await instead.
    """
    if workflow.cancel_state is not CancelState.REQUESTED or not history.retract(
        run, stage, turn.consumed, ctx
    ):
        return False

    workflow.lost_turn = None
    end(run, stage, workflow, ctx)
    return True


def _record_turn(
    run: Run,
    stage: Stage,
    workflow: Workflow,
    turn: TurnResult,
    patch: ContextPatch | None,
    ctx: DecisionContext,
) -> None:
    """Store what an accepted turn reports, apart from its steps and its ending."""
    workflow.consumed, workflow.last_turn = turn.consumed, stage.attempt_count
    if patch is not None:
        run_context.apply(run, patch, ctx)
        workflow.published_at = turn.consumed
    if turn.published or workflow.published:
        workflow.published = dict(turn.published)
    if turn.unmatched_names:
        workflow.unmatched_names = list(turn.unmatched_names)
    if turn.patches:
        workflow.patches = {**turn.patches, **workflow.patches}
    if turn.background_error or workflow.background_error:
        workflow.background_error = truncation.cut(turn.background_error, _BACKGROUND_ERROR_BYTES)
        run.note_workflow(stage)

    if turn.chunks:
        emitted_chunks.store(run, stage, workflow, turn.chunks, ctx)
    for filled in turn.filled:
        _replace_payload(run, stage, filled, ctx)
    for refused in turn.refused_signals:
        taken_signals.set_aside(run, steps.numbered(run, stage, refused.step)[0], refused.reason, ctx)
    for answer in turn.answers:
        calls.apply(run, taken_by(steps.numbered(run, stage, answer.step)[0]), answer, ctx)
        workflow.published_at = turn.consumed
    if turn.labels or turn.deleted_labels:
        labels.apply(run, turn.labels, turn.deleted_labels, ctx)
    if run.entity_call is not None and stage.position == 0 and turn.HasField("output_json"):
        entity_state.keep_update(run, run.entity_call, turn.entity, ctx)


def _replace_payload(run: Run, stage: Stage, filled: FilledPayload, ctx: DecisionContext) -> None:
    """Replace the input or output in an entry with the value that the code read, so that replays read the same."""
    text = hints.attach(filled.value_json, filled.value_hints)
    if filled.entity_state:
        if run.entity_call is not None and stage.position == 0:
            entity_state.replace_copy(run, run.entity_call, text, ctx)
    elif filled.entry == 1:
        transitions.prepare_new_input(run, stage, ctx)
        transitions.save_input(run, stage, text, ctx)
    elif (child := history.step_of(run, stage, filled.entry)) and child.status is StageStatus.COMPLETED:
        transitions.save_output(run, child, text, ctx)
        ctx.touch(run, child)


def _suspend(
    run: Run,
    stage: Stage,
    workflow: Workflow,
    turn: TurnResult,
    planned: list[planning.Planned],
    ctx: DecisionContext,
) -> None:
    """Apply a turn in which the code blocked without ending."""
    transitions.record_attempt(run, stage, AttemptOutcome.SUSPENDED, ctx)
    stage.lease = None
    # The stage is suspended only after its steps are added. Suspending it writes a delayed outcome to the history, and
    # the new waits must first take the older signals.
    steps.apply(run, stage, workflow, turn, planned, ctx)
    _await_entries(run, stage, workflow, ctx, wants_turn=turn.more)


def _await_entries(
    run: Run, stage: Stage, workflow: Workflow, ctx: DecisionContext, *, wants_turn: bool
) -> None:
    """Suspend the workflow, or make it READY again if it has unseen entries or its worker wants another turn."""
    is_behind = wants_turn or workflow.consumed < workflow.entry_count
    transitions.move(run, stage, StageStatus.READY if is_behind else StageStatus.SUSPENDED, ctx)
    progress.advance(run, [stage], ctx)
