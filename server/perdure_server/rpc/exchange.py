"""BatchService: many calls on one stream, each handled as if it had come by itself."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from perdure import _limits as limits
from perdure._errors import PerdureError
from perdure._statuses import details_of, status_of
from perdure.v1.batch_service_pb2 import ExchangeRequest, ExchangeResponse


class Exchange:
    """One open stream."""

    def __init__(self, context: Any, handle: Callable[[str, bytes], Awaitable[bytes]]) -> None:
        self._context = context
        self._handle = handle
        self._running: dict[int, asyncio.Task[None]] = {}
        self._answers: deque[ExchangeResponse.Answer] = deque()
        self._changed = asyncio.Event()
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
                else:
                    await self._changed.wait()
                    self._changed.clear()
        finally:
            for task in (self._reading, *self._running.values()):
                task.cancel()

    async def _read(self) -> None:
        while (message := await self._context.read()) is not grpc.aio.EOF:
            for call in message.calls:
                if call.id not in self._running:
                    self._running[call.id] = asyncio.create_task(self._answer(call))
            for call_id in message.cancelled:
                if task := self._running.pop(call_id, None):
                    task.cancel()

    async def _answer(self, call: ExchangeRequest.Call) -> None:
        try:
            answer = ExchangeResponse.Answer(
                id=call.id, response=await self._handle(call.method, call.request)
            )
        except PerdureError as error:
            answer = ExchangeResponse.Answer(
                id=call.id, code=status_of(error).value[0], message=details_of(error)
            )

        self._running.pop(call.id, None)
        self._answers.append(answer)
        self._changed.set()

    def _take_answers(self) -> ExchangeResponse:
        response, room = ExchangeResponse(), limits.REPLY_BYTES
        while self._answers and (
            (room := room - self._answers[0].ByteSize() - 8) > 0 or not response.answers
        ):
            response.answers.append(self._answers.popleft())
        return response
