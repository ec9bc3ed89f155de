"""Runs the queries of a worker's background jobs from its event loop, on a sync or an async engine."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import sqlalchemy as sa

from perdure._database.database import Database
from perdure._worker.thread_pool import ThreadPool

T = TypeVar("T")


class Queries:
    def __init__(self, database: Database, threads: ThreadPool) -> None:
        self.database = database
        self._threads = threads

    async def run(self, query: Callable[..., T], *arguments: Any) -> T:
        """Call `query` with a connection and the arguments.

        An async engine is used only on the worker's loop, since its connections may be tied to that loop.
        """

        def with_tables(connection: sa.Connection) -> T:
            self.database.ensure_tables(connection)
            return query(connection, *arguments)

        if engine := self.database.async_engine:
            async with engine.connect() as connection:
                return await connection.run_sync(with_tables)

        answer: Future[T] = Future()
        answer.set_running_or_notify_cancel()

        def job() -> None:
            try:
                with self.database.engine.connect() as connection:
                    value = with_tables(connection)
            except Exception as error:
                answer.set_exception(error)
            else:
                answer.set_result(value)

        self._threads.start(job)
        return await asyncio.wrap_future(answer)
