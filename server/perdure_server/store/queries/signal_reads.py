"""Reads a run's signals without loading the run."""

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core.model.run import Run
from perdure_server.core.model.unread_signals import CallState, Signal
from perdure_server.store import bulk, tables

_signal = tables.signals.c


def unread_signals(connection: Connection, run: Run, limit: int) -> list[Signal]:
    """Return up to `limit` of the run's unread signals, oldest first."""
    if not run.unread_count:
        return []
    query = sa.select(tables.signals).where(_signal.run_id == run.id, sa.text("unread"))
    rows = bulk.read(connection, tables.signals, query.order_by(_signal.number).limit(limit))
    return [Signal(*row[1:]) for row in rows]


def number_with_id(connection: Connection, run_id: str, name: str, signal_id: str) -> int | None:
    found = bulk.select(
        connection,
        tables.signals,
        [(run_id, name, signal_id)],
        by=("run_id", "name", "id"),
        columns=("number",),
    )
    return found[0][0] if found else None


def call_state(connection: Connection, run_id: str, number: int) -> CallState | None:
    found = bulk.select(connection, tables.signals, [(run_id, number)], columns=("call",))
    return CallState(found[0][0]) if found and found[0][0] else None
