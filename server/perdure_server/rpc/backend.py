"""What serves a gRPC or HTTP call: the API keys, the commit loop, and the threads that read views."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from perdure._shared.errors import DataLoss, Overloaded, PerdureError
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
        # A StartRuns call holds this lock while its starts are being submitted to the commit loop.
        self.starting = asyncio.Lock()

    @property
    def is_ready(self) -> bool:
        return self.writer.is_healthy and not self.is_closing

    async def ask(
        self, caller: Caller, command: Command[Answer], wait_seconds: float | None = None
    ) -> Answer:
        """Submit a command to the commit loop under this caller's fairness key, and return the command's answer."""
        command.fairness_key = caller.fairness_key
        return await _outcome(self.writer.ask(command, wait_seconds))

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

    async def read_briefly(
        self, caller: Caller, read: Callable[[ViewReader, Request], View], request: Request
    ) -> View:
        """Like `view`, for a few index lookups that read no run. They need not wait for the log to be truncated."""
        return await self._view(caller, read, request, is_brief=True)

    async def _view(
        self,
        caller: Caller,
        read: Callable[[ViewReader, Request], View],
        request: Request,
        *,
        is_brief: bool = False,
    ) -> View:
        reservation = await self._reader_threads.take(caller.fairness_key)
        local = self.workers.local(caller.app)

        def run_read() -> View:
            try:
                with self.database.reading() if is_brief else self.database.viewing() as connection:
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
                    result = await self.view(caller, lambda look, read: read(look.connection), wanted)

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
