"""Checks that no attempt begins in breach of a policy. The counts are kept here, apart from the engine's limiters."""

from collections import defaultdict
from dataclasses import dataclass

from perdure_server.core.policies.limiter import health_of
from tests.simulation.timeline import require


@dataclass
class _Breaker:
    failures: int = 0
    failed_at: float = 0.0
    probe: tuple | None = None
    # False once a success and a failure were in one commit, since their order, and so the breaker's state, is
    # unknown.
    is_known: bool = True


class Limits:
    def __init__(self, stored, tally, *, follows_breakers):
        self._stored = stored
        self._tally = tally
        self._follows_breakers = follows_breakers
        self._policies = {}
        self._has_lost_data = False
        # By policy and label value.
        self._starts = defaultdict(list)
        self._breakers = defaultdict(_Breaker)

    def enforce(self, policy):
        # After a data loss, a lost request can arrive again and replace this policy, so the policy can't be
        # enforced.
        if self._has_lost_data:
            return

        self._policies[policy.name] = policy
        has_history = any(
            stage.attempt_count for run in self._stored.stages.values() for stage in run.values()
        )
        if policy.HasField("breaker") and has_history:
            self._follows_breakers = False

    def lift(self, name):
        self._policies.pop(name, None)
        self._starts = defaultdict(
            list, {key: times for key, times in self._starts.items() if key[0] != name}
        )

    def snapshot(self):
        return dict(self._policies)

    def restore_snapshot(self, snapshot):
        """Keep enforcing only the policies that were enforced at the snapshot and have not been changed since."""
        self._policies = {name: each for name, each in self._policies.items() if each is snapshot.get(name)}
        self._has_lost_data, self._follows_breakers = True, False
        self._starts.clear()

    def has_limit_for(self, handler):
        return any(policy.handler in ("", handler) for policy in self._policies.values())

    def note_clock_jump(self):
        self._starts.clear()

    def check(self, commit, now, *, clocks_agree):
        # The commit that deletes a run may also count the run's last outcome in a breaker, and no row shows that
        # outcome.
        self._follows_breakers &= not commit.deleted_runs
        begun = [
            (*key, stage.attempt_count) for key, stage in commit.stages.items() if commit.has_leased(key)
        ]
        for policy in self._policies.values():
            follows_breaker = policy.HasField("breaker") and self._follows_breakers
            if follows_breaker:
                self._note_ends(policy, commit, now)

            for key in begun:
                if (limiter := self._limiter(policy, *key[:2])) is None:
                    continue
                if policy.HasField("concurrency"):
                    self._concurrency(policy, limiter)
                if policy.HasField("rate") and clocks_agree:
                    self._rate(policy, limiter, now)
                if follows_breaker:
                    self._breaker(policy, self._breakers[limiter], key, now)

    def _limiter(self, policy, run_id, position):
        stage = self._stored.stages[run_id][position]
        if policy.handler == stage.handler or (not policy.handler and not stage.is_workflow):
            return (policy.name, self._stored.runs[run_id].labels.get(policy.per_label))
        return None

    def _concurrency(self, policy, limiter):
        live = [
            (run_id, stage.name)
            for run_id, stages in self._stored.stages.items()
            for stage in stages.values()
            if stage.status == "RUNNING" and self._limiter(policy, run_id, stage.position) == limiter
        ]
        require(len(live) <= policy.concurrency, "a concurrency limit is exceeded:", limiter, live)
        self._tally["concurrency limits reached"] += len(live) == policy.concurrency

    def _rate(self, policy, limiter, now):
        recent = [time for time in self._starts[limiter] if time + policy.rate.per_seconds > now]
        self._starts[limiter] = recent = [*recent, now]
        require(len(recent) <= policy.rate.count, "a rate limit is exceeded:", limiter, recent)
        self._tally["rate limits reached"] += len(recent) == policy.rate.count

    def _breaker(self, policy, breaker, key, now):
        if breaker.is_known and breaker.failures >= policy.breaker.failures:
            has_cooled = now >= breaker.failed_at + policy.breaker.cooldown_seconds
            require(
                has_cooled and breaker.probe is None, "an open breaker let a stage through:", key, breaker
            )
            breaker.probe = key
            self._tally["breaker probes"] += 1

    def _note_ends(self, policy, commit, now):
        ends = defaultdict(dict)
        for key, attempt in commit.attempts.items():
            if limiter := self._limiter(policy, *key[:2]):
                ends[limiter][key] = health_of(attempt)

        for limiter, healths in ends.items():
            breaker = self._breakers[limiter]
            breaker.is_known &= not {True, False} <= set(healths.values())
            for key, is_healthy in healths.items():
                counts = key == breaker.probe or breaker.failures < policy.breaker.failures
                if key == breaker.probe:
                    breaker.probe = None
                if counts and is_healthy is not None:
                    breaker.failures, breaker.failed_at = (
                        (0, 0.0) if is_healthy else (breaker.failures + 1, now)
                    )
