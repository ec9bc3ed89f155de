"""Binds the services to a gRPC server.

Every method is bound as one that takes a stream of requests, which is the same on the wire. gRPC then reads
no message by itself, so a caller is refused before the server has spent anything on what it sent.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from perdure._shared import limits, validation
from perdure._shared.errors import PerdureError, Unauthorized, Unavailable
from perdure._shared.grpc_options import BATCH_SERVICE, SERVICES
from perdure._shared.status_codes import details_of, status_of
from perdure_server.rpc import caller_version, own_process, parsing, reflection
from perdure_server.rpc.access import Caller, credential
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.batch_stream import Exchange
from perdure_server.rpc.budget import Budget, Claim
from perdure_server.rpc.calls import GRPC_CALL_BYTES, Calls, Origin
from perdure_server.rpc.health import Health
from perdure_server.rpc.uploads import Uploads

Serve = Callable[[Origin, Any], Awaitable[bytes | None]]

_HEALTH_SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"]
# The limit on a request for health or reflection, which need no key.
_PUBLIC_REQUEST_BYTES = 4 * limits.KIB


class Router:
    def __init__(self, backend: Backend, secret: str | None) -> None:
        """With a `secret`, the server serves only the process that knows it."""
        self._backend = backend
        self._secret = secret
        self._calls = Calls(backend)
        self._uploads = Uploads(most_large=3)
        # Leases must be renewed even while a worker's large results are arriving.
        self._heartbeat_uploads = Uploads(most_large=3)
        self._exchanges: set[Exchange] = set()

        services = [*SERVICES, BATCH_SERVICE]
        self._health = Health(backend, [service.full_name for service in services])
        self._reflection = reflection.servicer([*services, _HEALTH_SERVICE])
        # What needs no key has budgets of its own, so that it takes nothing from callers that have one.
        self._public_uploads = Uploads(most_large=1)
        self._watches = Budget("health watches", share=100, total=1_000, floor=1)
        self._keyless_reflections = Budget("reflection streams with no key", share=2, total=2)
        self._reflections = Budget("reflection streams from this caller", share=2)

    def register(self, server: grpc.aio.Server) -> None:
        """Add the services, with health and reflection."""
        handlers = {
            service.full_name: {
                method.name: self._with_one_reply(partial(self._serve_unary, method.name))
                for method in service.methods
            }
            for service in SERVICES
        }
        handlers[BATCH_SERVICE.full_name] = {"Exchange": self._with_replies(self._serve_exchange)}
        handlers[reflection.SERVICE.full_name] = {"ServerReflectionInfo": self._with_replies(self._reflect)}
        handlers[_HEALTH_SERVICE.full_name] = {
            "Check": self._with_one_reply(self._check_health),
            "Watch": self._with_replies(self._watch_health),
        }
        for name, methods in handlers.items():
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])

    def close(self) -> None:
        self._backend.is_closing = True
        for exchange in self._exchanges:
            exchange.finish()

    def _with_one_reply(self, serve: Serve) -> Any:
        return grpc.stream_unary_rpc_method_handler(partial(self._handle, serve))

    def _with_replies(self, serve: Serve) -> Any:
        return grpc.stream_stream_rpc_method_handler(partial(self._handle, serve))

    async def _handle(self, serve: Serve, _requests: object, context: Any) -> Any:
        metadata = dict(context.invocation_metadata() or ())
        try:
            if self._secret is not None:
                own_process.require(self._secret, metadata)
            digest, version = (
                credential(metadata.get("authorization")),
                caller_version.from_metadata(metadata),
            )
            return await serve(Origin(digest, context.peer(), version), context)
        except PerdureError as error:
            status, details = status_of(error), details_of(error)
        except grpc.aio.InternalError:
            # A write has failed because the caller has gone, which gRPC would log as a crash.
            raise asyncio.CancelledError from None
        # Out here, gRPC's exception does not keep the refused request alive through a traceback.
        return await context.abort(status, details)

    async def _identify(self, origin: Origin) -> Caller:
        return await self._backend.keyring.identify(origin.digest, origin.peer)

    async def _serve_unary(self, method: str, origin: Origin, context: Any) -> bytes:
        caller = await self._identify(origin)
        self._calls.request_type(caller, method)
        uploads = self._heartbeat_uploads if method == "Heartbeat" else self._uploads
        with self._calls.arrivals.unary_request(origin.peer):
            async with uploads.receiving(caller.flow, context) as data:
                try:
                    call = await self._calls.admit(caller, origin, method, data)
                finally:
                    self._calls.arrivals.settle(origin.peer, len(data))
                context.add_done_callback(lambda _: call.release())
        del data
        return await self._calls.serve(call)

    async def _serve_exchange(self, origin: Origin, context: Any) -> None:
        caller = await self._identify(origin)
        with self._calls.waits.take_now(caller.flow, GRPC_CALL_BYTES):
            exchange = Exchange(context, self._calls, self._backend.keyring, caller, origin)
            self._exchanges.add(exchange)
            try:
                with self._calls.arrivals.stream(origin.peer, exchange.abort):
                    await exchange.serve()
            finally:
                self._exchanges.remove(exchange)

    async def _check_health(self, origin: Origin, context: Any) -> bytes:
        return self._health.check(await self._health_request(origin, context)).SerializeToString()

    async def _watch_health(self, origin: Origin, context: Any) -> None:
        with self._watches.take_now(origin.peer, 1):
            async for response in self._health.watch(await self._health_request(origin, context)):
                await context.write(response.SerializeToString())

    async def _health_request(self, origin: Origin, context: Any) -> health_pb2.HealthCheckRequest:
        async with self._public_uploads.receiving(origin.peer, context) as data:
            return _parse_public(health_pb2.HealthCheckRequest, data)

    async def _reflect(self, origin: Origin, context: Any) -> None:
        async def requests() -> AsyncIterator[ServerReflectionRequest]:
            while (data := await context.read()) is not grpc.aio.EOF:
                yield _parse_public(ServerReflectionRequest, data)

        with await self._claim_reflection(origin):
            async for response in self._reflection.ServerReflectionInfo(requests(), context):
                await context.write(response.SerializeToString())

    async def _claim_reflection(self, origin: Origin) -> Claim:
        """Any open stream can be sent a message of the largest size, so a caller gets few."""
        try:
            caller = await self._identify(origin)
        except (Unauthorized, Unavailable):
            return self._keyless_reflections.take_now(origin.peer, 1)
        return self._reflections.take_now(caller.flow, 1)


def _parse_public(kind: type[parsing.Parsed], data: bytes) -> parsing.Parsed:
    validation.check_size(len(data), _PUBLIC_REQUEST_BYTES, "the request")
    return parsing.parse(kind, data)
