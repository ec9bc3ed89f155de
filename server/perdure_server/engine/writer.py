"""Runs the engine on a thread of its own, and lets coroutines on the event loop send it commands.

The engine blocks on the database, so it cannot run on the event loop. Commands go to the thread through an inbox,
and answers come back through futures. No timer forms the batches: each transaction takes whatever arrived while the
previous one was committing, so an idle server adds no delay, and a busy one makes large batches.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Hashable
from math import inf
from typing import Any

from perdure._shared.auto_reset_event import AutoResetEvent
from perdure._shared.errors import Unavailable
from perdure_server.engine.batch import Answers
from perdure_server.engine.commands.base import Answer, Command, Withdraw
from perdure_server.engine.engine import Engine
from perdure_server.engine.load_shedding import LoadShedder
from perdure_server.engine.operations.operation_thread import OperationThread
from perdure_server.store.database import Database

_MAX_WAIT_SECONDS = 60
# If one iteration takes this long, the database is assumed to be unresponsive, and the server reports itself
# unhealthy.
_HUNG_SECONDS = 5
# An answer is sent within this many iterations of the event loop: one resumes its call, and one writes to its stream.
_ITERATIONS_TO_SEND = 2
_SEND_SECONDS = 0.005


class Writer:
    """The commit loop's thread. Call its methods from the event loop, unless they say otherwise."""

    def __init__(self, engine: Engine, database: Database) -> None:
        self._database = database
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        # One future for each command that was given to `ask` and has no answer yet. Only the event loop uses this.
        self._futures: dict[Command[Any], asyncio.Future[Any]] = {}
        # Any thread may append to the inbox. Only the writer's thread takes from it.
        self._inbox: deque[Command[Any]] = deque()
        self._load_shedder = LoadShedder()
        engine.observers.append(self._load_shedder.observe)
        self._arrived, self._sent = AutoResetEvent(), AutoResetEvent()
        engine.operations.submit = OperationThread(self._arrived.set).submit
        self._closing = False
        self._stopped = False
        # The monotonic time at which the current iteration counts as hung, or infinity between iterations.
        self._hung_at = inf
        # The latest time at which the next iteration should begin. If it begins much later, the server counts as having
        # been down.
        self._expected_at = self.now()
        self._thread = threading.Thread(target=self._run, name="perdure-writer", daemon=True)
        self._thread.start()

    def now(self) -> float:
        return self._database.clock.now()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_healthy(self) -> bool:
        """Whether the thread is running and the database is accepting its commits."""
        return self.is_alive and not self._engine.in_outage and time.monotonic() < self._hung_at

    def admit(self, fairness_key: Hashable) -> None:
        """Raise `Overloaded` if so many starts of runs are waiting that this caller's start must be refused."""
        self._load_shedder.admit(fairness_key)

    async def ask(self, command: Command[Answer], wait_seconds: float | None = None) -> Answer:
        """Send the command, and return its answer or raise its error.

        A command that waits for an event gives up after `wait_seconds`. If the caller is cancelled, the command's wait
        is ended. If the command already had an answer, `Command.undo` reverses it, as by releasing leased tasks.
        """
        if self._closing:
            raise Unavailable("the server is shutting down")

        future = self._futures[command] = self._loop.create_future()
        self._load_shedder.add(command)
        timer = None
        if wait_seconds is None:
            self._send(command)
        elif wait_seconds > 0:
            self._send(command)
            timer = self._loop.call_later(min(wait_seconds, _MAX_WAIT_SECONDS), self.withdraw, command)
        else:
            self._send(command, Withdraw(command))

        try:
            answer: Answer = await future
        except asyncio.CancelledError:
            if future.cancelled():
                command.is_abandoned = True
                self.withdraw(command)
            elif future.exception() is None:
                self._undo(command, future.result())
            raise
        finally:
            if timer is not None:
                timer.cancel()
        return answer

    def tell(self, command: Command[Any]) -> None:
        """Send a command without waiting for its answer. Any thread may call this."""
        self._send(command)

    def withdraw(self, command: Command[Any]) -> None:
        """End the command's wait.

        The withdrawal goes through the inbox like any command, so it cannot race with an answer that is on its way.
        """
        if command in self._futures:
            self._send(Withdraw(command))

    def close(self) -> None:
        """Refuse new calls of `ask`, and end the wait of every unanswered command."""
        self._closing = True
        for command in list(self._futures):
            self.withdraw(command)

    async def stop(self, timeout: float) -> None:
        """Wait up to `timeout` for the thread to finish the commands that it has accepted.

        If the database hangs, those commands are abandoned. That is safe, because none of them was acknowledged.
        """
        self._stopped = True
        self._arrived.set()
        await asyncio.to_thread(self._thread.join, timeout)

    def _send(self, *commands: Command[Any]) -> None:
        self._inbox.extend(commands)
        self._arrived.set()

    def _undo(self, command: Command[Any], answer: Any) -> None:
        if undoing := command.undo(answer):
            self._send(undoing)

    def _deliver(self, answers: Answers) -> None:
        """Pass the engine's answers to their futures. This runs on the event loop."""
        for command, answer in answers.items():
            future = self._futures.pop(command, None)
            if future is None:
                continue

            self._load_shedder.remove(command)
            if future.cancelled():
                if not isinstance(answer, Exception):
                    self._undo(command, answer)
            elif isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(answer)
        self._note_sent_after(_ITERATIONS_TO_SEND)

    def _note_sent_after(self, iterations: int) -> None:
        if iterations:
            self._loop.call_soon(self._note_sent_after, iterations - 1)
        else:
            self._sent.set()

    def _run(self) -> None:
        while self._inbox or self._engine.has_queued_commands or not self._stopped:
            if not self._inbox:
                self._idle()

            self._detect_downtime()
            arrived = [self._inbox.popleft() for _ in range(len(self._inbox))]
            self._hung_at = time.monotonic() + _HUNG_SECONDS
            answers = self._engine.run_once(arrived, self.now())
            self._hung_at = inf
            if answers:
                self._hand_over(answers)

    def _hand_over(self, answers: Answers) -> None:
        """Give the answers to the event loop and, if there is more to do, let it send them first.

        The next batch would otherwise hold the GIL, and workers would sit idle until that batch had ended too.
        """
        self._sent.wait(0)
        self._loop.call_soon_threadsafe(self._deliver, answers)
        if self._inbox or self._engine.has_queued_commands:
            self._sent.wait(_SEND_SECONDS)

    def _idle(self) -> None:
        # The wall clock can jump forward, so wake up regularly even if the next timer is far away.
        sleep = min(max(self._engine.wake_at - self.now(), 0), _MAX_WAIT_SECONDS)
        self._expected_at += sleep
        self._arrived.wait(sleep)

    def _detect_downtime(self) -> None:
        """Tell the engine if this iteration is very late, because no worker could renew a lease in the meantime.

        The cause can be a slow transaction, a suspended process or a jump of the clock.
        """
        now = self.now()
        if now - self._expected_at > self._engine.lease_seconds / 3:
            self._engine.note_downtime()
        self._expected_at = now
