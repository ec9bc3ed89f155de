"""Applies a worker's result, or its request to spawn stages.

The outcome is validated in full before any of it is applied. An invalid result fails its attempt, while an invalid
spawn is only refused.
"""

from collections.abc import Sequence

from perdure._shared import truncation
from perdure._shared.enums import AttemptOutcome, StageStatus
from perdure._shared.errors import Conflict, InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import ContextPatch, Failure, LocalStep, Notes, Result, Success
from perdure_server.core import hints
from perdure_server.core.attempts import concurrency_slots, failures, heartbeat_data, leases, polling
from perdure_server.core.attempts.tokens import Token
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import planning, progress, transitions
from perdure_server.core.kinds import approval, timeouts
from perdure_server.core.kinds.handler import HandlerKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.rerun import reruns
from perdure_server.core.runs import run_context
from perdure_server.core.runs.fingerprints import fingerprint
from perdure_server.core.workflows import local_steps, local_terms, turns

SUPERSEDED = "the attempt is superseded, or the lease token is unknown"

_VALIDATION_ERROR_BYTES = 300


def report(run: Run, token: Token, result: Result, digest: str, ctx: DecisionContext) -> bool:
    """Apply a result, unless its attempt is superseded. Return whether its outcome was applied.

    If the result ended the attempt, `digest` is stored in the attempt's record. The caller compares the two to tell
    the worker whether its result was accepted, also if the same result is sent again.
    """
    is_applied = _report(run, token, result, digest, ctx)
    if not is_applied:
        _mask_secrets(run, result, ctx)
    concurrency_slots.release(run, token, ctx)
    reruns.finish_pending_rerun(run, ctx)
    return is_applied


def _report(run: Run, token: Token, result: Result, digest: str | None, ctx: DecisionContext) -> bool:
    if stopped := token.stopping_in(run):
        transitions.mark_handler_stopped(run, stopped, ctx)
        progress.advance(run, [stopped], ctx)

    stage = leases.stage_for_token(run, token, ctx)
    if stage is None:
        return False

    lease, local = stage.lease, result.local_step if result.HasField("local_step") else None
    assert lease is not None
    if local is not None and result.kept_results < lease.kept_results:
        return True
    if result.kept_results > lease.kept_results or heartbeat_data.has_gap(stage, result.notes):
        # The database has gone back to a moment within this attempt, and has lost what the worker sent since.
        leases.lose_now(run, stage, ctx)
        # The worker is told that its result does not count. So it must not count later, if a delayed message fills the
        # gap.
        stage.lease = None
        ctx.touch(run, stage)
        return False

    has_step = local is not None and local.HasField("step")
    if not has_step and stage.status is StageStatus.RUNNING and local_terms.is_overdue(stage, ctx):
        leases.time_out_turn(run, stage, ctx)
        return False

    is_applied, complaint = False, None
    try:
        if local is None or _apply_local_step(run, stage, result, local, ctx):
            _apply(run, stage, result, ctx, keeps_lease=local is not None and local.keeps_lease)
            is_applied = True
    except InvalidRequest as error:
        complaint = truncation.cut(str(error), _VALIDATION_ERROR_BYTES)
        leases.fail(run, stage, failures.from_refusal(error), ctx)

    if stage.lease is None:
        attempt = ctx.changes.attempts[token.key]
        attempt.result_digest, attempt.complaint = digest, complaint
    elif local is not None:
        lease.kept_results += 1
    return is_applied


def _mask_secrets(run: Run, result: Result, ctx: DecisionContext) -> None:
    """Mask the secrets of a result that does not count, since they may be in the run's inputs and outputs."""
    for each in (result, result.local_step.result):
        run_context.mask(run, [*each.notes.secrets_json, *each.patch.secrets_json.values()], ctx)


def _apply_local_step(run: Run, stage: Stage, result: Result, local: LocalStep, ctx: DecisionContext) -> bool:
    """Store a turn's local step. Return whether the rest of the result counts, and end the turn if it does not."""
    workflow, _ = local_steps.turn_of(stage)
    if not local.HasField("step"):
        ctx.touch(run, stage)
        return True
    if local.result.HasField("local_step") or local.result.kept_results:
        raise InvalidRequest("a local step can have no step of its own")

    token = local_steps.add(run, stage, local, ctx)
    if token is not None and local.HasField("result"):
        _report(run, token, _without_logs(local.result), None, ctx)
    elif token is not None:
        ctx.changes.begun_locally.append((run, run.stages[token.position]))
    workflow.is_idle = False

    if result.HasField("turn") and local_steps.confirm_entry(run, stage, local, ctx):
        return True
    turns.end(run, stage, workflow, ctx)
    return False


def _without_logs(result: Result) -> Result:
    if not result.notes.logs:
        return result
    copy = Result()
    copy.CopyFrom(result)
    copy.notes.ClearField("logs")
    return copy


