"""Reads and writes many rows with one statement, on both SQLite and PostgreSQL.

SQLite gets the rows as a VALUES list, and PostgreSQL gets them as one JSON parameter. `executemany` is several times
slower on PostgreSQL, and on SQLite it releases the GIL for every row. The statements go straight to the driver,
because SQLAlchemy would spend longer on each than the database does.

In an encrypted database, this module encrypts every row that it writes, and decrypts the rows that it reads.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import lru_cache, partial
from math import nan
from sqlite3 import SQLITE_LIMIT_VARIABLE_NUMBER
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy import Column, Connection, Executable, LargeBinary, Table
from sqlalchemy.dialects import postgresql
from sqlalchemy.exc import DBAPIError

from perdure_server.store.encryption import cipher
from perdure_server.store.errors import Damaged
from perdure_server.store.row_format import Row

# SQLite prepares and caches a separate statement for each number of rows. To keep those statements few, a chunk has
# either the large number of rows, or at most the small number.
_SQLITE_ROWS_LARGE, _SQLITE_ROWS_SMALL = 256, 32
_POSTGRESQL_ROWS = 5_000


class Action(StrEnum):
    INSERT = "insert"
    UPSERT = "upsert"
    REWRITE = "rewrite"
    DELETE = "delete"
    DELETE_UP_TO = "delete up to"


class Write(NamedTuple):
    """A bulk write that has not been made yet. Pass it to `write`."""

    action: Action
    table: Table
    rows: Sequence[Row]
    # The columns that an upsert does not update in an existing row.
    unchanged: tuple[str, ...] = ()
    # An extra cost for each row, used when a large operation splits its writes between transactions. For example, the
    # key of a large payload is small, but deleting that payload is not cheap.
    weight: int = 0

    @property
    def has_whole_rows(self) -> bool:
        """Whether `rows` are rows to store, and not the keys of rows to delete."""
        return self.action not in (Action.DELETE, Action.DELETE_UP_TO)

    def sql(self, count: int | None) -> str:
        """Return SQLite's statement for `count` rows, or PostgreSQL's statement if `count` is None."""
        if self.has_whole_rows:
            return _write_sql(self.table, self.action, self.unchanged, count)
        return _delete_sql(self.table, len(self.rows[0]), self.action is Action.DELETE_UP_TO, count)


def upsert(table: Table, rows: Sequence[Row], *, unchanged: tuple[str, ...] = ()) -> Write:
    """Insert whole rows, or update those whose key exists.

    An update leaves alone the `unchanged` columns, and the columns that `tables.py` declares as fixed.
    """
    return Write(Action.UPSERT, table, rows, unchanged)


def insert(table: Table, rows: Sequence[Row]) -> Write:
    """Insert whole rows. The write fails if a key already exists."""
    return Write(Action.INSERT, table, rows)


def rewrite(table: Table, rows: Sequence[Row]) -> Write:
    """Like `upsert`, but update all the encrypted columns of an existing row, and no others."""
    return Write(Action.REWRITE, table, rows)


def delete(table: Table, keys: Sequence[Row], *, weight: int = 0) -> Write:
    """Delete the rows whose primary key begins with one of `keys`."""
    return Write(Action.DELETE, table, keys, weight=weight)


def delete_up_to(table: Table, keys: Sequence[Row]) -> Write:
    """Delete the rows whose primary key equals one of `keys`, or differs from it only by a lower last column."""
    return Write(Action.DELETE_UP_TO, table, keys)


def write(connection: Connection, *writes: Write) -> None:
    """Make the writes. No two of them may touch the same row, because PostgreSQL gets them as one statement."""
    together: list[tuple[str, Sequence[Any]]] = []
    encrypt = partial(cipher.of(connection).encrypt, has_strict_types=connection.dialect.name != "sqlite")
    for each in writes:
        if not each.rows:
            continue
        rows = encrypt(each.table, each.rows) if each.has_whole_rows else each.rows
        for count, parameters in _chunks(connection, rows):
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
    columns: tuple[str, ...] = (),
) -> list[Row]:
    """Return the rows, or some of their `columns`, whose primary key, or whose columns `by`, begin with one of `keys`.

    `lock` is a locking clause, which PostgreSQL applies in the order of `keys` and SQLite ignores. `only` is a
    further SQL condition, in which the row has the alias `found`.
    """
    if not keys:
        return []
    return decrypted(connection, table, _select(connection, table, keys, by, lock, only, columns), columns)


def select_stored(
    connection: Connection, table: Table, keys: Sequence[Row], lock: str = "", *, by: tuple[str, ...] = ()
) -> list[Row]:
    """Like `select`, but return the rows as they are stored, so that the caller can decrypt them one by one."""
    return _select(connection, table, keys, by, lock, "", ()) if keys else []


def decrypted(
    connection: Connection, table: Table, rows: Iterable[Row], columns: tuple[str, ...] = ()
) -> list[Row]:
    """Decrypt the rows that a query has returned, which are whole unless `columns` names theirs."""
    return cipher.of(connection).decrypt(table, rows, columns)


def select_undamaged(connection: Connection, table: Table, keys: Sequence[Row]) -> Iterator[Row]:
    """Like `select`, but leave out the damaged rows, for work on many rows that one of them must not stop."""
    for row in select_stored(connection, table, keys):
        with suppress(Damaged):
            yield from decrypted(connection, table, [row])


def read(
    connection: Connection, table: Table, query: Executable, values: Mapping[str, Any] | None = None
) -> list[Row]:
    """Run a query for whole rows of the table, and decrypt them."""
    return decrypted(connection, table, connection.execute(query, values).all())


def first_rows(
    connection: Connection,
    table: Table,
    by: tuple[str, ...],
    keys: Sequence[Row],
    columns: tuple[str, ...],
    rest: str = "",
) -> list[Row]:
    """For each key, find the first row that has the key in its columns `by`. Return the key followed by `columns`.

    Keys that match no row are left out. `rest` is SQL that follows the condition on the key, such as further
    conditions or an ORDER BY. The `columns` must not be nullable.
    """
    found: list[Row] = []
    for count, parameters in _chunks(connection, keys) if keys else ():
        found += execute(connection, _first_rows_sql(table, by, columns, rest, count), parameters, fetch=True)
    return [row for row in found if row[-1] is not None]


def size_sql(connection: Connection, column: str) -> str:
    """Return the SQL for the length in bytes of a text or binary column. NULL counts as 0."""
    size = (
        f"length(CAST({column} AS BLOB))"
        if connection.dialect.name == "sqlite"
        else f"octet_length({column})"
    )
    return f"coalesce({size}, 0)"


def execute(
    connection: Connection, sql: str, parameters: Sequence[Any] = (), *, fetch: bool = False
) -> list[Row]:
    """Run SQL directly on the driver's connection, and raise any error as SQLAlchemy would."""
    driver: Any = connection.connection.driver_connection
    try:
        cursor = driver.execute(sql, parameters)
        # If the SQL has several statements, return the rows of the last one.
        while fetch and ";" in sql and cursor.nextset():
            pass
        return cursor.fetchall() if fetch else []
    except driver.Error as error:
        if getattr(driver, "broken", False):
            connection.invalidate()
        raise DBAPIError.instance(None, None, error, driver.Error) from None


