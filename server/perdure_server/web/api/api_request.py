"""What a route of the API works with: the HTTP request, its caller, its body, and ways to call RPCs."""

import asyncio
from collections.abc import Awaitable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar
from urllib.parse import parse_qsl

from google.protobuf.message import Message
from starlette.requests import ClientDisconnect, Request

from perdure._shared import truncation, validation
from perdure._shared.enums import Role
from perdure._shared.errors import Forbidden, InvalidRequest
from perdure._shared.limits import KIB, LONGEST_SECONDS, MIB
from perdure_server.rpc import services
from perdure_server.rpc.auth import signed_urls
from perdure_server.rpc.auth.access import Caller, credential
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.calls import Calls
from perdure_server.rpc.overload.budget import Budget
from perdure_server.web import blob_transfers, connection_limits, cross_site

T = TypeVar("T")

BAD_ESCAPES = "the address has percent escapes that are not UTF-8"
COMPRESSED = "the body is compressed; send it without Content-Encoding"
_BODY_SECONDS = 30
_SIGNED_PARAMETERS = frozenset({"signature", "expires", "app"})


def seconds_of(
    options: dict[str, str], name: str, default: float, most: float = LONGEST_SECONDS, *, least: float = 0
) -> float:
    with suppress(ValueError):
        if least <= (seconds := float(options.get(name, default))) <= most:
            return seconds
    raise InvalidRequest(
        f"{name} must be a number of seconds from {least:.0f} to {most:.0f}, "
        f"not {truncation.quoted(options[name])}"
    )


class Shared:
    """What all requests to the API share: the backend, and the limits on what they may take together."""

    def __init__(self, backend: Backend, calls: Calls, *, accepts_keys: bool) -> None:
        """Without `accepts_keys`, only signed addresses and webhooks are served, as for an embedded server."""
        self.backend, self.calls, self.accepts_keys = backend, calls, accepts_keys
        self.open_requests = Budget("open requests", share=1_000, total=2_000)
        self.bodies = Budget("request bodies", share=24 * MIB, total=48 * MIB, floor=256 * KIB)
        # Callers that have yet to be verified have budgets of their own, so that they can't starve the others.
        self.unverified_bodies = Budget("request bodies", share=8 * MIB, total=16 * MIB, floor=256 * KIB)
        self.verifications = Budget("requests to verify", share=2, total=2, backlog=2_000)
        self.refusals = Budget("refusals to list", share=4, total=8)
        # Converting a large JSON text takes many times its size in memory.
        self.conversions = Budget("large requests", share=1, total=1, backlog=100)
        self.transfers = blob_transfers.new_budget()


