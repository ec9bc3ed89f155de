"""Prometheus metrics. Each application has its own, and a scrape sees those of its key's."""

from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from perdure._enums import AttemptOutcome, StageStatus
from perdure_server.engine.step import Step
from perdure_server.views.backlog import Backlog

# Handlers are named by callers, so only this many get a label of their own.
_HANDLERS_NAMED = 200
_OTHER = "(other)"

_SHORT = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)
_LONG = (0.1, 1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400)
_WAITS = {StageStatus.WAITING_FOR_SIGNAL: "signal", StageStatus.WAITING_FOR_APPROVAL: "approval"}


class _OfApp:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._handlers: set[str] = set()

        attempts = Counter(
            "perdure_attempts", "Attempts that ended.", ["handler", "outcome"], registry=registry
        )
        durations = Histogram(
            "perdure_attempt_seconds", "From lease to end.", ["handler"], buckets=_SHORT, registry=registry
        )
        self._losses = Counter("perdure_lease_losses", "Leases that expired.", ["handler"], registry=registry)
        self.waits = Histogram(
            "perdure_wait_seconds",
            "Waits for a signal or an approval.",
            ["kind"],
            buckets=_LONG,
            registry=registry,
        )
        self._attempts, self._durations = cache(attempts.labels), cache(durations.labels)

    def note_attempt(self, handler: str, outcome: AttemptOutcome, seconds: float) -> None:
        if handler not in self._handlers:
            handler = handler if len(self._handlers) < _HANDLERS_NAMED else _OTHER
            self._handlers.add(handler)

        self._attempts(handler, outcome).inc()
        self._durations(handler).observe(seconds)
        if outcome is AttemptOutcome.LEASE_LOST:
            self._losses.labels(handler).inc()


class Metrics:
    """Counters and histograms are this server's own. Gauges are read from the database at each scrape."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._of_app = cache(lambda _app: _OfApp())
        self._common = CollectorRegistry()
        self._lateness = Histogram(
            "perdure_timer_lateness_seconds", "How late timers fired.", buckets=_SHORT, registry=self._common
        )

    def observe(self, step: Step) -> None:
        changes = step.moment.changes
        for run, stage, attempt in changes.ended:
            self._of_app(run.app).note_attempt(
                stage.handler, attempt.outcome, attempt.ended_at - attempt.started_at
            )
        for app, status, seconds in changes.waits:
            self._of_app(app).waits.labels(_WAITS[status]).observe(seconds)
        for seconds in changes.lateness:
            self._lateness.observe(seconds)

    def render(self, app: str, backlog: Backlog) -> bytes:
        counted = generate_latest(self._of_app(app).registry) + generate_latest(self._common)
        return generate_latest(_Gauges(backlog)) + counted


class _Gauges:
    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog

    def collect(self) -> Iterator[Metric]:
        backlog = self._backlog
        depth = GaugeMetricFamily(
            "perdure_queue_depth", "READY stages of runs that are not paused.", labels=["handler"]
        )
        oldest = GaugeMetricFamily(
            "perdure_queue_oldest_seconds", "The longest wait among those.", labels=["handler"]
        )

        named, others = backlog.queues[:_HANDLERS_NAMED], backlog.queues[_HANDLERS_NAMED:]
        for queue in named:
            depth.add_metric([queue.handler], queue.depth)
            oldest.add_metric([queue.handler], queue.oldest_seconds)
        if others:
            depth.add_metric([_OTHER], sum(queue.depth for queue in others))
            oldest.add_metric([_OTHER], max(queue.oldest_seconds for queue in others))

        yield from (depth, oldest)
        yield GaugeMetricFamily(
            "perdure_stalled_workflows", "Those whose code does not fit.", backlog.stalled
        )
        yield GaugeMetricFamily(
            "perdure_pending_approvals", "Stages that wait for a decision.", backlog.approvals
        )
        yield GaugeMetricFamily("perdure_workers", "Those that any server is hearing from.", backlog.workers)
