"""Prometheus metrics. Each application has its own, and a scrape sees only the metrics of its API key's application."""

from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from perdure._shared.enums import AttemptOutcome, DeliveryOutcome, StageStatus, TickOutcome
from perdure._shared.queues import OWN_PREFIX
from perdure_server.core.changes import RESETS, Chunk
from perdure_server.engine.transaction import Transaction
from perdure_server.views.fleet import schedules, webhooks
from perdure_server.views.fleet.backlog import Backlog, QueueView, backlog
from perdure_server.views.fleet.stored_blobs import StoredBlobs, stored_blobs
from perdure_server.views.fleet.waiting_runs import WaitingRuns, waiting_runs
from perdure_server.views.reader import ViewReader
from perdure_server.web.metric_labels import MOST_NAMED, OTHER, NameLabel

_SHORT = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)
_LONG = (0.1, 1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400)
_WAITS = {StageStatus.WAITING_FOR_SIGNAL: "signal", StageStatus.WAITING_FOR_APPROVAL: "approval"}
# The tick outcomes that are counted. QUEUED is left out, since a queued tick is counted when it leaves the queue.
_FINAL_TICK_OUTCOMES = (TickOutcome.STARTED, TickOutcome.SKIPPED, TickOutcome.FAILED)


class StoredMetrics(NamedTuple):
    """What a scrape reads from the database."""

    backlog: Backlog
    schedules: list[str]
    waiting_runs: list[WaitingRuns]
    webhooks: list[str]
    blobs: StoredBlobs


def read_stored(reader: ViewReader, _request: None) -> StoredMetrics:
    return StoredMetrics(
        backlog(reader, None),
        schedules.first_names(reader, MOST_NAMED + 1),
        waiting_runs(reader, MOST_NAMED),
        [view.webhook.name for view in webhooks.list_webhooks(reader, "").webhooks],
        stored_blobs(reader),
    )


class _AppMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        attempts = Counter(
            "perdure_attempts", "Attempts that ended.", ["handler", "outcome"], registry=registry
        )
        durations = Histogram(
            "perdure_attempt_seconds",
            "The time from an attempt's lease to its end.",
            ["handler"],
            buckets=_SHORT,
            registry=registry,
        )
        self._losses = Counter("perdure_lease_losses", "Leases that expired.", ["handler"], registry=registry)
        self._ticks = Counter(
            "perdure_ticks", "What became of schedules' ticks.", ["schedule", "outcome"], registry=registry
        )
        self._chunks = Counter("perdure_chunks", "Chunks that were stored in streams.", registry=registry)
        self._resets = Counter(
            "perdure_stream_resets", "Times that a stage's chunks were withdrawn.", registry=registry
        )
        self._deliveries = Counter(
            "perdure_webhook_requests",
            "What became of requests to webhooks.",
            ["webhook", "outcome"],
            registry=registry,
        )
        self.waits = Histogram(
            "perdure_wait_seconds",
            "Waits for a signal or an approval.",
            ["kind"],
            buckets=_LONG,
            registry=registry,
        )
        for kind in _WAITS.values():
            self.waits.labels(kind)

        self.handlers = NameLabel(
            [(durations,), (self._losses,), *((attempts, each) for each in AttemptOutcome)]
        )
        self.schedules = NameLabel([(self._ticks, each) for each in _FINAL_TICK_OUTCOMES])
        self.webhooks = NameLabel([(self._deliveries, each) for each in DeliveryOutcome])
        self._attempts, self._durations = cache(attempts.labels), cache(durations.labels)

    def note_attempt(self, handler: str, outcome: AttemptOutcome, seconds: float) -> None:
        label = self.handlers.value_for(handler)
        self._attempts(label, outcome).inc()
        self._durations(label).observe(seconds)
        if outcome is AttemptOutcome.LEASE_LOST:
            self._losses.labels(label).inc()

    def note_tick(self, schedule: str, outcome: TickOutcome) -> None:
        if outcome in _FINAL_TICK_OUTCOMES:
            self._ticks.labels(self.schedules.value_for(schedule), outcome).inc()

    def note_chunks(self, chunks: list[Chunk]) -> None:
        resets = [chunk.stream for chunk in chunks].count(RESETS)
        self._chunks.inc(len(chunks) - resets)
        self._resets.inc(resets)

    def note_delivery(self, webhook: str, outcome: DeliveryOutcome) -> None:
        self._deliveries.labels(self.webhooks.value_for(webhook), outcome).inc()


