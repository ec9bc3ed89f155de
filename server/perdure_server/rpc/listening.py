"""Opens the server's listening sockets, and refuses to expose a server that lacks API keys or TLS."""

import re
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from perdure._shared.endpoints import is_loopback, split_address
from perdure._shared.errors import InvalidRequest, Unavailable

_KEYS = "keys (make one with `perdure key create --db URL`)"
_PUBLIC_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", re.ASCII)


@dataclass(frozen=True)
class Protection:
    certificate: Path | None = None
    private_key: Path | None = None
    behind_tls_proxy: bool = False
    # The address at which others reach the HTTP port, if it is not the one that the server listens on.
    public_url: str | None = None

    @property
    def has_tls(self) -> bool:
        """Whether connections are encrypted, either by this server or by a proxy in front of it."""
        return self.certificate is not None or self.behind_tls_proxy

    def __post_init__(self) -> None:
        if self.public_url is not None and not _PUBLIC_URL.fullmatch(self.public_url):
            raise InvalidRequest(
                "--public-url must be an address such as https://perdure.example.com, with no password, query or space"
            )
        if (self.certificate is None) != (self.private_key is None):
            raise InvalidRequest("give both --tls-cert and --tls-key, or neither")

        if self.certificate is not None:
            # Load the files here first, because gRPC gives no reason when it cannot use them.
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                    self.certificate, self.private_key, password=""
                )
            except OSError as error:
                why = (
                    "they are not a PEM certificate and its unencrypted key"
                    if isinstance(error, ssl.SSLError)
                    else error.strerror
                )
                raise InvalidRequest(
                    f"cannot use {self.certificate} and {self.private_key} for TLS: {why}"
                ) from None


def listen(address: str, protection: Protection, *, has_keys: bool) -> socket.socket:
    """Open a listening socket. An address other than loopback is refused unless the server has API keys and TLS."""
    if protection.behind_tls_proxy and not has_keys:
        raise InvalidRequest(
            f"refusing to listen on {address}: a proxy lets others in, even to loopback, "
            f"so --behind-tls-proxy needs {_KEYS}"
        )

    host, port = split_address(address)
    try:
        family, _, _, _, (ip, *_) = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"cannot listen on {address}: {error}") from None

    lacking = [] if has_keys else [_KEYS]
    if not protection.has_tls:
        lacking.append("TLS (give --tls-cert and --tls-key, or --behind-tls-proxy)")
    if lacking and not is_loopback(str(ip)):
        raise InvalidRequest(
            f"refusing to listen on {address}: "
            f"the server listens on loopback only, unless it has {' and '.join(lacking)}"
        )

    try:
        return socket.create_server((str(ip), port), family=family)
    except OSError as error:
        raise Unavailable(
            f"cannot listen on {address}: {(error.strerror or '').partition(' (')[0]}"
        ) from None


def address_of(listener: socket.socket) -> str:
    ip, port, *_ = listener.getsockname()
    return f"[{ip}]:{port}" if listener.family == socket.AF_INET6 else f"{ip}:{port}"


def bind(server: grpc.aio.Server, address: str, protection: Protection, *, has_keys: bool) -> str:
    """Make the gRPC server listen on the address. Return the address, with the real port in place of a 0."""
    # Try the address with a plain socket first, because gRPC's failure gives no reason and prints a long log line.
    with listen(address, protection, has_keys=has_keys) as trial:
        host = address_of(trial).rpartition(":")[0]
    wanted = f"{host}:{split_address(address)[1]}"

    try:
        if protection.certificate is None or protection.private_key is None:
            return f"{host}:{server.add_insecure_port(wanted)}"
        pair = (protection.private_key.read_bytes(), protection.certificate.read_bytes())
        return f"{host}:{server.add_secure_port(wanted, grpc.ssl_server_credentials([pair]))}"
    except RuntimeError:
        raise Unavailable(f"cannot listen on {address}: Address already in use") from None
