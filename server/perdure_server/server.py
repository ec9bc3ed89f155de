"""Builds a server from its parts, and shuts them down in the reverse order."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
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
from perdure_server.rpc import listening
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.listening import Protection
from perdure_server.rpc.routing import Router
from perdure_server.rpc.worker_registry import WorkerRegistry
from perdure_server.store.database import Database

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
    retention: float | None = None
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
        database = Database(settings.db, scratch=scratch)
        stack.callback(database.close)

        engine = Engine(database, settings.lease_seconds, Random())
        writer = make_writer(engine, database)
        stack.push_async_callback(writer.stop, _WRITER_GRACE_SECONDS)
        backend = Backend(database, writer, WorkerRegistry(secrets.token_hex(8), settings.lease_seconds))
        stack.callback(backend.close)

        has_keys = await backend.keyring.needs_key()
        secret = secrets.token_hex(32) if settings.private else None
        server, router = grpc.aio.server(options=SERVER_OPTIONS), Router(backend, secret)
        address = listening.bind(server, settings.listen, settings.protection, has_keys=has_keys)
        router.register(server)
        if secret is not None:
            stack.enter_context(private_servers.known(address, secret))

        http_address = None
        if settings.http:
            http_address = await _serve_http(stack, settings, engine, backend, has_keys=has_keys)
        _start_maintenance(stack, settings, engine, backend)

        await server.start()
        stack.push_async_callback(server.stop, _CALLS_GRACE_SECONDS)
        stack.callback(writer.close)
        stack.callback(router.close)

        log.info("listening on %s, with the database %s", address, database.name)
        yield Addresses(address, http_address)


async def _serve_http(
    stack: AsyncExitStack, settings: Settings, engine: Engine, backend: Backend, *, has_keys: bool
) -> str | None:
    """Start the dashboard, health and metrics. Return their address, or None if the server runs without them."""
    # Imported here, so that an embedded server starts without the web libraries.
    from perdure_server.web import metrics, site

    try:
        listener = stack.enter_context(
            listening.listen(settings.http or "", settings.protection, has_keys=has_keys)
        )
    except Unavailable as error:
        if settings.needs_http:
            raise
        log.warning(
            "%s; going on without the dashboard, health and metrics (choose a port with --http)", error
        )
        return None

    server_metrics = metrics.Metrics()
    engine.observers.append(server_metrics.observe)
    await stack.enter_async_context(
        site.serving(site.Site(backend, server_metrics, settings.protection), listener, settings.protection)
    )

    address = listening.address_of(listener)
    scheme = "http" if settings.protection.certificate is None else "https"
    log.info("the dashboard, health and metrics are at %s://%s", scheme, address)
    return address


def _start_maintenance(stack: AsyncExitStack, settings: Settings, engine: Engine, backend: Backend) -> None:
    jobs = [maintenance.purge(backend, settings.retention), maintenance.finish_policy_changes(backend)]
    if backend.database.shared:
        notifier = Notifier(backend.database, backend.writer, backend.workers.server)
        engine.observers.append(notifier.observe)
        stack.callback(notifier.stop)
        jobs += [maintenance.publish_workers(backend), maintenance.keep_keys_revoked(backend)]

    for job in jobs:
        stack.callback(asyncio.create_task(job).cancel)
