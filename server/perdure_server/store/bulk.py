"""Reads and writes many rows with one statement, which the two databases spell differently.

`executemany` is several times slower on PostgreSQL, and on SQLite it gives up the GIL at every row.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from sqlalchemy import Column, Connection, Table
from sqlalchemy.dialects import postgresql

from perdure_server.store.rows import Row

_SQLITE_ROWS = 256
_POSTGRESQL_ROWS = 5_000


def upsert(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    """Insert whole rows. Where the key exists, update all but the fixed columns."""
    for count, parameters in _chunks(connection, rows):
        connection.exec_driver_sql(_write_sql(table, count, update=True), parameters)


def insert(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    """Insert whole rows. A key that exists is an error."""
    for count, parameters in _chunks(connection, rows):
        connection.exec_driver_sql(_write_sql(table, count, update=False), parameters)


def select(connection: Connection, table: Table, keys: Sequence[Row], lock: str = "") -> list[Row]:
    """Whole rows whose primary key begins with one of `keys`. PostgreSQL takes `lock` in their order."""
    found: list[Row] = []
    for count, parameters in _chunks(connection, keys):
        found += connection.exec_driver_sql(_select_sql(table, len(keys[0]), count, lock), parameters).all()
    return found


def _chunks(connection: Connection, rows: Sequence[Row]) -> Iterator[tuple[int | None, tuple[Any, ...]]]:
    """For SQLite, a count of rows and their values. For PostgreSQL, no count, and an array per column."""
    if not rows:
        return

    if connection.dialect.name == "sqlite":
        for start in range(0, len(rows), _SQLITE_ROWS):
            chunk = rows[start : start + _SQLITE_ROWS]
            yield len(chunk), tuple(chain.from_iterable(chunk))
    else:
        for start in range(0, len(rows), _POSTGRESQL_ROWS):
            yield None, tuple(map(list, zip(*rows[start : start + _POSTGRESQL_ROWS], strict=True)))


def _source(columns: Sequence[Column[Any]], count: int | None) -> str:
    if count is not None:
        return "VALUES " + ",".join([f"({','.join('?' * len(columns))})"] * count)

    dialect = postgresql.dialect()  # type: ignore[no-untyped-call]
    types = [column.type.compile(dialect).partition(" COLLATE")[0] for column in columns]
    return f"SELECT * FROM unnest({', '.join(f'%b::{name}[]' for name in types)})"


def _names(columns: Any) -> str:
    return ", ".join(f'"{column.name}"' for column in columns)


@lru_cache(maxsize=2048)
def _write_sql(table: Table, count: int | None, *, update: bool) -> str:
    statement = f"INSERT INTO {table.name} ({_names(table.columns)}) {_source(list(table.columns), count)}"
    if not update:
        return statement

    changing = [column.name for column in table.columns if not column.primary_key and not column.info]
    assignments = ", ".join(f'"{name}" = excluded."{name}"' for name in changing)
    action = f"UPDATE SET {assignments}" if changing else "NOTHING"
    return f"{statement} ON CONFLICT ({_names(table.primary_key)}) DO {action}"


@lru_cache(maxsize=2048)
def _select_sql(table: Table, width: int, count: int | None, lock: str) -> str:
    """Both forms force one index lookup per key, whatever the planner believes of the table's size."""
    key = list(table.primary_key)[:width]
    match = " AND ".join(f'found."{column.name}" = wanted.column{n}' for n, column in enumerate(key, 1))
    columns = ", ".join(f'found."{column.name}"' for column in table.columns)

    if count is not None:
        return (
            f"SELECT {columns} FROM ({_source(key, count)}) wanted CROSS JOIN {table.name} found ON {match}"
        )

    aliases = ", ".join(f"column{n}" for n in range(1, width + 1))
    lookup = f"SELECT * FROM {table.name} found WHERE {match} OFFSET 0 {lock}"
    return f"SELECT {columns} FROM ({_source(key, None)}) wanted({aliases}), LATERAL ({lookup}) found"
