"""BatchService: many calls on one stream, each handled as if it had come by itself."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from perdure import _limits as limits
from perdure._errors import InvalidRequest, PerdureError
from perdure._statuses import details_of, status_of
from perdure.v1.batch_service_pb2 import ExchangeRequest, ExchangeResponse

_ANSWER_OVERHEAD = 32
_MOST_UNSENT_BYTES = 16 * limits.MIB


class Exchange:
    """One open stream."""

    def __init__(self, context: Any, handle: Callable[[str, bytes], Awaitable[bytes]]) -> None:
        self._context = context
        self._handle = handle
        self._running: dict[int, asyncio.Task[None]] = {}
        self._answers: deque[tuple[ExchangeResponse.Answer, int]] = deque()
        self._unsent_bytes = 0
        self._changed, self._sent = asyncio.Event(), asyncio.Event()
        self._reading = asyncio.create_task(self._read())
        self._reading.add_done_callback(lambda _: self._changed.set())

    def finish(self) -> None:
        """Take no more calls, and end once those that were taken are answered."""
        self._reading.cancel()

    async def serve(self) -> None:
        try:
            while self._answers or self._running or not self._reading.done():
                if self._answers:
                    await self._context.write(self._take_answers())
                    self._sent.set()
                else:
                    await self._changed.wait()
                    self._changed.clear()
        finally:
            for task in (self._reading, *self._running.values()):
                task.cancel()

        if not self._reading.cancelled() and isinstance(self._reading.exception(), DecodeError):
            raise InvalidRequest("a message on the stream is not a valid perdure.v1.ExchangeRequest")

    async def _read(self) -> None:
        while (message := await self._context.read()) is not grpc.aio.EOF:
            # A caller that does not read its answers is not heard either, so they can't pile up.
            while self._unsent_bytes > _MOST_UNSENT_BYTES:
                self._sent.clear()
                await self._sent.wait()

            for call in message.calls:
                if call.id not in self._running:
                    self._running[call.id] = asyncio.create_task(self._answer(call))
            for call_id in message.cancelled:
                if task := self._running.pop(call_id, None):
                    task.cancel()

    async def _answer(self, call: ExchangeRequest.Call) -> None:
        try:
            response = await self._handle(call.method, call.request)
            answer = ExchangeResponse.Answer(id=call.id, response=response)
            size = len(response) + _ANSWER_OVERHEAD
        except PerdureError as error:
            answer = ExchangeResponse.Answer(
                id=call.id, code=status_of(error).value[0], message=details_of(error)
            )
            size = answer.ByteSize() + _ANSWER_OVERHEAD

        self._running.pop(call.id, None)
        self._answers.append((answer, size))
        self._unsent_bytes += size
        self._changed.set()

    def _take_answers(self) -> ExchangeResponse:
        response, room = ExchangeResponse(), limits.REPLY_BYTES
        while self._answers and ((room := room - self._answers[0][1]) > 0 or not response.answers):
            answer, size = self._answers.popleft()
            response.answers.append(answer)
            self._unsent_bytes -= size
        return response
