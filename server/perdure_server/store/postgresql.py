"""PostgreSQL: shared, so every decision locks its run's row first."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import sqlalchemy as sa

from perdure_server.store.errors import CannotOpen

_MIGRATION_LOCK = int.from_bytes(b"perdure")

# A silent network is noticed in seconds. The URL's own parameters beat these.
_CONNECTION_DEFAULTS = {
    "application_name": "perdure",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}

_WRITER_SETTINGS = (
    # An acknowledged commit is on disk, whatever the database's default. A stricter setting stands.
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'",
    # A frozen server must not keep its locks.
    "SET idle_in_transaction_session_timeout = '60s'",
    # Every query here has an index, and a plan made while a table was empty would go on scanning it.
    "SET enable_seqscan = off",
    "SET enable_bitmapscan = off",
    "SET jit = off",
)


@contextmanager
def engines(url: sa.URL, readers: int) -> Iterator[tuple[sa.Engine, sa.Engine]]:
    if find_spec("psycopg") is None:
        raise CannotOpen("PostgreSQL needs the postgres extra: pip install 'psycopg[binary]'")

    url = url.set(drivername="postgresql+psycopg", query={**_CONNECTION_DEFAULTS, **url.query})
    options: dict[str, Any] = {"max_overflow": 0, "hide_parameters": True, "use_native_hstore": False}
    writer = sa.create_engine(url, pool_size=1, isolation_level="READ COMMITTED", **options)
    reader = sa.create_engine(
        url, pool_size=readers, pool_pre_ping=True, isolation_level="REPEATABLE READ", **options
    )
    sa.event.listen(writer, "connect", _configure_writer)

    try:
        yield writer, reader
    finally:
        reader.dispose()
        writer.dispose()


def prepare_for_migration(connection: sa.Connection) -> None:
    encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
    if encoding != "UTF8":
        raise CannotOpen(f"the database's encoding is {encoding}; create it with ENCODING 'UTF8'")

    # Servers that start together take turns.
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))


def _configure_writer(connection: Any, _record: object) -> None:
    for statement in _WRITER_SETTINGS:
        connection.execute(statement)
    connection.commit()
