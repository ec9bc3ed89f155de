"""One process's channel to one server."""

import asyncio
import threading
from functools import partial
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from perdure._endpoints import Endpoints
from perdure._errors import PerdureError, Unavailable
from perdure._exchange import Exchange
from perdure._statuses import error_of
from perdure._wiring import BATCH_SERVICE, CHANNEL_OPTIONS, SERVICES
from perdure.v1.batch_service_pb2 import ExchangeRequest, ExchangeResponse

RESPONSE_TYPES = {
    method.name: GetMessageClass(method.output_type) for service in SERVICES for method in service.methods
}


class Channel:
    def __init__(self, endpoints: Endpoints, address: str) -> None:
        self.address = address
        self._metadata = endpoints.metadata
        self._channel = channel = endpoints.open(address, CHANNEL_OPTIONS)
        self._lock = threading.Lock()
        self._exchanges: dict[asyncio.AbstractEventLoop | None, Exchange] = {}

        self._stubs: dict[str, Any] = {
            method.name: channel.unary_unary(
                f"/{service.full_name}/{method.name}",
                response_deserializer=RESPONSE_TYPES[method.name].FromString,
            )
            for service in SERVICES
            for method in service.methods
        }
        self._exchange_stub: Any = channel.stream_stream(
            f"/{BATCH_SERVICE.full_name}/Exchange",
            ExchangeRequest.SerializeToString,
            ExchangeResponse.FromString,
        )

    def call(self, method: str, request: bytes, seconds: float) -> Any:
        try:
            return self._stubs[method](request, timeout=seconds, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self.translate(error) from None
        except ValueError:
            raise self._closed() from None

    def send(self, method: str, request: bytes, seconds: float) -> "grpc.Future[Any]":
        try:
            future: grpc.Future[Any] = self._stubs[method].future(
                request, timeout=seconds, metadata=self._metadata
            )
        except ValueError:
            raise self._closed() from None
        return future

    def exchange(self, loop: asyncio.AbstractEventLoop | None) -> Exchange:
        """The stream of this event loop or, with none, the one that threads share."""
        exchange = self._exchanges.get(loop)
        if exchange is not None and exchange.is_open:
            return exchange

        with self._lock:
            self._exchanges = {each: other for each, other in self._exchanges.items() if other.is_open}
            if loop not in self._exchanges:
                try:
                    stub = partial(self._exchange_stub, metadata=self._metadata)
                    self._exchanges[loop] = Exchange(stub, self.translate, loop)
                except ValueError:
                    raise self._closed() from None
            return self._exchanges[loop]

    def translate(self, error: grpc.RpcError) -> PerdureError:
        details = error.details() or ""
        translated = error_of(error.code().value[0], details)
        if not isinstance(translated, Unavailable) or details.startswith("the server"):
            return translated
        return Unavailable(f"cannot reach a Perdure server at {self.address} ({details.rpartition(': ')[2]})")

    def close(self) -> None:
        self._channel.close()

    def _closed(self) -> Unavailable:
        return Unavailable(f"the connection to {self.address} was closed")
