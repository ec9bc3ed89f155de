"""The servers' addresses, API key and TLS settings, from arguments or from environment variables."""

import ipaddress
import os
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import grpc

from perdure._shared import private_servers
from perdure._shared.errors import InvalidRequest

DEFAULT_ADDRESS = "127.0.0.1:7420"

Addresses = str | Sequence[str]
Tls = bool | str | os.PathLike[str]

_WORDS = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


class Endpoints:
    def __init__(self, addresses: Addresses | None, api_key: str | None, tls: Tls | None) -> None:
        given = addresses or os.environ.get("PERDURE_ADDRESS") or DEFAULT_ADDRESS
        self.addresses = [each.strip() for each in (given.split(",") if isinstance(given, str) else given)]
        hosts = [split_address(address)[0] for address in self.addresses]

        key = (os.environ.get("PERDURE_API_KEY", "") if api_key is None else api_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise InvalidRequest("the API key has a character that no key has")
        authorization = (("authorization", f"Bearer {key}"),) if key else ()
        self.metadata = {each: authorization + private_servers.metadata_for(each) for each in self.addresses}

        if tls is None:
            # An API key is sent to another machine without TLS only if the user asks for that.
            tls = os.environ.get("PERDURE_TLS") or (bool(key) and not all(map(is_loopback, hosts)))
        tls = _WORDS.get(tls.strip().lower(), tls) if isinstance(tls, str) else tls
        self.uses_tls = tls is not False
        self._authority = None if isinstance(tls, bool) else _read_authority(Path(tls))

    def open(self, address: str, options: Sequence[tuple[str, int | str]]) -> grpc.Channel:
        if self.uses_tls:
            return grpc.secure_channel(address, grpc.ssl_channel_credentials(self._authority), options)
        return grpc.insecure_channel(address, options)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdigit() and int(port) < 65536):
        raise InvalidRequest(f"the address must be HOST:PORT, such as {DEFAULT_ADDRESS}, not {address!r}")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_name(host: str) -> bool:
    """Return whether the host is a DNS name, which may stand for several servers."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host != "localhost"
    return False


def count_servers(host: str) -> int:
    """Return how many servers a DNS name stands for. This blocks. An IPv4 and an IPv6 address count as one server."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return 0
    families = Counter(family for family, _ in {(family, address) for family, *_, address in found})
    return max(families.values(), default=0)


def _read_authority(path: Path) -> bytes:
    try:
        pem = path.read_bytes()
    except OSError as error:
        raise InvalidRequest(
            f"tls must be true, false or a PEM file, and {path} can't be read: {error.strerror}"
        ) from None

    if b"BEGIN CERTIFICATE" not in pem:
        raise InvalidRequest(f"tls: {path} holds no PEM certificate")
    return pem
