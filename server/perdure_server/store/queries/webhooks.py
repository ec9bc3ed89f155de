"""Reads and writes webhooks and their lists of deliveries."""

from operator import itemgetter

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure.v1 import web_service_pb2 as wire
from perdure_server.store import bulk, tables

# How many deliveries are listed for a webhook, and how many refusals.
_KEPT = 100
_delivery = tables.deliveries.c
_OF_WEBHOOK = (_delivery.app == sa.bindparam("app"), _delivery.webhook == sa.bindparam("webhook"))
_LAST_KEPT = (
    sa.select(_delivery.id)
    .where(*_OF_WEBHOOK, _delivery.is_refusal == sa.bindparam("is_refusal"))
    .order_by(_delivery.id.desc())
    .offset(_KEPT - 1)
    .limit(1)
    .scalar_subquery()
)
_TOO_OLD = (
    sa.select(*tables.deliveries.primary_key)
    .where(*_OF_WEBHOOK, _delivery.is_refusal == sa.bindparam("is_refusal"), _delivery.id < _LAST_KEPT)
    .with_for_update(skip_locked=True)
)


def of_app(connection: Connection, app: str) -> list[wire.Webhook]:
    rows = sorted(bulk.select(connection, tables.webhooks, [(app,)]), key=tuple)
    return [wire.Webhook.FromString(definition) for _, _, definition in rows]


def names(connection: Connection, app: str) -> list[str]:
    """Return the names without decrypting anything, so that a damaged webhook can be replaced or deleted."""
    return list(connection.scalars(sa.select(tables.webhooks.c.name).where(tables.webhooks.c.app == app)))


def find(connection: Connection, app: str, name: str) -> wire.Webhook | None:
    for _, _, definition in bulk.select(connection, tables.webhooks, [(app, name)]):
        return wire.Webhook.FromString(definition)
    return None


def put(connection: Connection, app: str, webhook: wire.Webhook) -> None:
    bulk.write(connection, bulk.upsert(tables.webhooks, [(app, webhook.name, webhook.SerializeToString())]))


def delete(connection: Connection, app: str, name: str) -> None:
    bulk.write(
        connection, *(bulk.delete(table, [(app, name)]) for table in (tables.webhooks, tables.deliveries))
    )


def add_delivery(connection: Connection, app: str, name: str, row_id: str, delivery: wire.Delivery) -> None:
    """Add to the webhook's list, and delete the entries for which the list no longer has room."""
    is_refusal = delivery.outcome == wire.DELIVERY_OUTCOME_REFUSED
    row = (app, name, is_refusal, row_id, delivery.SerializeToString())
    bulk.write(connection, bulk.insert(tables.deliveries, [row]))
    old = connection.execute(_TOO_OLD, {"app": app, "webhook": name, "is_refusal": is_refusal})
    bulk.write(connection, bulk.delete(tables.deliveries, list(map(tuple, old))))


def deliveries(connection: Connection, app: str, name: str) -> list[wire.Delivery]:
    rows = sorted(
        bulk.select_undamaged(connection, tables.deliveries, [(app, name)]), key=itemgetter(3), reverse=True
    )
    return [wire.Delivery.FromString(record) for *_, record in rows]
