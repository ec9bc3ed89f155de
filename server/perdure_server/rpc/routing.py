"""Binds the services to a gRPC server. Every call, by itself or on a stream, passes through `Router.handle`."""

import logging
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from perdure._errors import InvalidRequest, PerdureError
from perdure._statuses import details_of, status_of
from perdure._wiring import BATCH_SERVICE, SERVICES
from perdure.v1.batch_service_pb2 import ExchangeRequest, ExchangeResponse
from perdure.v1.worker_service_pb2 import LeaseResponse
from perdure_server.engine.worker_commands import hand_back
from perdure_server.rpc import reflection, services
from perdure_server.rpc.access import Caller, credential
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.exchange import Exchange

log = logging.getLogger("perdure.server")


class Router:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._health = health.aio.HealthServicer()
        self._exchanges: set[Exchange] = set()
        self._routes = {
            method.name: (GetMessageClass(method.input_type), services.METHODS[method.name])
            for service in SERVICES
            for method in service.methods
        }

    async def register(self, server: grpc.aio.Server) -> None:
        """Add the services, with health and reflection."""
        handlers: dict[str, dict[str, Any]] = {
            service.full_name: {
                method.name: grpc.unary_unary_rpc_method_handler(partial(self._serve_unary, method.name))
                for method in service.methods
            }
            for service in SERVICES
        }
        exchange: Any = grpc.stream_stream_rpc_method_handler(
            self._serve_exchange, ExchangeRequest.FromString, ExchangeResponse.SerializeToString
        )
        handlers[BATCH_SERVICE.full_name] = {"Exchange": exchange}

        for name, methods in handlers.items():
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
        for name in ("", *handlers):
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable(
            server, [*SERVICES, BATCH_SERVICE, health_pb2.DESCRIPTOR.services_by_name["Health"]]
        )

    async def close(self) -> None:
        self._backend.is_closing = True
        await self._health.enter_graceful_shutdown()
        for exchange in self._exchanges:
            exchange.finish()

    async def handle(self, method: str, data: bytes, digest: str | None, peer: str) -> bytes:
        """`digest` is that of the caller's key."""
        caller = await self._backend.keyring.identify(digest, peer)
        if method not in self._routes:
            raise InvalidRequest(f"there is no method {method[:100]!r}")

        request_type, route = self._routes[method]
        caller.require(route.roles, method)
        try:
            request = request_type.FromString(data)
        except DecodeError:
            raise InvalidRequest(f"the request is not a valid {request_type.DESCRIPTOR.full_name}") from None

        try:
            response = await route.serve(self._backend, caller, request)
        except PerdureError:
            raise
        except Exception:
            log.exception("%s failed", method)
            raise PerdureError("the server failed at this request; its log says why") from None

        if route.waits:
            await self._check_again(digest, caller, response)
        return response.SerializeToString()

    async def _check_again(self, digest: str | None, caller: Caller, response: Message) -> None:
        try:
            await self._backend.keyring.identify(digest, "")
        except BaseException:
            if isinstance(response, LeaseResponse) and (
                handing_back := hand_back(caller.app, response.tasks)
            ):
                self._backend.writer.tell(handing_back)
            raise

    async def _serve_unary(self, method: str, data: bytes, context: Any) -> Any:
        try:
            return await self.handle(method, data, _digest(context), context.peer())
        except PerdureError as error:
            return await context.abort(status_of(error), details_of(error))

    async def _serve_exchange(self, _requests: object, context: Any) -> None:
        exchange = Exchange(context, partial(self.handle, digest=_digest(context), peer=context.peer()))
        self._exchanges.add(exchange)
        try:
            await exchange.serve()
        except PerdureError as error:
            await context.abort(status_of(error), details_of(error))
        finally:
            self._exchanges.remove(exchange)


def _digest(context: Any) -> str | None:
    return credential(dict(context.invocation_metadata() or ()).get("authorization"))
