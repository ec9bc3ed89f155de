"""What the views share: who is looking, and how a reply is kept small."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import sqlalchemy as sa
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from perdure import _limits as limits
from perdure._errors import NotFound
from perdure_server.core.model import Run
from perdure_server.store import reads, tables

Item = TypeVar("Item", bound=Message)


@dataclass(frozen=True)
class Look:
    """One application's look at one snapshot of the database."""

    connection: sa.Connection
    app: str
    now: float
    # The handlers that some worker is offering.
    served: frozenset[str]

    def run(self, run_id: str) -> Run:
        """The run, without its stages or context."""
        for run in reads.runs(self.connection, [run_id]):
            if run.app == self.app:
                return run
        raise NotFound(f"there is no run {limits.quoted(run_id)}")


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


def with_labels(
    query: sa.Select[Any], owner_id: sa.ColumnElement[str], app: str, kind: str, labels: dict[str, str]
) -> tuple[sa.Select[Any], sa.ColumnElement[str]]:
    """Narrow `query` to owners that have all of `labels`. Also return the id column to page and order by.

    That is the first label's, so that its index drives the query and a page costs no more than its rows.
    """
    limits.check_labels(labels)
    order_by = owner_id
    for index, (key, value) in enumerate(sorted(labels.items())):
        label = tables.labels.alias().c
        match = (label.app == app, label.kind == kind, label.key == key, label.value == value)
        if index == 0:
            query, order_by = query.where(*match, label.owner_id == owner_id), label.owner_id
        else:
            query = query.where(sa.exists().where(*match, label.owner_id == owner_id))
    return query, order_by
