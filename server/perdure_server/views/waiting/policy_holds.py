"""Explains why a policy is holding back the stages that wait at one of its limiters."""

from collections.abc import Callable

from perdure.v1 import policy_service_pb2 as wire
from perdure_server.core.policies.rules import Policy, split_limiter
from perdure_server.store import bulk, tables
from perdure_server.store.queries import policies as stored
from perdure_server.views.reader import ViewReader


def is_full(reader: ViewReader, limiter_name: str) -> bool:
    return why_held(reader, limiter_name, str) is not None


def why_held(reader: ViewReader, limiter_name: str, show_time: Callable[[float], str]) -> str | None:
    """Return why the limiter lets no attempt begin, or None if it has room for one."""
    definitions = bulk.select(
        reader.connection, tables.policies, [(reader.app, split_limiter(limiter_name)[0])]
    )
    limiters = stored.limiters(reader.connection, [(reader.app, limiter_name)])
    policy = Policy(wire.Policy.FromString(definitions[0][2])) if definitions else None
    if policy is None or not limiters or limiters[0].capacity(policy, reader.now):
        return None

    limiter = limiters[0]
    if limiter.is_tripped(policy):
        probe = (
            "a probe is running"
            if any(limiter.leases.values())
            else f"a probe goes at {show_time(limiter.cooldown_ends_at(policy))}"
        )
        return f"its breaker is open after {limiter.failures} failures in a row; {probe}"
    if policy.rate is not None and limiter.start_count >= policy.rate.max_starts:
        until = show_time(limiter.starts[0][0] + policy.rate.per)
        return f"its rate of {policy.rate.max_starts} in {policy.rate.per:g} s is used up until {until}"
    full = f"{len(limiter.leases)} running, and its concurrency is {policy.concurrency}"
    for handler, _ in limiter.stopping.values():
        return f"{full}; an attempt of handler {handler!r} was told to stop, and has not yet"
    return full
