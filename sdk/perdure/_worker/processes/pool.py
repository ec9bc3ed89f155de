"""The worker's child processes. Each can run any handler that has `process=True`, one attempt at a time.

The pool has no limit of its own. Each such handler has `slots`, so the worker never leases more attempts than that,
and a child is started only when every other one is busy.
"""

import asyncio
import sys
import threading
import time
from contextlib import AsyncExitStack

from perdure._app.app import App
from perdure._context.cancellation import CancellationToken
from perdure._shared.errors import InvalidRequest
from perdure._worker.processes.channel import Channel
from perdure._worker.processes.imports import refuse_to_serve_during_import
from perdure._worker.processes.kept_process import KeptProcess, describe_exit
from perdure._worker.processes.plan import Plan

_CANCEL_CHECK_SECONDS = 0.05
# How long the idle children have to leave their lifespans when the worker stops.
_EXIT_SECONDS = 2


class ProcessDied(Exception):
    """A child process ended, or could not start, when an attempt needed it."""


class Child(KeptProcess):
    def __init__(self) -> None:
        super().__init__("perdure._worker.processes.child", sys.argv)
        self.channel = Channel(self.socket)
        self.is_loaded = False


class ProcessPool:
    def __init__(self, app: App) -> None:
        """Raise `InvalidRequest` if a handler can't be run in a child process."""
        refuse_to_serve_during_import()
        self._plan = Plan.of(app)
        self._lock = threading.Lock()
        self._children: set[Child] = set()
        self._idle: list[Child] = []
        self._is_closed = False

    async def open(self, stack: AsyncExitStack, *, is_lazy: bool) -> None:
        """Start the first child, which shows that the handlers can be loaded. `stack` will close the pool."""
        if not self._plan.handlers:
            return
        stack.push_async_callback(asyncio.to_thread, self._close)
        if is_lazy:
            return
        try:
            self.give_back(await asyncio.to_thread(self.take, CancellationToken()))
        except ProcessDied as error:
            names = ", ".join(map(repr, self._plan.handlers))
            raise InvalidRequest(f"cannot run {names} with process=True: {error}") from None

    def take(self, token: CancellationToken) -> Child:
        """Return a child that is ready for a call. The caller must `give_back` or `discard` it."""
        while (child := self._idle_or_new()).is_loaded:
            # An idle child sends nothing, so this one has died.
            if not child.channel.is_readable():
                return child
            self.discard(child)

        while not child.channel.is_readable(_CANCEL_CHECK_SECONDS):
            if token.cancelled:
                # The child goes on loading. Otherwise a timeout shorter than the imports could never be met.
                self.give_back(child)
                token.raise_if_cancelled()

        loaded = child.channel.receive()
        if loaded is None or loaded.problem:
            status = self.discard(child, kill=loaded is not None)
            problem = loaded.problem if loaded else f"it {describe_exit(status)}"
            raise ProcessDied(f"a child process could not start: {problem}")
        child.is_loaded = True
        return child

    def give_back(self, child: Child) -> None:
        with self._lock:
            if not self._is_closed:
                # Children are taken from the end, so one that is ready is used before one that is still loading.
                self._idle.insert(len(self._idle) if child.is_loaded else 0, child)
                return
        self.discard(child)

    def discard(self, child: Child, *, kill: bool = True) -> int:
        """Wait until the child and its descendants are gone, and return its exit status.

        Without `kill`, a child that has closed its socket gets a moment to exit, so that its own status is known.
        """
        if not kill:
            child.wait_briefly(_EXIT_SECONDS)
        child.kill()
        status = child.wait()
        child.channel.close()
        with self._lock:
            self._children.discard(child)
        return status

    def _idle_or_new(self) -> Child:
        with self._lock:
            if self._is_closed:
                raise ProcessDied("the worker has stopped")
            if self._idle:
                return self._idle.pop()
            try:
                child = Child()
            except OSError as error:
                raise ProcessDied(f"a child process could not start: {error}") from None
            self._children.add(child)
        child.channel.send(self._plan)
        return child

    def _close(self) -> None:
        with self._lock:
            self._is_closed = True
            idle, self._idle = self._idle, []
            busy = self._children.difference(idle)

        for child in busy:
            child.kill()
        for child in idle:
            child.channel.stop_sending()
        deadline = time.monotonic() + _EXIT_SECONDS
        for child in idle:
            if child.is_loaded:
                child.wait_briefly(deadline - time.monotonic())
            self.discard(child)
        for child in busy:
            child.wait()
