"""`Outbox` and `AsyncOutbox`, which start and signal runs from the application's own transactions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from perdure._database import outbox_requests
from perdure._definitions.handler import Handler
from perdure._definitions.options import Debounce
from perdure._definitions.pipeline import Pipeline
from perdure._definitions.stage import HandlerOrName
from perdure._definitions.start_options import OptionsWithoutDebounce, StartOptions
from perdure._shared.errors import PerdureError
from perdure._shared.status_codes import error_of
from perdure.v1.transaction_service_pb2 import OutboxRequest

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
    from sqlalchemy.orm import Session, scoped_session

    from perdure._database.outbox_table import OutboxTable, Refused

    Db = Connection | Session | scoped_session[Any]
    AsyncDb = AsyncConnection | AsyncSession | async_scoped_session[Any]

In = TypeVar("In")
T = TypeVar("T")


@dataclass(frozen=True)
class RefusedRow:
    """A row of an outbox that the server refused.

    - `name` is the name of the run to start, or of the signal.
    - `run` is the start's idempotency key, or the run that the signal names.
    - `error` is what a client would have raised.
    """

    id: int
    kind: Literal["start", "signal"]
    name: str
    run: str
    written_at: datetime
    error: PerdureError


class Outbox:
    """Starts and signals runs if, and only if, a transaction commits. `app.outbox(engine)` returns one.

    Each call adds a row in the transaction of `db`, and calls no server. The app's workers relay the rows.
    """

    def __init__(self, table: OutboxTable) -> None:
        self._table = table

    @overload
    def start(
        self, db: Db, work: Handler[In, Any], input: In = ..., **options: Unpack[StartOptions]
    ) -> str: ...
    @overload
    def start(
        self,
        db: Db,
        work: Handler[list[In], Any],
        input: In,
        *,
        debounce: Debounce,
        **options: Unpack[OptionsWithoutDebounce],
    ) -> str: ...
    @overload
    def start(
        self, db: Db, work: Pipeline | str, input: Any = None, **options: Unpack[StartOptions]
    ) -> str: ...
    def start(
        self, db: Db, work: Pipeline | HandlerOrName, input: Any = None, **options: Unpack[StartOptions]
    ) -> str:
        """Start a run as `Client.start` does, once the transaction has committed. Return its idempotency key."""
        request = outbox_requests.start(work, input, options)
        self._table.add(db, request)
        return request.start.idempotency_key

    def signal(self, db: Db, run: str, name: str, payload: Any = None, *, id: str | None = None) -> None:
        """Send a signal as `Run.signal` does, once the transaction has committed.

        `run` is the run's idempotency key, which `start` returns, or its id.
        """
        self._table.add(db, outbox_requests.signal(run, name, payload, id))

    def refused(self, *, after: int = 0, limit: int = 100) -> list[RefusedRow]:
        """Return the first `limit` rows that the server refused and whose ids are above `after`, oldest first."""
        return list(map(_view, self._call(self._table.refused, after, limit)))

    def retry(self, *ids: int) -> None:
        """Have these refused rows relayed again, in their order. Raise `NotFound` if one is not a refused row."""
        self._call(self._table.retry, ids)

    def discard(self, *ids: int) -> None:
        """Delete these refused rows. Raise `NotFound` if one is not a refused row."""
        self._call(self._table.discard, ids)

    def _call(self, query: Callable[..., T], *arguments: Any) -> T:
        with self._table.database.engine.connect() as connection:
            return query(connection, *arguments)


class AsyncOutbox:
    """The `Outbox` of an async engine. It has the same methods, which are awaited."""

    def __init__(self, table: OutboxTable) -> None:
        self._table = table

    @overload
    async def start(
        self, db: AsyncDb, work: Handler[In, Any], input: In = ..., **options: Unpack[StartOptions]
    ) -> str: ...
    @overload
    async def start(
        self,
        db: AsyncDb,
        work: Handler[list[In], Any],
        input: In,
        *,
        debounce: Debounce,
        **options: Unpack[OptionsWithoutDebounce],
    ) -> str: ...
    @overload
    async def start(
        self, db: AsyncDb, work: Pipeline | str, input: Any = None, **options: Unpack[StartOptions]
    ) -> str: ...
    async def start(
        self, db: AsyncDb, work: Pipeline | HandlerOrName, input: Any = None, **options: Unpack[StartOptions]
    ) -> str:
        """See `Outbox.start`."""
        request = outbox_requests.start(work, input, options)
        await self._add(db, request)
        return request.start.idempotency_key

    async def signal(
        self, db: AsyncDb, run: str, name: str, payload: Any = None, *, id: str | None = None
    ) -> None:
        """See `Outbox.signal`."""
        await self._add(db, outbox_requests.signal(run, name, payload, id))

    async def refused(self, *, after: int = 0, limit: int = 100) -> list[RefusedRow]:
        """See `Outbox.refused`."""
        return list(map(_view, await self._call(self._table.refused, after, limit)))

    async def retry(self, *ids: int) -> None:
        """See `Outbox.retry`."""
        await self._call(self._table.retry, ids)

    async def discard(self, *ids: int) -> None:
        """See `Outbox.discard`."""
        await self._call(self._table.discard, ids)

    async def _add(self, db: AsyncDb, request: OutboxRequest) -> None:
        from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

        target = db() if isinstance(db, async_scoped_session) else db
        if not isinstance(target, AsyncConnection | AsyncSession):
            raise TypeError(
                "db must be an AsyncConnection or an AsyncSession, since the outbox has an async engine, "
                f"not a {type(db).__name__}"
            )
        await target.run_sync(self._table.add, request)

    async def _call(self, query: Callable[..., T], *arguments: Any) -> T:
        engine = self._table.database.async_engine
        assert engine is not None
        async with engine.connect() as connection:
            return await connection.run_sync(query, *arguments)


def _view(row: Refused) -> RefusedRow:
    start, signal = row.request.start, row.request.signal
    return RefusedRow(
        row.id,
        "signal" if row.request.HasField("signal") else "start",
        signal.name or start.pipeline.name,
        signal.run_id or start.idempotency_key,
        datetime.fromtimestamp(row.written_at, UTC),
        error_of(row.refusal.code, row.refusal.message),
    )
