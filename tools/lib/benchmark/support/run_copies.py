"""Fills a database quickly, by copying its runs with SQL.

It copies every table that has a column of run, owner or request ids, so a new table needs no change here.
"""

from typing import Any

import sqlalchemy as sa

from lib.benchmark.support.database import engine_of
from perdure_server.store import tables

# A copy's number replaces this many leading digits of each id. Those digits are a timestamp, so the copies sort
# before all real runs.
_DIGITS = 8
_COPIES_PER_COMMIT = 100

_REFERENCES = {"run_id", "owner_id", "request_id"}

_prefixes = sa.Table("prefixes", sa.MetaData(), sa.Column("prefix", sa.Text), prefixes=["TEMPORARY"])


def prefix(copy: int) -> str:
    """Return the prefix of the ids and idempotency keys of this copy."""
    return f"{copy:0{_DIGITS}x}"


def multiply(db: str, copies: int) -> None:
    """Add this many copies of every run. No server may be using the database."""
    engine = engine_of(db)

    with engine.connect() as connection:
        _prefixes.create(connection)
        inserts = [
            _copier(connection, table)
            for table in tables.metadata.sorted_tables
            if any(map(_is_id, table.columns))
        ]

        for first in range(0, copies, _COPIES_PER_COMMIT):
            numbers = range(first, min(first + _COPIES_PER_COMMIT, copies))
            connection.execute(_prefixes.delete())
            connection.execute(_prefixes.insert(), [{"prefix": prefix(number)} for number in numbers])
            for insert in inserts:
                connection.execute(insert)
            connection.commit()

        if engine.name == "postgresql":
            # Otherwise autovacuum would do this work during the measurement.
            connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql("VACUUM ANALYZE")


def _copier(connection: sa.Connection, table: sa.Table) -> sa.Insert:
    """Save the table's rows in a temporary table, and return a statement that inserts them once for each prefix."""
    originals = sa.table(f"original_{table.name}", *map(sa.column, table.columns.keys()))
    connection.exec_driver_sql(f"CREATE TEMPORARY TABLE {originals.name} AS SELECT * FROM {table.name}")

    values = [_copied(column, originals.c[column.name]) for column in table.columns]
    rows = sa.select(*values).join_from(_prefixes, originals, sa.true()).order_by(_prefixes.c.prefix)
    return table.insert().from_select(table.columns.keys(), rows)


def _copied(column: sa.Column[Any], original: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    if _is_id(column):
        return _prefixes.c.prefix.concat(sa.func.substr(original, _DIGITS + 1))
    if column.name == "idempotency_key":
        return _prefixes.c.prefix.concat(original)
    return original


def _is_id(column: sa.Column[Any]) -> bool:
    return column.name in _REFERENCES or column is tables.runs.c.id
