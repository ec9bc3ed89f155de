"""The application: it starts runs, signals them and awaits them, and notes each answer in the ledger."""

import asyncio
import time
from collections.abc import Callable
from math import inf
from random import Random

from mayhem.ledger import Event, Writer
from mayhem.workload import job
from perdure import AsyncClient

_MOST_WAITING = 500
_STUCK_SECONDS = 60
_SPARE_SECONDS = 6
_LEAST_RATE = 10
_TICK_SECONDS = 0.05


class Callers:
    def __init__(self, client: AsyncClient, ledger: Writer, seed: int) -> None:
        self.offered = 0
        self._client = client
        self._ledger = ledger
        self._random = Random(seed)
        self._calls: set[asyncio.Task[None]] = set()

    @property
    def waiting(self) -> int:
        return len(self._calls)

    @property
    def answered(self) -> int:
        return self.offered - self.waiting

    async def offer(self, runs: int, seconds_left: Callable[[], float], deadline: float) -> None:
        """Spread the runs over the time that the faults still need, and add more if they need longer.

        Give up if the servers get nowhere.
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
                call = asyncio.create_task(self.call(self.offered))
                self._calls.add(call)
                call.add_done_callback(self._calls.remove)
                self.offered, offered_at = self.offered + 1, now

    async def finish(self, seconds: float) -> None:
        """Wait for the answers. The checks will miss those that don't come."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=seconds)
        for call in self._calls:
            call.cancel()

    async def call(self, number: int) -> None:
        pipeline, _, signals = job(number)
        # Without a key, only the request's id keeps a repeated start from making a second run.
        key = self._random.choice([None, f"run {number}"])
        # Some signals come before their wait, and some after.
        pauses = [self._random.uniform(0, 0.5) for _ in signals]

        run_id = ""
        try:
            run = await self._client.start(pipeline, idempotency_key=key, labels={"number": str(number)})
            run_id = run.id
            self._ledger.note(Event.STARTED, run_id, detail=number)

            for pause, payload in zip(pauses, signals, strict=True):
                await asyncio.sleep(pause)
                await run.signal("go", payload)
                self._ledger.note(Event.SIGNALLED, run_id, detail=payload)

            self._ledger.note(Event.ANSWERED, run_id, detail=await run.result())
        except Exception as error:
            self._ledger.note(Event.REFUSED, run_id, detail=f"{type(error).__name__}: {error}")
