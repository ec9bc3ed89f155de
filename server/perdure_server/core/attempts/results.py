"""What a worker's result, or its spawn, does to a run. Each is checked whole before any of it applies."""

from collections.abc import Sequence

from perdure._shared import limits
from perdure._shared.enums import AttemptOutcome
from perdure._shared.errors import Conflict, InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import ContextPatch, Failure, Notes, Result, Success
from perdure_server.core import hints
from perdure_server.core.attempts import failures, heartbeat_data, leases, polling, stopping
from perdure_server.core.attempts.tokens import Token
from perdure_server.core.decision import Moment
from perdure_server.core.graph import planning, progress, specs, transitions
from perdure_server.core.kinds import waits
from perdure_server.core.model.run import Run, Stage
from perdure_server.core.rerun import reruns
from perdure_server.core.runs import run_context
from perdure_server.core.runs.fingerprints import fingerprint
from perdure_server.core.workflows import turns

SUPERSEDED = "the attempt is superseded, or the lease token is unknown"

_COMPLAINT_BYTES = 300


def report(run: Run, token: Token, result: Result, digest: str, moment: Moment) -> None:
    """Apply a result, unless its attempt is superseded. The attempt's record says which happened."""
    _report(run, token, result, digest, moment)
    stopping.end(run, token, moment)
    reruns.finish_pending_rerun(run, moment)


def _report(run: Run, token: Token, result: Result, digest: str, moment: Moment) -> None:
    if stopped := token.stopping_in(run):
        transitions.note_stopped(run, stopped, moment)
        progress.advance(run, [stopped], moment)

    stage = leases.hear_from(run, token, moment)
    if stage is None:
        return

    if result.HasField("notes"):
        heartbeat_data.keep_logs(run, stage, result.notes, moment)
    patch = result.patch if result.HasField("patch") else None
    run_context.mask_patch(run, patch, moment)

    complaint = None
    try:
        _apply(run, stage, result, patch, moment)
    except InvalidRequest as error:
        complaint = limits.cut(str(error), _COMPLAINT_BYTES)
        leases.fail(run, stage, failures.from_refusal(error), moment)

    if stage.lease is None:
        attempt = moment.changes.attempts[token.key]
        attempt.result_digest, attempt.complaint = digest, complaint


def spawn(run: Run, token: Token, given: Sequence[pipeline_pb2.Stage], told: Notes, moment: Moment) -> int:
    """Add stages under one that is still running, and return how many were new."""
    stage = leases.hear_from(run, token, moment)
    if stage is None:
        raise Conflict(SUPERSEDED)

    if stage.workflow is not None:
        raise InvalidRequest("a workflow adds stages by its turns")
    heartbeat_data.check(told)
    fresh = _not_yet_spawned(run, stage, given)
    planned = planning.plan(run, fresh, stage)
    for new, message in zip(planned, fresh, strict=True):
        new.fingerprint = fingerprint(message)

    heartbeat_data.keep_logs(run, stage, told, moment)
    heartbeat_data.keep_progress(run, stage, told, moment)
    leases.extend(run, stage, moment)
    progress.advance(run, progress.add(run, planned, stage, moment), moment)
    return len(planned)


def _apply(run: Run, stage: Stage, result: Result, patch: ContextPatch | None, moment: Moment) -> None:
    if result.HasField("notes"):
        heartbeat_data.check(result.notes)
        heartbeat_data.keep_progress(run, stage, result.notes, moment)

    match result.WhichOneof("outcome"):
        case "turn":
            turns.apply(run, stage, result.turn, patch, moment)
        case "success" if stage.workflow is not None:
            raise InvalidRequest("the stage is a workflow, so its result must be a turn")
        case "success":
            _succeed(run, stage, result.success, patch, moment)
        case "failure":
            _fail(run, stage, result.failure, patch, moment)
        case "released":
            leases.release(run, stage, moment)
        case _:
            raise InvalidRequest("the result has no outcome: set success, failure or released")


def _succeed(run: Run, stage: Stage, success: Success, patch: ContextPatch | None, moment: Moment) -> None:
    output = hints.attach(success.output_json, success.output_hints) or "null"
    hints.check(output, "output")
    run_context.check(run, patch)
    if awaits_approval := success.HasField("await_approval"):
        specs.check_wait_timeout(success.await_approval)

    assert stage.lease is not None
    poll = None if awaits_approval else stage.lease.poll
    polls_again = poll is not None and not polling.is_over(poll, stage.poll_count + 1, output)
    appends = () if polls_again else success.append
    planned = planning.plan(run, appends, stage, parent_ends=True) if appends else []

    transitions.record_attempt(run, stage, AttemptOutcome.SUCCEEDED, moment)
    stage.lease = stage.error = None
    stage.poll_count += poll is not None
    run_context.apply(run, patch, moment)
    added = progress.add(run, planned, stage, moment) if planned else []

    if awaits_approval:
        waits.await_approval(run, stage, success.await_approval, moment)
        progress.advance(run, added, moment)
    elif poll is not None and polls_again:
        polling.sleep_until_next(run, stage, poll, output, moment)
    else:
        progress.complete(run, stage, output, moment)


def _fail(run: Run, stage: Stage, failure: Failure, patch: ContextPatch | None, moment: Moment) -> None:
    if leases.retry_for(run, stage, failure, moment) is None:
        try:
            run_context.check(run, patch)
        except InvalidRequest as error:
            # The handler's own failure matters more than its bad patch.
            original, failure = failure, Failure()
            failure.CopyFrom(original)
            failure.message += f" (its context changes were dropped: {error})"
        else:
            run_context.apply(run, patch, moment)

    leases.fail(run, stage, failure, moment)


def _not_yet_spawned(
    run: Run, parent: Stage, given: Sequence[pipeline_pb2.Stage]
) -> list[pipeline_pb2.Stage]:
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
