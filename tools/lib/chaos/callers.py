"""Plays the user's application: it starts runs, signals them, awaits them, and records each answer in the ledger."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from random import Random
from typing import Any

from lib.chaos.bank.tellers import Tellers
from lib.chaos.deployment import Loss
from lib.chaos.evidence import stored_signals
from lib.chaos.handlers import Output
from lib.chaos.ledger import Event, Writer
from lib.chaos.workload import job
from perdure import AsyncClient, AsyncRun, NotFound

_MOST_WAITING = 500
_STUCK_SECONDS = 60
_SPARE_SECONDS = 6
_LEAST_RATE = 10
_TICK_SECONDS = 0.05


@dataclass
class _Listener:
    """A run that needs signals."""

    run: AsyncRun[Any]
    wanted: int
    last_signalled_at: float = 0
    # A task holds this lock while it sends signals to the run.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Callers:
    def __init__(self, client: AsyncClient, ledger: Writer, seed: int) -> None:
        self.offered = 0
        self.tellers = Tellers(client, ledger, seed)
        self._client = client
        self._ledger = ledger
        self._random = Random(seed)
        self._calls: set[asyncio.Task[None]] = set()
        self._listeners: list[_Listener] = []
        # Values for the signals that replace lost ones. The values differ from those of all other signals, so the
        # checks notice a result that was computed from a lost signal.
        self._new_values = itertools.count(10**9)

    @property
    def waiting(self) -> int:
        return len(self._calls)

    @property
    def answered(self) -> int:
        return self.offered - self.waiting

    async def offer(self, runs: int, seconds_left: Callable[[], float], deadline: float) -> None:
        """Start `runs` runs, spread over the time that the faults are expected to go on, which `seconds_left` gives.

        If the faults go on longer, keep starting more runs. Stop early at `deadline`, or if for a whole minute no run
        could be started because `_MOST_WAITING` runs were still unanswered.
        """
        due = rate = 0.0
        last_tick = offered_at = time.monotonic()
        while (left := seconds_left()) or self.offered < runs:
            if last_tick > min(deadline, offered_at + _STUCK_SECONDS):
                return

            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()

            if left:
                rate = (runs - due) / (left + _SPARE_SECONDS)
            due += max(rate, _LEAST_RATE) * (now - last_tick)
            due, last_tick = min(due, inf if left else runs, self.offered + _MOST_WAITING - self.waiting), now

            while self.offered < int(due):
                call = asyncio.create_task(self._call_and_transfer(self.offered))
                self._calls.add(call)
                call.add_done_callback(self._calls.remove)
                self.offered, offered_at = self.offered + 1, now

    async def finish(self, seconds: float) -> None:
        """Wait up to `seconds` for the runs' results. The checks report each run whose result did not come."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=seconds)
        for call in self._calls:
            call.cancel()

    async def _call_and_transfer(self, number: int) -> None:
        await asyncio.gather(self.call(number), self.tellers.transfer(number))

    async def call(self, number: int) -> None:
        pipeline, signals = job(number).pipeline, job(number).signals
        # Some starts have no idempotency key. Then only the request id keeps a retry from making a second run.
        key = self._random.choice([None, f"run {number}"])
        # Random pauses make some signals arrive before the run waits for them, and some after.
        pauses = [self._random.uniform(0, 0.5) for _ in signals]

        run_id, asked_at = "", time.time()
        try:
            run = await self._client.start(pipeline, idempotency_key=key, labels={"number": str(number)})
            run_id = run.id
            self._ledger.note(Event.STARTED, run_id, detail=number, asked_at=asked_at)

            if signals:
                self._listeners.append(listener := _Listener(run, len(signals)))
                async with listener.lock:
                    for pause, payload in zip(pauses, signals, strict=True):
                        await asyncio.sleep(pause)
                        await self._signal(listener, payload)

            asked_at = time.time()
            self._ledger.note(Event.ANSWERED, run_id, detail=await run.result(), asked_at=asked_at)
        except Exception as error:
            self._ledger.note(Event.REFUSED, run_id, detail=f"{type(error).__name__}: {error}")

    async def resend_lost_signals(self, losses: Sequence[Loss]) -> None:
        """After each data loss, send new signals in place of the lost ones, so that their runs can end.

        The injector appends to `losses` while this coroutine runs.
        """
        async with asyncio.TaskGroup() as tasks:
            for index in itertools.count():
                while len(losses) <= index:
                    await asyncio.sleep(_TICK_SECONDS)
                for listener in self._listeners:
                    if listener.last_signalled_at > losses[index].since or listener.lock.locked():
                        tasks.create_task(self._replace_lost_signals(listener))

    async def _replace_lost_signals(self, listener: _Listener) -> None:
        async with listener.lock:
            # The whole run may have been lost. The checks decide whether that was allowed.
            with suppress(NotFound):
                view = await listener.run.view()
                for _ in range(listener.wanted - len(stored_signals(view)) - view.unread_signal_count):
                    await self._signal(listener, {"value": next(self._new_values)})

    async def _signal(self, listener: _Listener, payload: Output) -> None:
        asked_at = time.time()
        await listener.run.signal("go", payload)
        self._ledger.note(Event.SIGNALLED, listener.run.id, detail=payload, asked_at=asked_at)
        listener.last_signalled_at = time.time()
