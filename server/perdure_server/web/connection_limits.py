"""Limits the number of HTTP connections, and the bytes that wait to be sent on them."""

import asyncio
from typing import Any

from starlette.types import Receive, Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from perdure._shared.limits import MIB

_MOST_CONNECTIONS = 256
_MOST_UNSENT_BYTES = 32 * MIB
_EXEMPT = "perdure.exempt"
_TRANSPORT = "perdure.transport"


def exempt(scope: Scope) -> None:
    """Leave a request's connection out of the limit until it is answered. The API has its own limit for those."""
    scope[_EXEMPT] = True


def abort(scope: Scope) -> None:
    """Break a request's connection at once, whatever is still waiting to be sent on it."""
    scope["state"][_TRANSPORT].abort()


async def until_disconnected(receive: Receive) -> None:
    """Wait until the client has gone or the response is complete. Any unread body is discarded."""
    while (await receive())["type"] != "http.disconnect":
        pass


def bounded_protocol() -> type[asyncio.Protocol]:
    """Return a uvicorn protocol that, when a limit is exceeded, closes the connections that have been idle longest.

    uvicorn's own limit refuses the newest connection instead, so idle connections could lock out the health
    checks.
    """
    # The connection whose client sent data most recently is at the end.
    transports: dict[asyncio.Transport, Any] = {}

    def drop(transport: asyncio.Transport) -> None:
        del transports[transport]
        transport.abort()

    class Bounded(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            # uvicorn copies this into the scope of each request on the connection.
            self.app_state = {**self.app_state, _TRANSPORT: transport}
            transports[transport] = self
            if len(transports) > _MOST_CONNECTIONS:
                counted = [each for each, protocol in transports.items() if not protocol.is_exempt]
                for each in counted[:-_MOST_CONNECTIONS]:
                    drop(each)

        @property
        def is_exempt(self) -> bool:
            return self.cycle is not None and _EXEMPT in self.cycle.scope and not self.cycle.response_complete

        def connection_lost(self, exc: Exception | None) -> None:
            transports.pop(self.transport, None)
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            transports[self.transport] = transports.pop(self.transport, self)
            super().data_received(data)

        def pause_writing(self) -> None:
            super().pause_writing()
            unsent = {each: size for each in transports if (size := each.get_write_buffer_size())}
            excess = sum(unsent.values()) - _MOST_UNSENT_BYTES
            for transport, size in unsent.items():
                if excess > 0 and transport is not self.transport:
                    excess -= size
                    drop(transport)

    return Bounded
