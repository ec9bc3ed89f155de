"""What the views share: who is looking, and how a reply is kept small."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import sqlalchemy as sa
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from perdure._shared import limits, truncation
from perdure._shared.errors import NotFound
from perdure_server.core.model.run import Run
from perdure_server.store.errors import HalfWritten
from perdure_server.store.queries import live_workers, run_reads
from perdure_server.store.queries.live_workers import LiveWorker, LocalWorkers

Item = TypeVar("Item", bound=Message)


@dataclass(frozen=True)
class ViewReader:
    """What a view reads through: one snapshot of the database, on behalf of one application."""

    connection: sa.Connection
    app: str
    now: float
    local: LocalWorkers

    @cached_property
    def workers(self) -> list[LiveWorker]:
        """The application's live workers on all servers.

        A worker that has just moved to another server is listed by both servers, and is counted once.
        """
        others = live_workers.of_others(self.connection, self.app, self.local.server, self.now)
        by_age = sorted([*self.local.workers, *others], key=lambda worker: worker.last_seen)
        return list({(worker.worker_id, *worker.handlers): worker for worker in by_age}.values())

    @cached_property
    def served(self) -> frozenset[str]:
        """The handlers that some worker is offering."""
        return frozenset(handler for worker in self.workers for handler in worker.handlers)

    def runs(self, run_ids: Iterable[str]) -> list[Run]:
        """Read runs without their stages or context, leaving out those of other applications.

        Every view gets its runs here, so no view can show another application's run. Raises `HalfWritten` if a
        large operation is still writing one of the runs.
        """
        found = [run for run in run_reads.runs(self.connection, run_ids) if run.app == self.app]
        if any(run.operation is not None for run in found):
            raise HalfWritten
        return found

    def run(self, run_id: str) -> Run:
        """Read one run as `runs` does, or raise `NotFound`."""
        for run in self.runs([run_id]):
            return run
        raise NotFound(f"there is no run {truncation.quoted(run_id)}")


def timestamp(seconds: float | None) -> Timestamp | None:
    if seconds is None:
        return None
    whole, micros = divmod(round(seconds * 1e6), 1_000_000)
    return Timestamp(seconds=whole, nanos=micros * 1000)


def fitting(items: Iterable[Item], room: int = limits.REPLY_BYTES) -> Iterator[Item]:
    """The first items that together take no more than `room` bytes."""
    for item in items:
        room -= item.ByteSize() + 8
        if room < 0:
            return
        yield item
