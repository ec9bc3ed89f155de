"""Where the server may listen."""

import ipaddress
import socket

import grpc

from perdure._errors import InvalidRequest, Unavailable
from perdure._transport import split_address


def bind(server: grpc.aio.Server, address: str) -> str:
    """Listen on a loopback address, and return it with the port that was chosen."""
    host, port = split_address(address)
    try:
        family, _, _, _, (ip, *_) = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"cannot listen on {address}: {error}") from None

    if not ipaddress.ip_address(ip).is_loopback:
        raise InvalidRequest(
            f"refusing to listen on {address}: with no keys and no TLS, the server listens on loopback only"
        )

    shown = f"[{ip}]" if family == socket.AF_INET6 else ip
    try:
        # gRPC's own failure gives no reason, and prints a long line of its own.
        socket.create_server((str(ip), port), family=family).close()
        return f"{shown}:{server.add_insecure_port(f'{shown}:{port}')}"
    except OSError as error:
        raise Unavailable(
            f"cannot listen on {address}: {(error.strerror or '').partition(' (')[0]}"
        ) from None
    except RuntimeError:
        raise Unavailable(f"cannot listen on {address}: Address already in use") from None
