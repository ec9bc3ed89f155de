"""Puts a server together, and takes it apart in the right order."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random

import grpc

from perdure._errors import InvalidRequest
from perdure._transport import SERVER_OPTIONS
from perdure_server.engine.engine import Engine
from perdure_server.engine.writer import Writer
from perdure_server.rpc import listening
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.roster import Roster
from perdure_server.rpc.routing import Router
from perdure_server.store.database import Database

log = logging.getLogger("perdure.server")

_SHORTEST_LEASE, _LONGEST_LEASE = 0.1, 86400
_CALLS_GRACE_SECONDS = 2
_WRITER_GRACE_SECONDS = 2


@asynccontextmanager
async def serving(
    db: str,
    listen: str,
    lease_seconds: float,
    *,
    scratch: bool = False,
    make_writer: Callable[[Engine, Database], Writer] = lambda engine, _: Writer(engine),
) -> AsyncIterator[str]:
    """Serve for the length of the block, which is given the address. See `Database` for `scratch`."""
    if not _SHORTEST_LEASE <= lease_seconds <= _LONGEST_LEASE:
        raise InvalidRequest(
            f"the lease must be from {_SHORTEST_LEASE} to {_LONGEST_LEASE} seconds, not {lease_seconds:g}"
        )

    async with AsyncExitStack() as stack:
        server = grpc.aio.server(options=SERVER_OPTIONS)
        database = Database(db, scratch=scratch)
        stack.callback(database.close)
        address = listening.bind(server, listen)

        writer = make_writer(Engine(database, lease_seconds, Random()), database)
        stack.push_async_callback(writer.stop, _WRITER_GRACE_SECONDS)
        backend = Backend(database, writer, Roster(lease_seconds))
        stack.callback(backend.close)
        router = Router(backend)
        await router.register(server)

        await server.start()
        stack.push_async_callback(server.stop, _CALLS_GRACE_SECONDS)
        stack.callback(writer.close)
        stack.push_async_callback(router.close)

        log.info("listening on %s, with the database %s", address, database.name)
        yield address
