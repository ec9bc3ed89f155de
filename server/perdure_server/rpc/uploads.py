"""Receives the requests of unary calls, a few at a time.

gRPC takes in only the beginning of a request until the server asks for it. It then takes in all of it, and
tells its size only at the end. So the memory that arriving requests take is bounded by counting them.
"""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from perdure._shared.errors import InvalidRequest
from perdure_server.rpc.budget import Budget
from perdure_server.rpc.detached import detached

PER_CONNECTION = 2
# A small request comes with its call, so one that is still arriving after these waits is large. There are
# several, since a busy event loop needs a few turns to notice even a request that is there.
_WAITS, _WAIT_SECONDS = 5, 0.005


class Uploads:
    def __init__(self, most_large: int) -> None:
        self._turns = Budget("requests arriving", share=PER_CONNECTION)
        # gRPC hands over calls in the order that they came, whoever made them. Reading one connection's requests
        # one at a time is slower than that, so a flood queues here, where it is in nobody else's way.
        self._beginnings = Budget("requests arriving", share=1)
        self._large = Budget("large requests arriving", share=PER_CONNECTION, total=most_large)

    @asynccontextmanager
    async def receiving(self, flow: Hashable, context: Any) -> AsyncIterator[bytes]:
        """Give the call's request. It counts as arriving until the block ends."""
        with await self._turns.take(flow):
            with await self._beginnings.take(flow):
                # It is never cancelled, since gRPC frees a message only by handing it over. It ends with the call.
                reading = detached(context.read())
                is_small = await _ends_soon(reading)

            with nullcontext() if is_small else self._large.take_now(flow, 1):
                if not isinstance(data := await asyncio.shield(reading), bytes):
                    raise InvalidRequest("the call ended without a request")
                yield data


async def _ends_soon(reading: asyncio.Future[Any]) -> bool:
    for _ in range(_WAITS):
        await asyncio.wait([reading], timeout=_WAIT_SECONDS)
        if reading.done():
            return True
    return False