def spawn(
    run: Run, token: Token, given: Sequence[pipeline_pb2.Stage], notes: Notes, ctx: DecisionContext
) -> int:
    """Add children to a stage that is still running, and return how many of them were new."""
    stage = leases.stage_for_token(run, token, ctx)
    if stage is None or heartbeat_data.has_gap(stage, notes):
        raise Conflict(SUPERSEDED)

    if stage.workflow is not None:
        raise InvalidRequest("a workflow adds stages by its turns")
    heartbeat_data.check(stage, notes)
    fresh = _not_yet_spawned(run, stage, given)
    planned = planning.plan(run, fresh, stage)
    for new, message in zip(planned, fresh, strict=True):
        new.fingerprint = fingerprint(message)

    heartbeat_data.save_logs(run, stage, notes, ctx)
    heartbeat_data.save_work(run, stage, notes, ctx)
    leases.extend(run, stage, ctx)
    progress.advance(run, progress.add(run, planned, stage, ctx), ctx)
    return len(planned)


def _apply(run: Run, stage: Stage, result: Result, ctx: DecisionContext, *, keeps_lease: bool) -> None:
    if patch := result.patch if result.HasField("patch") else None:
        run_context.mask_patch(run, patch, ctx)
    if result.HasField("notes"):
        heartbeat_data.save_logs(run, stage, result.notes, ctx)
        heartbeat_data.check(stage, result.notes)
        heartbeat_data.save_work(run, stage, result.notes, ctx)

    match result.WhichOneof("outcome"):
        case "turn":
            turns.apply(run, stage, result.turn, patch, ctx, keeps_lease=keeps_lease)
        case "success" if stage.workflow is not None:
            raise InvalidRequest("the stage is a workflow, so its result must be a turn")
        case "success":
            _succeed(run, stage, result.success, patch, ctx)
        case "failure":
            _fail(run, stage, result.failure, patch, ctx)
        case "released":
            leases.release(run, stage, ctx)
        case _:
            raise InvalidRequest("the result has no outcome: set success, failure or released")


def _succeed(
    run: Run, stage: Stage, success: Success, patch: ContextPatch | None, ctx: DecisionContext
) -> None:
    output = hints.attach(success.output_json, success.output_hints) or "null"
    hints.check(output, "output")
    run_context.check(run, patch)
    if awaits_approval := success.HasField("await_approval"):
        timeouts.validate(success.await_approval)

    assert stage.lease is not None
    poll = None if awaits_approval else stage.lease.poll
    polls_again = poll is not None and not polling.condition_is_met(
        poll, HandlerKind.of(stage).poll_count + 1, output
    )
    appends = () if polls_again else success.append
    planned = planning.plan(run, appends, stage, parent_ends=True) if appends else []

    transitions.record_attempt(run, stage, AttemptOutcome.SUCCEEDED, ctx)
    stage.lease = stage.error = None
    stage.first_unsaved_chunk = 0
    if poll is not None:
        HandlerKind.of(stage).poll_count += 1
    run_context.apply(run, patch, ctx)
    added = progress.add(run, planned, stage, ctx) if planned else []

    if awaits_approval:
        approval.ask(run, stage, success.await_approval, ctx)
        progress.advance(run, added, ctx)
    elif poll is not None and polls_again:
        polling.sleep_until_next(run, stage, poll, output, ctx)
    else:
        progress.complete(run, stage, output, ctx)


def _fail(run: Run, stage: Stage, failure: Failure, patch: ContextPatch | None, ctx: DecisionContext) -> None:
    """Apply a failed result. Its changes to the context apply only if the stage will not be retried."""
    if leases.retry_for(run, stage, failure, ctx) is None:
        try:
            run_context.check(run, patch)
        except InvalidRequest as error:
            # Report the handler's own failure, and mention the invalid changes only in its message.
            original, failure = failure, Failure()
            failure.CopyFrom(original)
            failure.message += f" (its context changes were dropped: {error})"
        else:
            run_context.apply(run, patch, ctx)

    leases.fail(run, stage, failure, ctx)


def _not_yet_spawned(
    run: Run, parent: Stage, given: Sequence[pipeline_pb2.Stage]
) -> list[pipeline_pb2.Stage]:
    """Return the definitions that the parent has not spawned yet, so that a repeated spawn adds no duplicates."""
    fresh: list[pipeline_pb2.Stage] = []
    in_this_call: dict[str, pipeline_pb2.Stage] = {}
    for spec in given:
        if (known := run.by_name.get(spec.name)) is not None:
            repeats = known.parent == parent.position and known.spawned
            if repeats and known.fingerprint != fingerprint(spec):
                raise InvalidRequest(
                    f"stage {spec.name!r}: it was spawned earlier, with a different definition"
                )
        elif spec.name in in_this_call:
            repeats = fingerprint(in_this_call[spec.name]) == fingerprint(spec)
        else:
            repeats = False
            in_this_call[spec.name] = spec

        if not repeats:
            fresh.append(spec)
    return fresh
