"""Takes one turn of a workflow, and caches workflow instances between turns.

A turn feeds the instance the history that it has not seen, and returns what the code did as a result. The cache
only saves time. An instance that is missing or can't be trusted is replaced by a new one, which replays the
history.
"""

import ctypes
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC
from functools import partial
from typing import Any

from perdure._definitions.handler import Handler
from perdure._shared import run_requests
from perdure._shared.enums import CancelReason
from perdure._shared.errors import HistoryMismatch
from perdure._util.worker_log import log
from perdure._worker.attempt import Attempt, Receipt
from perdure._worker.workflows import early_turns
from perdure._worker.workflows.turn_results import stalled, turn_result
from perdure._workflow.instance import WorkflowInstance
from perdure.v1 import worker_service_pb2 as wire
from perdure.v1.workflow_pb2 import HistoryRecord

_WARN_SECONDS = 2
_GIVE_UP_SECONDS = 10
_EARLY_GIVE_UP_SECONDS = 0.5


class _Interrupted(BaseException):
    """Raised inside workflow code that never awaits, to get its thread back."""


@dataclass
class _Cached:
    """A workflow instance, and how its last turn went."""

    instance: WorkflowInstance
    # The server's id for the history that the instance has read. A rerun or continue-as-new changes the id.
    history_id: str
    # The number of the attempt that was its last turn, or None if the server may accept only a part of that turn.
    attempt: int | None = None
    receipt: Receipt | None = None

    def can_go_on_to(self, turn: Any) -> bool:
        """Return whether the instance can take this turn: it has the same history, and its last turn was accepted.

        The instance may be behind, if other workers have taken turns since. It then reads the entries that it
        missed.
        """
        accepted = self.attempt == turn.last_turn or (self.receipt is not None and self.receipt.is_valid)
        return bool(self.history_id == turn.execution and accepted)


