"""Brings a database's schema up to date."""

from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from perdure._shared.errors import Unavailable
from perdure_server.store import first_release
from perdure_server.store.errors import CannotOpen

if TYPE_CHECKING:
    from alembic.config import Config

VERSION_TABLE = "perdure_version"
# The newest migration's revision. It is repeated here so that a server whose database is up to date can start without
# importing Alembic.
HEAD = "0002"


def version(connection: sa.Connection) -> str | None:
    """Return the schema's version, or None if there is no schema. Raise if this release does not know the version."""
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    stored: str | None = connection.scalar(
        sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE))
    )
    if stored is not None and stored != HEAD:
        _check_known(stored)
    return stored


def upgrade(connection: sa.Connection) -> None:
    """Migrate within the connection's transaction."""
    if (stored := version(connection)) != HEAD:
        if stored == first_release.SCHEMA_VERSION:
            first_release.check_before_migration(connection)
        if stored is not None and connection.dialect.name == "postgresql":
            # Every write transaction of a running server reads this table first, so the lock keeps writes from
            # overlapping with the migration.
            connection.exec_driver_sql(f"LOCK TABLE {VERSION_TABLE}")

        from alembic import command

        command.upgrade(_config(connection), "head")


def require_version(expected: str | None, stored: str | None) -> None:
    """Raise `Unavailable` unless the schema still has the version that the server opened it with."""
    if stored is None:
        raise Unavailable(
            "the server's database is unavailable: it has no schema version, as during a restore"
        )
    if stored != expected:
        advice = "upgrade this server" if stored > (expected or "") else "restart the server to migrate it"
        raise Unavailable(
            f"the server's database has gone from schema version {expected} to {stored}; {advice}"
        )


def _config(connection: sa.Connection | None) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    return config


def _check_known(stored: str) -> None:
    from alembic.script import ScriptDirectory

    known = {script.revision for script in ScriptDirectory.from_config(_config(None)).walk_revisions()}
    if stored not in known:
        is_newer = stored > HEAD
        raise CannotOpen(
            f"the database has schema version {stored!r}, which is "
            + (
                f"newer than this server's {HEAD!r}; upgrade Perdure"
                if is_newer
                else "from before any release; use a new one"
            )
        )
