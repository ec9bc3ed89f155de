"""Binds the services to a gRPC server. Every call passes through `_route`."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from perdure import _limits as limits
from perdure._errors import InvalidRequest, PerdureError
from perdure._statuses import status_of
from perdure._transport import SERVICES
from perdure_server.rpc import reflection, services
from perdure_server.rpc.backend import Backend

log = logging.getLogger("perdure.server")

# With no keys, every caller is this application.
DEFAULT_APP = "default"

# Details are percent-encoded, and gRPC turns more than 8 KB of them into RESOURCE_EXHAUSTED.
_DETAILS_BYTES = 2 * limits.KIB


async def register(server: grpc.aio.Server, backend: Backend) -> Any:
    """Add the services, with health and reflection, and return the health service."""
    for service in SERVICES:
        servicer = getattr(services, service.name)(backend)
        handlers = {method.name: _route(method, getattr(servicer, method.name)) for method in service.methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])

    health_service = health.aio.HealthServicer()
    for name in ("", *(service.full_name for service in SERVICES)):
        await health_service.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable(server, [*SERVICES, health_pb2.DESCRIPTOR.services_by_name["Health"]])
    return health_service


def _route(
    method: MethodDescriptor, serve: Callable[[str, Any], Awaitable[Message]]
) -> "grpc.RpcMethodHandler[Any, Any]":
    request_type = GetMessageClass(method.input_type)

    def parse(data: bytes) -> Message:
        try:
            return request_type.FromString(data)
        except DecodeError:
            raise InvalidRequest(f"the request is not a valid {method.input_type.full_name}") from None

    async def handle(data: bytes, context: "grpc.aio.ServicerContext[Any, Any]") -> bytes:
        try:
            return (await serve(DEFAULT_APP, parse(data))).SerializeToString()
        except PerdureError as error:
            code, details = status_of(error), limits.cut(str(error), _DETAILS_BYTES)
        except Exception:
            log.exception("%s failed", method.name)
            code, details = grpc.StatusCode.INTERNAL, "the server failed at this request; its log says why"
        return await context.abort(code, details)

    return grpc.unary_unary_rpc_method_handler(handle)
