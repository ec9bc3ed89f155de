"""Limits how many requests of unary calls are being received at once, which bounds the memory that they take.

gRPC buffers only the beginning of a request until the server reads it. It then buffers the whole request, and
reveals its size only at the end. So the requests can be limited only by number, not by size.
"""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from perdure._shared.errors import InvalidRequest
from perdure_server.rpc.detached import detached
from perdure_server.rpc.overload.budget import Budget

PER_CONNECTION = 2
# A small request arrives together with its call, so a request that is still arriving after these waits counts as
# large. There are several short waits because a busy event loop needs a few iterations to notice a request.
_WAITS, _WAIT_SECONDS = 5, 0.005


class Uploads:
    def __init__(self, most_large: int) -> None:
        self._in_progress = Budget("requests arriving", share=PER_CONNECTION)
        # Lets each caller begin to read only one request at a time. gRPC delivers the calls of all connections
        # through one queue, in order of arrival, so a flood of calls would delay every other caller there. With
        # this limit, the flood waits here instead.
        self._beginnings = Budget("requests arriving", share=1)
        self._large = Budget("large requests arriving", share=PER_CONNECTION, total=most_large)

    @asynccontextmanager
    async def receiving(self, fairness_key: Hashable, context: Any) -> AsyncIterator[bytes]:
        """Read the call's request and yield its bytes. The request counts against the limits until the block ends."""
        with await self._in_progress.take(fairness_key):
            with await self._beginnings.take(fairness_key):
                # This read is never cancelled, because gRPC would then leak the message. It ends by itself when the
                # call does.
                reading = detached(context.read())
                is_small = await _ends_soon(reading)

            with nullcontext() if is_small else self._large.take_now(fairness_key, 1):
                if not isinstance(data := await asyncio.shield(reading), bytes):
                    raise InvalidRequest("the call ended without a request")
                yield data


async def _ends_soon(reading: asyncio.Future[Any]) -> bool:
    for _ in range(_WAITS):
        await asyncio.wait([reading], timeout=_WAIT_SECONDS)
        if reading.done():
            return True
    return False
