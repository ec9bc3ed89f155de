"""The `perdure db` commands, which open the database directly and need no server.

The store is imported in each command, so that the other commands start without the database libraries.
"""

import shlex
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from perdure import Conflict
from perdure_server.cli.options import DEFAULT_DB, Db
from perdure_server.cli.render.output import escaped, print_lines, table

commands = typer.Typer(help="Migrate, back up, restore and inspect the database.", no_args_is_help=True)


@commands.command()
def migrate(db: Db = DEFAULT_DB) -> None:
    """Create the schema, or bring it up to date. A server also does this when it starts."""
    from perdure_server.store import schema
    from perdure_server.store.database import Database

    database = Database(db)
    database.close()
    if database.is_new:
        # If the URL was mistyped, the real database has not been migrated.
        typer.echo(escaped(f"There was no database at {database.name}, so a new one was made."), err=True)
    typer.echo(escaped(f"{database.name} is at schema version {schema.HEAD}."))


@commands.command()
def backup(file: Annotated[Path, typer.Argument(help="A new file.")], db: Db = DEFAULT_DB) -> None:
    """Copy a SQLite database as it is at one instant, while its server keeps running."""
    from perdure_server.store.backends import backups

    backups.back_up(db, file)
    typer.echo(escaped(f"Backed up to {file}."))


@commands.command()
def restore(file: Annotated[Path, typer.Argument(help="A backup.")], db: Db = DEFAULT_DB) -> None:
    """Create a SQLite database from a backup, and list the API keys in it. Never overwrites a database."""
    from perdure_server.store.backends import backups

    keys = backups.restore(file, db)
    typer.echo(escaped(f"Restored {file} to {db}."))
    if not keys:
        typer.echo("The restored database has no valid key. Any key that was made after the backup is gone.")
        return

    typer.echo("These keys work in the restored database, even if they were revoked after the backup:")
    rows = ([key.id, key.app, key.role.lower(), key.name] for key in keys)
    print_lines(table(["ID", "APPLICATION", "ROLE", "NAME"], rows))
    typer.echo(
        escaped(f"To revoke a key before you start the server: perdure key revoke ID --db {shlex.quote(db)}")
    )


@commands.command()
def show(run: Annotated[str, typer.Argument(help="A run's whole id.")], db: Db = DEFAULT_DB) -> None:
    """Print a run's stored rows as JSON lines, with every field named. It needs no server, and masks secrets."""
    from perdure_server.store import schema
    from perdure_server.store.database import Database
    from perdure_server.views import stored_rows

    with closing(Database(db, exclusive=False, migrate=False)) as database, database.reading() as connection:
        if database.schema_version != schema.HEAD:
            raise Conflict(
                f"{database.name} has the schema of an earlier release; run `perdure db migrate` first"
            )
        for line in stored_rows.json_lines(connection, run):
            typer.echo(line)
