"""Finds the limiter that holds a stage back, and explains why it does."""

from collections.abc import Callable

from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.store.queries import policies as stored
from perdure_server.views.reader import ViewReader
from perdure_server.wording import counted


def holder(reader: ViewReader, run: Run, stage: Stage) -> str | None:
    """Return the name of a full limiter that applies to a stage which waits for a worker, if there is one.

    It need not be the limiter in whose queue the stage is, since a stage moves only when a worker asks for it.
    """
    if stage.ready_at is None or not reader.limiting_policies:
        return None
    if stage.limiter and is_full(reader, stage.limiter):
        return stage.limiter
    return next(
        (name for name in reader.policies.effective(run, stage).limiters if is_full(reader, name)), None
    )


def is_full(reader: ViewReader, limiter_name: str) -> bool:
    if limiter_name not in reader.full_limiters:
        reader.full_limiters[limiter_name] = why_held(reader, limiter_name, str) is not None
    return reader.full_limiters[limiter_name]


def why_held(reader: ViewReader, limiter_name: str, show_time: Callable[[float], str]) -> str | None:
    """Return why the limiter lets no attempt begin, or None if it has room for one."""
    limiters = stored.limiters(reader.connection, [(reader.app, limiter_name)])
    policy = reader.policies.of_limiter(reader.app, limiter_name)
    if policy is None or not limiters or limiters[0].capacity(policy, reader.now):
        return None

    limiter = limiters[0]
    if limiter.is_tripped(policy):
        probe = (
            "a probe is running"
            if any(limiter.leases.values())
            else f"a probe goes at {show_time(limiter.cooldown_ends_at(policy))}"
        )
        return f"its breaker is open after {counted(limiter.failures, 'failure')} in a row; {probe}"
    if policy.rate is not None and limiter.start_count >= policy.rate.max_starts:
        until = show_time(limiter.starts[0][0] + policy.rate.per)
        return f"its rate of {policy.rate.max_starts} in {policy.rate.per:g} s is used up until {until}"
    full = f"{len(limiter.leases)} running, and its concurrency is {policy.concurrency}"
    for handler, _ in limiter.stopping.values():
        return f"{full}; an attempt of handler {handler!r} was told to stop, and has not yet"
    return full
