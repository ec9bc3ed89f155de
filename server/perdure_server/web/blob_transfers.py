"""What uploads and downloads of blobs over HTTP share: their limits, and the retries of their calls."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf.message import Message

from perdure._shared.errors import Unavailable
from perdure_server.rpc.overload.budget import Budget

# Calls an RPC with the role and the application of the request's caller.
CallRpc = Callable[[str, Message], Awaitable[Any]]

# How long a client may take to send or to read one part.
PART_SECONDS = 30
_RETRY_SECONDS = 15
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1


def new_budget() -> Budget:
    """Return a limit on the number of transfers, each of which has one part in memory."""
    return Budget("transfers of blobs", share=8, total=24, backlog=200)


async def call_with_retries(call: CallRpc, method: str, request: Message) -> Any:
    """Retry a call for a while if the store or the database is unavailable.

    An error would make the HTTP client send or fetch the whole blob again.
    """
    deadline, pause = time.monotonic() + _RETRY_SECONDS, _FIRST_PAUSE
    while True:
        try:
            return await call(method, request)
        except Unavailable:
            if time.monotonic() + pause > deadline:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
