"""What the edges work through: access, commands for the commit loop, and views."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from perdure_server.engine.commands import Answer, Command
from perdure_server.engine.writer import Writer
from perdure_server.rpc.access import Caller, Keyring
from perdure_server.rpc.roster import Roster
from perdure_server.store.database import READERS, Database
from perdure_server.views.common import Look

Request = TypeVar("Request")
View = TypeVar("View")


class Backend:
    def __init__(self, database: Database, writer: Writer, roster: Roster) -> None:
        self.database = database
        self.writer = writer
        self.roster = roster
        self.keyring = Keyring(database)
        self.is_closing = False
        self._readers = ThreadPoolExecutor(READERS, thread_name_prefix="perdure-reader")

    async def ask(
        self, caller: Caller, command: Command[Answer], wait_seconds: float | None = None
    ) -> Answer:
        """Have the commit loop carry out a command in this caller's turn."""
        command.flow = caller.flow
        return await self.writer.ask(command, wait_seconds)

    async def view(self, app: str, read: Callable[[Look, Request], View], request: Request) -> View:
        local = self.roster.local(app)

        def look() -> View:
            with self.database.reading() as connection:
                return read(Look(connection, app, self.writer.now(), local), request)

        return await asyncio.get_running_loop().run_in_executor(self._readers, look)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self.keyring.close()
