"""Validates policies, finds the policies that match a stage, and combines their settings."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from perdure._shared import limits, truncation, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1 import policy_service_pb2 as wire
from perdure_server.core.graph import specs
from perdure_server.core.model.admission import queue_of_limiter
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage

# Separates the policy's name from the label's value in a limiter's name. Neither can contain a control character.
_SEPARATOR = "\n"
# A longer label value is replaced by its hash, so that a limiter's key fits in an entry of a PostgreSQL index.
_LONGEST_VALUE_BYTES = 200
_CACHE_SIZE = 10_000


class Rate(NamedTuple):
    """At most `max_starts` attempts may start in any `per` seconds."""

    max_starts: int
    per: float


class Breaker(NamedTuple):
    failures: int
    cooldown: float


class Policy:
    """A parsed policy: the conditions under which it matches a stage, and the settings that it applies."""

    def __init__(self, message: wire.Policy) -> None:
        self.name, self.per_label = message.name, message.per_label
        self.handler, self.pipeline, self.labels = message.handler, message.pipeline, dict(message.labels)

        self.retry = message.retry if message.HasField("retry") else None
        self.timeout = message.timeout_seconds if message.HasField("timeout_seconds") else None
        self.concurrency = message.concurrency if message.HasField("concurrency") else None
        self.rate = _rate(message.rate) if message.HasField("rate") else None
        self.breaker = _breaker(message.breaker) if message.HasField("breaker") else None
        self.has_limiters = (self.concurrency, self.rate, self.breaker) != (None, None, None)
        self.open_runs = message.open_runs if message.HasField("open_runs") else None

    @property
    def specificity(self) -> tuple[int, bool, bool]:
        """A sort key. Of the matching policies that set `retry`, the policy with the highest key wins."""
        conditions = bool(self.handler) + bool(self.pipeline) + len(self.labels)
        return (conditions, bool(self.handler), bool(self.pipeline))

    def matches(self, pipeline: str, labels: Mapping[str, str]) -> bool:
        """Return whether the policy's conditions hold, apart from the one on the handler."""
        return self.pipeline in ("", pipeline) and self.labels.items() <= labels.items()

    def limiter_for(self, labels: Mapping[str, str]) -> str:
        """Return the name of this policy's limiter for a stage with these labels."""
        value = labels.get(self.per_label, "") if self.per_label else ""
        if truncation.size_of(value) > _LONGEST_VALUE_BYTES:
            value = f"the value with SHA-256 {hashlib.sha256(value.encode()).hexdigest()}"
        return self.name + _SEPARATOR + value

    def covers(self, other: "Policy") -> bool:
        """Return whether this policy's conditions and `per_label`, ignoring the handler, are no finer than `other`'s.

        If so, the stages of one handler that wait at one limiter of `other` all share one limiter of this policy. When
        that limiter blocks one of those stages, it is known to block them all.
        """
        return (
            self.pipeline in ("", other.pipeline)
            and self.per_label in ("", other.per_label)
            and self.labels.items() <= other.labels.items()
        )


def split_limiter(limiter: str) -> tuple[str, str]:
    """Return the policy's name and the label's value from a limiter's name."""
    name, _, value = limiter.partition(_SEPARATOR)
    return name, value


def limiters_of(policy_name: str) -> tuple[str, str]:
    """Return the half-open range that contains the names of all of a policy's limiters."""
    return policy_name + _SEPARATOR, policy_name + chr(ord(_SEPARATOR) + 1)


class EffectivePolicy(NamedTuple):
    """The combined settings of all the policies that match a stage."""

    retry: pipeline_pb2.Retry | None
    timeout: float | None
    # The limiters that must all have capacity before the stage is leased, by name, each with its policy.
    limiters: Mapping[str, Policy]


