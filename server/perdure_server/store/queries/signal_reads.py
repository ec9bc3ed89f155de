"""Reads a run's signals without loading the run."""

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core.model.run import Run
from perdure_server.core.model.unread_signals import Signal
from perdure_server.store import tables

_signal = tables.signals.c
_SIGNAL_WITH_ID = sa.select(_signal.number).where(
    _signal.run_id == sa.bindparam("run_id"),
    _signal.name == sa.bindparam("name"),
    _signal.id == sa.bindparam("id"),
)


def unread_signals(connection: Connection, run: Run, limit: int) -> list[Signal]:
    """Return up to `limit` of the run's unread signals, oldest first."""
    if not run.unread_count:
        return []
    query = sa.select(tables.signals).where(_signal.run_id == run.id, sa.text("unread"))
    return [Signal(*row[1:]) for row in connection.execute(query.order_by(_signal.number).limit(limit))]


def has_signal(connection: Connection, run_id: str, name: str, signal_id: str) -> bool:
    return (
        connection.execute(_SIGNAL_WITH_ID, {"run_id": run_id, "name": name, "id": signal_id}).first()
        is not None
    )
