"""Serves calls, whether unary or on a batch stream, and bounds the memory that they take.

A call counts against one budget at a time: as a request while the server works on it, as a wait while it is a long
poll, and as a reply until the reply has been sent. Requests finish soon, so a caller that has too many is made to
wait. Waits and unread replies can last indefinitely, so a caller that has too many of those is refused.
"""

import logging
from collections.abc import Awaitable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from perdure._shared import versions
from perdure._shared.errors import InvalidRequest, PerdureError, TooLarge
from perdure._shared.grpc_options import SERVICES
from perdure._shared.limits import KIB, MIB, REPLY_BYTES
from perdure._shared.status_codes import NO_SUCH_METHOD
from perdure.v1.worker_service_pb2 import LeaseResponse, ReportResultsResponse
from perdure_server.engine.commands.worker_commands import release_tasks
from perdure_server.rpc import parsing, services
from perdure_server.rpc.auth.access import Caller
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.overload.budget import Budget, Reservation
from perdure_server.rpc.overload.stream_memory import StreamMemory
from perdure_server.rpc.versioning import unknown_fields
from perdure_server.rpc.versioning.caller_version import CallerVersion

log = logging.getLogger("perdure.server")

# The memory that a call takes besides its request: its asyncio task, its command and its timer.
_CALL_BYTES = 4 * KIB
# The memory that gRPC uses for each unary call and each stream.
GRPC_CALL_BYTES = 24 * KIB
# While a call waits, as a long poll does, its request is counted at this many times its size, since the request has
# also been converted to Python objects.
_WAITING_FACTOR = 4
_MOST_OVERHEAD_BYTES = 96 * MIB
LARGE_REQUEST_BYTES = 8 * MIB
_MOST_UNSCANNED_BYTES = 2 * MIB
_SMALL_REPLY_BYTES = 32 * KIB


class CallSource(NamedTuple):
    """Where a call came from: the digest of its API key, gRPC's name for its connection, and its batch stream."""

    digest: str | None
    peer: str
    version: CallerVersion
    # Identifies the batch stream that carried the call. None for a unary call.
    stream: Hashable = None


@dataclass(slots=True, eq=False)
class Call:
    """A call that has been parsed and counted against a budget. Its owner must release it once the reply is sent."""

    source: CallSource
    method: str
    request: Any
    # An error message for each part of the request that has a field or an enum value that this server does not
    # know. It is empty unless the caller is newer than this server.
    unknown: dict[parsing.Item, str]
    # The memory to count against the budget of waits, if the call has to wait.
    waiting_bytes: int
    # The call's memory, in whichever budget it counts against now: requests, waits or unsent replies.
    reservation: Reservation
    # The memory that is reserved for the reply of a read-only call, until the reply has been sent.
    reply_reservation: Reservation | None = None

    def move_to(self, reservation: Reservation) -> None:
        self.reservation.release()
        self.reservation = reservation

    def release(self) -> None:
        self.request = None
        self.reservation.release()
        if self.reply_reservation:
            self.reply_reservation.release()


