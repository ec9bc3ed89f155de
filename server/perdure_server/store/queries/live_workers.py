"""Shares each server's list of live workers with the other servers, through the `rosters` table."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.store import bulk, tables

_column = tables.rosters.c


class LiveWorker(NamedTuple):
    """A worker that a server has recently heard from. The order of the fields is the stored format."""

    worker_id: str
    handlers: Sequence[str]
    last_seen: float
    # Maps each handler that cannot get a slot on this worker to the stuck handler that is occupying the slots.
    blocked_by: Mapping[str, str] = {}
    # The worker's SDK and its release, such as "go/0.1.0". Empty if the worker did not say.
    sdk: str = ""


class LocalWorkers(NamedTuple):
    """This server's id, and the live workers of one application that are connected to this server."""

    server: str
    workers: Sequence[LiveWorker]


def replace(
    connection: Connection, server: str, by_app: Mapping[str, Sequence[LiveWorker]], expires_at: float
) -> None:
    connection.execute(sa.delete(tables.rosters).where(_column.server == server))
    rows = [(app, server, expires_at, json.dumps(workers)) for app, workers in by_app.items()]
    bulk.write(connection, bulk.insert(tables.rosters, rows))


def probe(connection: Connection, now: float) -> None:
    """Write a row that nobody reads, to find out whether the database accepts writes."""
    bulk.write(connection, bulk.upsert(tables.rosters, [("", "", now, "[]")]))


def of_others(connection: Connection, app: str, server: str, now: float) -> list[LiveWorker]:
    """Return the application's live workers on every server except `server`."""
    query = sa.select(_column.workers).where(
        _column.app == app, _column.server != server, _column.expires_at > now
    )
    return [
        LiveWorker(*each) for workers_json in connection.scalars(query) for each in json.loads(workers_json)
    ]
