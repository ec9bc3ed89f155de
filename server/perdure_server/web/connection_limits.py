"""Limits the number of HTTP connections, and the bytes that wait to be sent on them."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from perdure._shared.limits import MIB

_MOST_CONNECTIONS = 256
_MOST_UNSENT_BYTES = 32 * MIB


def bounded_protocol() -> type[asyncio.Protocol]:
    """Return a uvicorn protocol that, when a limit is exceeded, closes the connections that have been idle longest.

    uvicorn's own limit refuses the newest connection instead, so idle connections could lock out the health
    checks.
    """
    # An ordered set. The connection whose client sent data most recently is at the end.
    transports: dict[asyncio.Transport, None] = {}

    def drop(transport: asyncio.Transport) -> None:
        del transports[transport]
        transport.abort()

    class Bounded(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transports[transport] = None
            if len(transports) > _MOST_CONNECTIONS:
                drop(next(iter(transports)))

        def connection_lost(self, exc: Exception | None) -> None:
            transports.pop(self.transport, None)
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            transports[self.transport] = transports.pop(self.transport, None)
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
