"""The workers that each server hears from, as it last told the others."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.store import bulk, tables

_roster = tables.rosters.c


class Presence(NamedTuple):
    worker_id: str
    handlers: Sequence[str]
    last_seen: float
    # For each handler whose room a stuck handler is taking up, the name of that one.
    blocked_by: Mapping[str, str] = {}


class LocalRoster(NamedTuple):
    server: str
    workers: Sequence[Presence]


def replace(
    connection: Connection, server: str, by_app: Mapping[str, Sequence[Presence]], expires_at: float
) -> None:
    connection.execute(sa.delete(tables.rosters).where(_roster.server == server))
    rows = [(app, server, expires_at, json.dumps(workers)) for app, workers in by_app.items()]
    bulk.write(connection, bulk.insert(tables.rosters, rows))


def probe(connection: Connection, now: float) -> None:
    """Write a row that nobody reads, to learn whether the database takes writes."""
    bulk.write(connection, bulk.upsert(tables.rosters, [("", "", now, "[]")]))


def of_others(connection: Connection, app: str, server: str, now: float) -> list[Presence]:
    query = sa.select(_roster.workers).where(
        _roster.app == app, _roster.server != server, _roster.expires_at > now
    )
    return [
        Presence(*each) for workers_json in connection.scalars(query) for each in json.loads(workers_json)
    ]
