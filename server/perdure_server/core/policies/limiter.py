"""A limiter: the live state of one policy's concurrency limit, rate limit and circuit breaker.

A policy with `per_label` has a limiter for each value of that label. A stage is leased only if all its limiters
have capacity. Otherwise the stage is *held*, and waits in the queue of a limiter that is full.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from perdure._shared.enums import AttemptOutcome
from perdure.v1 import run_pb2
from perdure_server.core.changes import EndedAttempt
from perdure_server.core.policies.rules import Policy

# A value of `Limiter.due_at` that is always due. It means that the limiter has capacity, and that stages may be waiting
# in its queue.
HAS_CAPACITY = 0.0

# To bound a limiter's size, the starts in one rate period are kept in this many groups. Each start counts as if it
# had happened at the time of the last start in its group.
_RATE_GROUPS = 50
# How often a limiter's leases are checked against the stages, in case a server died before it had freed a slot.
_AUDIT_SECONDS = 30
_MIN_CHECK_SECONDS = 0.01
_FAILURES_KEPT_SECONDS = 86400


@dataclass(slots=True)
class Limiter:
    app: str
    name: str
    # When the engine must next check the limiter. See `next_check_at`.
    due_at: float = HAS_CAPACITY

    # The routes that may have stages in this limiter's queue.
    held_routes: list[str] = field(default_factory=list)
    # The attempts that have a slot, by name. The value says whether the attempt is the breaker's probe.
    leases: dict[str, bool] = field(default_factory=dict)
    # The recent starts, as groups of a time and a count, oldest first. `start_count` is the sum of the counts.
    starts: list[tuple[float, int]] = field(default_factory=list)
    start_count: int = 0
    # How many attempts in a row have failed, and when the last of them did. The breaker uses both.
    failures: int = 0
    failed_at: float = 0.0
    # The attempts in `leases` that have ended while their handlers still run, each with its handler and its lease's
    # expiry.
    stopping: dict[str, tuple[str, float]] = field(default_factory=dict)
    # When `leases` was last known to be right: at an audit, or when it was empty.
    audited_at: float = 0.0

    def capacity(self, policy: Policy | None, now: float) -> float:
        """Return how many more attempts may start now. This also forgets the starts that are older than `rate.per`."""
        if policy is None:
            return inf

        capacity = inf if policy.concurrency is None else policy.concurrency - len(self.leases)
        if policy.rate is not None:
            while self.starts and self.starts[0][0] + policy.rate.per <= now:
                self.start_count -= self.starts.pop(0)[1]
            capacity = min(capacity, policy.rate.max_starts - self.start_count)
        if self.failures and self.is_tripped(policy):
            may_probe = now >= self.cooldown_ends_at(policy) and not any(self.leases.values())
            capacity = min(capacity, may_probe)
        return max(capacity, 0)

    def reconcile(self, policy: Policy | None, live_leases: Iterable[str]) -> None:
        """Replace the leases with the attempts that are really running, and drop state that the policy does not use."""
        counts_all = policy is not None and policy.concurrency is not None
        known = self.leases
        self.stopping = self.stopping if counts_all else {}
        holders = (*live_leases, *self.stopping)
        self.leases = {each: known.get(each, False) for each in holders if counts_all or known.get(each)}

        if policy is None or policy.breaker is None:
            self.failures, self.failed_at = 0, 0.0
        if policy is None or policy.rate is None:
            self.starts, self.start_count = [], 0

    def is_tripped(self, policy: Policy) -> bool:
        """Return whether the circuit breaker is open."""
        return policy.breaker is not None and self.failures >= policy.breaker.failures

    def cooldown_ends_at(self, policy: Policy) -> float:
        assert policy.breaker is not None
        return self.failed_at + policy.breaker.cooldown

    def enter(self, policy: Policy, attempt_name: str, now: float) -> None:
        """Count an attempt that is starting."""
        is_probe = self.failures > 0 and self.is_tripped(policy)
        if not self.leases:
            self.audited_at = now
        if policy.concurrency is not None or is_probe:
            self.leases[attempt_name] = is_probe

        if policy.rate is not None:
            count, width = 1, policy.rate.per / _RATE_GROUPS
            if self.starts and (self.starts[-1][0] >= now or self.starts[-1][0] // width == now // width):
                last, count = self.starts.pop()
                now, count = max(now, last), count + 1
            self.starts.append((now, count))
            self.start_count += 1

    def leave(self, policy: Policy, attempt_name: str, is_healthy: bool | None, now: float) -> None:
        """Free an attempt's slot, and update the breaker. `is_healthy` is the result of `health_of`."""
        was_probe = self.leases.pop(attempt_name, False)
        self.stopping.pop(attempt_name, None)
        if policy.breaker is None or is_healthy is None or (is_healthy and not self.failures):
            return

        # While the breaker is open, only the outcome of the probe (the one trial attempt after the cooldown) counts.
        # Other attempts began before the breaker opened, so they say nothing new.
        if was_probe or not self.is_tripped(policy):
            self.failures, self.failed_at = (0, 0.0) if is_healthy else (self.failures + 1, now)

    def retain_slot(self, attempt_name: str, handler: str, until: float) -> None:
        """Keep a slot for an attempt that has ended, but whose handler has yet to stop."""
        self.leases[attempt_name] = False
        self.stopping[attempt_name] = (handler, until)

    def next_check_at(self, policy: Policy | None, now: float) -> float | None:
        """Return when the engine must next check the limiter, or None if its state is no longer worth storing."""
        if self.capacity(policy, now) and self.held_routes:
            return HAS_CAPACITY
        if policy is None:
            return None

        audit_at = max(min(self.audited_at, now) + _AUDIT_SECONDS, now + _MIN_CHECK_SECONDS)
        times = [audit_at] if self.leases else []
        times += [max(until, now + _MIN_CHECK_SECONDS) for _, until in self.stopping.values()]
        if policy.rate is not None and self.starts:
            times.append(self.starts[0 if self.held_routes else -1][0] + policy.rate.per)
        if policy.breaker is not None and self.failures:
            times.append(self.cooldown_ends_at(policy) + (0 if self.held_routes else _FAILURES_KEPT_SECONDS))
        return min((time for time in times if time > now), default=None)


def health_of(attempt: EndedAttempt) -> bool | None:
    """Return whether an attempt shows the service that it calls to be healthy, or None if it shows nothing.

    A failure that is not retryable counts as healthy, because the service did answer.
    """
    if attempt.error is None:
        return True if attempt.outcome in (AttemptOutcome.SUCCEEDED, AttemptOutcome.SUSPENDED) else None
    if attempt.outcome not in (AttemptOutcome.FAILED, AttemptOutcome.TIMED_OUT):
        return None
    return run_pb2.Error.FromString(attempt.error).disposition != run_pb2.DISPOSITION_RETRYABLE