class Calls:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._request_types = {
            method.name: GetMessageClass(method.input_type)
            for service in SERVICES
            for method in service.methods
        }

        self.stream_memory = StreamMemory()
        self._requests = Budget(
            "requests in progress", share=8 * MIB, total=24 * MIB, floor=256 * KIB, backlog=32 * MIB
        )
        # Large requests have a budget of their own, since each can take seconds and would block the small requests.
        self._large_requests = Budget(
            "large requests in progress", share=32 * MIB, total=32 * MIB, backlog=48 * MIB
        )
        # A caller may have one large stream message at a time, from its arrival until all the calls in it have been
        # admitted.
        self.large_messages = Budget(
            f"messages of over {LARGE_REQUEST_BYTES // MIB} MiB from this caller; send one at a time", share=1
        )
        self.waits = Budget("calls that are waiting", share=60 * MIB, total=72 * MIB, floor=MIB)
        # Limits the replies of read-only calls that are being built or waiting to be sent. Each stream may have two
        # of the largest size, and so may the unary calls of each connection.
        self._replies_being_read = Budget("replies being read", share=2 * REPLY_BYTES + MIB)
        self.unsent = Budget("replies that their callers have not read", share=16 * MIB, total=32 * MIB)

    def request_type(self, caller: Caller, method: str) -> type[Message]:
        """Return the class of a method's request.

        Raises if there is no such method, or if the caller may not call it.
        """
        if method not in self._request_types:
            raise InvalidRequest(
                f"{NO_SUCH_METHOD} {method[:100]!r}; if the caller is newer, upgrade the server"
            )
        caller.require(services.METHODS[method].roles, method)
        return self._request_types[method]

    async def admit(self, caller: Caller, source: CallSource, method: str, data: bytes) -> Call:
        """Wait until there is room for the request, and parse it."""
        kind = self.request_type(caller, method)
        if method == "ReportResults" and (call := self._admit_without_scan(caller, source, method, data)):
            return call

        overhead, unknown = await parsing.scan(kind, data, _MOST_OVERHEAD_BYTES)
        if overhead > _MOST_OVERHEAD_BYTES:
            raise TooLarge(
                f"the request has so many entries that they would take over {_MOST_OVERHEAD_BYTES // MIB} MiB "
                "of memory; send fewer in each request"
            )

        size = len(data) + overhead
        budget = self._large_requests if size > LARGE_REQUEST_BYTES else self._requests
        reservation = await budget.take(caller.fairness_key, size + _CALL_BYTES)
        try:
            request = parsing.parse(kind, data)
        except InvalidRequest:
            reservation.release()
            raise

        own_bytes = _CALL_BYTES + (GRPC_CALL_BYTES if source.stream is None else 0)
        return Call(source, method, request, unknown, own_bytes + _WAITING_FACTOR * size, reservation)

    def _admit_without_scan(
        self, caller: Caller, source: CallSource, method: str, data: bytes
    ) -> Call | None:
        """Admit a request that never waits, if there is room for the most memory that it could take.

        Scanning the reports of a busy worker would take a tenth of the server's time. The caller must speak this
        server's protocol, so that it has no newer enum values.
        """
        most = len(data) * parsing.MOST_OVERHEAD_PER_BYTE + _CALL_BYTES
        if (
            most > _MOST_UNSCANNED_BYTES
            or source.version.protocol != versions.PROTOCOL
            or not self._requests.has_room(caller.fairness_key, most)
            or (request := parsing.parse_if_known(self._request_types[method], data)) is None
        ):
            return None
        return Call(source, method, request, {}, most, self._requests.charge(caller.fairness_key, most))

    async def serve(self, call: Call) -> bytes:
        """Serve an admitted call, and return its serialized response."""
        try:
            reply = (await self._respond(call)).SerializeToString()
        except PerdureError:
            raise
        except Exception:
            log.exception("%s failed", call.method)
            raise PerdureError("the server failed at this request; its log says why") from None

        call.request, fairness_key = None, call.reservation.fairness_key
        if call.reply_reservation:
            call.reply_reservation.resize(len(reply))
            # Only a read-only call has a `reply_reservation`. It has changed nothing, so it is safe to refuse even
            # after it has been served.
            if len(reply) > _SMALL_REPLY_BYTES and not self.unsent.has_room(fairness_key, len(reply)):
                raise self.unsent.refusal()
        call.move_to(self.unsent.charge(fairness_key, len(reply)))
        return reply

    async def _respond(self, call: Call) -> Message:
        method, caller = services.METHODS[call.method], await self._identify(call)
        if waits := method.waits(call.request):
            self._count_as_waiting(call)
        if call.method in ("Lease", "ReadBlobPart") and self.unsent.is_over_share(caller.fairness_key):
            raise self.unsent.refusal()

        serving: Awaitable[Message | services.Read]
        if call.unknown:
            call_rpc = partial(services.call, self._backend, caller)
            serving = unknown_fields.serve_the_rest(call_rpc, call.method, call.request, call.unknown)
        else:
            serving = method.serve(self._backend, caller, call.request)
        response = await serving
        if not isinstance(response, Message):
            waits |= await self._reserve_for_reply(call)
            response = await response()

        try:
            # The key may have been revoked during the wait.
            if waits:
                await self._identify(call)
        except BaseException:
            self._release_tasks(caller, response)
            raise
        if self.unsent.is_over_share(caller.fairness_key):
            self._release_tasks(caller, response)
        return response

    async def _identify(self, call: Call) -> Caller:
        return await self._backend.keyring.identify(call.source.digest, call.source.peer, call.source.version)

    def _count_as_waiting(self, call: Call) -> None:
        if call.reservation.budget is not self.waits:
            call.move_to(self.waits.take_now(call.reservation.fairness_key, call.waiting_bytes))

    async def _reserve_for_reply(self, call: Call) -> bool:
        """Reserve room for a reply of the largest size. Return whether the call had to wait for that room."""
        if must_wait := not self._replies_being_read.has_room(call.source, REPLY_BYTES):
            self._count_as_waiting(call)
        call.reply_reservation = await self._replies_being_read.take(call.source, REPLY_BYTES)
        return must_wait

    def _release_tasks(self, caller: Caller, response: Message) -> None:
        """Take any tasks out of a response and give up their leases, so that other workers can lease them at once.

        This is for a caller that will not get the response soon: its key has been revoked, or it is not reading its
        replies.
        """
        if isinstance(response, LeaseResponse | ReportResultsResponse) and (
            release := release_tasks(caller.app, response.tasks)
        ):
            self._backend.writer.tell(release)
            response.ClearField("tasks")
