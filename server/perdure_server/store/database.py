"""Opens a database and hands out its transactions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from perdure._shared.errors import Conflict, NotFound, Unavailable
from perdure_server.store import schema, tables
from perdure_server.store.backends import postgresql, sqlite, urls
from perdure_server.store.backends.clock import Clock
from perdure_server.store.backends.wal import WriteAheadLog
from perdure_server.store.encryption import state
from perdure_server.store.encryption.cipher import CIPHER, NO_ENCRYPTION, Cipher
from perdure_server.store.encryption.key_file import KeyFile
from perdure_server.store.errors import CannotOpen, Contended, reason

READERS = 4
# The reading connections beyond `READERS`. They are for checking API keys, so that slow views cannot delay a call.
_SPARE_READERS = 1
# A server uses its cached policies and API keys for at most this long. A call that changes a policy or a key waits this
# long before it returns, so that every server has the change by then.
STALE_SECONDS = 0.3


class Database:
    """An open database, with one connection for writing, which only one thread uses, and a few for reading.

    A `scratch` database is a new SQLite file that will be thrown away, so it runs no migrations and never waits for
    the disk. If `exclusive` is false, a server may be using the same SQLite file. If `migrate` is false, the schema
    must already exist, and it is left as it is even if an earlier release made it.

    With a `key_file`, nothing is written unencrypted. Without one, an encrypted database can still be opened, to work
    on its API keys for example, unless `require_keys` is called.
    """

    def __init__(
        self,
        url: str,
        *,
        scratch: bool = False,
        exclusive: bool = True,
        migrate: bool = True,
        key_file: KeyFile | None = None,
    ) -> None:
        self.key_file = key_file
        self._needs_keys = False
        # The cipher for each list of key ids that the database has had.
        self._ciphers = {tables.UNENCRYPTED: NO_ENCRYPTION}
        self._url = urls.parse(url)
        # Whether other servers may be writing to the database too.
        self.shared = isinstance(self._url, urls.PostgresqlUrl)
        self.name = self._url.name
        self.is_pooled = False
        self.clock = Clock()
        # The database's file, if it is SQLite.
        self.path: Path | None = self._url.path if isinstance(self._url, urls.SqliteUrl) else None
        self._log = WriteAheadLog(self.path) if self.path else None
        # An opaque value that changes whenever the database may have lost commits, as in a failover or a restore.
        self.timeline: object = None

        if not migrate and isinstance(self._url, urls.SqliteUrl) and not self._url.path.exists():
            raise NotFound(f"there is no database at {self._url.path}")

        with ExitStack() as opened:
            backend = postgresql if self.shared else sqlite
            self._writer, self._reader = opened.enter_context(
                postgresql.engines(self._url, READERS + _SPARE_READERS)
                if isinstance(self._url, urls.PostgresqlUrl)
                else sqlite.engines(self._url.path, READERS + _SPARE_READERS, exclusive=exclusive)
            )
            if scratch:
                sa.event.listen(self._writer, "connect", sqlite.never_sync)
            try:
                with self._writer.begin() as connection:
                    backend.prepare_for_migration(connection)
                    self.is_new = scratch or schema.version(connection) is None
                    if migrate:
                        (tables.metadata.create_all if scratch else schema.upgrade)(connection)
                    # Every transaction that writes first checks that the schema still has this version.
                    self.schema_version = schema.HEAD if migrate else schema.version(connection)
                    if self.schema_version is None:
                        raise NotFound(f"there is no Perdure database in {self.name}; check the URL")
                    if migrate and key_file is not None:
                        self._begin_encrypting(connection, key_file)
                    if self.shared:
                        self.is_pooled = connection.info[postgresql.IS_POOLED]
                        self.clock.set_by(connection)
            except DBAPIError as error:
                raise CannotOpen(f"cannot open the database {self.name}: {reason(error)}") from None
            self._opened = opened.pop_all()
        self._writing: sa.Connection | None = None

    def require_current_schema(self) -> None:
        if self.schema_version != schema.HEAD:
            raise Conflict(
                f"{self.name} has the schema of an earlier release; run `perdure db migrate` first"
            )

    def require_keys(self) -> Cipher:
        """Return the database's cipher, or raise `Unavailable` if a key is missing. So does every later transaction."""
        self._needs_keys, self._ciphers = True, {}
        with self.reading() as connection:
            found: Cipher = connection.info[CIPHER]
        return found

    def may_have_servers(self) -> bool:
        """Return False if no server is using the database. This one must not be `exclusive`."""
        return self.path is None or sqlite.is_locked(self.path)

    @contextmanager
    def writing(self, *, wait_for_locks: bool = True) -> Iterator[sa.Connection]:
        """Run a transaction that is on disk when the block ends. `timeline` is up to date within the block.

        If another server holds a lock that the transaction needs, it raises `Contended` after a short wait, or at
        once if `wait_for_locks` is false.
        """
        connection = None
        if self._writing is not None:
            # The connection may have broken while it was idle. That is not an outage, so if it fails, try once more
            # with a new connection.
            with suppress(Unavailable):
                connection = self._begin(wait_for_locks)
        connection = connection or self._begin(wait_for_locks)

        with self._rolling_back(connection):
            yield connection
            connection.commit()
        self._writing = connection

    @contextmanager
    def writing_alone(self) -> Iterator[sa.Connection]:
        """Like `writing`, but no server writes meanwhile."""
        with self.writing() as connection:
            if self.shared:
                postgresql.exclude_other_writers(connection)
                self._use_keys(connection, state.key_ids(connection))
            yield connection

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Open a read transaction, which sees a database snapshot. Readers and the writer never wait for each other."""
        with self._outages(), self._reader.connect() as connection:
            if self.shared:
                self._use_keys(connection, postgresql.begin_reading(connection, self.schema_version))
            else:
                self._use_keys(connection, self._begin_on_sqlite(connection))
            yield connection

    @contextmanager
    def viewing(self) -> Iterator[sa.Connection]:
        """Open a read transaction that may last long, as a view's does.

        On SQLite, this may first wait for other views to end, so that the write-ahead log can be truncated. See
        `backends/wal.py`.
        """
        with self._log.in_use() if self._log else nullcontext(), self.reading() as connection:
            yield connection

    @contextmanager
    def separate_connection(self) -> Iterator[sa.Connection]:
        """Open a separate connection to PostgreSQL, on which each statement commits by itself."""
        assert isinstance(self._url, urls.PostgresqlUrl)
        engine = postgresql.engine(self._url, pool_size=1, isolation_level="AUTOCOMMIT")
        try:
            with self._outages(), engine.connect() as connection:
                yield connection
        finally:
            engine.dispose()

    def vacuum(self) -> None:
        """Get rid of the old versions of rewritten rows, as far as can be done while servers are running."""
        if self.path is not None:
            sqlite.vacuum(self.path)
            return
        with self.separate_connection() as connection:
            connection.exec_driver_sql(
                f"VACUUM ANALYZE {', '.join(each.name for each in state.ENCRYPTED_TABLES)}"
            )

    def close(self) -> None:
        if self._writing is not None:
            self._writing.close()
        self._opened.close()

    def _begin(self, wait_for_locks: bool) -> sa.Connection:
        with self._outages():
            connection, self._writing = self._writing or self._writer.connect(), None
        with self._rolling_back(connection):
            if self.shared:
                timeline, key_ids = postgresql.begin(
                    connection, self.schema_version, wait_for_locks=wait_for_locks
                )
                self._follow(timeline)
            else:
                key_ids = self._begin_on_sqlite(connection)
            self._use_keys(connection, key_ids)
            if self.key_file is not None and key_ids == tables.UNENCRYPTED:
                # An unencrypted backup has been restored.
                self._begin_encrypting(connection, self.key_file)
        return connection

    def _begin_on_sqlite(self, connection: sa.Connection) -> str:
        """Begin a transaction, and return the database's key ids."""
        connection.begin()
        return state.key_ids(connection) if self.schema_version == schema.HEAD else tables.UNENCRYPTED

    def _use_keys(self, connection: sa.Connection, key_ids: str) -> None:
        if (found := self._ciphers.get(key_ids)) is None:
            found = Cipher(key_ids.split(), self.key_file)
            if self._needs_keys:
                found.require_keys()
            self._ciphers[key_ids] = found
        connection.info[CIPHER] = found

    def _begin_encrypting(self, connection: sa.Connection, key_file: KeyFile) -> None:
        """Switch an unencrypted database to the file's first key."""
        key_ids = state.key_ids(connection)
        if self.shared and key_ids == tables.UNENCRYPTED:
            # Another server may be writing unencrypted rows at this moment.
            postgresql.exclude_other_writers(connection)
            key_ids = state.key_ids(connection)
        self._use_keys(connection, key_ids)
        if key_ids == tables.UNENCRYPTED:
            state.begin_encrypting(connection, key_file)

    @contextmanager
    def _rolling_back(self, connection: sa.Connection) -> Iterator[None]:
        try:
            with self._outages():
                yield
        except BaseException as error:
            # After an outage, the host name may point to a new primary, so the old connection is closed.
            _roll_back(connection, disconnect=self.shared and isinstance(error, Unavailable))
            raise

    def _follow(self, timeline: object) -> None:
        if timeline != self.timeline:
            self.timeline = timeline
            # The readers may still be connected to the former primary.
            self._reader.dispose()

    @contextmanager
    def _outages(self) -> Iterator[None]:
        """Raise `Unavailable` for an error that time or an operator can cure, and `Contended` for a lock conflict.

        Any other error would only happen again if the statement were repeated, so it is passed on as it is.
        """
        try:
            yield
        except DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) in postgresql.CONTENTION:
                raise Contended from None
            if error.connection_invalidated or (postgresql if self.shared else sqlite).is_outage(error):
                raise Unavailable(f"the server's database is unavailable: {reason(error)}") from None
            raise


def _roll_back(connection: sa.Connection, *, disconnect: bool) -> None:
    """Roll back and release a connection, and discard it if it is broken.

    The driver is asked directly, because most statements bypass SQLAlchemy, which therefore may not know that a
    transaction is open or that the connection has failed.
    """
    driver: Any = None if connection.invalidated else connection.connection.driver_connection
    if driver is not None:
        try:
            driver.rollback()
        except driver.Error:
            disconnect = True
    if disconnect:
        connection.invalidate()
    with suppress(DBAPIError):
        connection.close()
