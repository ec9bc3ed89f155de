"""A loopback proxy whose connections can be cut, silenced or sent elsewhere, for the tools and the tests."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf
from typing import Self


@dataclass
class BreakRule:
    """Makes the proxy break each connection on which a request contains `marker`.

    With `delivered`, the request reaches the target and only the reply is lost. `matches` counts the requests that
    contained `marker`.
    """

    marker: bytes
    delivered: bool
    matches: int = 0


@dataclass(eq=False)
class _Connection:
    # `near` is the socket to the caller, and `far` the socket to the target.
    near: socket.socket
    far: socket.socket
    breaks_at_reply: bool = False

    def cut(self) -> None:
        for end in (self.near, self.far):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    def __init__(self, target: str, listen: tuple[str, int] = ("127.0.0.1", 0)) -> None:
        self.switch_to(target)
        self._listener = socket.create_server(listen)
        self._connections: set[_Connection] = set()
        self._silences = 0
        self._silence_ended = threading.Condition()

        self.address = f"{listen[0]}:{self._listener.getsockname()[1]}"
        self.refusing = False
        self.dropping_replies = False
        # This delay is added to each round trip.
        self.latency_seconds = 0.0
        self.break_rule: BreakRule | None = None
        # In replies, the first of these byte strings is replaced by the second, unless it spans two reads.
        self.reply_edit: tuple[bytes, bytes] | None = None
        self.last_request_at = -inf
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def is_silent(self) -> bool:
        return self._silences > 0

    def switch_to(self, target: str) -> None:
        """Send new connections to another address, as a changed DNS record does. Open connections stay."""
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))

    def cut(self) -> int:
        """Break every connection that is open, and return how many there were."""
        connections = self._connections.copy()
        for connection in connections:
            connection.cut()
        return len(connections)

    @contextmanager
    def silence(self) -> Iterator[None]:
        """Delay all traffic, even the closing of a connection, for the length of the block.

        What was sent arrives afterwards, unless `cut` is called first.
        """
        with self._silence_ended:
            self._silences += 1
        try:
            yield
        finally:
            with self._silence_ended:
                self._silences -= 1
                self._silence_ended.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.refusing = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with near, suppress(OSError):
            if not self.refusing:
                with socket.create_connection(self._target) as far:
                    self._carry(_Connection(near, far))

    def _carry(self, connection: _Connection) -> None:
        for end in (connection.near, connection.far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        self._connections.add(connection)
        replies = threading.Thread(target=self._carry_replies, args=[connection], daemon=True)
        replies.start()
        self._carry_requests(connection)
        replies.join()
        self._connections.remove(connection)

    def _carry_requests(self, connection: _Connection) -> None:
        with suppress(OSError):
            while data := self._receive(connection.near):
                if (break_rule := self.break_rule) and break_rule.marker in data:
                    break_rule.matches += 1
                    if not break_rule.delivered:
                        break
                    connection.breaks_at_reply = True

                time.sleep(self.latency_seconds)
                connection.far.sendall(data)
                self.last_request_at = time.monotonic()
        connection.cut()

    def _carry_replies(self, connection: _Connection) -> None:
        with suppress(OSError):
            while (data := self._receive(connection.far)) and not connection.breaks_at_reply:
                if edit := self.reply_edit:
                    data = data.replace(*edit)
                if not self.dropping_replies:
                    connection.near.sendall(data)
        connection.cut()

    def _receive(self, source: socket.socket) -> bytes:
        try:
            return source.recv(65536)
        finally:
            with self._silence_ended:
                self._silence_ended.wait_for(lambda: not self.is_silent)
