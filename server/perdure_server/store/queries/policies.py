"""Reads and writes policies and their gates."""

from collections.abc import Collection
from dataclasses import fields
from operator import attrgetter

import sqlalchemy as sa
from pydantic_core import from_json, to_json
from sqlalchemy import Connection

from perdure_server.core.policies.limiter import AJAR, Gate
from perdure_server.core.policies.rules import gates_of
from perdure_server.store import bulk, row_format, tables

GateKey = tuple[str, str]

_policy, _gate, _stage = tables.policies.c, tables.gates.c, tables.stages.c
_ALL = sa.select(tables.policies).order_by(_policy.app, _policy.name)
_AJAR = (
    sa.select(tables.gates)
    .where(
        _gate.due_at == AJAR,
        sa.tuple_(_gate.app, _gate.name) > sa.tuple_(sa.bindparam("app"), sa.bindparam("name")),
    )
    .order_by(_gate.app, _gate.name)
    .limit(sa.bindparam("limit"))
)
_EARLIEST = (
    sa.select(_gate.due_at, _gate.app, _gate.name)
    .where(_gate.due_at > AJAR)
    .order_by(_gate.due_at)
    .limit(sa.bindparam("limit"))
)
# The order of the fields is the stored format, as in row_format.py.
_gate_state = attrgetter(*[field.name for field in fields(Gate)][3:])


def load(connection: Connection, app: str | None = None) -> list[tuple[str, str, bytes]]:
    found = connection.execute(_ALL if app is None else _ALL.where(_policy.app == app))
    return [(app, name, definition) for app, name, definition in found]


def put(connection: Connection, app: str, name: str, definition: bytes) -> None:
    bulk.write(connection, bulk.upsert(tables.policies, [(app, name, definition)]))


def delete(connection: Connection, app: str, name: str) -> bool:
    return bool(connection.execute(sa.delete(tables.policies).filter_by(app=app, name=name)).rowcount)


def gates(connection: Connection, keys: Collection[GateKey], lock: str = "") -> list[Gate]:
    return list(map(_to_gate, bulk.select(connection, tables.gates, sorted(keys), lock)))


def ajar_gates(connection: Connection, after: GateKey, limit: int) -> list[Gate]:
    return list(map(_to_gate, connection.execute(_AJAR, {"app": after[0], "name": after[1], "limit": limit})))


def earliest_gates(connection: Connection, limit: int) -> list[tuple[float, str, str]]:
    return [(due_at, app, name) for due_at, app, name in connection.execute(_EARLIEST, {"limit": limit})]


def gate_row(gate: Gate) -> row_format.Row:
    return (gate.app, gate.name, gate.due_at, to_json(_gate_state(gate)).decode())


def running_stages(connection: Connection, app: str) -> list[tuple[str, int]]:
    """Each as its run's id and its position."""
    query = sa.select(_stage.run_id, _stage.position).where(
        _stage.due_at.is_not(None), _stage.status == "RUNNING", _stage.app == app
    )
    return [(run_id, position) for run_id, position in connection.execute(query)]


def gate_names(connection: Connection, app: str, policy_name: str, after: str, limit: int) -> list[str]:
    """A page of the policy's gates."""
    first, end = gates_of(policy_name)
    query = sa.select(_gate.name).where(
        _gate.app == app, _gate.name >= first, _gate.name < end, _gate.name > after
    )
    return list(connection.scalars(query.order_by(_gate.name).limit(limit)))


def held_runs(connection: Connection, app: str, policy_name: str) -> list[str]:
    """The ids of the runs that have stages at the policy's gates."""
    first, end = gates_of(policy_name)
    held = sa.select(_stage.run_id).where(
        _stage.app == app, _stage.gate >= first, _stage.gate < end, _stage.ready_at.is_not(None)
    )
    return sorted(set(connection.scalars(held)))


def _to_gate(row: row_format.Row) -> Gate:
    app, name, due_at, state_json = row
    return Gate(app, name, due_at, *from_json(state_json))
