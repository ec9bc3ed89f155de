"""One transaction of the commit loop, as the commands in it see it."""

from collections.abc import Collection, Iterable

from sqlalchemy import Connection

from perdure._errors import NotFound
from perdure._limits import quoted
from perdure_server.core.model import Run
from perdure_server.core.moment import AttemptKey, EndedAttempt, Moment, PayloadKey
from perdure_server.engine.cache import RunCache
from perdure_server.store import reads, writes
from perdure_server.store.reads import Receipt


class Step:
    def __init__(self, connection: Connection, cache: RunCache, moment: Moment, *, shared: bool) -> None:
        self.connection = connection
        self.moment = moment
        # An open run is here whole. An ended one comes without its stages and context.
        self.runs: dict[str, Run] = {}
        self.wanted: set[str] = set()

        self._cache = cache
        self._shared = shared
        self._receipts: dict[tuple[str, str], Receipt] = {}
        self._new_receipts: list[Receipt] = []
        self._new_keys: dict[tuple[str, str], Run] = {}

    def load(self, run_ids: Iterable[str], *, skip_locked: bool = False) -> None:
        """Bring runs into the step. On a shared database that locks them, and checks what was cached."""
        wanted = {run_id for run_id in run_ids if run_id and run_id not in self.runs}
        self.wanted |= wanted
        cached = {run_id: run for run_id in wanted if (run := self._cache.take(run_id))}

        if not self._shared:
            self.runs |= cached
            wanted -= cached.keys()

        unfilled = []
        for stored in reads.runs(self.connection, wanted, "FOR UPDATE" + " SKIP LOCKED" * skip_locked):
            run = self.runs[stored.id] = cached.pop(stored.id, stored)
            if run.version != stored.version:
                reads.catch_up(self.connection, run, stored)
            elif run is stored and not run.status.is_terminal:
                unfilled.append(run)
        reads.fill(self.connection, unfilled)

    def find(self, app: str, run_id: str) -> Run | None:
        run = self.runs.get(run_id)
        return run if run is not None and run.app == app else None

    def get(self, app: str, run_id: str) -> Run:
        run = self.find(app, run_id)
        if run is None:
            raise NotFound(f"there is no run {quoted(run_id)}")
        return run

    def add(self, run: Run) -> None:
        self.runs[run.id] = run
        if run.idempotency_key is not None:
            self._new_keys[run.app, run.idempotency_key] = run

    def run_with_key(self, app: str, key: str) -> Run | None:
        return self._new_keys.get((app, key)) or reads.run_with_key(self.connection, app, key)

    def load_receipts(self, keys: Collection[tuple[str, str]]) -> None:
        self._receipts |= reads.receipts(self.connection, keys)

    def receipt(self, app: str, request_id: str) -> Receipt | None:
        return self._receipts.get((app, request_id))

    def keep_receipt(self, receipt: Receipt) -> None:
        self._receipts[receipt.app, receipt.request_id] = receipt
        self._new_receipts.append(receipt)

    def payloads(self, keys: Collection[PayloadKey]) -> dict[PayloadKey, str]:
        fresh = self.moment.changes.payloads
        stored = reads.payloads(self.connection, {key for key in keys if key not in fresh})
        return stored | {key: fresh[key] for key in keys if key in fresh}

    def attempts(self, keys: Collection[AttemptKey]) -> dict[AttemptKey, EndedAttempt]:
        fresh = self.moment.changes.attempts
        stored = reads.attempts(self.connection, {key for key in keys if key not in fresh})
        return stored | {key: fresh[key] for key in keys if key in fresh}

    def write(self) -> None:
        writes.write(self.connection, self.moment.changes, self._new_receipts)
