"""Reads the last few deliveries and refusals of several webhooks."""

import sqlalchemy as sa

from perdure.v1.web_service_pb2 import Delivery
from perdure_server.store import bulk, tables
from perdure_server.views.reader import ViewReader

# Deliveries and refusals are counted apart, so that a flood of refusals hides no delivery.
_OF_EACH_KIND = 3
_column = tables.deliveries.c
_LATEST = (
    sa.select(tables.deliveries)
    .where(*(_column[name] == sa.bindparam(name) for name in ("app", "webhook", "is_refusal")))
    .order_by(_column.id.desc())
    .limit(_OF_EACH_KIND)
)


def recent_deliveries(reader: ViewReader, names: list[str]) -> dict[str, list[Delivery]]:
    """Return each webhook's by its name, newest first."""
    found = {}
    for name in names:
        kinds = ({"app": reader.app, "webhook": name, "is_refusal": each} for each in (False, True))
        rows = [
            tuple(row[-2:])
            for kind in kinds
            for row in bulk.read(reader.connection, tables.deliveries, _LATEST, kind)
        ]
        found[name] = [Delivery.FromString(record) for _, record in sorted(rows, reverse=True)]
    return found