class Policies:
    """The policies of all applications. An instance never changes, so it can cache its answers."""

    def __init__(self, stored: Iterable[tuple[str, str, bytes]] = ()) -> None:
        self._by_name = {(app, name): Policy(wire.Policy.FromString(data)) for app, name, data in stored}
        self._by_app: dict[str, list[Policy]] = defaultdict(list)
        self._label_keys: dict[str, set[str]] = defaultdict(set)
        for (app, _), policy in sorted(self._by_name.items()):
            self._by_app[app].append(policy)
            self._label_keys[app].update(policy.labels, [policy.per_label])

        # The narrowest limits come first. A run keeps their slots while it waits for a broader limit, which would hold
        # back the same runs anyway.
        self._run_limits = {
            app: sorted(
                (each for each in policies if each.open_runs),
                key=lambda policy: (bool(policy.per_label), policy.specificity),
                reverse=True,
            )
            for app, policies in self._by_app.items()
        }

        self._effective = lru_cache(_CACHE_SIZE)(self._combine)

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def of_limiter(self, app: str, limiter: str) -> Policy | None:
        return self._by_name.get((app, split_limiter(limiter)[0]))

    def effective(self, run: Run, stage: Stage, *, is_workflow: bool = False) -> EffectivePolicy:
        """Return the stage's effective policy. Pass `is_workflow` for a workflow that has not had its first turn."""
        labels: tuple[tuple[str, str], ...] = ()
        if (own := specs.read(stage.spec).labels) or run.labels:
            relevant_keys = self._label_keys.get(run.app, ())
            labels = tuple(label for label in (run.labels | own).items() if label[0] in relevant_keys)
        return self._effective(run.app, run.name, stage.handler, is_workflow or stage.is_workflow, labels)

    def run_queues(self, run: Run) -> list[str]:
        """Return the admission queues of the run's `open_runs` limits, in the order in which it takes their slots."""
        return [
            queue_of_limiter(each.limiter_for(run.labels))
            for each in self._run_limits.get(run.app, ())
            if each.matches(run.name, run.labels)
        ]

    def limited_handlers(self, run: Run) -> list[str]:
        """Return the handlers whose stages in this run get a limit or a timeout, if they have no labels of their own.

        An empty name stands for every plain handler.
        """
        return [
            each.handler
            for each in self._by_app.get(run.app, ())
            if (each.has_limiters or each.timeout) and each.matches(run.name, run.labels)
        ]

    def _combine(
        self,
        app: str,
        pipeline: str,
        handler: str,
        is_workflow: bool,
        label_pairs: tuple[tuple[str, str], ...],
    ) -> EffectivePolicy:
        # A policy that names no handler does not match workflows.
        labels, handlers = dict(label_pairs), (handler,) if is_workflow else (handler, "")
        matching = [
            each
            for each in self._by_app.get(app, [])
            if each.handler in handlers and each.matches(pipeline, labels)
        ]

        with_retry = [each for each in matching if each.retry]
        return EffectivePolicy(
            max(with_retry, key=lambda policy: policy.specificity).retry if with_retry else None,
            min((each.timeout for each in matching if each.timeout), default=None),
            {each.limiter_for(labels): each for each in matching if each.has_limiters},
        )


def check(message: wire.Policy) -> None:
    """Raise `InvalidRequest` if the policy is invalid."""
    validation.check_name(message.name, "name")
    try:
        _check(message, Policy(message))
    except InvalidRequest as error:
        raise InvalidRequest(f"policy {message.name!r}: {error}") from None


def _check(message: wire.Policy, policy: Policy) -> None:
    for field in ("handler", "pipeline", "per_label"):
        validation.check_text(getattr(message, field), field)
    validation.check_labels(message.labels)
    validation.check_attempt_options(pipeline_pb2.Stage(retry=policy.retry, timeout_seconds=policy.timeout))

    if policy.concurrency is not None and not 1 <= policy.concurrency <= limits.CONCURRENCY:
        raise InvalidRequest(f"concurrency must be from 1 to {limits.CONCURRENCY}, not {policy.concurrency}")
    if policy.rate is not None:
        _check_at_least_one(policy.rate.max_starts, "rate.count")
        validation.check_seconds(policy.rate.per, "rate.per")
    if policy.breaker is not None:
        _check_at_least_one(policy.breaker.failures, "breaker.failures")
        validation.check_seconds(policy.breaker.cooldown, "breaker.cooldown")

    if policy.open_runs is not None and not 1 <= policy.open_runs <= limits.CONCURRENCY:
        raise InvalidRequest(f"open_runs must be from 1 to {limits.CONCURRENCY}, not {policy.open_runs}")
    if policy.open_runs and policy.handler:
        raise InvalidRequest(
            "open_runs limits whole runs, so it does not go with handler; give the runs' name as pipeline"
        )

    has_limits = policy.has_limiters or policy.open_runs
    if policy.per_label and not has_limits:
        raise InvalidRequest("per_label needs a concurrency, a rate, a breaker or open_runs")
    if not has_limits and policy.retry is None and policy.timeout is None:
        raise InvalidRequest("give at least one of retry, timeout, concurrency, rate, breaker and open_runs")


def _check_at_least_one(number: int, field: str) -> None:
    if number < 1:
        raise InvalidRequest(f"{field} must be at least 1, not {number}")


def _rate(rate: wire.Rate) -> Rate:
    return Rate(rate.count, rate.per_seconds if rate.HasField("per_seconds") else 1)


def _breaker(breaker: wire.Breaker) -> Breaker:
    return Breaker(
        breaker.failures if breaker.HasField("failures") else 5,
        breaker.cooldown_seconds if breaker.HasField("cooldown_seconds") else 30,
    )
