"""The commands of a server's own maintenance jobs."""

from collections.abc import Mapping, Sequence

from perdure_server.core.api_keys import Key
from perdure_server.core.attempts import concurrency_slots
from perdure_server.core.ids import Ids
from perdure_server.core.runs import control
from perdure_server.engine.commands.base import Acknowledged, Command
from perdure_server.engine.transaction import Transaction
from perdure_server.store.encryption import state
from perdure_server.store.queries import keys, live_workers, offered_handlers, operations, purging, run_reads
from perdure_server.store.queries.live_workers import LiveWorker

_RECEIPTS_KEPT_SECONDS = 7 * 86400
_RUNS_AT_ONCE = 100
_ABANDONED_SECONDS = 600


class Purge(Command[bool]):
    """Deletes a small batch of expired data. The answer is whether any was found."""

    def __init__(self, retention: float | None) -> None:
        super().__init__("")
        self._retention = retention

    def decide(self, txn: Transaction) -> None:
        connection, now = txn.connection, txn.ctx.now
        self._count = purging.receipts(connection, now - _RECEIPTS_KEPT_SECONDS)
        self._count += purging.spent_signals(connection, now - _RECEIPTS_KEPT_SECONDS, now)
        self._count += purging.expired_workers(connection, now)
        self._count += purging.expired_sessions(connection, now)
        self._count += purging.offered_handlers(connection, now - offered_handlers.KEPT_SECONDS)
        # The entities that this transaction has read may be about to get a call.
        expired = purging.expired_entities(connection, now, {*txn.entities, *txn.ctx.changes.entities})
        self._count += expired
        txn.has_marked_cleanups |= expired > 0
        self._count += operations.discard_abandoned(connection, now - _ABANDONED_SECONDS)

        if self._retention is not None:
            before = max(now - self._retention, 0)
            self._count += purging.ticks(connection, before)
            self._count += purging.lines_outside_runs(connection, Ids.first_at(before))
            self._count += _purge_runs(txn, before)

    def answer(self, txn: Transaction) -> bool:
        return self._count > 0


def _purge_runs(txn: Transaction, before: float) -> int:
    # Skip the runs that this transaction has already loaded, because another command may be about to rerun them.
    old = [
        each for each in purging.ended_before(txn.connection, before, _RUNS_AT_ONCE) if each not in txn.runs
    ]
    txn.loader.load(old, skip_locked=True)

    damaged = run_reads.runs(txn.connection, txn.loader.damaged.keys() & old)
    count = sum(txn.delete_if_damaged(run.app, run.id) for run in damaged)
    for run in filter(None, map(txn.runs.get, old)):
        is_old = run.ended_at is not None and run.ended_at < before
        if is_old and run.follow_up_at is None and not concurrency_slots.has_any(run, txn.ctx):
            control.delete(run, txn.ctx)
            count += 1
    return count


class PublishWorkers(Acknowledged):
    """Stores the list of this server's live workers for the other servers to read. The list expires after `seconds`."""

    def __init__(self, server: str, by_app: Mapping[str, Sequence[LiveWorker]], seconds: float) -> None:
        super().__init__("")
        self._server, self._by_app, self._seconds = server, by_app, seconds

    def decide(self, txn: Transaction) -> None:
        live_workers.replace(txn.connection, self._server, self._by_app, txn.ctx.now + self._seconds)


class RecordOffers(Acknowledged):
    """Stores when this server's workers last offered each handler."""

    def __init__(self, offers: offered_handlers.Offers) -> None:
        super().__init__("")
        self._offers = offers

    def decide(self, txn: Transaction) -> None:
        offered_handlers.record(txn.connection, self._offers)


class RevokeAgain(Acknowledged):
    """Revokes a key again, after a failover or a restore has lost the first revocation."""

    def __init__(self, key: Key) -> None:
        super().__init__("")
        self._key = key

    def decide(self, txn: Transaction) -> None:
        keys.revoke(txn.connection, self._key.id, None, self._key.revoked_at or txn.ctx.now)


class ObjectToKey(Acknowledged):
    """Tells a rekey why this server could not use the key that it has proposed."""

    def __init__(self, key_id: str, reason: str) -> None:
        super().__init__("")
        self._key_id, self._reason = key_id, reason

    def decide(self, txn: Transaction) -> None:
        state.object_to(txn.connection, self._key_id, self._reason)
