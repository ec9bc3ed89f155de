"""Bounds the memory that messages take while they arrive on the streams of one connection.

An open stream is always being read, and gRPC takes in a whole message before it tells the server anything. So
each stream can hold a message of the largest size. A limit on the number of streams would shut out a proxy that
puts the streams of many workers on one connection. Instead, the server asks the kernel how many bytes a connection
with several streams has received, and subtracts the bytes of the requests that it has admitted.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

from perdure._shared.errors import Overloaded
from perdure._shared.limits import KIB, MIB, REQUEST_BYTES
from perdure_server.rpc.tcp import TcpConnection
from perdure_server.rpc.uploads import PER_CONNECTION

Refuse = Callable[[Overloaded], None]

# A client or a worker seldom has more streams than this, and so few can't hold much.
_UNMEASURED_STREAMS = 2
_MOST_BYTES = 40 * MIB
# A refusal takes a few turns of the event loop, and each large message that arrives meanwhile makes a turn longer.
# If the caller gets this much further in that time, its connection is closed, which takes effect at once.
_MOST_EXCESS_BYTES = 64 * MIB
_LOOK_SECONDS = 0.02
# The kernel also counts headers and the framing of HTTP/2 and TLS. These allowances are well above what they take.
_FRAMING_FACTOR, _FRAMING_BYTES = 1.02, KIB


class Arrivals:
    def __init__(self) -> None:
        self._meters: dict[str, _Meter] = {}

    @contextmanager
    def stream(self, peer: str, refuse: Refuse) -> Iterator[None]:
        """Count an open stream. `refuse` must end it, and is called if its connection holds too much."""
        meter = self._meters.setdefault(peer, _Meter(peer))
        meter.add(refuse)
        try:
            yield
        finally:
            meter.remove(refuse)
            if not meter.streams:
                del self._meters[peer]

    @contextmanager
    def unary_request(self, peer: str) -> Iterator[None]:
        """Allow for a unary request while it arrives, since `Uploads` bounds those."""
        meter = self._meters.get(peer) or _Meter(peer)
        meter.unary_requests += 1
        try:
            yield
        finally:
            meter.unary_requests -= 1

    def look(self, peer: str) -> None:
        """Measure the connection without waiting for the next look."""
        if meter := self._meters.get(peer):
            meter.look()

    def settle(self, peer: str, size: int) -> None:
        """Note that a message of this size has been admitted or refused."""
        if meter := self._meters.get(peer):
            meter.settled_bytes += size * _FRAMING_FACTOR + _FRAMING_BYTES


class _Meter:
    """Measures one connection."""

    def __init__(self, peer: str) -> None:
        self.streams: set[Refuse] = set()
        self.unary_requests = 0
        # How many of the bytes that the kernel has counted are not held. Infinity makes the next look begin anew.
        self.settled_bytes = inf
        self._peer = peer
        self._refused: set[Refuse] = set()
        self._tcp: TcpConnection | None = None
        self._looking: asyncio.Task[None] | None = None

    def add(self, stream: Refuse) -> None:
        self.streams.add(stream)
        if len(self.streams) > _UNMEASURED_STREAMS and self._looking is None:
            self._tcp = self._tcp or TcpConnection.find(self._peer)
            self.look()
            self._looking = asyncio.create_task(self._keep_looking())

    def remove(self, stream: Refuse) -> None:
        self.streams.remove(stream)
        if self._refused == {stream}:
            self.settled_bytes = inf
        self._refused.discard(stream)

    def look(self) -> None:
        if self._tcp is None or (received := self._tcp.received_bytes()) is None:
            return

        # The allowances for framing must not add up to a credit.
        self.settled_bytes = min(self.settled_bytes, received)
        allowed = _MOST_BYTES + REQUEST_BYTES * min(self.unary_requests, PER_CONNECTION)
        excess = received - self.settled_bytes - allowed
        if excess > _MOST_EXCESS_BYTES:
            self._tcp.shut_down()
        if excess > 0 and not self._refused:
            self._refused = self.streams.copy()
            for refuse in self._refused:
                refuse(_refusal())

    async def _keep_looking(self) -> None:
        while self._tcp and len(self.streams) > _UNMEASURED_STREAMS:
            await asyncio.sleep(_LOOK_SECONDS)
            self.look()
        self._looking = None


def _refusal() -> Overloaded:
    return Overloaded(
        f"the server is overloaded: over {_MOST_BYTES // MIB} MiB of messages are arriving at once on this "
        "connection's streams; send large requests as unary calls, or one after another on one stream"
    )
