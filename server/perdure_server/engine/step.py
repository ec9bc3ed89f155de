"""One transaction of the commit loop, as the commands in it see it."""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from sqlalchemy import Connection

from perdure._errors import NotFound
from perdure._limits import quoted
from perdure.v1.worker_service_pb2 import Task
from perdure_server.core import hints
from perdure_server.core.model import Run
from perdure_server.core.moment import AttemptKey, EndedAttempt, Moment, PayloadKey
from perdure_server.core.schedules import Schedule
from perdure_server.engine.cache import RunCache
from perdure_server.engine.polls import Poll, Queue
from perdure_server.engine.taken_gates import TakenGates
from perdure_server.store import reads, schedules, writes
from perdure_server.store.errors import Contended
from perdure_server.store.reads import Receipt
from perdure_server.store.schedules import ScheduleKey

# A stale run with fewer is read anew, along with the others, rather than patched up by itself.
_FEW_STAGES = 30

Key = TypeVar("Key")
Row = TypeVar("Row")


class Step:
    def __init__(
        self, connection: Connection, cache: RunCache, moment: Moment, timeline: str, *, shared: bool
    ) -> None:
        self.connection = connection
        self.moment = moment
        # It changes whenever the database may have gone back, so that workers drop their cached workflows.
        self.timeline = timeline
        # An open run is here whole. An ended one comes without its stages and context.
        self.runs: dict[str, Run] = {}
        self.wanted: set[str] = set()
        self.schedules: dict[ScheduleKey, Schedule] = {}
        # What the dispatcher has granted.
        self.tasks: dict[Poll, list[Task]] = {}
        self.for_answers: dict[PayloadKey, str] = {}
        self.left_queued: set[Queue] = set()
        self.gates = TakenGates(connection, shared=shared)
        self.has_changed_policies = False
        self.locked: set[str] = set()
        # Attempts that workers here are watching, and that another server has ended.
        self.ended_elsewhere: set[AttemptKey] = set()

        self._cache = cache
        self._shared = shared
        self._peeked: dict[str, Run] = {}
        self._receipts: dict[tuple[str, str], Receipt] = {}
        self._new_receipts: list[Receipt] = []
        self._by_key: dict[tuple[str, str], Run] = {}
        self._new_signal_ids: set[tuple[str, str, str]] = set()

    def load(self, run_ids: Iterable[str], *, skip_locked: bool = False) -> None:
        """Bring runs into the step. On a shared database that locks them, and checks what was cached."""
        # The core starts runs of its own, for a schedule's tick or a workflow's step.
        self.runs |= self.moment.changes.runs
        wanted = {run_id for run_id in run_ids if run_id and run_id not in self.runs}
        self.wanted |= wanted

        if not self._shared:
            cached = {run_id: run for run_id in wanted if (run := self._cache.take(run_id))}
            self.runs |= cached
            wanted -= cached.keys()
        if not wanted:
            return

        unfilled = []
        for stored in reads.runs(self.connection, wanted, "FOR UPDATE" + " SKIP LOCKED" * skip_locked):
            run = self._cache.take(stored.id) or stored
            if run.generation != stored.generation or (
                run.version != stored.version and run.stage_count < _FEW_STAGES
            ):
                run = stored
            self.runs[stored.id] = run
            if run.version != stored.version:
                reads.catch_up(self.connection, run, stored)
            elif run is stored and not run.status.is_terminal:
                unfilled.append(run)
        reads.fill(self.connection, unfilled)

    def load_if_free(self, run_ids: Collection[str]) -> None:
        """Put those that another server has locked in `locked`."""
        self.load(run_ids, skip_locked=True)
        if self._shared and (missing := [run_id for run_id in run_ids if run_id not in self.runs]):
            self.locked.update(run.id for run in reads.runs(self.connection, missing))

    def peek(self, run_ids: Iterable[str]) -> None:
        """Read runs as they were last committed, without their stages or a lock, for `glimpse`."""
        wanted = {run_id for run_id in run_ids if run_id not in self.runs}
        if not self._shared:
            self._peeked |= {run_id: run for run_id in wanted if (run := self._cache.peek(run_id))}
        if wanted := wanted - self._peeked.keys():
            self._peeked |= {run.id: run for run in reads.runs(self.connection, wanted)}

    def glimpse(self, app: str, run_id: str) -> Run | None:
        """A run that was loaded or peeked at. It must not be changed."""
        run = None if run_id in self.runs else self._peeked.get(run_id)
        return run if run is not None and run.app == app else self.find(app, run_id)

    def load_schedules(self, keys: Collection[ScheduleKey]) -> None:
        for schedule in schedules.load(self.connection, list(keys), "FOR UPDATE"):
            self.schedules[schedule.app, schedule.name] = schedule

    def whole(self, run: Run) -> Run:
        """The run with its stages, even if it has ended."""
        if not run.stages:
            reads.fill(self.connection, [run])
        return run

    def find(self, app: str, run_id: str) -> Run | None:
        run = self.runs.get(run_id)
        return run if run and run.app == app and run_id not in self.moment.changes.deleted_runs else None

    def get(self, app: str, run_id: str) -> Run:
        run = self.find(app, run_id)
        if run is None:
            raise NotFound(f"there is no run {quoted(run_id)}")
        return run

    def add(self, run: Run) -> None:
        self.runs[run.id] = run
        if run.idempotency_key is not None:
            self._by_key[run.app, run.idempotency_key] = run

    def load_runs_with_keys(self, keys: Collection[tuple[str, str]]) -> None:
        self._by_key |= reads.runs_with_keys(self.connection, keys)

    def run_with_key(self, app: str, key: str) -> Run | None:
        """If this very step deletes that run, its key is free only once that is committed."""
        run = self._by_key.get((app, key))
        if run is not None and run.id in self.moment.changes.deleted_runs:
            raise Contended
        return run

    def has_signal(self, run: Run, name: str, signal_id: str) -> bool:
        key = (run.id, name, signal_id)
        return key in self._new_signal_ids or (
            run.signal_count > 0 and reads.has_signal(self.connection, *key)
        )

    def note_signal(self, run: Run, name: str, signal_id: str) -> None:
        self._new_signal_ids.add((run.id, name, signal_id))

    def load_receipts(self, keys: Collection[tuple[str, str]]) -> None:
        self._receipts |= reads.receipts(self.connection, keys)

    def receipt(self, app: str, request_id: str) -> Receipt | None:
        return self._receipts.get((app, request_id))

    def keep_receipt(self, receipt: Receipt) -> None:
        self._receipts[receipt.app, receipt.request_id] = receipt
        self._new_receipts.append(receipt)

    def payloads(self, keys: Collection[PayloadKey]) -> dict[PayloadKey, str]:
        self._make_copies()
        return self._fresh_or_stored(keys, self.moment.changes.payloads, reads.payloads)

    def small_payloads(self, keys: Collection[PayloadKey]) -> dict[PayloadKey, str]:
        """Those that are small enough for thousands of callers to be sent at once."""
        self._make_copies()
        found = self._fresh_or_stored(keys, self.moment.changes.payloads, reads.small_payloads)
        return {
            key: text for key, text in found.items() if hints.size_with(text) <= reads.SMALL_PAYLOAD_BYTES
        }

    def attempts(self, keys: Collection[AttemptKey]) -> dict[AttemptKey, EndedAttempt]:
        return self._fresh_or_stored(keys, self.moment.changes.attempts, reads.attempts)

    def write(self) -> None:
        self._make_copies()
        self.runs |= self.moment.changes.runs
        gate_writes = self.gates.writes() if self.gates.taken else []
        writes.write(self.connection, self.moment.changes, self._new_receipts, gate_writes)

    def _fresh_or_stored(
        self,
        keys: Collection[Key],
        fresh: dict[Key, Row],
        read: Callable[[Connection, set[Key]], dict[Key, Row]],
    ) -> dict[Key, Row]:
        found = {key: fresh[key] for key in keys if key in fresh}
        if len(found) < len(keys):
            found |= read(self.connection, set(keys) - found.keys())
        return found

    def _make_copies(self) -> None:
        changes = self.moment.changes
        if changes.copies:
            copies, changes.copies = changes.copies, {}
            originals = reads.payloads(self.connection, set(copies.values()))
            changes.payloads.update((key, originals[original]) for key, original in copies.items())
