"""Bounds the memory that messages take while they arrive on the streams of one connection.

An open stream is always being read, and gRPC takes in a whole message before it tells the server anything. So gRPC
may buffer, for each stream, a message of the largest size. A limit on the number of streams would shut out a proxy
that puts the streams of many workers on one connection. Instead, the server asks the kernel how many bytes a
connection with several streams has received, and subtracts the bytes of the requests that it has admitted.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

from perdure._shared.errors import Overloaded
from perdure._shared.limits import KIB, MIB, REQUEST_BYTES
from perdure_server.rpc.overload.tcp import TcpConnection
from perdure_server.rpc.overload.uploads import PER_CONNECTION

Refuse = Callable[[Overloaded], None]

# A connection with this many streams or fewer is not measured. Most connections have so few, and their messages
# cannot take much memory.
_UNMEASURED_STREAMS = 2
# The most bytes that may be arriving on one connection. Beyond this, all its streams are refused.
_MOST_BYTES = 40 * MIB
# A connection that is this far over `_MOST_BYTES` is closed, which takes effect at once. Refusing its streams takes
# a few iterations of the event loop, during which more large messages can arrive.
_MOST_EXCESS_BYTES = 64 * MIB
_CHECK_SECONDS = 0.02
# The kernel also counts headers and the framing of HTTP/2 and TLS. These allowances are well above what they take.
_FRAMING_FACTOR, _FRAMING_BYTES = 1.02, KIB


class StreamMemory:
    def __init__(self) -> None:
        self._meters: dict[str, _Meter] = {}

    @contextmanager
    def stream(self, peer: str, refuse: Refuse) -> Iterator[None]:
        """Track an open stream for the length of the block.

        `refuse` is called to end the stream if too many bytes are arriving on its connection.
        """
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
        """Allow the connection more bytes while a unary request arrives on it. `Uploads` limits unary requests."""
        meter = self._meters.get(peer) or _Meter(peer)
        meter.unary_requests += 1
        try:
            yield
        finally:
            meter.unary_requests -= 1

    def check(self, peer: str) -> None:
        """Check the connection now, without waiting for the next periodic check."""
        if meter := self._meters.get(peer):
            meter.check()

    def settle(self, peer: str, size: int) -> None:
        """Record that a message of this size has been admitted or refused, and so no longer counts as arriving."""
        if meter := self._meters.get(peer):
            meter.settled_bytes += size * _FRAMING_FACTOR + _FRAMING_BYTES


class _Meter:
    """Measures how many received bytes of one connection belong to messages not yet admitted or refused."""

    def __init__(self, peer: str) -> None:
        self.streams: set[Refuse] = set()
        self.unary_requests = 0
        # How many of the connection's received bytes belong to messages that have been admitted or refused.
        # Infinity resets the meter: the next check then counts everything received so far among these bytes.
        self.settled_bytes = inf
        self._peer = peer
        self._refused: set[Refuse] = set()
        self._tcp: TcpConnection | None = None
        self._checking: asyncio.Task[None] | None = None

    def add(self, stream: Refuse) -> None:
        self.streams.add(stream)
        if len(self.streams) > _UNMEASURED_STREAMS and self._checking is None:
            self._tcp = self._tcp or TcpConnection.find(self._peer)
            self.check()
            self._checking = asyncio.create_task(self._keep_checking())

    def remove(self, stream: Refuse) -> None:
        self.streams.remove(stream)
        if self._refused == {stream}:
            self.settled_bytes = inf
        self._refused.discard(stream)

    def check(self) -> None:
        if self._tcp is None or (received := self._tcp.received_bytes()) is None:
            return

        # The allowances for framing are generous, and must not accumulate into more than was received.
        self.settled_bytes = min(self.settled_bytes, received)
        allowed = _MOST_BYTES + REQUEST_BYTES * min(self.unary_requests, PER_CONNECTION)
        excess = received - self.settled_bytes - allowed
        if excess > _MOST_EXCESS_BYTES:
            self._tcp.shut_down()
        if excess > 0 and not self._refused:
            self._refused = self.streams.copy()
            for refuse in self._refused:
                refuse(_refusal())

    async def _keep_checking(self) -> None:
        while self._tcp and len(self.streams) > _UNMEASURED_STREAMS:
            await asyncio.sleep(_CHECK_SECONDS)
            self.check()
        self._checking = None


def _refusal() -> Overloaded:
    return Overloaded(
        f"the server is overloaded: over {_MOST_BYTES // MIB} MiB of messages are arriving at once on this "
        "connection's streams; send large requests as unary calls, or one after another on one stream"
    )
