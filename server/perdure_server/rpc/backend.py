"""What the edges work through: commands for the commit loop, and views."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from perdure_server.engine.writer import Writer
from perdure_server.rpc.roster import Roster
from perdure_server.store.database import READERS, Database
from perdure_server.views.common import Look

Request = TypeVar("Request")
View = TypeVar("View")


class Backend:
    def __init__(self, database: Database, writer: Writer, roster: Roster) -> None:
        self.writer = writer
        self.roster = roster
        self._database = database
        self._readers = ThreadPoolExecutor(READERS, thread_name_prefix="perdure-reader")

    async def view(self, app: str, read: Callable[[Look, Request], View], request: Request) -> View:
        served = self.roster.served(app)

        def look() -> View:
            with self._database.reading() as connection:
                return read(Look(connection, app, self.writer.now(), served), request)

        return await asyncio.get_running_loop().run_in_executor(self._readers, look)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
