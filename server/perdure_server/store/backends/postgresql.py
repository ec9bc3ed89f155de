"""Connections to PostgreSQL, which several servers may share.

The settings here make every acknowledged commit durable, keep a frozen server from holding locks for long, and let
a server notice that its database was replaced or migrated.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError

from perdure._shared.errors import Unavailable
from perdure_server.store import bulk, schema, tables
from perdure_server.store.backends.urls import PostgresqlUrl
from perdure_server.store.encryption.state import READ_KEY_IDS
from perdure_server.store.errors import CannotOpen

# The keys of a connection's `info`.
IS_POOLED, _BEGIN_SQL, _SESSION, _STATUS = "is_pooled", "begin_sql", "session", "status"
# The SQLSTATE codes for a lock timeout, a deadlock, and a key that another transaction has just inserted.
CONTENTION = ("55P03", "40P01", "23505")
# The SQLSTATE classes and codes that mean an outage: the fault is with the database, and not with the statement.
_OUTAGES = (
    "08",  # The connection failed.
    "25006",  # The database is read-only.
    "25P03",  # The server was frozen in the middle of a transaction.
    "28",  # The server's password is refused.
    "3D",  # The database is missing.
    "40001",  # A standby cancelled the query.
    "42501",  # The server's role has lost its privileges.
    "42P01",  # A table is missing, as it is during a restore.
    "53",  # The disk, the memory or the connections have run out.
    "57",  # An operator or a timeout intervened.
    "58",  # The disk failed.
)

_MIGRATION_LOCK = int.from_bytes(b"perdure")
# Every write transaction shares this advisory lock, so whoever has it exclusively is the only writer.
_WRITERS_LOCK = int.from_bytes(b"perdureW")

# These make a dead network link fail within seconds. Parameters in the URL override them.
_CONNECTION_DEFAULTS = {
    # The first release used "perdure", by which `store/first_release.py` recognises its servers.
    "application_name": "perdure-server",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
    # If the URL names several hosts, this picks the primary. It never accepts a standby.
    "target_session_attrs": "read-write",
}

# Every query has a suitable index, and these settings force its use. The planner's statistics lag behind a table that
# has just grown, so the planner would otherwise scan all of a large run's rows for each page.
_USE_INDEXES = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off"

# These settings are made in each transaction, because behind a pooler the server has no session of its own.
_BEGIN = "; ".join(
    [
        "BEGIN ISOLATION LEVEL READ COMMITTED",
        # A frozen server must not keep its locks.
        "SET LOCAL idle_in_transaction_session_timeout = '20s'",
        # Migration 0002 adds triggers that refuse writes from servers of the first release. This setting tells them
        # that this server is newer.
        "SET LOCAL perdure.checks_schema = on",
        _USE_INDEXES,
        # Turn `synchronous_commit` on if it is off, so that an acknowledged commit is on disk. Any other setting is
        # kept.
        "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'",
    ]
)
# Reads whether the database is read-only, its schema version, and two values that identify it. Behind a pooler, the
# database can be replaced while the connection stays open. Its start time then changes or, after a restore into the
# same database, the file of the runs table does.
_READ_STATUS = (
    f"SELECT current_setting('transaction_read_only'), (SELECT version_num FROM {schema.VERSION_TABLE}), "
    f"pg_postmaster_start_time()::text, pg_relation_filenode(to_regclass('{tables.runs.name}'))"
)
_READ_VERSION = f"SELECT (SELECT version_num FROM {schema.VERSION_TABLE})"
# The lock timeout of a write, by whether it waits for locks. The longer one is enough for another server's ordinary
# transaction to end, and so short that a frozen server delays nobody for long.
_LOCK_TIMEOUTS = {True: "200ms", False: "5ms"}


@contextmanager
def engines(url: PostgresqlUrl, readers: int) -> Iterator[tuple[sa.Engine, sa.Engine]]:
    writer = engine(url, pool_size=1, isolation_level="AUTOCOMMIT")
    reader = engine(url, pool_size=readers, pool_pre_ping=True, isolation_level="REPEATABLE READ")
    sa.event.listen(writer, "begin", _begin)

    try:
        yield writer, reader
    finally:
        reader.dispose()
        writer.dispose()


def engine(url: PostgresqlUrl, **options: Any) -> sa.Engine:
    made = sa.create_engine(
        "postgresql+psycopg://",
        connect_args={**_CONNECTION_DEFAULTS, **url.parameters},
        max_overflow=0,
        hide_parameters=True,
        use_native_hstore=False,
        **options,
    )
    sa.event.listen(made, "connect", _look_for_a_pooler, insert=True)
    return made


def prepare_for_migration(connection: sa.Connection) -> None:
    encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
    if encoding != "UTF8":
        raise CannotOpen(f"the database's encoding is {encoding}; create it with ENCODING 'UTF8'")

    # If several servers start together, this lock lets only one at a time check and migrate the schema.
    connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))


def begin(
    connection: sa.Connection, schema_version: str | None, *, wait_for_locks: bool
) -> tuple[object, str]:
    """Begin a transaction that can write.

    Return a value that changes whenever the database may have lost commits, and the database's key ids. Raise
    `Unavailable` if the schema is no longer at this version, because this server might misread its rows.
    """
    connection.info[_BEGIN_SQL] = (
        f"{_BEGIN}; SET LOCAL lock_timeout = '{_LOCK_TIMEOUTS[True]}'; "
        f"SELECT pg_advisory_xact_lock_shared({_WRITERS_LOCK}); "
        f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUTS[wait_for_locks]}'; {_READ_STATUS}, {_key_ids(schema_version)}"
    )
    with _explaining_missing_table(connection, schema_version):
        connection.begin()
    ((read_only, stored_version, *identity, key_ids),) = connection.info[_STATUS]
    if read_only == "on":
        raise Unavailable("the server's database is unavailable: it is read-only, as a standby is")
    schema.require_version(schema_version, key_ids and stored_version)
    return (connection.info.setdefault(_SESSION, object()), *identity), key_ids


def begin_reading(connection: sa.Connection, schema_version: str | None) -> str:
    """Begin a transaction that only reads, and return the key ids. It raises `Unavailable` as `begin` does."""
    connection.begin()
    with _explaining_missing_table(connection, schema_version):
        sql = f"{_USE_INDEXES}; {_READ_VERSION}, {_key_ids(schema_version)}"
        ((stored_version, key_ids),) = bulk.execute(connection, sql, fetch=True)
    schema.require_version(schema_version, key_ids and stored_version)
    return str(key_ids)


def exclude_other_writers(connection: sa.Connection) -> None:
    """Wait until this is the only write transaction, and keep it so."""
    bulk.execute(connection, f"SELECT pg_advisory_xact_lock({_WRITERS_LOCK})")


def is_outage(error: DBAPIError) -> bool:
    code: str | None = getattr(error.orig, "sqlstate", None)
    # An error with no code comes from the driver, which failed to reach the database.
    return code.startswith(_OUTAGES) if code else isinstance(error, OperationalError | InterfaceError)


def _key_ids(schema_version: str | None) -> str:
    return f"({READ_KEY_IDS})" if schema_version == schema.HEAD else f"'{tables.UNENCRYPTED}'"


@contextmanager
def _explaining_missing_table(connection: sa.Connection, schema_version: str | None) -> Iterator[None]:
    """If a table is missing because the schema has changed, as by restoring an old backup, say that instead."""
    try:
        yield
    except DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) == "42P01":
            ((stored_version,),) = bulk.execute(connection, f"ROLLBACK; {_READ_VERSION}", fetch=True)
            schema.require_version(schema_version, stored_version)
        raise


def _begin(connection: sa.Connection) -> None:
    """Send the SQL that begins a transaction, and keep its result for `begin` to check.

    The first transaction, which opens the database, does not read the status, because there may be no tables yet.
    """
    connection.info[_STATUS] = bulk.execute(connection, connection.info.get(_BEGIN_SQL, _BEGIN), fetch=True)


def _look_for_a_pooler(connection: Any, record: Any) -> None:
    """Detect a pooler such as PgBouncer, which reports a made-up process id when a client connects.

    A pooler may run each transaction in a different session, so prepared statements are turned off behind one.
    """
    (process_id,) = connection.execute("SELECT pg_backend_pid()").fetchone()
    connection.rollback()

    record.info[IS_POOLED] = process_id != connection.info.backend_pid
    if record.info[IS_POOLED]:
        connection.prepare_threshold = None
