"""Reads and writes many rows with one statement, which the two databases spell differently.

`executemany` is several times slower on PostgreSQL, and on SQLite it gives up the GIL at every row. These
statements go straight to the driver, because SQLAlchemy's own work on one takes longer than the database's.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from functools import lru_cache
from itertools import chain
from sqlite3 import SQLITE_LIMIT_VARIABLE_NUMBER
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy import Column, Connection, LargeBinary, Table
from sqlalchemy.dialects import postgresql
from sqlalchemy.exc import DBAPIError

from perdure_server.store.row_format import Row

# Each count of rows is another statement to prepare and keep, so there are few: these, and all below them.
_SQLITE_ROWS_LARGE, _SQLITE_ROWS_SMALL = 256, 32
_POSTGRESQL_ROWS = 5_000


class Action(StrEnum):
    INSERT = "insert"
    UPSERT = "upsert"
    DELETE = "delete"
    DELETE_UP_TO = "delete up to"


class Write(NamedTuple):
    action: Action
    table: Table
    rows: Sequence[Row]
    unchanged: tuple[str, ...] = ()
    # The bytes that each row stands for beyond its own, as when it is the key of a payload to delete.
    weight: int = 0

    def sql(self, count: int | None) -> str:
        """For this many rows on SQLite, or with None for PostgreSQL."""
        if self.action in (Action.INSERT, Action.UPSERT):
            return _write_sql(self.table, self.action is Action.UPSERT, self.unchanged, count)
        return _delete_sql(self.table, len(self.rows[0]), self.action is Action.DELETE_UP_TO, count)


def upsert(table: Table, rows: Sequence[Row], *, unchanged: tuple[str, ...] = ()) -> Write:
    """Insert whole rows. Where the key exists, update all but the fixed columns, and those to `leave`."""
    return Write(Action.UPSERT, table, rows, unchanged)


def insert(table: Table, rows: Sequence[Row]) -> Write:
    """Insert whole rows. A key that exists is an error."""
    return Write(Action.INSERT, table, rows)


def delete(table: Table, keys: Sequence[Row], *, weight: int = 0) -> Write:
    """The rows whose primary key begins with one of `keys`."""
    return Write(Action.DELETE, table, keys, weight=weight)


def delete_up_to(table: Table, keys: Sequence[Row]) -> Write:
    """The rows whose primary key is one of `keys`, or differs from that only by a lower last column."""
    return Write(Action.DELETE_UP_TO, table, keys)


def write(connection: Connection, *writes: Write) -> None:
    """No two may touch the same row, since PostgreSQL gets them as one statement, for one round trip."""
    together: list[tuple[str, Sequence[Any]]] = []
    for each in writes:
        for count, parameters in _chunks(connection, each.rows) if each.rows else ():
            if count is None and len(each.rows) <= _POSTGRESQL_ROWS:
                together.append((each.sql(count), parameters))
            else:
                execute(connection, each.sql(count), parameters)

    if together:
        parts = ", ".join(f"write{number} AS ({sql})" for number, (sql, _) in enumerate(together))
        execute(connection, f"WITH {parts} SELECT", [text for _, (text,) in together])


def select(
    connection: Connection,
    table: Table,
    keys: Sequence[Row],
    lock: str = "",
    *,
    by: tuple[str, ...] = (),
    only: str = "",
) -> list[Row]:
    """Whole rows whose primary key, or the index `by`, begins with one of `keys`.

    PostgreSQL takes `lock` in their order. `only` is a further condition on the row, which it calls `found`.
    """
    found: list[Row] = []
    if keys:
        for count, parameters in _chunks(connection, keys):
            found += execute(
                connection,
                _select_sql(table, by or len(keys[0]), count, lock, only),
                parameters,
                fetch=True,
            )
    return found


def first_rows(
    connection: Connection,
    table: Table,
    by: tuple[str, ...],
    keys: Sequence[Row],
    columns: tuple[str, ...],
    rest: str = "",
) -> list[Row]:
    """Each of `keys` that a row has in the columns `by`, followed by the `columns` of the first such row.

    `rest` goes on from the condition on the key, with further conditions or an order. The columns can't be NULL.
    """
    found: list[Row] = []
    for count, parameters in _chunks(connection, keys) if keys else ():
        found += execute(connection, _first_rows_sql(table, by, columns, rest, count), parameters, fetch=True)
    return [row for row in found if row[-1] is not None]


def size_sql(connection: Connection, column: str) -> str:
    """The length of a text or binary column in bytes."""
    size = (
        f"length(CAST({column} AS BLOB))"
        if connection.dialect.name == "sqlite"
        else f"octet_length({column})"
    )
    return f"coalesce({size}, 0)"


def execute(
    connection: Connection, sql: str, parameters: Sequence[Any] = (), *, fetch: bool = False
) -> list[Row]:
    driver: Any = connection.connection.driver_connection
    try:
        cursor = driver.execute(sql, parameters)
        # Of several statements, the rows are those of the last.
        while fetch and ";" in sql and cursor.nextset():
            pass
        return cursor.fetchall() if fetch else []
    except driver.Error as error:
        if getattr(driver, "broken", False):
            connection.invalidate()
        raise DBAPIError.instance(None, None, error, driver.Error) from None


def _chunks(connection: Connection, rows: Sequence[Row]) -> Iterator[tuple[int | None, Sequence[Any]]]:
    """For SQLite, a count of rows and their values. For PostgreSQL, no count, and the rows as JSON."""
    if not connection.in_transaction():
        connection.begin()

    if connection.dialect.name == "sqlite":
        driver: Any = connection.connection.driver_connection
        most = min(_SQLITE_ROWS_LARGE, driver.getlimit(SQLITE_LIMIT_VARIABLE_NUMBER) // len(rows[0]))
        start = 0
        while left := len(rows) - start:
            count = most if left >= most else min(left, _SQLITE_ROWS_SMALL)
            chunk, start = rows[start : start + count], start + count
            yield count, list(chain.from_iterable(chunk))
    else:
        # The driver would convert arrays value by value, in Python.
        for start in range(0, len(rows), _POSTGRESQL_ROWS):
            yield None, [to_json(rows[start : start + _POSTGRESQL_ROWS], bytes_mode="hex").decode()]


def _source(columns: Sequence[Column[Any]], count: int | None) -> str:
    if count is not None:
        return "VALUES " + ",".join([f"({','.join('?' * len(columns))})"] * count)

    values = ", ".join(_from_json(f"given->>{index}", column) for index, column in enumerate(columns))
    return f"SELECT {values} FROM jsonb_array_elements(%s::jsonb) given"


def _from_json(text: str, column: Column[Any]) -> str:
    if isinstance(column.type, LargeBinary):
        return f"decode({text}, 'hex')"
    dialect = postgresql.dialect()  # type: ignore[no-untyped-call]
    return f"({text})::{column.type.compile(dialect).partition(' COLLATE')[0]}"


def _names(columns: Any) -> str:
    return ", ".join(f'"{column.name}"' for column in columns)


@lru_cache(maxsize=2048)
def _write_sql(table: Table, update: bool, unchanged: tuple[str, ...], count: int | None) -> str:
    statement = f"INSERT INTO {table.name} ({_names(table.columns)}) {_source(list(table.columns), count)}"
    if not update:
        return statement

    mutable = (each for each in table.columns if not each.primary_key and "fixed" not in each.info)
    changing = [each.name for each in mutable if each.name not in unchanged]
    assignments = ", ".join(f'"{name}" = excluded."{name}"' for name in changing)
    action = f"UPDATE SET {assignments}" if changing else "NOTHING"
    return f"{statement} ON CONFLICT ({_names(table.primary_key)}) DO {action}"


def _match(key: Sequence[Column[Any]], last: str = "=") -> str:
    """The condition that the row `found` has the key `wanted`. `last` compares the last column."""
    operators = ["="] * (len(key) - 1) + [last]
    pairs = enumerate(zip(key, operators, strict=True), 1)
    return " AND ".join(
        f'found."{column.name}" {operator} wanted.column{n}' for n, (column, operator) in pairs
    )


def _wanted(key: Sequence[Column[Any]], count: int | None) -> str:
    aliases = ", ".join(f"column{n}" for n in range(1, len(key) + 1))
    return f"({_source(key, count)}) wanted" + (f"({aliases})" if count is None else "")


def _lookups(table: Table, wanted: str, match: str, columns: str, count: int | None, lock: str = "") -> str:
    """Both forms force one index lookup per key, whatever the planner believes of the table's size."""
    if count is not None:
        return f"SELECT {columns} FROM {wanted} CROSS JOIN {table.name} found ON {match}"
    lookup = f"SELECT {columns} FROM {table.name} found WHERE {match} OFFSET 0 {lock}"
    return f"SELECT found.* FROM {wanted}, LATERAL ({lookup}) found"


