"""The `perdure db` commands, which open the database directly and need no server.

The store is imported in each command, so that the other commands start without the database libraries.
"""

import shlex
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from perdure import DataLoss, InvalidRequest
from perdure_server.cli.errors import ErrorWithDetails
from perdure_server.cli.options import DEFAULT_DB, Blobs, Db, EncryptionKeyFile
from perdure_server.cli.render.output import escaped, print_lines, table

commands = typer.Typer(
    help="Migrate, back up, restore, encrypt and inspect the database.", no_args_is_help=True
)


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
def backup(
    file: Annotated[Path, typer.Argument(help="A new file.")], db: Db = DEFAULT_DB, blobs: Blobs = None
) -> None:
    """Copy a SQLite database and its blobs as they are at one instant, while its server keeps running."""
    from perdure_server.store.backends import backups

    if incomplete := backups.back_up(db, file, blobs):
        raise ErrorWithDetails(
            f"backed up to {file}, but parts of these blobs are missing from the store:", incomplete
        )
    typer.echo(escaped(f"Backed up to {file}."))


@commands.command()
def restore(
    file: Annotated[Path, typer.Argument(help="A backup.")], db: Db = DEFAULT_DB, blobs: Blobs = None
) -> None:
    """Create a SQLite database from a backup, and list the API keys in it. Never overwrites a database."""
    from perdure_server.store.backends import backups

    keys = backups.restore(file, db, blobs)
    typer.echo(escaped(f"Restored {file} to {db}."))
    typer.echo("If the backup was encrypted, give the server the encryption key from the time of the backup.")
    if not keys:
        typer.echo(
            "The restored database has no valid API key. Any API key that was made after the backup is gone."
        )
        return

    typer.echo("These API keys work in the restored database, even if they were revoked after the backup:")
    rows = ([key.id, key.app, key.role.lower(), key.name] for key in keys)
    print_lines(table(["ID", "APPLICATION", "ROLE", "NAME"], rows))
    typer.echo(
        escaped(f"To revoke a key before you start the server: perdure key revoke ID --db {shlex.quote(db)}")
    )


@commands.command()
def rekey(db: Db = DEFAULT_DB, encryption_key_file: EncryptionKeyFile = None) -> None:
    """Encrypt all stored data with the first key in the file, while the servers keep running.

    To rotate the key, put the new key on a line above the old one, in the file of every server.
    """
    from perdure_server.store.encryption import rekey
    from perdure_server.store.encryption.key_file import KeyFile

    def show_progress(count: int) -> None:
        if sys.stderr.isatty():
            typer.echo(f"{count:,} rows\r", nl=False, err=True)

    if encryption_key_file is None:
        raise InvalidRequest("give the key with --encryption-key-file")
    outcome = rekey.rekey(db, KeyFile(encryption_key_file), show_progress)
    if outcome.damaged:
        raise ErrorWithDetails(
            "the rekey is not finished, so keep the old key. Put these damaged rows back from a backup, or "
            f"delete their runs, and run it again ({len(outcome.damaged):,} in all):",
            outcome.damaged[:20],
        )
    if not outcome.has_changed_key:
        typer.echo(
            escaped(f"Nothing was changed: the database already has the first key in {encryption_key_file}.")
        )
        typer.echo(
            "To rotate the key, put the new one on a line above it, and keep both until the rekey is done."
        )
        return
    typer.echo(
        escaped(
            f"Rewrote {outcome.rewritten:,} rows. The database now needs only the first key in {encryption_key_file}."
        )
    )
    if outcome.was_unencrypted:
        others = (
            ", PostgreSQL's write-ahead log and the unused space in its files"
            if outcome.is_postgresql
            else ""
        )
        typer.echo(
            f"Earlier backups{others} still have unencrypted data. The manual's page on encryption says more."
        )


@commands.command()
def show(
    run: Annotated[str, typer.Argument(help="A run's whole id.")],
    db: Db = DEFAULT_DB,
    encryption_key_file: EncryptionKeyFile = None,
) -> None:
    """Print a run's stored rows as JSON lines, with every field named. It needs no server, and masks secrets."""
    from perdure_server.store.database import Database
    from perdure_server.store.encryption.key_file import KeyFile
    from perdure_server.store.errors import Damaged
    from perdure_server.views import stored_rows

    key_file = KeyFile(encryption_key_file) if encryption_key_file else None
    with closing(Database(db, exclusive=False, migrate=False, key_file=key_file)) as database:
        database.require_current_schema()
        try:
            with database.reading() as connection:
                for line in stored_rows.json_lines(connection, run):
                    typer.echo(line)
        except Damaged as error:
            raise DataLoss(str(error)) from None