def _select(
    connection: Connection,
    table: Table,
    keys: Sequence[Row],
    by: tuple[str, ...],
    lock: str,
    only: str,
    columns: tuple[str, ...],
) -> list[Row]:
    found: list[Row] = []
    for count, parameters in _chunks(connection, keys):
        sql = _select_sql(table, by or len(keys[0]), count, lock, only, columns)
        found += execute(connection, sql, parameters, fetch=True)
    return found


def _chunks(connection: Connection, rows: Sequence[Row]) -> Iterator[tuple[int | None, Sequence[Any]]]:
    """Split the rows into chunks, and yield a row count and the parameters for each.

    For SQLite the parameters are the rows' values. For PostgreSQL the count is None, and the one parameter is JSON.
    """
    if not connection.in_transaction():
        connection.begin()

    if connection.dialect.name == "sqlite":
        driver: Any = connection.connection.driver_connection
        most = min(_SQLITE_ROWS_LARGE, driver.getlimit(SQLITE_LIMIT_VARIABLE_NUMBER) // len(rows[0]))
        start = 0
        while left := len(rows) - start:
            count = most if left >= most else min(left, _SQLITE_ROWS_SMALL)
            chunk, start = rows[start : start + count], start + count
            # SQLite stores NaN as NULL, and its driver binds NaN ten times as fast as None.
            yield count, [nan if value is None else value for row in chunk for value in row]
    else:
        # JSON is faster than array parameters, which the driver would convert value by value in Python.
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
def _write_sql(table: Table, action: Action, unchanged: tuple[str, ...], count: int | None) -> str:
    statement = f"INSERT INTO {table.name} ({_names(table.columns)}) {_source(list(table.columns), count)}"
    if action is Action.INSERT:
        return statement

    mutable = [each for each in table.columns if not each.primary_key and "fixed" not in each.info]
    updated = cipher.encrypted_columns(table) if action is Action.REWRITE else mutable
    assignments = ", ".join(_assignment(each) for each in updated if each.name not in unchanged)
    on_conflict = f"UPDATE SET {assignments}" if assignments else "NOTHING"
    return f"{statement} ON CONFLICT ({_names(table.primary_key)}) DO {on_conflict}"


def _assignment(column: Column[Any]) -> str:
    name = f'"{column.name}"'
    value = (
        f"coalesce(excluded.{name}, {column.table.name}.{name})"
        if "inline" in column.info
        else f"excluded.{name}"
    )
    return f"{name} = {value}"


def _match(key: Sequence[Column[Any]], last: str = "=") -> str:
    """Return the SQL condition that the row `found` has the key `wanted`.

    `last` is the operator for the last column.
    """
    operators = ["="] * (len(key) - 1) + [last]
    pairs = enumerate(zip(key, operators, strict=True), 1)
    return " AND ".join(
        f'found."{column.name}" {operator} wanted.column{n}' for n, (column, operator) in pairs
    )


def _wanted(key: Sequence[Column[Any]], count: int | None) -> str:
    aliases = ", ".join(f"column{n}" for n in range(1, len(key) + 1))
    return f"({_source(key, count)}) wanted" + (f"({aliases})" if count is None else "")


def _lookups(table: Table, wanted: str, match: str, columns: str, count: int | None, lock: str = "") -> str:
    """Return a query that makes one index lookup for each key, however small the planner thinks the table is."""
    if count is not None:
        return f"SELECT {columns} FROM {wanted} CROSS JOIN {table.name} found ON {match}"
    lookup = f"SELECT {columns} FROM {table.name} found WHERE {match} OFFSET 0 {lock}"
    return f"SELECT found.* FROM {wanted}, LATERAL ({lookup}) found"


def _found(columns: Iterable[Column[Any]]) -> str:
    return ", ".join(f'found."{column.name}"' for column in columns)


@lru_cache(maxsize=2048)
def _select_sql(
    table: Table, by: int | tuple[str, ...], count: int | None, lock: str, only: str, columns: tuple[str, ...]
) -> str:
    key = list(table.primary_key)[:by] if isinstance(by, int) else [table.c[name] for name in by]
    match = _match(key) + (f" AND {only}" if only else "")
    return _lookups(
        table, _wanted(key, count), match, _found(table.c[columns] if columns else table.columns), count, lock
    )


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

    # Given a plain list of keys, SQLite would use only the index's first column, and scan all the rows of a run.
    selected = _lookups(table, wanted, match, _found(key), count) if width > 1 else f"SELECT * FROM {wanted}"
    return f"DELETE FROM {table.name} WHERE ({_names(key)}) IN ({selected})"
