"""Finds the socket of a connection that gRPC has accepted, and asks Linux about it.

gRPC itself reveals only the peer's address.
"""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple, Self
from urllib.parse import unquote

Address = tuple[IPv4Address | IPv6Address, int]

# The kernel's `struct tcp_info`, as far as its field `tcpi_bytes_received`.
_TCP_INFO = struct.Struct("128xQ")


class TcpConnection(NamedTuple):
    descriptor: int
    peer: Address

    @classmethod
    def find(cls, peer: str) -> Self | None:
        """Find the connection to `peer`, which is gRPC's name for the other end, such as "ipv4:10.0.0.1:5000".

        Return None if there is no such connection, or on a system other than Linux.
        """
        if sys.platform != "linux":
            return None

        with suppress(OSError, ValueError):
            host, _, port = unquote(peer).partition(":")[2].rpartition(":")
            wanted = _address(host.strip("[]"), int(port))
            for name in os.listdir("/proc/self/fd"):
                if (candidate := cls(int(name), wanted)).received_bytes() is not None:
                    return candidate
        return None

    def received_bytes(self) -> int | None:
        """Return how many bytes the connection has received, or None if gRPC has closed it or reused its descriptor."""
        with suppress(OSError, ValueError, struct.error), _borrowed(self.descriptor) as borrowed:
            peer = borrowed.getpeername()
            if isinstance(peer, tuple) and peer[1] == self.peer[1] and _address(*peer[:2]) == self.peer:
                info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                return int(_TCP_INFO.unpack(info)[0])
        return None

    def shut_down(self) -> None:
        """Shut the socket down. gRPC then finds the connection broken, and closes it."""
        if self.received_bytes() is not None:
            with suppress(OSError), _borrowed(self.descriptor) as borrowed:
                borrowed.shutdown(socket.SHUT_RDWR)


def _address(host: str, port: int) -> Address:
    ip = ip_address(host.partition("%")[0])
    return getattr(ip, "ipv4_mapped", None) or ip, port


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Wrap a descriptor in a socket object without taking ownership of it.

    With SOCK_NONBLOCK, Python leaves the descriptor's blocking mode alone even if there is a default timeout.
    """
    borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()
