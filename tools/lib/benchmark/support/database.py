"""Makes an empty database for one measurement, and measures the size of a database."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import psycopg
import sqlalchemy as sa

from lib.postgres import Postgres

SQLITE = "sqlite:///"


@contextmanager
def new_database(postgres: Postgres | None) -> Iterator[str]:
    if postgres is None:
        with tempfile.TemporaryDirectory(prefix="perdure-bench-") as folder:
            yield f"{SQLITE}{folder}/bench.db"
        return

    url = postgres.new_database()
    yield url

    # Drop the database, or it would be vacuumed and checkpointed during the next measurement.
    postgres.drop_database(url)


def engine_of(url: str) -> sa.Engine:
    """Return an engine that keeps no connection open, so that the database can be dropped afterwards."""
    return sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)


def stored_bytes(url: str) -> int:
    """Return the database's size, with indexes and free space but without the write-ahead log."""
    if url.startswith(SQLITE):
        return int(execute(url, "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))
    return int(execute(url, "SELECT pg_database_size(current_database())"))


def execute(url: str, statement: str) -> Any:
    """Run a statement on a connection of its own, and return the first value that it selects, if any."""
    connection: Any
    if url.startswith(SQLITE):
        connection = sqlite3.connect(url.removeprefix(SQLITE), isolation_level=None)
    else:
        connection = psycopg.connect(url, autocommit=True)

    with closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None