class Turns:
    """Keeps up to `capacity` instances, and evicts the least recently used. Several threads may take turns at once."""

    def __init__(self, capacity: int, early_seconds: float = 0.02) -> None:
        """`early_seconds` is how long a turn's result may be kept back to run an entity's waiting calls."""
        self._capacity, self._early_seconds = capacity, early_seconds
        self._lock = threading.Lock()
        # By run id and stage name. An instance is removed from here for the length of its turn.
        self._cache: OrderedDict[tuple[str, str], _Cached] = OrderedDict()
        # For each turn in progress: its instance, and the id of its thread.
        self._active: dict[Attempt, tuple[WorkflowInstance, int]] = {}
        self._warned: set[str] = set()

    def take(
        self,
        handler: Handler[Any, Any],
        attempt: Attempt,
        read: Callable[[wire.ReadTaskRequest], wire.ReadTaskResponse],
    ) -> wire.Result:
        """Take the attempt's turn, and return its result. `read` fetches more of the history from the server."""
        task = attempt.task
        if not handler._offer.workflow:
            return stalled(f"{handler.name!r} was a workflow when this run began, and is now a plain handler")

        cached = self._find(handler, task)
        cached.attempt, cached.instance.loop.was_clock_read = task.attempt, False
        result = self._run(cached, attempt, lambda: _catch_up(cached.instance, task, read))
        if task.turn.waiting_calls and task.turn.records:
            early_turns.add_results(
                task, result, partial(self._run_early, handler, attempt), self._early_seconds
            )
        return result

    def instance_of(self, attempt: Attempt) -> WorkflowInstance | None:
        """Return the instance that this turn has left in the cache, if any."""
        cached = self._left_by(attempt)
        return None if cached is None else cached.instance

    def note_partial_report(self, attempt: Attempt) -> None:
        """Record that the server is sent only a part of what the turn's instance has done."""
        with self._lock:
            if (cached := self._left_by(attempt)) is not None:
                cached.attempt = None

    def feed(self, attempt: Attempt, record: HistoryRecord) -> wire.Result | None:
        """Feed one more entry to the turn's instance, and return the result. Return None if it has been evicted."""
        with self._lock:
            if (cached := self._left_by(attempt)) is None:
                return None
            del self._cache[attempt.task.run_id, attempt.task.stage]
        cached.attempt = None
        return self._run(cached, attempt, lambda: cached.instance.read(record))

    def _run(self, cached: _Cached, attempt: Attempt, feed: Callable[[], None]) -> wire.Result:
        """Call `feed`, which runs the code, and return what the code did."""
        instance, task, keep, began_at = cached.instance, attempt.task, False, time.monotonic()
        with self._lock:
            self._active[attempt] = (instance, threading.get_ident())

        try:
            feed()
            result = turn_result(instance)
            keep = not result.turn.HasField("end") and not instance.loop.is_deadlocked
        except (HistoryMismatch, _Interrupted) as mismatch:
            if not instance.loop.is_deadlocked:
                log.warning(
                    "workflow %r of run %s is stalled; the run's view says why", task.handler, task.run_id
                )
            result = stalled(str(mismatch))
        finally:
            with self._lock:
                del self._active[attempt]
            attempt.busy_seconds += time.monotonic() - began_at
            cached.receipt = attempt.receipt
            self._put_back((task.run_id, task.stage), cached, keep)
        return result

    def _run_early(
        self, handler: Handler[Any, Any], attempt: Attempt, run_id: str, record: HistoryRecord
    ) -> wire.Result | None:
        instance = WorkflowInstance(handler, run_id, None)
        with self._lock:
            self._active[attempt] = (instance, threading.get_ident())
        try:
            instance.read(record)
            result = turn_result(instance)
            return result if run_requests.ends_call(result) and not instance.loop.is_deadlocked else None
        except (HistoryMismatch, _Interrupted):
            return None
        finally:
            with self._lock:
                del self._active[attempt]
            instance.close()

    def check_for_deadlocks(self) -> None:
        """Warn of workflow code that runs for long without awaiting, and later stop it.

        Call this from another thread.
        """
        with self._lock:
            for attempt, (instance, thread) in self._active.items():
                busy = time.monotonic() - (instance.busy_since or time.monotonic())
                if instance.state.run_id != attempt.task.run_id:
                    # A call that runs ahead of its turn keeps back a finished result, and will have a turn of its own.
                    if busy > _EARLY_GIVE_UP_SECONDS and not instance.loop.is_deadlocked:
                        instance.loop.is_deadlocked = True
                        _interrupt(thread)
                    continue

                if busy > _WARN_SECONDS and attempt.handler not in self._warned:
                    self._warned.add(attempt.handler)
                    log.warning("%s", _deadlock_message(attempt.handler, _WARN_SECONDS))

                if busy > _GIVE_UP_SECONDS and not instance.loop.is_deadlocked:
                    instance.loop.is_deadlocked = True
                    attempt.give_up(
                        CancelReason.TIMEOUT, stalled(_deadlock_message(attempt.handler, _GIVE_UP_SECONDS))
                    )
                    _interrupt(thread)

    def close(self) -> None:
        self._capacity = 0
        self._evict()

    def _left_by(self, attempt: Attempt) -> _Cached | None:
        """Return the cache's entry for the attempt's workflow, unless another turn has put that entry there."""
        cached = self._cache.get((attempt.task.run_id, attempt.task.stage))
        return cached if cached is not None and cached.receipt is attempt.receipt else None

    def _find(self, handler: Handler[Any, Any], task: wire.Task) -> _Cached:
        with self._lock:
            cached = self._cache.pop((task.run_id, task.stage), None)
        if cached is not None and cached.can_go_on_to(task.turn):
            return cached

        if cached is not None:
            cached.instance.close()
        tick = task.scheduled_for.ToDatetime(UTC) if task.HasField("scheduled_for") else None
        return _Cached(WorkflowInstance(handler, task.run_id, tick), task.turn.execution)

    def _put_back(self, key: tuple[str, str], cached: _Cached, keep: bool) -> None:
        unwanted: _Cached | None = cached
        if keep:
            with self._lock:
                unwanted = self._cache.pop(key, None)
                self._cache[key] = cached
        if unwanted is not None:
            unwanted.instance.close()
        self._evict()

    def _evict(self) -> None:
        while True:
            with self._lock:
                if len(self._cache) <= self._capacity:
                    return
                _, oldest = self._cache.popitem(last=False)
            oldest.instance.close()


def _catch_up(
    instance: WorkflowInstance,
    task: wire.Task,
    read: Callable[[wire.ReadTaskRequest], wire.ReadTaskResponse],
) -> None:
    """Feed the instance every history record that it has not seen, or stop early if its code ends."""
    turn = task.turn
    instance.state.replay_until, instance.state.is_stopping = turn.replay_until, turn.is_stopping
    instance.state.published = dict(turn.published) if turn.published else {}
    instance.state.patches.markers.update(turn.patches)
    instance.state.renamed_fields.accept(turn.unmatched_names)

    def is_done() -> bool:
        has_seen_steps = instance.state.recorded_steps >= turn.step_count
        has_seen_enough = instance.state.entries >= turn.entry_count or instance.state.output.is_full
        return instance.loop.is_deadlocked or (has_seen_steps and (instance.has_ended or has_seen_enough))

    # The task carries only the records since the last accepted turn. They are usable only if the instance is
    # exactly at that point. Otherwise it fetches the history from where it is.
    is_warm = (instance.state.entries, instance.state.recorded_steps) == (turn.replay_until, turn.step_count)
    records, skipped = turn.records if is_warm else (), 0
    while True:
        for record in records:
            skipped += instance.has_ended and record.HasField("entry")
            instance.read(record)
            instance.ending.refuse_error_in_replay()
            if is_done():
                return
        if is_done():
            return

        cursor = {"entries": instance.state.entries + skipped, "steps": instance.state.recorded_steps}
        records = read(wire.ReadTaskRequest(history=cursor)).records


def _interrupt(thread: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Interrupted))


def _deadlock_message(name: str, seconds: float) -> str:
    return (
        f"workflow {name!r} has run for {seconds:g} s without awaiting a step; "
        "move slow or blocking work into a handler, and wait with asyncio.sleep"
    )
