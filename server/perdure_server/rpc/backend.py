"""What the edges work through: access, commands for the commit loop, and views."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from perdure._shared.errors import Overloaded, PerdureError
from perdure_server.engine.commands.base import Answer, Command
from perdure_server.engine.writer import Writer
from perdure_server.rpc.access import Caller, Keyring
from perdure_server.rpc.budget import Budget
from perdure_server.rpc.detached import detached
from perdure_server.rpc.worker_registry import Roster
from perdure_server.store.database import READERS, Database
from perdure_server.store.errors import HalfWritten
from perdure_server.views.reader import ViewReader

Request = TypeVar("Request")
View = TypeVar("View")

_HALF_WRITTEN_TRIES, _HALF_WRITTEN_SECONDS = 600, 0.05


class Backend:
    def __init__(self, database: Database, writer: Writer, roster: Roster) -> None:
        self.database = database
        self.writer = writer
        self.roster = roster
        self.keyring = Keyring(database)
        self.is_closing = False
        self._readers = ThreadPoolExecutor(READERS, thread_name_prefix="perdure-reader")
        # No caller gets every thread, so another's view need not wait for a slow one to end.
        self._reader_turns = Budget("views in progress", share=READERS // 2, total=READERS)
        # Held while a batch of starts is handed to the commit loop.
        self.starting = asyncio.Lock()

    @property
    def is_ready(self) -> bool:
        return self.writer.is_well and not self.is_closing

    async def ask(
        self, caller: Caller, command: Command[Answer], wait_seconds: float | None = None
    ) -> Answer:
        """Have the commit loop carry out a command in this caller's turn."""
        command.flow = caller.flow
        return await _outcome(self.writer.ask(command, wait_seconds))

    async def view(
        self, caller: Caller, read: Callable[[ViewReader, Request], View], request: Request
    ) -> View:
        """A view of a run waits while a large operation is half written, so that it sees all of that or none."""
        for _ in range(_HALF_WRITTEN_TRIES):
            with suppress(HalfWritten):
                return await self._view(caller, read, request)
            await asyncio.sleep(_HALF_WRITTEN_SECONDS)
        raise Overloaded("the server is still storing a large change to the run")

    async def _view(
        self, caller: Caller, read: Callable[[ViewReader, Request], View], request: Request
    ) -> View:
        turn = await self._reader_turns.take(caller.flow)
        local = self.roster.local(caller.app)

        def look() -> View:
            with self.database.viewing() as connection:
                return read(ViewReader(connection, caller.app, self.writer.now(), local), request)

        looking = detached(asyncio.get_running_loop().run_in_executor(self._readers, look))
        # The thread goes on even if the caller leaves, and the turn lasts as long.
        looking.add_done_callback(lambda _: turn.release())
        return await _outcome(asyncio.shield(looking))

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self.keyring.close()


async def _outcome(work: Awaitable[Answer]) -> Answer:
    """Await work that another thread does, and raise a refusal as a copy that has no history.

    The original is in a reference cycle with the frames that it passed through. Those hold the request, which
    would stay in memory until the garbage collector next runs.
    """
    try:
        return await work
    except PerdureError as error:
        error.__traceback__ = error.__context__ = error.__cause__ = None
        raise copy.copy(error) from None
