"""Keeps the concurrency slot of an attempt that the server has ended while its handler is still running.

After a timeout or a cancel, the attempt can change nothing in its run. But its handler may still be using the
resource that a concurrency policy protects. So the attempt stays in `Run.stopping`, and keeps its slot, until its
worker reports that the handler has stopped, or no longer renews the lease.
"""

from perdure_server.core.attempts.tokens import Token, attempt_name
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage


def retain(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Let the stage's attempt keep its concurrency slots after the server ends it, which it is about to do."""
    if not ctx.policies or stage.lease is None or stage.workflow is not None:
        return

    effective = ctx.policies.effective(run, stage)
    if limiters := [name for name, policy in effective.limiters.items() if policy.concurrency is not None]:
        # Drop the expired entries only when the count is a power of two, so that the scans take constant time on
        # average.
        if len(run.stopping).bit_count() == 1:
            run.stopping = {each: entry for each, entry in run.stopping.items() if expires_at(run, each, ctx)}
        attempt = attempt_name(run.id, stage.position, stage.attempt_count)
        run.stopping[attempt] = (stage.lease.nonce, stage.lease.expires_at, limiters)
        ctx.touch(run)


def renew(run: Run, token: Token, ctx: DecisionContext) -> None:
    """Extend the time for which the token's attempt keeps its slots, if it has any."""
    if attempt := find(run, token, ctx):
        nonce, _, limiters = run.stopping[attempt]
        run.stopping[attempt] = (nonce, ctx.now + ctx.lease_seconds, limiters)
        ctx.touch(run)


def release(run: Run, token: Token, ctx: DecisionContext) -> None:
    """Free the slots of the token's attempt, whose worker has reported that the handler has stopped."""
    if attempt := find(run, token, ctx):
        ctx.changes.stopped.append((run.app, attempt, run.stopping.pop(attempt)[2]))
        ctx.touch(run)


def find(run: Run, token: Token, ctx: DecisionContext) -> str | None:
    """Return the name of the token's attempt if it still keeps a slot, or else None."""
    if not run.stopping:
        return None
    attempt = attempt_name(*token.key)
    return attempt if expires_at(run, attempt, ctx) and run.stopping[attempt][0] == token.nonce else None


def has_any(run: Run, ctx: DecisionContext) -> bool:
    """Return whether any attempt still keeps a slot. The run's row records the slots, so it cannot be deleted then."""
    return any(expires_at(run, attempt, ctx) for attempt in run.stopping)


def expires_at(run: Run, attempt: str, ctx: DecisionContext) -> float | None:
    """Return when the attempt loses its slots unless it is renewed, or None if it has no slots now."""
    if attempt not in run.stopping:
        return None
    # A worker cannot renew during an outage or a large operation, so the slots last for at least one lease period after
    # either has ended.
    until = max(run.stopping[attempt][1], max(ctx.awake_since, run.busy_until) + ctx.lease_seconds)
    return until if until > ctx.now else None
