"""Attempts that the server has ended while their handlers were still at work, as by a timeout or a cancel.

Such an attempt changes nothing more in its run. But its handler is still using whatever a concurrency policy
protects, so it keeps its place until its worker reports that it has stopped, or stops renewing its lease.
"""

from perdure_server.core.attempts.tokens import Token, attempt_name
from perdure_server.core.decision import Moment
from perdure_server.core.model.run import Run, Stage


def begin(run: Run, stage: Stage, moment: Moment) -> None:
    """The server is ending the stage's leased attempt."""
    if not moment.policies or stage.lease is None or stage.workflow is not None:
        return

    ruling = moment.policies.ruling(run, stage)
    if gates := [name for name, policy in ruling.gates.items() if policy.concurrency is not None]:
        # The entries of workers that died are dropped now and then, so that each costs a bounded time.
        if len(run.stopping).bit_count() == 1:
            run.stopping = {each: entry for each, entry in run.stopping.items() if ends_at(run, each, moment)}
        attempt = attempt_name(run.id, stage.position, stage.attempt_count)
        run.stopping[attempt] = (stage.lease.nonce, stage.lease.expires_at, gates)
        moment.touch(run)


def renew(run: Run, token: Token, moment: Moment) -> None:
    if attempt := find(run, token, moment):
        nonce, _, gates = run.stopping[attempt]
        run.stopping[attempt] = (nonce, moment.now + moment.lease_seconds, gates)
        moment.touch(run)


def end(run: Run, token: Token, moment: Moment) -> None:
    """The worker has reported on the attempt, so its handler has stopped."""
    if attempt := find(run, token, moment):
        moment.changes.stopped.append((run.app, attempt, run.stopping.pop(attempt)[2]))
        moment.touch(run)


def find(run: Run, token: Token, moment: Moment) -> str | None:
    """The name of the token's attempt, if that is stopping and its lease has not expired."""
    if not run.stopping:
        return None
    attempt = attempt_name(*token.key)
    return attempt if ends_at(run, attempt, moment) and run.stopping[attempt][0] == token.nonce else None


def has_any(run: Run, moment: Moment) -> bool:
    """A run can't be deleted while this holds, since its row keeps those attempts' leases."""
    return any(ends_at(run, attempt, moment) for attempt in run.stopping)


def ends_at(run: Run, attempt: str, moment: Moment) -> float | None:
    """When a stopping attempt loses its place unless it is renewed. None if it has none."""
    if attempt not in run.stopping:
        return None
    # A worker could not reach a server that was away or a run that was busy, so it gets one more lease period.
    expires_at = max(run.stopping[attempt][1], max(moment.awake_since, run.busy_until) + moment.lease_seconds)
    return expires_at if expires_at > moment.now else None
