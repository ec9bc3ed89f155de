"""Sends an action to each of the counted runs, a few at a time, until all are done or something stops it."""

import asyncio
import signal
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from perdure import AsyncClient, Conflict, NotFound, PerdureError, Unauthorized, Unavailable
from perdure._client.drivers import AsyncDriver, Call, CallSequence, SubClient, operation
from perdure._client.request_ids import request_id
from perdure._shared.errors import Overloaded
from perdure.v1.run_pb2 import RUN_STATUS_CANCELLING
from perdure_server.cli.bulk.actions import Action
from perdure_server.cli.bulk.outcomes import Outcome
from perdure_server.cli.bulk.report import Report
from perdure_server.cli.bulk.selection import CountedRun

# This many requests share a commit on the server, and still leave room for other callers' work.
_AT_ONCE = 32
_SECONDS_BETWEEN_UPDATES = 0.1
_SECONDS_FOR_LAST_ANSWERS = 5


class _Caller(SubClient, AsyncDriver):
    """Gives the server's reply, which `Run.cancel` drops although it says whether the run has ended."""

    @operation
    def call(self, method: str, request: Any) -> CallSequence[Any]:
        return (yield Call(method, request))


class Sender:
    def __init__(self, action: Action, report: Report, *, force: bool) -> None:
        self._action, self._report, self._force = action, report, force
        self._key_locks = WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        self.is_interrupted = False
        # An error that every other run would meet too, such as a lost server or a key with the wrong role.
        self.fatal_error: PerdureError | None = None

    def send(self, runs: Iterator[CountedRun], address: str, timeout: float) -> None:
        # Ctrl-C only sets a flag, so that the requests which are under way can still be counted.
        previous = signal.signal(signal.SIGINT, self._interrupt)
        try:
            asyncio.run(self._send_all(runs, address, timeout))
        finally:
            signal.signal(signal.SIGINT, previous)

    def _interrupt(self, *_: object) -> None:
        self.is_interrupted = True

    def _is_stopping(self) -> bool:
        return self.is_interrupted or self.fatal_error is not None

    async def _send_all(self, runs: Iterator[CountedRun], address: str, timeout: float) -> None:
        async with AsyncClient(address, timeout=timeout) as client:
            tasks = [asyncio.create_task(self._send_one_by_one(client, runs)) for _ in range(_AT_ONCE)]
            busy = set(tasks)
            while busy and not self._is_stopping():
                self._report.show_progress()
                _, busy = await asyncio.wait(busy, timeout=_SECONDS_BETWEEN_UPDATES)

            if busy:
                self._report.say("Stopping, once the requests that were sent have been answered.")
                _, busy = await asyncio.wait(busy, timeout=_SECONDS_FOR_LAST_ANSWERS)
            for task in busy:
                task.cancel()
            for ending in await asyncio.gather(*tasks, return_exceptions=True):
                if isinstance(ending, Exception):
                    raise ending

    async def _send_one_by_one(self, client: AsyncClient, runs: Iterator[CountedRun]) -> None:
        while not self._is_stopping() and (run := next(runs, None)):
            async with self._lock_for(run):
                if self._is_stopping():
                    return
                try:
                    outcome, reason = await self._send_one(client, run.id, run.version)
                except asyncio.CancelledError:
                    self._report.add(run.id, Outcome.UNKNOWN, "the request may have been applied")
                    raise
                self._report.add(run.id, outcome, reason)

    def _lock_for(self, run: CountedRun) -> asyncio.Lock:
        """Requests that are under way together may be applied in any order, so those of one key take turns."""
        if run.key is None or not self._action.keeps_order:
            return asyncio.Lock()
        return self._key_locks.setdefault((run.name, run.key), asyncio.Lock())

    async def _send_one(self, client: AsyncClient, run_id: str, version: int) -> tuple[Outcome, str]:
        request = self._action.request_type(
            run_id=run_id, force=self._force, seen_version=version, request_id=request_id()
        )
        try:
            reply = await _Caller(client).call(self._action.method, request)
        except (Conflict, NotFound) as error:
            is_needed = await self._is_still_needed(client, run_id)
            return Outcome.REFUSED if is_needed else Outcome.UNNEEDED, str(error)
        except PerdureError as error:
            is_unanswered = isinstance(error, Unavailable) and not isinstance(error, Overloaded)
            if is_unanswered or isinstance(error, Unauthorized):
                self.fatal_error = error
            return Outcome.UNKNOWN if is_unanswered else Outcome.REFUSED, str(error)

        is_cancelling = getattr(reply, "status", None) == RUN_STATUS_CANCELLING
        return Outcome.CANCELLING if is_cancelling else Outcome.DONE, ""

    async def _is_still_needed(self, client: AsyncClient, run_id: str) -> bool:
        """Whether a run that has refused is still one that the action is for. In doubt, it is."""
        try:
            return bool(await client.runs(id_prefix=run_id, status=self._action.applies_to))
        except PerdureError:
            return True
