"""Brings a database's schema up to date."""

from pathlib import Path

import sqlalchemy as sa

from perdure_server.store.errors import CannotOpen

VERSION_TABLE = "perdure_version"
# The newest migration. Knowing it here lets an ordinary start do without importing Alembic.
HEAD = "0002"


def upgrade(connection: sa.Connection) -> None:
    """Migrate within the connection's transaction. Refuse a schema from a later release."""
    stored = None
    if sa.inspect(connection).has_table(VERSION_TABLE):
        stored = connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE)))
    if stored == HEAD:
        return

    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))

    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    if stored is not None and stored not in known:
        is_newer = stored > HEAD
        raise CannotOpen(
            f"the database has schema version {stored!r}, which is "
            + (
                f"newer than this server's {HEAD!r}; upgrade Perdure"
                if is_newer
                else "from before any release; use a new one"
            )
        )
    command.upgrade(config, "head")