class Metrics:
    """Counters and histograms cover only this server's work. Gauges are read from the database at each scrape."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._apps: dict[str, _AppMetrics] = {}
        self._common = CollectorRegistry()
        self._lateness = Histogram(
            "perdure_timer_lateness_seconds", "How late timers fired.", buckets=_SHORT, registry=self._common
        )

    def _of_app(self, app: str) -> _AppMetrics:
        # The commit loop and a scrape may both find the application missing. `setdefault` gives both the same
        # object.
        return self._apps.get(app) or self._apps.setdefault(app, _AppMetrics())

    def observe(self, txn: Transaction) -> None:
        changes = txn.ctx.changes
        for run, stage, attempt in changes.ended:
            self._of_app(run.app).note_attempt(
                stage.handler, attempt.outcome, attempt.ended_at - attempt.started_at
            )
        for app, status, seconds in changes.waits:
            if status in _WAITS:
                self._of_app(app).waits.labels(_WAITS[status]).observe(seconds)
        for app, schedule, outcome in changes.ticks:
            self._of_app(app).note_tick(schedule, outcome)
        for run_id, chunks in changes.chunks.items():
            self._of_app(changes.runs[run_id].app).note_chunks(chunks)
        for app, webhook, delivered in changes.deliveries:
            self._of_app(app).note_delivery(webhook, delivered)
        for seconds in changes.lateness:
            self._lateness.observe(seconds)

    def render(self, app: str, stored: StoredMetrics) -> bytes:
        of_app = self._of_app(app)
        # Handlers that a worker offers get their series first, since only they can have attempts.
        queues = sorted(stored.backlog.queues, key=lambda queue: (not queue.workers, queue.handler))
        of_app.handlers.expect(queue.handler for queue in queues)
        of_app.schedules.expect(stored.schedules)
        of_app.webhooks.expect(stored.webhooks)

        counted = generate_latest(of_app.registry) + generate_latest(self._common)
        return generate_latest(_Gauges(stored)) + counted


def _labels_of(queue: QueueView) -> tuple[str, str, int]:
    """Return the route's handler, queue and version. The workers' own queues are many, so they count as one."""
    route = queue.parts
    return route.handler, OWN_PREFIX if route.is_to_one_worker else route.queue, route.version


class _Gauges:
    def __init__(self, stored: StoredMetrics) -> None:
        self._stored = stored

    def collect(self) -> Iterator[Metric]:
        backlog = self._stored.backlog
        depth = GaugeMetricFamily(
            "perdure_queue_depth", "READY stages of runs that are not paused.", labels=["handler"]
        )
        oldest = GaugeMetricFamily(
            "perdure_queue_oldest_seconds", "The longest wait among the READY stages.", labels=["handler"]
        )

        named, others = backlog.queues[:MOST_NAMED], backlog.queues[MOST_NAMED:]
        others += [backlog.others] if backlog.others else []
        for (handler, name, version), alike in groupby(sorted(named, key=_labels_of), _labels_of):
            labels = {"handler": handler, "queue": name, "version": str(version or "")}
            labels, queues = {key: value for key, value in labels.items() if value}, list(alike)
            depth.add_sample(depth.name, labels, sum(queue.depth for queue in queues))
            oldest.add_sample(oldest.name, labels, max(queue.oldest_seconds for queue in queues))
        if others:
            depth.add_metric([OTHER], sum(queue.depth for queue in others))
            oldest.add_metric([OTHER], max(queue.oldest_seconds for queue in others))

        yield from (depth, oldest)
        yield from _gauges_of_runs(self._stored.waiting_runs)
        yield GaugeMetricFamily(
            "perdure_stalled_workflows", "Workflows whose code does not match their history.", backlog.stalled
        )
        yield GaugeMetricFamily(
            "perdure_pending_approvals", "Stages that wait for a decision.", backlog.approvals
        )
        yield GaugeMetricFamily("perdure_workers", "Live workers, on all servers.", backlog.workers)
        blobs = self._stored.blobs
        yield GaugeMetricFamily("perdure_blobs", "Blobs that are stored.", blobs.number)
        yield GaugeMetricFamily(
            "perdure_blob_bytes", "The sum of the stored blobs' sizes.", blobs.total_bytes
        )


def _gauges_of_runs(groups: list[WaitingRuns]) -> list[Metric]:
    labels = ["behind", "name"]
    total = GaugeMetricFamily(
        "perdure_waiting_runs", "Runs that wait for their turn, behind a key or a policy.", labels=labels
    )
    longest = GaugeMetricFamily(
        "perdure_waiting_runs_longest_queue",
        "The most runs that wait for one key, or for one value of a policy's label.",
        labels=labels,
    )
    oldest = GaugeMetricFamily(
        "perdure_waiting_runs_oldest_seconds",
        "The longest wait among the runs that are next in their queues.",
        labels=labels,
    )
    for group in groups:
        values = [group.behind, group.name or OTHER]
        total.add_metric(values, group.total)
        longest.add_metric(values, group.longest_queue)
        oldest.add_metric(values, group.oldest_seconds)
    return [total, longest, oldest]
