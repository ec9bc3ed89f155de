"""Keys, managed straight in the database. Whoever can open that may do this for any application."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import typer
from sqlalchemy import Connection

from perdure._client.keys import KeyView, NewKey, key_view
from perdure._shared.api_keys import new_key
from perdure._shared.errors import NotFound
from perdure_server.cli.render.output import escaped
from perdure_server.core import api_keys
from perdure_server.store.database import STALE_SECONDS, Database
from perdure_server.store.queries import keys as stored


class DatabaseKeys:
    """It has the methods of `client.keys`."""

    def __init__(self, url: str) -> None:
        self._url = url

    def create(self, role: str, *, name: str = "", app: str | None = None) -> NewKey:
        text = new_key()
        key = api_keys.make(text, app or api_keys.DEFAULT_APP, role.upper(), name, time.time())
        try:
            database = self._open()
        except NotFound:
            database = Database(self._url, exclusive=False)
            # If the URL was mistyped, the real database still has no keys.
            typer.echo(escaped(f"There was no database at {database.name}, so a new one was made."), err=True)
        with _changing(database) as connection:
            stored.add(connection, key)
        return NewKey(**vars(key_view(api_keys.view(key))), key=text)

    def list(self) -> list[KeyView]:
        with closing(self._open()) as database, database.reading() as connection:
            return [key_view(api_keys.view(key)) for key in stored.load(connection)]

    def revoke(self, id: str) -> None:
        with _changing(self._open()) as connection:
            stored.revoke(connection, id, None, time.time())

    def _open(self) -> Database:
        """Every release stores keys alike, and a migration would shut out the servers of an earlier one."""
        return Database(self._url, exclusive=False, migrate=False)


@contextmanager
def _changing(database: Database) -> Iterator[Connection]:
    with closing(database), database.writing() as connection:
        yield connection
    time.sleep(STALE_SECONDS)
