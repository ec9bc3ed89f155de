"""What serves a gRPC or HTTP call: the API keys, the commit loop, and the threads that read views."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from perdure._shared.errors import DataLoss, Overloaded, PerdureError, Unavailable
from perdure_server.engine.commands.base import Answer, Command
from perdure_server.engine.commands.policy_changes import Script
from perdure_server.engine.writer import Writer
from perdure_server.rpc.auth.access import Caller, Keyring
from perdure_server.rpc.blobs import Blobs
from perdure_server.rpc.detached import detached
from perdure_server.rpc.overload.budget import Budget
from perdure_server.rpc.worker_registry import WorkerRegistry
from perdure_server.store.blobs.blob_store import BlobStore
from perdure_server.store.database import READERS, Database
from perdure_server.store.errors import Damaged, HalfWritten
from perdure_server.views.reader import ViewReader

Request = TypeVar("Request")
View = TypeVar("View")

_HALF_WRITTEN_TRIES, _HALF_WRITTEN_SECONDS = 600, 0.05


class Backend:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        workers: WorkerRegistry,
        blob_store: BlobStore | None,
        public_url: Callable[[], Awaitable[str]],
    ) -> None:
        """`public_url` gives the address at which others reach the HTTP port, or "" if that is not known."""
        self.public_url = public_url
        self.database = database
        self.writer = writer
        self.workers = workers
        self.keyring = Keyring(database)
        self.blobs = Blobs(self, blob_store)
        self.is_closing = False
        self._readers = ThreadPoolExecutor(READERS, thread_name_prefix="perdure-reader")
        # One caller may use only half of the reader threads, so that its slow views cannot block other callers.
        self._reader_threads = Budget("views in progress", share=READERS // 2, total=READERS)
        self._submitting_batch = asyncio.Lock()

    @property
    def is_ready(self) -> bool:
        return self.writer.is_healthy and not self.is_closing

    async def ask(
        self, caller: Caller, command: Command[Answer], wait_seconds: float | None = None
    ) -> Answer:
        """Submit a command to the commit loop under this caller's fairness key, and return the command's answer."""
        command.fairness_key = caller.fairness_key
        return await _outcome(self.writer.ask(command, wait_seconds))

    async def ask_batch(
        self, caller: Caller, ask: Callable[[Request], Awaitable[Answer]], requests: Iterable[Request]
    ) -> list[Answer | PerdureError]:
        """Have `ask` submit a command for each request, and return each request's answer or refusal, in order.

        An outage or an overload is raised instead, so that the caller sends the whole batch again.
        """
        # One batch is submitted at a time, so that `admit` counts the commands of all earlier batches as load.
        async with self._submitting_batch:
            self.writer.admit(caller.fairness_key)
            asking = asyncio.gather(*map(ask, requests), return_exceptions=True)
            # Let each task run as far as submitting its command.
            await asyncio.sleep(0)

        outcomes: list[Answer | PerdureError] = []
        for outcome in await asking:
            if isinstance(outcome, Unavailable):
                raise outcome
            if isinstance(outcome, BaseException) and not isinstance(outcome, PerdureError):
                raise outcome
            outcomes.append(outcome)
        return outcomes

    async def view(
        self, caller: Caller, read: Callable[[ViewReader, Request], View], request: Request
    ) -> View:
        """Run `read` on a reader thread, and return its result.

        A large change to a run is stored in several transactions. If the read finds such a change only partly
        stored, it is retried, so that a view sees all of the change or none of it.
        """
        for _ in range(_HALF_WRITTEN_TRIES):
            try:
                return await self._view(caller, read, request)
            except HalfWritten:
                await asyncio.sleep(_HALF_WRITTEN_SECONDS)
        raise Overloaded("the server is still storing a large change to the run")

    async def quick_view(
        self, caller: Caller, read: Callable[[ViewReader, Request], View], request: Request
    ) -> View:
        """Like `view`, for a few index lookups that read no run.

        Unlike a view, this does not wait for SQLite's write-ahead log to be truncated, and is never retried.
        """
        return await self._view(caller, read, request, is_quick=True)

    async def _view(
        self,
        caller: Caller,
        read: Callable[[ViewReader, Request], View],
        request: Request,
        *,
        is_quick: bool = False,
    ) -> View:
        reservation = await self._reader_threads.take(caller.fairness_key)
        local = self.workers.local(caller.app)

        def run_read() -> View:
            try:
                with self.database.reading() if is_quick else self.database.viewing() as connection:
                    return read(ViewReader(connection, caller.app, self.writer.now(), local), request)
            except Damaged as error:
                raise DataLoss(str(error)) from None

        reading = detached(asyncio.get_running_loop().run_in_executor(self._readers, run_read))
        # The thread keeps running if the call is cancelled, so it stays reserved until it is done.
        reading.add_done_callback(lambda _: reservation.release())
        return await _outcome(asyncio.shield(reading))

    async def run_script(self, caller: Caller, script: Script) -> None:
        """Carry out each command and read that the script yields, and send it the result."""
        result = None
        with suppress(StopIteration):
            while True:
                wanted = script.send(result)
                if isinstance(wanted, Command):
                    result = await self.ask(caller, wanted)
                else:
                    result = await self.view(caller, lambda reader, read: read(reader.connection), wanted)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self.keyring.close()
        self.blobs.close()


async def _outcome(work: Awaitable[Answer]) -> Answer:
    """Await work that another thread does. If it raises a `PerdureError`, raise a copy that has no traceback.

    The original error is in a reference cycle with the frames of its traceback. Those frames refer to the request,
    which would stay in memory until the garbage collector next runs.
    """
    try:
        return await work
    except PerdureError as error:
        error.__traceback__ = error.__context__ = error.__cause__ = None
        raise copy.copy(error) from None
