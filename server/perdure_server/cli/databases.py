"""`perdure db ...`

The store is imported in each command, so that the other commands start without the database libraries.
"""

from pathlib import Path
from typing import Annotated

import typer

from perdure_server.cli.options import DEFAULT_DB, Db
from perdure_server.cli.output import plain

commands = typer.Typer(help="Migrate, back up and restore the database.", no_args_is_help=True)


@commands.command()
def migrate(db: Db = DEFAULT_DB) -> None:
    """Create the schema, or bring it up to date. A server also does this when it starts."""
    from perdure_server.store import schema
    from perdure_server.store.database import Database

    database = Database(db)
    database.close()
    typer.echo(plain(f"{database.name} is at schema version {schema.HEAD}."))


@commands.command()
def backup(file: Annotated[Path, typer.Argument(help="A new file.")], db: Db = DEFAULT_DB) -> None:
    """Copy a SQLite database as it is at one instant, while its server goes on."""
    from perdure_server.store import backups

    backups.back_up(db, file)
    typer.echo(plain(f"Backed up to {file}."))


@commands.command()
def restore(file: Annotated[Path, typer.Argument(help="A backup.")], db: Db = DEFAULT_DB) -> None:
    """Make a new SQLite database from a backup. It never overwrites one."""
    from perdure_server.store import backups

    backups.restore(file, db)
    typer.echo(plain(f"Restored {file} to {db}."))
