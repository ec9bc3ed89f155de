"""Serves calls, whether they come by themselves or on a stream, and bounds the memory that they take.

A call is counted in one budget at a time: as a request while the server works on it, as a wait while it is
parked, and as a reply until that has been sent. Requests end by themselves, so a caller that has too many is
made to wait. Waits and replies may last, so too many of them are refused.
"""

import logging
from collections.abc import Awaitable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from perdure._shared.errors import InvalidRequest, PerdureError, TooLarge
from perdure._shared.grpc_options import SERVICES
from perdure._shared.limits import KIB, MIB, REPLY_BYTES
from perdure._shared.status_codes import NO_SUCH_METHOD
from perdure.v1.worker_service_pb2 import LeaseResponse, ReportResultsResponse
from perdure_server.engine.commands.worker_commands import release_tasks
from perdure_server.rpc import parsing, services, unknown_fields
from perdure_server.rpc.access import Caller
from perdure_server.rpc.arrivals import Arrivals
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.budget import Budget, Claim
from perdure_server.rpc.caller_version import CallerVersion

log = logging.getLogger("perdure.server")

# What a call takes beside its request: its task, its command and its timer.
_CALL_BYTES = 4 * KIB
# What gRPC keeps for each unary call and each stream.
GRPC_CALL_BYTES = 24 * KIB
# A parked request has been unpacked into Python objects too, such as a worker's menu.
_PARKED_FACTOR = 4
_MOST_OVERHEAD_BYTES = 96 * MIB
LARGE_REQUEST_BYTES = 8 * MIB
_SMALL_REPLY_BYTES = 32 * KIB


class Origin(NamedTuple):
    """Where calls come from."""

    digest: str | None
    peer: str
    version: CallerVersion
    # None for unary calls.
    stream: Hashable = None


@dataclass(slots=True, eq=False)
class Call:
    """A call that has been admitted. Whoever admitted it releases it, once its reply has been sent."""

    origin: Origin
    method: str
    request: Any
    # See `parsing.Scan.unknown`. Empty unless the caller is newer than this server.
    unknown: dict[parsing.Item, str]
    parked_bytes: int
    claim: Claim
    # Its part of what its stream may have being read or unsent.
    reservation: Claim | None = None

    def move_to(self, claim: Claim) -> None:
        self.claim.release()
        self.claim = claim

    def release(self) -> None:
        self.request = None
        self.claim.release()
        if self.reservation:
            self.reservation.release()


class Calls:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._request_types = {
            method.name: GetMessageClass(method.input_type)
            for service in SERVICES
            for method in service.methods
        }

        self.arrivals = Arrivals()
        self._requests = Budget(
            "requests in progress", share=8 * MIB, total=24 * MIB, floor=256 * KIB, backlog=32 * MIB
        )
        # These have a budget of their own, since one of them can take seconds.
        self._large_requests = Budget(
            "large requests in progress", share=32 * MIB, total=32 * MIB, backlog=48 * MIB
        )
        # Each is counted from its arrival until its calls have been admitted.
        self.large_messages = Budget(
            f"messages of over {LARGE_REQUEST_BYTES // MIB} MiB from this caller; send one at a time", share=1
        )
        self.waits = Budget("calls that are waiting", share=60 * MIB, total=72 * MIB, floor=MIB)
        # Each stream may have two of the largest replies being read or unsent.
        self._reservations = Budget("replies being read", share=2 * REPLY_BYTES + MIB)
        self.unsent = Budget("replies that their callers have not read", share=16 * MIB, total=32 * MIB)

    def request_type(self, caller: Caller, method: str) -> type[Message]:
        """Raises unless there is such a method and the caller may call it."""
        if method not in self._request_types:
            raise InvalidRequest(
                f"{NO_SUCH_METHOD} {method[:100]!r}; if the caller is newer, upgrade the server"
            )
        caller.require(services.METHODS[method].roles, method)
        return self._request_types[method]

    async def admit(self, caller: Caller, origin: Origin, method: str, data: bytes) -> Call:
        """Wait until there is room for the request, and parse it."""
        kind = self.request_type(caller, method)
        overhead, unknown = await parsing.scan(kind, data, _MOST_OVERHEAD_BYTES)
        if overhead > _MOST_OVERHEAD_BYTES:
            raise TooLarge(
                f"the request has so many entries that they would take over {_MOST_OVERHEAD_BYTES // MIB} MiB "
                "of memory; send fewer in each request"
            )

        size = len(data) + overhead
        budget = self._large_requests if size > LARGE_REQUEST_BYTES else self._requests
        claim = await budget.take(caller.flow, size + _CALL_BYTES)
        try:
            request = parsing.parse(kind, data)
        except InvalidRequest:
            claim.release()
            raise

        own_bytes = _CALL_BYTES + (GRPC_CALL_BYTES if origin.stream is None else 0)
        return Call(origin, method, request, unknown, own_bytes + _PARKED_FACTOR * size, claim)

    async def serve(self, call: Call) -> bytes:
        """Return the serialized response."""
        try:
            reply = (await self._respond(call)).SerializeToString()
        except PerdureError:
            raise
        except Exception:
            log.exception("%s failed", call.method)
            raise PerdureError("the server failed at this request; its log says why") from None

        call.request, flow = None, call.claim.flow
        if call.reservation:
            call.reservation.resize(len(reply))
            # Nothing was changed, so the caller loses nothing by asking again.
            if len(reply) > _SMALL_REPLY_BYTES and not self.unsent.has_room(flow, len(reply)):
                raise self.unsent.refusal()
        call.move_to(self.unsent.charge(flow, len(reply)))
        return reply

    async def _respond(self, call: Call) -> Message:
        method, caller = services.METHODS[call.method], await self._identify(call)
        if waits := method.waits(call.request):
            self._park(call)
        if call.method == "Lease" and self.unsent.is_over_share(caller.flow):
            raise self.unsent.refusal()

        serving: Awaitable[Message | services.Read]
        if call.unknown:
            call_rpc = partial(services.call, self._backend, caller)
            serving = unknown_fields.serve_the_rest(call_rpc, call.method, call.request, call.unknown)
        else:
            serving = method.serve(self._backend, caller, call.request)
        response = await serving
        if not isinstance(response, Message):
            waits |= await self._reserve(call)
            response = await response()

        try:
            # The key may have been revoked during the wait.
            if waits:
                await self._identify(call)
        except BaseException:
            self._take_tasks_back(caller, response)
            raise
        if self.unsent.is_over_share(caller.flow):
            self._take_tasks_back(caller, response)
        return response

    async def _identify(self, call: Call) -> Caller:
        return await self._backend.keyring.identify(call.origin.digest, call.origin.peer, call.origin.version)

    def _park(self, call: Call) -> None:
        if call.claim.budget is not self.waits:
            call.move_to(self.waits.take_now(call.claim.flow, call.parked_bytes))

    async def _reserve(self, call: Call) -> bool:
        """Make room for a reply of the largest size. Return whether that took a wait."""
        if must_wait := not self._reservations.has_room(call.origin, REPLY_BYTES):
            self._park(call)
        call.reservation = await self._reservations.take(call.origin, REPLY_BYTES)
        return must_wait

    def _take_tasks_back(self, caller: Caller, response: Message) -> None:
        """Other workers can then have them at once."""
        if isinstance(response, LeaseResponse | ReportResultsResponse) and (
            handing_back := release_tasks(caller.app, response.tasks)
        ):
            self._backend.writer.tell(handing_back)
            response.ClearField("tasks")
