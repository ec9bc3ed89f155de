"""Registers the services with a gRPC server, and routes each incoming call to the code that serves it.

Every method is registered as if it took a stream of requests, which looks the same on the wire. gRPC then reads no
request by itself, so the server can refuse a caller before spending memory on what the caller sent.
"""

import asyncio
import logging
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
from perdure_server.rpc import parsing, reflection
from perdure_server.rpc.auth import own_process
from perdure_server.rpc.auth.access import Caller, credential
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.batch_stream import BatchStream
from perdure_server.rpc.calls import GRPC_CALL_BYTES, Calls, CallSource
from perdure_server.rpc.health import Health
from perdure_server.rpc.overload.budget import Budget, Reservation
from perdure_server.rpc.overload.uploads import Uploads
from perdure_server.rpc.versioning import caller_version

Serve = Callable[[CallSource, Any], Awaitable[bytes | None]]

_HEALTH_SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"]
# The size limit of a health or reflection request. It is small because these requests need no API key.
_PUBLIC_REQUEST_BYTES = 4 * limits.KIB


class Router:
    def __init__(self, backend: Backend, calls: Calls, secret: str | None) -> None:
        """With a `secret`, only calls that carry it are served. See `own_process.py`."""
        self._backend = backend
        self._secret = secret
        self._calls = calls
        self._uploads = Uploads(most_large=3)
        # Heartbeats have limits of their own, so that leases are renewed even while a worker's large results
        # arrive.
        self._heartbeat_uploads = Uploads(most_large=3)
        self._streams: set[BatchStream] = set()

        services = [*SERVICES, BATCH_SERVICE]
        self._health = Health(backend, [service.full_name for service in services])
        self._reflection = reflection.servicer([*services, _HEALTH_SERVICE])
        # Calls that need no key have budgets of their own, so that they cannot starve authenticated callers.
        self._public_uploads = Uploads(most_large=1)
        self._watches = Budget("health watches", share=100, total=1_000, floor=1)
        self._keyless_reflections = Budget("reflection streams with no key", share=2, total=2)
        self._reflections = Budget("reflection streams from this caller", share=2)

    def register(self, server: grpc.aio.Server) -> None:
        """Add the services, with health and reflection."""
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        handlers = {
            service.full_name: {
                method.name: self._with_one_reply(partial(self._serve_unary, method.name))
                for method in service.methods
            }
            for service in SERVICES
        }
        handlers[BATCH_SERVICE.full_name] = {"Exchange": self._with_replies(self._serve_batch_stream)}
        handlers[reflection.SERVICE.full_name] = {"ServerReflectionInfo": self._with_replies(self._reflect)}
        handlers[_HEALTH_SERVICE.full_name] = {
            "Check": self._with_one_reply(self._check_health),
            "Watch": self._with_replies(self._watch_health),
        }
        for name, methods in handlers.items():
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])

    def close(self) -> None:
        self._backend.is_closing = True
        for stream in self._streams:
            stream.finish()

    def _with_one_reply(self, serve: Serve) -> Any:
        return grpc.stream_unary_rpc_method_handler(partial(self._handle, serve))

    def _with_replies(self, serve: Serve) -> Any:
        return grpc.stream_stream_rpc_method_handler(partial(self._handle, serve))

    async def _handle(self, serve: Serve, _requests: object, context: Any) -> Any:
        metadata = dict(context.invocation_metadata() or ())
        try:
            if self._secret is not None:
                own_process.require(self._secret, metadata)
            digest = credential(metadata.get("authorization"))
            version = caller_version.from_metadata(metadata)
            return await serve(CallSource(digest, context.peer(), version), context)
        except PerdureError as error:
            status, details = status_of(error), details_of(error)
        except grpc.aio.InternalError:
            # A write has failed because the caller has gone, which gRPC would log as a crash.
            raise asyncio.CancelledError from None
        # `abort` raises. Doing that outside the `except` block keeps the refused request out of the new error's
        # traceback, which would keep the request in memory.
        return await context.abort(status, details)

    async def _identify(self, source: CallSource) -> Caller:
        return await self._backend.keyring.identify(source.digest, source.peer)

    async def _serve_unary(self, method: str, source: CallSource, context: Any) -> bytes:
        caller = await self._identify(source)
        self._calls.request_type(caller, method)
        uploads = self._heartbeat_uploads if method == "Heartbeat" else self._uploads
        with self._calls.stream_memory.unary_request(source.peer):
            async with uploads.receiving(caller.fairness_key, context) as data:
                try:
                    call = await self._calls.admit(caller, source, method, data)
                finally:
                    self._calls.stream_memory.settle(source.peer, len(data))
                context.add_done_callback(lambda _: call.release())
        del data
        return await self._calls.serve(call)

    async def _serve_batch_stream(self, source: CallSource, context: Any) -> None:
        caller = await self._identify(source)
        with self._calls.waits.take_now(caller.fairness_key, GRPC_CALL_BYTES):
            stream = BatchStream(context, self._calls, self._backend.keyring, caller, source)
            self._streams.add(stream)
            try:
                with self._calls.stream_memory.stream(source.peer, stream.abort):
                    await stream.serve()
            finally:
                self._streams.remove(stream)

    async def _check_health(self, source: CallSource, context: Any) -> bytes:
        return self._health.check(await self._health_request(source, context)).SerializeToString()

    async def _watch_health(self, source: CallSource, context: Any) -> None:
        with self._watches.take_now(source.peer, 1):
            async for response in self._health.watch(await self._health_request(source, context)):
                await context.write(response.SerializeToString())

    async def _health_request(self, source: CallSource, context: Any) -> health_pb2.HealthCheckRequest:
        async with self._public_uploads.receiving(source.peer, context) as data:
            return _parse_public(health_pb2.HealthCheckRequest, data)

    async def _reflect(self, source: CallSource, context: Any) -> None:
        async def requests() -> AsyncIterator[ServerReflectionRequest]:
            while (data := await context.read()) is not grpc.aio.EOF:
                yield _parse_public(ServerReflectionRequest, data)

        with await self._reserve_for_reflection(source):
            async for response in self._reflection.ServerReflectionInfo(requests(), context):
                await context.write(response.SerializeToString())

    async def _reserve_for_reflection(self, source: CallSource) -> Reservation:
        """Reserve a slot for a reflection stream, or raise `Overloaded` if too many are open.

        Any open stream can be sent a message of the largest size, so callers without a key may open only a few.
        """
        try:
            caller = await self._identify(source)
        except (Unauthorized, Unavailable):
            return self._keyless_reflections.take_now(source.peer, 1)
        return self._reflections.take_now(caller.fairness_key, 1)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the traceback that gRPC logs when a caller disconnects while its reply is being sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _parse_public(kind: type[parsing.Parsed], data: bytes) -> parsing.Parsed:
    validation.check_size(len(data), _PUBLIC_REQUEST_BYTES, "the request")
    return parsing.parse(kind, data)
