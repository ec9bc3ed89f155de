"""Builds a server from its parts, and shuts them down in the reverse order."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import NamedTuple

import grpc

from perdure._shared import private_servers, validation
from perdure._shared.errors import InvalidRequest, Unavailable
from perdure._shared.grpc_options import SERVER_OPTIONS
from perdure_server import maintenance
from perdure_server.engine.cluster.notifier import Notifier
from perdure_server.engine.engine import Engine
from perdure_server.engine.writer import Writer
from perdure_server.rerouting import Rerouter
from perdure_server.rpc import listening
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.calls import Calls
from perdure_server.rpc.listening import Protection as Protection
from perdure_server.rpc.routing import Router
from perdure_server.rpc.worker_registry import WorkerRegistry
from perdure_server.store import tables
from perdure_server.store.blobs.blob_store import BlobStore, open_store
from perdure_server.store.database import Database
from perdure_server.store.encryption.key_file import KeyFile

log = logging.getLogger("perdure.server")

_SHORTEST_LEASE, _LONGEST_LEASE = 0.1, 86400
_CALLS_GRACE_SECONDS = 2
_WRITER_GRACE_SECONDS = 2


@dataclass(frozen=True)
class Settings:
    # The database's URL. It is left out of the repr, since it may contain a password.
    db: str = field(repr=False)
    listen: str
    lease_seconds: float
    http: str | None = None
    # Whether to fail if the `http` port is taken. If False, the server runs without HTTP instead.
    needs_http: bool = False
    # If True, the `http` port is opened only once an address on it is asked for, which keeps tests quick.
    is_http_lazy: bool = False
    retention: float | None = None
    # A folder or an S3 URL. The default is a folder beside a SQLite database, and no store on PostgreSQL.
    blobs: str | None = None
    encryption_key_file: Path | None = None
    protection: Protection = field(default_factory=Protection)
    # If True, only the process that the server is embedded in may call the server.
    private: bool = False

    def __post_init__(self) -> None:
        if not _SHORTEST_LEASE <= self.lease_seconds <= _LONGEST_LEASE:
            raise InvalidRequest(
                f"the lease must be from {_SHORTEST_LEASE} to {_LONGEST_LEASE} seconds, not {self.lease_seconds:g}"
            )
        if self.retention is not None:
            validation.check_seconds(self.retention, "--retention")


class Addresses(NamedTuple):
    """Where a server listens. If a port was given as 0, the address has the port that the system chose."""

    grpc: str
    http: str | None


@asynccontextmanager
async def serving(
    settings: Settings, *, scratch: bool = False, make_writer: Callable[[Engine, Database], Writer] = Writer
) -> AsyncIterator[Addresses]:
    """Run a server for the length of the block, and yield its addresses. `scratch` is passed on to `Database`."""
    async with AsyncExitStack() as stack:
        key_file = KeyFile(settings.encryption_key_file) if settings.encryption_key_file else None
        database = Database(settings.db, scratch=scratch, key_file=key_file)
        stack.callback(database.close)
        _check_encryption(database)
        blob_store = open_store(settings.blobs, database.path)

        engine = Engine(database, settings.lease_seconds, Random())
        writer = make_writer(engine, database)
        stack.push_async_callback(writer.stop, _WRITER_GRACE_SECONDS)
        workers = WorkerRegistry(secrets.token_hex(8), settings.lease_seconds)
        engine.local_workers = workers.local
        backend = Backend(database, writer, workers, blob_store, lambda: http.public_url())
        stack.callback(backend.close)
        calls = Calls(backend)

        has_keys = await backend.keyring.needs_key()
        secret = secrets.token_hex(32) if settings.private else None
        server, router = grpc.aio.server(options=SERVER_OPTIONS), Router(backend, calls, secret)
        address = listening.bind(server, settings.listen, settings.protection, has_keys=has_keys)
        router.register(server)
        if secret is not None:
            stack.enter_context(private_servers.known(address, secret))

        http = await stack.enter_async_context(_HttpPort(settings, engine, backend, calls))
        if settings.http and not settings.is_http_lazy:
            await http.open()
        _start_maintenance(stack, settings, engine, backend, blob_store)

        await server.start()
        stack.push_async_callback(server.stop, _CALLS_GRACE_SECONDS)
        stack.callback(writer.close)
        stack.callback(router.close)
        if database.shared:
            stack.push_async_callback(maintenance.withdraw_workers, backend)

        log.info("listening on %s, with the database %s", address, database.name)
        yield Addresses(address, http.address)


class _HttpPort(AsyncExitStack):
    """Serves the HTTP API, the dashboard, health and metrics."""

    def __init__(self, settings: Settings, engine: Engine, backend: Backend, calls: Calls) -> None:
        super().__init__()
        self._settings, self._engine, self._backend, self._calls = settings, engine, backend, calls
        # None unless the port is open.
        self.address: str | None = None
        self._scheme = "http" if settings.protection.certificate is None else "https"

    async def public_url(self) -> str:
        """Return the address at which others reach the port, or "" if that is not known."""
        if self._settings.is_http_lazy and self.address is None:
            await self.open()
        if given := self._settings.protection.public_url:
            return given.rstrip("/")
        if self.address is None or self._settings.protection.behind_tls_proxy:
            return ""
        return "" if self.address.startswith(("0.0.0.0:", "[::]:")) else f"{self._scheme}://{self.address}"

    async def open(self) -> None:
        # Imported here, so that an embedded server starts without the web libraries.
        from perdure_server.web import metrics, site

        settings, protection = self._settings, self._settings.protection
        try:
            listener = listening.listen(
                settings.http or "", protection, has_keys=self._backend.keyring.has_had_keys
            )
        except Unavailable as error:
            if settings.needs_http:
                raise
            log.warning(
                "%s; going on without the dashboard, health and metrics (choose a port with --http)", error
            )
            return

        self.address = listening.address_of(self.enter_context(listener))
        server_metrics = metrics.Metrics()
        self._engine.observers.append(server_metrics.observe)
        served = site.Site(
            self._backend, self._calls, server_metrics, protection, is_private=settings.private
        )
        await self.enter_async_context(site.serving(served, listener, protection))
        log.info("the dashboard, health and metrics are at %s://%s", self._scheme, self.address)


def _check_encryption(database: Database) -> None:
    key_ids = database.require_keys().key_ids
    if len(key_ids) > 1:
        what = "is not encrypted yet" if tables.UNENCRYPTED in key_ids else "still has an earlier key"
        log.warning("some of the data that was stored earlier %s; run `perdure db rekey`", what)


def _start_maintenance(
    stack: AsyncExitStack, settings: Settings, engine: Engine, backend: Backend, blob_store: BlobStore | None
) -> None:
    jobs = [maintenance.purge(backend, settings.retention), maintenance.finish_policy_changes(backend)]
    jobs += [
        Rerouter(backend, engine).run(),
        maintenance.answer_rekeys(backend),
        maintenance.record_offers(backend),
    ]
    if blob_store is not None:
        jobs.append(maintenance.delete_blobs(backend, blob_store))
    if backend.database.shared:
        notifier = Notifier(backend.database, backend.writer, backend.workers.server)
        engine.observers.append(notifier.observe)
        stack.callback(notifier.stop)
        jobs += [maintenance.publish_workers(backend), maintenance.keep_keys_revoked(backend)]

    for job in jobs:
        stack.callback(asyncio.create_task(job).cancel)
