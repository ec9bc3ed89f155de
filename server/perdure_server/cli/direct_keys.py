"""Keys, managed straight in the database. Whoever can open that may do this for any application."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import typer
from sqlalchemy import Connection

from perdure._client.keys import KeyView, NewKey, key_view
from perdure._errors import NotFound
from perdure._keys import new_key
from perdure_server.cli.output import plain
from perdure_server.core import keys
from perdure_server.store import keys as stored
from perdure_server.store import urls
from perdure_server.store.database import STALE_SECONDS, Database


class DirectKeys:
    """It has the methods of `client.keys`."""

    def __init__(self, url: str) -> None:
        self._url = url
        parsed = urls.parse(url)
        file = parsed.path if isinstance(parsed, urls.SqliteUrl) else None
        self._missing = file if file and not file.exists() else None

    def create(self, role: str, *, name: str = "", app: str | None = None) -> NewKey:
        text = new_key()
        key = keys.make(text, app or keys.DEFAULT_APP, role.upper(), name, time.time())
        with self._changing() as connection:
            stored.add(connection, key)
        if self._missing:
            # If the path was mistyped, the real database still has no keys.
            typer.echo(plain(f"There was no database at {self._missing}, so a new one was made."), err=True)
        return NewKey(**vars(key_view(keys.view(key))), key=text)

    def list(self) -> list[KeyView]:
        self._require_database()
        with closing(Database(self._url, exclusive=False)) as database, database.reading() as connection:
            return [key_view(keys.view(key)) for key in stored.load(connection)]

    def revoke(self, id: str) -> None:
        self._require_database()
        with self._changing() as connection:
            stored.revoke(connection, id, None, time.time())

    def _require_database(self) -> None:
        if self._missing:
            raise NotFound(f"there is no database at {self._missing}")

    @contextmanager
    def _changing(self) -> Iterator[Connection]:
        with closing(Database(self._url, exclusive=False)) as database, database.writing() as connection:
            yield connection
        time.sleep(STALE_SECONDS)
