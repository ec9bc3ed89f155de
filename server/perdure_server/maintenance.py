"""A server's standing jobs. Each goes on through any outage, until it is cancelled."""

import asyncio
import logging
import time
from contextlib import suppress

from perdure._shared.errors import PerdureError
from perdure_server.engine.commands.maintenance_commands import PublishWorkers, Purge, RevokeAgain
from perdure_server.rpc.backend import Backend
from perdure_server.store.database import STALE_SECONDS

log = logging.getLogger("perdure.server")

_LONGEST_BETWEEN_PURGES = 60
# A purge rests this many times as long as its batch took, which bounds its share of the commit loop.
_REST_FACTOR = 2

_ROSTER_RENEWAL_SECONDS = 5
_ROSTER_GATHERING_SECONDS = 0.1

# Whoever revokes a key waits for `STALE_SECONDS`, and by then even an idle server has read the revocation.
_KEY_READING_SECONDS = STALE_SECONDS * 2 / 3
_KEYLESS_READING_SECONDS = 2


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
                PublishWorkers(roster.server, roster.by_app(), 2.5 * _ROSTER_RENEWAL_SECONDS)
            )

        await asyncio.sleep(_ROSTER_GATHERING_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(roster.changed.wait(), _ROSTER_RENEWAL_SECONDS)


async def keep_keys_revoked(backend: Backend) -> None:
    """Learn of each revocation even while nobody calls, and store again those that the database loses."""
    keyring = backend.keyring
    while True:
        with suppress(PerdureError):
            for key in await keyring.lost_revocations():
                await backend.writer.ask(RevokeAgain(key))
                log.warning(
                    "the database went back to before the key %s of %r was revoked; it has been revoked again",
                    key.id,
                    key.app,
                )
        await asyncio.sleep(_KEY_READING_SECONDS if keyring.has_had_keys else _KEYLESS_READING_SECONDS)