def _found(columns: Iterable[Column[Any]]) -> str:
    return ", ".join(f'found."{column.name}"' for column in columns)


@lru_cache(maxsize=2048)
def _select_sql(table: Table, by: int | tuple[str, ...], count: int | None, lock: str, only: str) -> str:
    key = list(table.primary_key)[:by] if isinstance(by, int) else [table.c[name] for name in by]
    match = _match(key) + (f" AND {only}" if only else "")
    return _lookups(table, _wanted(key, count), match, _found(table.columns), count, lock)


@lru_cache(maxsize=256)
def _first_rows_sql(
    table: Table, by: tuple[str, ...], columns: tuple[str, ...], rest: str, count: int | None
) -> str:
    key = [table.c[name] for name in by]
    lookups = (
        f'(SELECT "{name}" FROM {table.name} found WHERE {_match(key)} {rest} LIMIT 1)' for name in columns
    )
    return f"SELECT wanted.*, {', '.join(lookups)} FROM {_wanted(key, count)}"


@lru_cache(maxsize=2048)
def _delete_sql(table: Table, width: int, up_to: bool, count: int | None) -> str:
    key = list(table.primary_key)[:width]
    wanted, match = _wanted(key, count), _match(key, "<=" if up_to else "=")
    if count is None:
        return f"DELETE FROM {table.name} WHERE ctid = ANY(ARRAY({_lookups(table, wanted, match, 'ctid', None)}))"

    # Given bare values, SQLite would use only the first column of the index, and scan all the rows of a run.
    selected = _lookups(table, wanted, match, _found(key), count) if width > 1 else f"SELECT * FROM {wanted}"
    return f"DELETE FROM {table.name} WHERE ({_names(key)}) IN ({selected})"
