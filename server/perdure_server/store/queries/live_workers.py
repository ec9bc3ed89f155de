"""Shares each server's list of live workers with the other servers, through the `rosters` table."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core.model.route import Abilities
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
    # None if a server of the first release has listed the worker.
    stated_abilities: Abilities | None = None
    # The name of each handler's function, if the worker said.
    functions: Mapping[str, str] = {}

    @property
    def abilities(self) -> Abilities:
        return self.stated_abilities or Abilities(dict.fromkeys(self.handlers, ""))


class LocalWorkers(NamedTuple):
    """This server's id, and the live workers of one application that are connected to this server."""

    server: str
    workers: Sequence[LiveWorker]


def none(_app: str) -> LocalWorkers:
    return LocalWorkers("", [])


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
    listed = [LiveWorker(*each) for text in connection.scalars(query) for each in json.loads(text)]
    return [
        each._replace(stated_abilities=each.stated_abilities and Abilities(*each.stated_abilities))
        for each in listed
    ]


def of_all_servers(connection: Connection, app: str, local: LocalWorkers, now: float) -> list[LiveWorker]:
    """Return the application's live workers. One that has just moved to another server is there twice."""
    return [*local.workers, *of_others(connection, app, local.server, now)]
