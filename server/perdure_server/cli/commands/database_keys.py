"""Manages API keys directly in the database, for `perdure key ... --db`.

No API key is needed: anyone who can open the database can manage the keys of every application.
"""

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
    """Has the same methods as `client.keys`, but needs no server."""

    def __init__(self, url: str) -> None:
        self._url = url

    def create(self, role: str, *, name: str = "", app: str | None = None) -> NewKey:
        text = new_key()
        key = api_keys.make(text, app or api_keys.DEFAULT_APP, role.upper(), name, time.time())
        try:
            database = self._open()
        except NotFound:
            database = Database(self._url, exclusive=False)
            # Warn the user: if the URL was mistyped, the intended database did not get the key, and may be unprotected.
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
        """Open the database without migrating it.

        Every release stores keys in the same way, and a migration would lock out the servers of an earlier release.
        """
        return Database(self._url, exclusive=False, migrate=False)


@contextmanager
def _changing(database: Database) -> Iterator[Connection]:
    """Open a write transaction. After the commit, wait until every running server has reloaded its cached keys."""
    with closing(database), database.writing() as connection:
        yield connection
    time.sleep(STALE_SECONDS)
