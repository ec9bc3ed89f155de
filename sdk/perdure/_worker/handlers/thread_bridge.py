"""Passes one attempt's calls back and forth between its task on the event loop and its thread.

Middleware and handlers may each be async or plain, in any order. So async code may have to call a plain function on
a thread, which may in turn have to wait for async code on the loop.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from perdure._worker.attempt import Attempt
from perdure._worker.thread_pool import Job, ThreadPool

T = TypeVar("T")
# Called on the attempt's thread. It blocks until the attempt's task has awaited the function, and returns the result.
RunOnLoop = Callable[[Callable[[], Awaitable[Any]]], Any]


class _Request(NamedTuple):
    """A request from the attempt's thread, for the attempt's task to await `function`."""

    function: Callable[[], Awaitable[Any]]
    variables: contextvars.Context
    answer: Future[Any]
    # Plain calls for the thread to run while it waits. None tells the thread that `answer` is ready.
    jobs: SimpleQueue[Job | None]


class ThreadBridge:
    """Gives an attempt a single thread: while that thread waits for the loop, it runs any nested plain calls."""

    def __init__(self, attempt: Attempt, threads: ThreadPool, loop: asyncio.AbstractEventLoop) -> None:
        self._attempt = attempt
        self._threads = threads
        self._loop = loop
        self._open_requests: list[_Request] = []

    async def run_on_thread(self, function: Callable[[RunOnLoop], T]) -> T:
        """Run `function` on the attempt's thread, and return its result.

        A thread can't be interrupted, so a cancellation takes effect only when the function calls the loop or ends.
        """
        # The thread's requests arrive here, and then None when the function has ended.
        inbox: asyncio.Queue[_Request | None] = asyncio.Queue()
        variables = contextvars.copy_context()
        returned: list[T] = []
        raised: list[BaseException] = []

        def job() -> None:
            self._attempt.thread = threading.get_ident()
            try:
                returned.append(variables.run(function, partial(self._run_on_loop, inbox)))
            except BaseException as error:
                raised.append(error)
            self._attempt.thread = None
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                self._loop.call_soon_threadsafe(inbox.put_nowait, None)

        if self._open_requests:
            self._open_requests[-1].jobs.put(job)
        else:
            self._threads.start(job)

        await self._serve_requests(inbox)
        if raised:
            raise raised.pop()
        return returned[0]

    def _run_on_loop(
        self, inbox: asyncio.Queue[_Request | None], function: Callable[[], Awaitable[Any]]
    ) -> Any:
        request = _Request(function, contextvars.copy_context(), Future(), SimpleQueue())
        self._attempt.thread = None
        self._loop.call_soon_threadsafe(inbox.put_nowait, request)
        for job in iter(request.jobs.get, None):
            job()

        self._attempt.thread = threading.get_ident()
        return request.answer.result()

    async def _serve_requests(self, inbox: asyncio.Queue[_Request | None]) -> None:
        cancellation: asyncio.CancelledError | None = None
        while True:
            try:
                request = await inbox.get()
            except asyncio.CancelledError as error:
                if self._threads.is_closed:
                    raise
                cancellation = error
                continue

            if request is None:
                break
            if cancellation is None:
                await self._answer(request)
            else:
                request.answer.set_exception(cancellation)
            request.jobs.put(None)

        if cancellation is not None:
            raise cancellation

    async def _answer(self, request: _Request) -> None:
        # The async code sees the context variables that the thread has set.
        resets = [variable.set(value) for variable, value in request.variables.items()]
        self._open_requests.append(request)
        try:
            request.answer.set_result(await request.function())
        except BaseException as error:
            request.answer.set_exception(error)
            if self._threads.is_closed:
                request.jobs.put(None)
                raise
        finally:
            self._open_requests.remove(request)
        for token in resets:
            token.var.reset(token)
