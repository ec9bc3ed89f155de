"""A server's standing jobs. Each goes on through any outage, until it is cancelled."""

import asyncio
import time
from contextlib import suppress

from perdure._errors import PerdureError
from perdure_server.engine.chores import Purge, ShareRoster
from perdure_server.rpc.backend import Backend

_LONGEST_BETWEEN_PURGES = 60
# A purge rests this many times as long as its batch took, which bounds its share of the commit loop.
_REST_FACTOR = 2

_ROSTER_RENEWAL_SECONDS = 5
_ROSTER_GATHERING_SECONDS = 0.1


async def purge(backend: Backend, retention: float | None) -> None:
    pause = min(max((retention or _LONGEST_BETWEEN_PURGES * 10) / 10, 0.1), _LONGEST_BETWEEN_PURGES)
    while True:
        with suppress(PerdureError):
            began = time.monotonic()
            while await backend.writer.ask(Purge(retention)):
                await asyncio.sleep(min((time.monotonic() - began) * _REST_FACTOR, 1))
                began = time.monotonic()
        await asyncio.sleep(pause)


async def share_roster(backend: Backend) -> None:
    """Tell the other servers which workers are here. If this one dies, that lapses."""
    roster = backend.roster
    await roster.changed.wait()
    while True:
        roster.changed.clear()
        with suppress(PerdureError):
            await backend.writer.ask(
                ShareRoster(roster.server, roster.by_app(), 2.5 * _ROSTER_RENEWAL_SECONDS)
            )

        await asyncio.sleep(_ROSTER_GATHERING_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(roster.changed.wait(), _ROSTER_RENEWAL_SECONDS)
