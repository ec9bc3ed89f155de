"""Follows one of a run's streams."""

import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from perdure._client.deadlines import Deadline
from perdure._client.drivers import AsyncDriver, BlockingDriver, CallSequence
from perdure._client.views import run_status
from perdure._definitions.arguments import Duration
from perdure._payloads.blob import from_reference
from perdure._shared import validation
from perdure._shared.errors import InvalidRequest, Unavailable
from perdure.v1.stream_service_pb2 import ReadStreamRequest


@dataclass(frozen=True, slots=True)
class Chunk:
    """One value that a stage has emitted, or a reset.

    - `offset` rises from chunk to chunk. Pass it as `after` to go on from here.
    - `value` is the value as plain JSON, and `stage` names the stage that emitted it.
    - `is_reset` says that the stage runs again, and that its earlier chunks are void from the offset `value` on.
    """

    offset: int
    value: Any
    stage: str
    is_reset: bool = False

    def withdraws(self, earlier: "Chunk") -> bool:
        """Return whether this is a reset that makes the earlier chunk void."""
        return self.is_reset and self.stage in ("", earlier.stage) and earlier.offset >= self.value


class StreamReader:
    def __init__(self, run_id: str, name: str, after: int | None, timeout: Duration | None) -> None:
        validation.check_name(name, "the stream's name")
        if after is not None and not (type(after) is int and 0 <= after < 10**18):
            raise InvalidRequest(f"after must be the offset of a chunk, not {after!r}")
        self._request = ReadStreamRequest(run_id=run_id, stream=name, after=after)
        self._deadline = Deadline(timeout)
        self._has_ended = self._is_late = False
        # Why the last read failed, if it did.
        self._outage = ""

    def follow(self, driver: BlockingDriver) -> Iterator[Chunk]:
        while not self._has_ended:
            yield from driver._drive(self._more())

    async def follow_async(self, driver: AsyncDriver) -> AsyncIterator[Chunk]:
        while not self._has_ended:
            for chunk in await driver._drive(self._more()):
                yield chunk

    def _more(self) -> CallSequence[list[Chunk]]:
        """Return the next chunks. An outage gives none instead of an error."""
        request, deadline = self._request, self._deadline
        if self._is_late:
            what = f"stream {request.stream!r} of run {request.run_id}"
            raise TimeoutError(f"{what} has not ended after {deadline.allowed:g} s{self._outage}")

        try:
            reply = yield deadline.poll("ReadStream", request)
        except Unavailable as error:
            self._outage, self._is_late = f": {error}", deadline.has_passed
            return []
        request.cursor, self._has_ended, self._outage = reply.cursor, reply.ended, ""
        # A run that has ended can add nothing, so the rest of its stream is read whatever the time.
        self._is_late = deadline.has_passed and not run_status(reply.status).is_terminal
        return [
            Chunk(
                each.offset,
                json.loads(each.value_json, object_hook=from_reference),
                each.stage,
                each.is_reset,
            )
            for each in reply.chunks
        ]
