"""The list of loads. A load is a function that takes a `Harness` and a size, and measures parts of its own work."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from lib.benchmark.scenarios.bystander.harness import Harness
from lib.benchmark.scenarios.bystander.loads import (
    connections,
    large_runs,
    reading,
    schedules,
    signals,
    workflows,
)


class Load(NamedTuple):
    apply: Callable[[Harness, int], Awaitable[None]]
    full_size: int
    # The only database to run the load on, or None to run it on both SQLite and PostgreSQL.
    only_on: str | None = None


LOADS = {
    "large-run": Load(large_runs.life_cycle, 100_000),
    "fan-out": Load(large_runs.fan_out, 100_000),
    "five-runs": Load(large_runs.five_at_once, 100_000),
    "many-starts": Load(large_runs.many_starts, 200),
    "delete-logs": Load(large_runs.delete_logs, 300_000),
    "delete-outputs": Load(large_runs.delete_outputs, 200),
    "backfill": Load(schedules.backfill, 100),
    "catch-up": Load(schedules.catch_up, 100),
    "keyless-stream": Load(connections.keyless_stream, 500_000),
    "unread-stream": Load(connections.unread_stream, 500),
    "result-waiters": Load(connections.result_waiters, 500),
    "many-handlers": Load(connections.many_handlers, 1000, only_on="postgresql"),
    "entity": Load(workflows.entity, 2000),
    "large-context": Load(workflows.large_context, 120),
    "context-copies": Load(workflows.context_copies, 500),
    "inherited-secrets": Load(workflows.inherited_secrets, 500),
    "compensation": Load(workflows.compensation, 3000),
    "failed-attempts": Load(reading.failed_attempts, 500),
    "wal": Load(reading.overlapping_readers, 400, only_on="sqlite"),
    "unread-signals": Load(signals.unread_signals, 20_000),
    "signal-names": Load(signals.signal_names, 20_000),
}
