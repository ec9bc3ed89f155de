"""Checks that a database of the first release can be migrated safely.

A server of that release never notices a migration, so none may be running. On SQLite, its lock on the file already
keeps the migration out. On PostgreSQL, this module looks for its sessions. The migration also adds triggers that fail
the writes of a server which was not found, such as one that was frozen.
"""

import sqlalchemy as sa

from perdure_server.store.errors import CannotOpen

SCHEMA_VERSION = "0001.2"

# Later releases have another `application_name`, and quote the name of the channel. Behind a pooler, a server
# listens to nothing but runs several transactions a second, and its sessions stay in the pool after it has gone.
# PostgreSQL hides the activity of another role's sessions, so any of those counts.
_SESSIONS = sa.text(
    "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid() AND ("
    "query = 'LISTEN perdure' OR application_name = 'perdure' "
    "AND (state_change IS NULL OR state_change > clock_timestamp() - interval '1.5 seconds'))"
)
# A server that has just stopped needs this many pauses of a tenth of a second to drop out of that query.
_PAUSES = 30


def check_before_migration(connection: sa.Connection) -> None:
    if sa.inspect(connection).has_table("perdure_operations"):
        raise CannotOpen(
            "the database has tables of two releases, as when an old backup is restored over a migrated "
            "database; restore the backup into an empty database"
        )
    if connection.dialect.name == "postgresql":
        _refuse_while_a_server_runs(connection)


def _refuse_while_a_server_runs(connection: sa.Connection) -> None:
    for _ in range(_PAUSES):
        if not (process_ids := connection.scalars(_SESSIONS).all()):
            return
        connection.exec_driver_sql("SELECT pg_sleep(0.1), pg_stat_clear_snapshot()")
    raise CannotOpen(
        "the database needs a migration, but a server of the first release is still using it; stop every such "
        f"server first. If they are all gone, end its session with SELECT pg_terminate_backend({process_ids[0]})"
    )
