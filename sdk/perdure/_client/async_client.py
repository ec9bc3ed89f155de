"""`AsyncClient`, the client for asyncio code."""

from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, Self, TypeVar, Unpack, overload

from perdure._client.base import BaseClient
from perdure._client.blobs import AsyncBlobs
from perdure._client.drivers import AsyncDriver
from perdure._client.entities import AsyncEntity
from perdure._client.keys import AsyncKeys
from perdure._client.logs import LogReader
from perdure._client.policies import AsyncPolicies
from perdure._client.run import AsyncRun
from perdure._client.schedules import AsyncSchedules
from perdure._client.views import LogEntry
from perdure._client.webhooks import AsyncWebhooks
from perdure._definitions.handler import Handler
from perdure._definitions.options import Debounce
from perdure._definitions.pipeline import Pipeline
from perdure._definitions.stage import HandlerOrName
from perdure._definitions.start_options import OptionsWithoutDebounce, StartOptions

In = TypeVar("In")
Out = TypeVar("Out")
E = TypeVar("E")


class AsyncClient(BaseClient, AsyncDriver):
    """A `Client` whose methods are awaited. It may be used from any event loop."""

    _run_type = AsyncRun

    @property
    def schedules(self) -> AsyncSchedules:
        """The calls that manage schedules, which start runs at set times."""
        return AsyncSchedules(self)

    @property
    def policies(self) -> AsyncPolicies:
        """The calls that manage policies, which are retries, timeouts and limits that the server enforces."""
        return AsyncPolicies(self)

    @property
    def blobs(self) -> AsyncBlobs:
        """See `Client.blobs`."""
        return AsyncBlobs(self)

    @property
    def webhooks(self) -> AsyncWebhooks:
        """See `Client.webhooks`."""
        return AsyncWebhooks(self)

    @property
    def keys(self) -> AsyncKeys:
        """The calls that manage the application's API keys."""
        return AsyncKeys(self)

    @overload
    async def start(
        self, work: Handler[In, Out], input: In = ..., **options: Unpack[StartOptions]
    ) -> AsyncRun[Out]: ...
    @overload
    async def start(
        self,
        work: Handler[list[In], Out],
        input: In,
        *,
        debounce: Debounce,
        **options: Unpack[OptionsWithoutDebounce],
    ) -> AsyncRun[Out]: ...
    @overload
    async def start(
        self, work: Pipeline | str, input: Any = None, **options: Unpack[StartOptions]
    ) -> AsyncRun[Any]: ...
    async def start(
        self, work: Pipeline | HandlerOrName, input: Any = None, **options: Unpack[StartOptions]
    ) -> Any:
        """See `Client.start`."""
        return await self._drive(self._start(work, input, **options))

    async def start_many(
        self, pipelines: Iterable[Pipeline], *, idempotency_keys: Iterable[str | None] | None = None
    ) -> list[AsyncRun[Any]]:
        """See `Client.start_many`."""
        return await self._drive(self._start_many(pipelines, idempotency_keys))

    async def start_event(
        self, name: str, handler: HandlerOrName, **options: Unpack[StartOptions]
    ) -> AsyncRun[Any]:
        """See `Client.start_event`."""
        run: AsyncRun[Any] = await self._drive(self._start_event(name, handler, **options))
        return run

    async def get_run(self, id: str) -> AsyncRun[Any]:
        """See `Client.get_run`."""
        run: AsyncRun[Any] = await self._drive(self._get_run(id))
        return run

    @overload
    async def current_run(self, work: Handler[Any, Out], key: str) -> AsyncRun[Out] | None: ...
    @overload
    async def current_run(self, work: Pipeline | str | type, key: str) -> AsyncRun[Any] | None: ...
    async def current_run(self, work: Pipeline | HandlerOrName | type, key: str) -> Any:
        """See `Client.current_run`."""
        return await self._drive(self._current_run(work, key))

    @overload
    def entity(self, entity: type[E], key: str) -> AsyncEntity[E]: ...
    @overload
    def entity(self, entity: str, key: str) -> AsyncEntity[Any]: ...
    def entity(self, entity: type | str, key: str) -> Any:
        """See `Client.entity`."""
        return AsyncEntity(self, entity, key)

    async def find_run(self, idempotency_key: str) -> AsyncRun[Any] | None:
        """See `Client.find_run`."""
        run: AsyncRun[Any] | None = await self._drive(self._find_run(idempotency_key))
        return run

    async def follow_logs(
        self, *, labels: Mapping[str, str] | None = None, level: int | str = "DEBUG", tail: int | None = None
    ) -> AsyncIterator[LogEntry]:
        """See `Client.follow_logs`. Use it with `async for`."""
        async for line in LogReader(labels=labels, level=level, tail=tail).follow_async(self):
            yield line

    async def close(self) -> None:
        """See `Client.close`."""
        self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
