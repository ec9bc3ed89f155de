"""A server's periodic background jobs. Each runs on the event loop until it is cancelled, through any outage."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection

from perdure._shared.enums import Role
from perdure._shared.errors import Overloaded, PerdureError
from perdure_server.engine.commands import policy_changes
from perdure_server.engine.commands.blob_commands import Collect
from perdure_server.engine.commands.maintenance_commands import (
    ObjectToKey,
    PublishWorkers,
    Purge,
    RecordOffers,
    RevokeAgain,
)
from perdure_server.rpc.auth.access import Caller
from perdure_server.rpc.backend import Backend
from perdure_server.store.backends import backups
from perdure_server.store.blobs.blob_store import BlobStore
from perdure_server.store.database import STALE_SECONDS
from perdure_server.store.encryption import state
from perdure_server.store.encryption.rekey import PROPOSAL_CHECK_SECONDS
from perdure_server.store.queries import blob_references, blobs

log = logging.getLogger("perdure.server")

_LONGEST_BETWEEN_PURGES = 60
# After each batch, a purge sleeps this many times as long as the batch took, but at most 1 s. That leaves most of
# the commit loop's time to other work.
_REST_FACTOR = 2

_WORKERS_RENEWAL_SECONDS = 5
# Changes of the worker list within this time are published together.
_WORKERS_DEBOUNCE_SECONDS = 0.1
_WITHDRAWAL_SECONDS = 0.5
_OFFERS_RENEWAL_SECONDS, _OFFERS_DEBOUNCE_SECONDS = 60, 0.5

# RevokeKey waits `STALE_SECONDS` before it answers. The keys are read more often than that, so that even an idle
# server has seen the revocation by then.
_KEY_READING_SECONDS = STALE_SECONDS * 2 / 3
_KEYLESS_READING_SECONDS = 2

_BLOB_CHECK_SECONDS, _BLOB_RETRY_SECONDS = 1, 5
_SERVER = Caller("", Role.ADMIN, fairness_key=None)

T = TypeVar("T")


async def purge(backend: Backend, retention: float | None) -> None:
    """Delete expired rows in batches, including the runs that ended more than `retention` seconds ago."""
    pause = min(max((retention or _LONGEST_BETWEEN_PURGES * 10) / 10, 0.1), _LONGEST_BETWEEN_PURGES)
    while True:
        with suppress(PerdureError):
            began = time.monotonic()
            while await backend.writer.ask(Purge(retention)):
                await asyncio.sleep(min((time.monotonic() - began) * _REST_FACTOR, 1))
                began = time.monotonic()
        await asyncio.sleep(pause)


async def finish_policy_changes(backend: Backend) -> None:
    """Apply the changes of policies that a crash or a restore has interrupted."""
    while True:
        with suppress(PerdureError):
            await backend.run_script(_SERVER, policy_changes.interrupted(backend.writer.now()))
        await asyncio.sleep(policy_changes.CHECK_SECONDS)


async def publish_workers(backend: Backend) -> None:
    """Store this server's list of workers for the other servers' views. The list expires if this server dies."""
    workers = backend.workers
    await workers.changed.wait()
    while not workers.is_closed:
        workers.changed.clear()
        with suppress(PerdureError):
            await backend.writer.ask(
                PublishWorkers(workers.server, workers.by_app(), 2.5 * _WORKERS_RENEWAL_SECONDS)
            )

        await asyncio.sleep(_WORKERS_DEBOUNCE_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(workers.changed.wait(), _WORKERS_RENEWAL_SECONDS)


async def record_offers(backend: Backend) -> None:
    """Store the handlers of workers that have gone, and those of all workers now and then, in case of a crash."""
    workers, renewed_at = backend.workers, time.monotonic()
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(workers.has_offers.wait(), _OFFERS_RENEWAL_SECONDS)
        await asyncio.sleep(_OFFERS_DEBOUNCE_SECONDS)

        if is_renewal := time.monotonic() - renewed_at > _OFFERS_RENEWAL_SECONDS:
            renewed_at = time.monotonic()
        if offers := workers.take_offers(of_all=is_renewal):
            with suppress(PerdureError):
                await backend.writer.ask(RecordOffers(offers))


async def withdraw_workers(backend: Backend) -> None:
    """Delete the list of a server that is stopping, so that no stage is kept for workers that may be gone."""
    backend.workers.is_closed = True
    with suppress(PerdureError, TimeoutError):
        async with asyncio.timeout(_WITHDRAWAL_SECONDS):
            await backend.writer.ask(PublishWorkers(backend.workers.server, {}, 0))


async def keep_keys_revoked(backend: Backend) -> None:
    """Reload the API keys periodically, even with no calls. If a restore has undone a revocation, revoke again."""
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


async def delete_blobs(backend: Backend, store: BlobStore) -> None:
    """Delete the blobs that nothing refers to. A blob's row goes last, so a crash leaves work and not garbage."""
    while True:
        try:
            is_due = partial(blob_references.is_anything_due, now=backend.writer.now())
            while await _read(backend, is_due) and await _delete_some_blobs(backend, store):
                pass
        except PerdureError as error:
            # An outage of the database is logged elsewhere.
            log.log(
                logging.WARNING if isinstance(error, Overloaded) else logging.DEBUG,
                "cannot delete blobs yet: %s",
                error,
            )
            await asyncio.sleep(_BLOB_RETRY_SECONDS)
        await asyncio.sleep(_BLOB_CHECK_SECONDS)


async def _delete_some_blobs(backend: Backend, store: BlobStore) -> bool:
    store_id = await asyncio.to_thread(lambda: store.id)
    marked = await _read(backend, partial(blobs.marked_for_deletion, store_id=store_id))
    # A backup that began before these blobs were marked may still have to copy them.
    if marked and backend.database.path and backups.is_in_progress(backend.database.path):
        marked = []
    for blob_id in marked:
        await asyncio.to_thread(store.delete, blob_id)
    return await backend.writer.ask(Collect(marked)) or bool(marked)


async def answer_rekeys(backend: Backend) -> None:
    """Stop a rekey from switching the database to a key that this server does not have."""
    key_file, server = backend.database.key_file, f"a running server on {socket.gethostname()}"
    reason = f"{server} has no --encryption-key-file; restart it with that option first"
    if key_file is not None:
        reason = f"{server} does not find the new key in its {key_file.path}; add the key to that file first"

    while True:
        with suppress(PerdureError):
            key_id = await _read(backend, state.unanswered_proposal)
            if key_id and not (key_file and key_file.find(key_id)):
                await backend.writer.ask(ObjectToKey(key_id, reason))
        await asyncio.sleep(PROPOSAL_CHECK_SECONDS)


async def _read(backend: Backend, read: Callable[[Connection], T]) -> T:
    return await backend.quick_view(_SERVER, lambda reader, _: read(reader.connection), None)
