"""Attempts that the server has ended while their handlers were still at work, as by a timeout or a cancel.

Such an attempt changes nothing more in its run. But its handler is still using whatever a concurrency policy
protects, so it keeps its place until its worker reports that it has stopped, or stops renewing its lease.
"""

from perdure_server.core.attempts.tokens import Token, attempt_name
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage


def retain(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """The server is ending the stage's leased attempt."""
    if not ctx.policies or stage.lease is None or stage.workflow is not None:
        return

    effective = ctx.policies.effective(run, stage)
    if limiters := [name for name, policy in effective.limiters.items() if policy.concurrency is not None]:
        # The entries of workers that died are dropped now and then, so that each costs a bounded time.
        if len(run.stopping).bit_count() == 1:
            run.stopping = {each: entry for each, entry in run.stopping.items() if expires_at(run, each, ctx)}
        attempt = attempt_name(run.id, stage.position, stage.attempt_count)
        run.stopping[attempt] = (stage.lease.nonce, stage.lease.expires_at, limiters)
        ctx.touch(run)


def renew(run: Run, token: Token, ctx: DecisionContext) -> None:
    if attempt := find(run, token, ctx):
        nonce, _, limiters = run.stopping[attempt]
        run.stopping[attempt] = (nonce, ctx.now + ctx.lease_seconds, limiters)
        ctx.touch(run)


def release(run: Run, token: Token, ctx: DecisionContext) -> None:
    """The worker has reported on the attempt, so its handler has stopped."""
    if attempt := find(run, token, ctx):
        ctx.changes.stopped.append((run.app, attempt, run.stopping.pop(attempt)[2]))
        ctx.touch(run)


def find(run: Run, token: Token, ctx: DecisionContext) -> str | None:
    """The name of the token's attempt, if that is stopping and its lease has not expired."""
    if not run.stopping:
        return None
    attempt = attempt_name(*token.key)
    return attempt if expires_at(run, attempt, ctx) and run.stopping[attempt][0] == token.nonce else None


def has_any(run: Run, ctx: DecisionContext) -> bool:
    """A run can't be deleted while this holds, since its row keeps those attempts' leases."""
    return any(expires_at(run, attempt, ctx) for attempt in run.stopping)


def expires_at(run: Run, attempt: str, ctx: DecisionContext) -> float | None:
    """When a stopping attempt loses its place unless it is renewed. None if it has none."""
    if attempt not in run.stopping:
        return None
    # A worker could not reach a server that was away or a run that was busy, so it gets one more lease period.
    until = max(run.stopping[attempt][1], max(ctx.awake_since, run.busy_until) + ctx.lease_seconds)
    return until if until > ctx.now else None