@dataclass
class ApiRequest:
    http: Request
    shared: Shared
    # What is to be released once the response is ready.
    reservations: ExitStack = field(default_factory=ExitStack)
    _caller: Caller | None = None
    _grant: signed_urls.Grant | None = None

    @property
    def backend(self) -> Backend:
        return self.shared.backend

    @property
    def peer(self) -> str:
        return cross_site.peer_of(self.http)

    @property
    def digest(self) -> str | None:
        return credential(self.http.headers.get("authorization"))

    @property
    def is_signed(self) -> bool:
        return not _SIGNED_PARAMETERS.isdisjoint(self.http.query_params)

    @property
    def is_compressed(self) -> bool:
        return self.http.headers.get("content-encoding", "identity").lower() != "identity"

    @property
    def caller(self) -> Caller:
        assert self._caller is not None
        return self._caller

    def keyless_caller(self, app: str, role: Role) -> Caller:
        """Return the caller for a request that has no API key."""
        return Caller(app, role, ("no key", self.peer))

    def admit(self, caller: Caller) -> None:
        """Serve the request for this caller, who has been verified. Its connection may then stay open for long."""
        self._caller = caller
        self.reservations.enter_context(self.shared.open_requests.take_now(caller.fairness_key, 1))
        connection_limits.exempt(self.http.scope)

    async def authenticate(self, method: str) -> None:
        """Admit the caller by its API key, if its role allows this RPC."""
        if not self.shared.accepts_keys:
            raise Forbidden(
                "this server is embedded in a program, and serves only signed addresses and webhooks"
            )
        caller = await self.backend.keyring.identify(self.digest, self.peer)
        if self.digest is None:
            cross_site.require_local_program(self.http)
        caller.require(services.METHODS[method].roles, method)
        self.admit(caller)

    async def authenticate_address(self, run_id: str, kind: Literal["signals", "streams"], name: str) -> None:
        """Admit the caller by the signature in the address."""
        query = self.http.query_params
        grant = signed_urls.Grant(query.get("app", ""), run_id, kind, name, query.get("expires", ""))
        caller = self.keyless_caller(grant.app, Role.OPERATOR if kind == "signals" else Role.VIEWER)
        with await self.shared.verifications.take(self.peer):
            await self.backend.view(caller, signed_urls.verify, (grant, query.get("signature", "")))
        self._grant = grant
        self.admit(caller)

    def options(self, *allowed: str) -> dict[str, str]:
        """Return the query's parameters, and refuse any other, since it is probably misspelt."""
        for name in self.http.query_params.keys() - allowed:
            known = f"it takes {', '.join(allowed)}" if allowed else "it takes none"
            raise InvalidRequest(f"this address has no parameter {truncation.quoted(name)}; {known}")
        return dict(self._parameters())

    def added_parameters(self) -> list[tuple[str, str]]:
        """Return the parameters that the sender has added to a signed address."""
        for name in sorted(_SIGNED_PARAMETERS):
            if len(self.http.query_params.getlist(name)) > 1:
                raise InvalidRequest(
                    f"the address has the parameter {name!r} twice; that name belongs to its signature"
                )
        return [(name, value) for name, value in self._parameters() if name not in _SIGNED_PARAMETERS]

    def _parameters(self) -> list[tuple[str, str]]:
        try:
            return parse_qsl(
                self.http.scope["query_string"].decode(), keep_blank_values=True, errors="strict"
            )
        except UnicodeDecodeError:
            raise InvalidRequest(BAD_ESCAPES) from None

    async def body(self, most_bytes: int) -> bytes:
        headers, body = self.http.headers, bytearray()
        if self.is_compressed:
            raise InvalidRequest(COMPRESSED)
        validation.check_size(int(headers.get("content-length", 0)), most_bytes, "the body")

        # Only the bytes that have arrived count, so a sender that stalls takes no room from others.
        budget = self.shared.unverified_bodies if self._caller is None else self.shared.bodies
        reservation = self.reservations.enter_context(budget.charge(self.peer, 0))
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for data in self.http.stream():
                    validation.check_size(len(body) + len(data), most_bytes, "the body")
                    if not budget.has_room(self.peer, len(data)):
                        raise budget.refusal()
                    body += data
                    reservation.resize(len(body))
        except TimeoutError:
            raise InvalidRequest(f"the body did not arrive within {_BODY_SECONDS} seconds") from None
        return bytes(body)

    async def call(self, method: str, request: Message) -> Any:
        return await services.call(self.backend, self.caller, method, request)

    async def wait(self, method: str, request: Message) -> Any:
        """Call an RPC that may wait for long. The caller must still be allowed in afterwards."""
        response = await self.call(method, request)
        if self._grant is not None:
            self._grant.require_unexpired(self.backend.writer.now())
        else:
            await self.backend.keyring.identify(self.digest, self.peer)
        return response

    async def unless_disconnected(self, work: Awaitable[T]) -> T:
        """Await the work, but cancel it and raise `ClientDisconnect` if the client goes. Read any body first."""
        task = asyncio.ensure_future(work)
        gone = asyncio.create_task(connection_limits.until_disconnected(self.http.receive))
        try:
            await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise ClientDisconnect
            return task.result()
        finally:
            task.cancel()
            gone.cancel()
