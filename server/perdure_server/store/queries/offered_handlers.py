"""Remembers which handlers workers have offered, so that the dashboard can show those of gone workers as unserved."""

from collections.abc import Mapping

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.store import bulk, tables

KEPT_SECONDS = 24 * 3600
MOST_PER_APP = 1_000

# When each handler was last offered, by application and then by the handler's name.
Offers = Mapping[str, Mapping[str, float]]

_column = tables.offered_handlers.c


def record(connection: Connection, offers: Offers) -> None:
    rows = [(app, name, time) for app, of_app in offers.items() for name, time in of_app.items()]
    # The rows are sorted so that two servers lock them in the same order.
    bulk.write(connection, bulk.upsert(tables.offered_handlers, sorted(rows)))


def latest(connection: Connection, app: str, now: float) -> dict[str, float]:
    query = sa.select(_column.name, _column.offered_at).where(
        _column.app == app, _column.offered_at > now - KEPT_SECONDS
    )
    return dict(
        connection.execute(query.order_by(_column.offered_at.desc()).limit(MOST_PER_APP)).tuples().all()
    )
