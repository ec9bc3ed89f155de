"""One attempt of a transaction handler.

The attempt inserts its stage's marker before it calls the handler. An overlapping attempt therefore waits on the
marker's primary key, and then either finds the stored outcome or, after a rollback, goes ahead itself.
"""

import asyncio
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any, NoReturn

import sqlalchemy as sa

from perdure._context.context import Context
from perdure._database import markers
from perdure._database.database import is_contention
from perdure._database.handler import TransactionHandler
from perdure._shared.errors import InvalidRequest
from perdure._worker.database import stored_outcome
from perdure._worker.outcomes import HandBack

_PAUSE_SECONDS = 0.02
# How often a marker may be refused as a duplicate and then not be found, as if it had just been deleted.
_MOST_MISSES = 3
# A session's `commit` then only flushes, and its objects stay readable, so the handler can return their fields.
_SESSION_OPTIONS: dict[str, Any] = {"join_transaction_mode": "rollback_only", "expire_on_commit": False}


def call(handler: TransactionHandler, context: Context) -> Any:
    """Run the attempt and return its output. For an async handler, return a coroutine that does so."""
    transaction = _Transaction(handler, context)
    return transaction.run_async() if handler.parameter.is_async else transaction.run()


class _Transaction:
    def __init__(self, handler: TransactionHandler, context: Context) -> None:
        self._handler = handler
        self._context = context
        self._task = task = context._task
        self._args, self._kwargs = handler._signature.bind(task.input_json, context, task.input_hints)
        self._codec = handler._signature.output
        # The outcome of an earlier attempt, if one has committed.
        self._stored: bytes | None = None
        self._may_commit = False

    def run(self) -> Any:
        with ExitStack() as stack:
            while (connection := self._connect(stack)) is None:
                self._context.cancellation.wait(_PAUSE_SECONDS)
            if self._stored is not None:
                return self._restore(self._stored)

            if session_class := self._handler.parameter.session_class:
                session = stack.enter_context(session_class(bind=connection, **_SESSION_OPTIONS))
                output = self._call_function(session)
                session.commit()
            else:
                output = self._call_function(connection)
            self._commit(connection, output)
            return output

    async def run_async(self) -> Any:
        async with AsyncExitStack() as stack:
            while (connection := await self._connect_async(stack)) is None:
                await asyncio.sleep(_PAUSE_SECONDS)
            if self._stored is not None:
                return self._restore(self._stored)

            if session_class := self._handler.parameter.session_class:
                session = await stack.enter_async_context(session_class(bind=connection, **_SESSION_OPTIONS))
                output = await self._call_function(session)
                await session.commit()
            else:
                output = await self._call_function(connection)
            await connection.run_sync(self._commit, output)
            return output

    def _connect(self, stack: ExitStack) -> sa.Connection | None:
        """Return a connection on which `_begin` has succeeded, or None if other transactions were in the way."""
        self._context.cancellation.raise_if_cancelled()
        try:
            with ExitStack() as opened:
                connection: sa.Connection = opened.enter_context(self._handler.database.engine.connect())
                self._begin(connection)
                stack.push(opened.pop_all())
                return connection
        except sa.exc.SQLAlchemyError as error:
            if not is_contention(error):
                raise
            return None

    async def _connect_async(self, stack: AsyncExitStack) -> Any:
        engine = self._handler.database.async_engine
        assert engine is not None
        self._context.cancellation.raise_if_cancelled()
        try:
            async with AsyncExitStack() as opened:
                connection = await opened.enter_async_context(engine.connect())
                await connection.run_sync(self._begin)
                stack.push_async_exit(opened.pop_all())
                return connection
        except sa.exc.SQLAlchemyError as error:
            if not is_contention(error):
                raise
            return None

    def _begin(self, connection: sa.Connection) -> None:
        """Either open a transaction that holds the stage's marker, or read an earlier attempt's outcome."""
        self._handler.database.ensure_tables(connection)
        if (earlier := self._take_marker(connection)) is not None:
            if earlier.outcome is None:
                raise InvalidRequest(
                    "an earlier attempt committed part of its transaction by itself, with SQL or through the driver, "
                    "so it can't run again; once you have undone its writes, delete the row "
                    f"{self._task.idempotency_key!r} from perdure_transactions and rerun"
                )
            self._stored = earlier.outcome
            return

        if markers.is_fenced(connection, self._task, self._context._owner):
            raise HandBack("the attempt began its transaction too long after it was leased")
        self._context.cancellation.raise_if_cancelled()
        self._transaction = connection.get_transaction()
        self._recorder = stored_outcome.OutcomeRecorder(self._codec, self._context)
        sa.event.listen(connection, "commit", self._guard_commit)

    def _take_marker(self, connection: sa.Connection) -> markers.Committed | None:
        """Return the marker that covers this attempt, or None once this attempt's own is in its transaction."""
        task, keep_seconds, misses = self._task, self._handler.keep_seconds, 0
        while True:
            self._handler.database.prepare_to_write(connection)
            try:
                markers.insert(connection, task, self._context._owner, keep_seconds)
                return None
            except sa.exc.IntegrityError:
                connection.rollback()
                earlier = markers.find(connection, task)
                connection.rollback()
                if earlier is None and (misses := misses + 1) == _MOST_MISSES:
                    raise

            if earlier is not None:
                if earlier.covers(task):
                    return earlier
                if markers.replace(connection, earlier, task, keep_seconds):
                    return None
                connection.rollback()

    def _call_function(self, db: Any) -> Any:
        return self._handler.fn(*self._args, **self._kwargs, **{self._handler.parameter.name: db})

    def _restore(self, stored: bytes) -> Any:
        output = stored_outcome.restore(stored, self._codec, self._context)
        self._context.log.info("an earlier attempt committed this transaction, so its stored output is used")
        return output

    def _guard_commit(self, connection: sa.Connection) -> None:
        if not self._may_commit:
            _roll_back_driver(connection)
            self._refuse("called commit(), but Perdure commits when the handler returns")

    def _commit(self, connection: sa.Connection, output: Any) -> None:
        is_open = self._transaction is not None and self._transaction.is_active
        if not is_open or not markers.store_outcome(connection, self._task, self._recorder.encode(output)):
            self._refuse(
                "ended its transaction and then returned; raise to roll back, or use begin_nested() to undo a part"
            )

        self._context.cancellation.raise_if_cancelled()
        self._may_commit = True
        try:
            connection.commit()
        except sa.exc.DBAPIError:
            _roll_back_driver(connection)
            raise

    def _refuse(self, what: str) -> NoReturn:
        raise InvalidRequest(f"transaction {self._handler.name!r} was rolled back, because it {what}")


def _roll_back_driver(connection: sa.Connection) -> None:
    """SQLAlchemy takes a commit that raised to have ended the transaction, but the driver's may still be open."""
    if not connection.invalidated:
        with suppress(connection.dialect.loaded_dbapi.Error):
            connection.dialect.do_rollback(connection.connection)
