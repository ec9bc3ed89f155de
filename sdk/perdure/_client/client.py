"""`Client`, whose calls block."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar, Unpack, overload

from perdure._client.base import BaseClient
from perdure._client.blobs import Blobs
from perdure._client.drivers import BlockingDriver
from perdure._client.entities import Entity
from perdure._client.keys import Keys
from perdure._client.logs import LogReader
from perdure._client.policies import Policies
from perdure._client.run import Run
from perdure._client.schedules import Schedules
from perdure._client.views import LogEntry
from perdure._client.webhooks import Webhooks
from perdure._definitions.handler import Handler
from perdure._definitions.options import Debounce
from perdure._definitions.pipeline import Pipeline
from perdure._definitions.stage import HandlerOrName
from perdure._definitions.start_options import OptionsWithoutDebounce, StartOptions

In = TypeVar("In")
Out = TypeVar("Out")
E = TypeVar("E")


class Client(BaseClient, BlockingDriver):
    """Starts, reads and changes runs. It connects on first use, and threads may share it.

    - `address` is one server, or several to fail over between. The default is PERDURE_ADDRESS, or else
      127.0.0.1:7420.
    - `api_key` defaults to PERDURE_API_KEY.
    - `tls` is True, False, or the path of a certificate authority's PEM file. The default is PERDURE_TLS, or else
      True if an API key would be sent to another machine.
    - `timeout` is how long a call is retried through transient errors before it raises `Unavailable`. A retried
      call is never applied twice.
    """

    _run_type = Run

    @property
    def schedules(self) -> Schedules:
        """The calls that manage schedules, which start runs at set times."""
        return Schedules(self)

    @property
    def policies(self) -> Policies:
        """The calls that manage policies, which are retries, timeouts and limits that the server enforces."""
        return Policies(self)

    @property
    def blobs(self) -> Blobs:
        """The calls that upload and find blobs outside payloads."""
        return Blobs(self)

    @property
    def webhooks(self) -> Webhooks:
        """The calls that manage webhooks, which turn a provider's signed requests into runs."""
        return Webhooks(self)

    @property
    def keys(self) -> Keys:
        """The calls that manage the application's API keys."""
        return Keys(self)

    @overload
    def start(self, work: Handler[In, Out], input: In = ..., **options: Unpack[StartOptions]) -> Run[Out]: ...
    @overload
    def start(
        self,
        work: Handler[list[In], Out],
        input: In,
        *,
        debounce: Debounce,
        **options: Unpack[OptionsWithoutDebounce],
    ) -> Run[Out]: ...
    @overload
    def start(self, work: Pipeline | str, input: Any = None, **options: Unpack[StartOptions]) -> Run[Any]: ...
    def start(
        self, work: Pipeline | HandlerOrName, input: Any = None, **options: Unpack[StartOptions]
    ) -> Any:
        """Start a pipeline, or one handler or workflow with its input. The run is stored when this returns.

        If `idempotency_key` was used before for the same request, this returns the existing run. If the key was
        used for a different request, this raises `Conflict`. So does a `key` that has an open run, unless `if_open`
        says otherwise. `StartOptions` describes the options.
        """
        return self._drive(self._start(work, input, **options))

    def start_many(
        self, pipelines: Iterable[Pipeline], *, idempotency_keys: Iterable[str | None] | None = None
    ) -> list[Run[Any]]:
        """Start many pipelines in few calls. If some are refused, the rest start and `BatchError` is raised."""
        return self._drive(self._start_many(pipelines, idempotency_keys))

    def start_event(self, name: str, handler: HandlerOrName, **options: Unpack[StartOptions]) -> Run[Any]:
        """Start a run of one event stage. Its handler reads `values` from the context."""
        run: Run[Any] = self._drive(self._start_event(name, handler, **options))
        return run

    def get_run(self, id: str) -> Run[Any]:
        """Return a handle on the run with this id. Raise `NotFound` if there is no such run."""
        run: Run[Any] = self._drive(self._get_run(id))
        return run

    @overload
    def current_run(self, work: Handler[Any, Out], key: str) -> Run[Out] | None: ...
    @overload
    def current_run(self, work: Pipeline | str | type, key: str) -> Run[Any] | None: ...
    def current_run(self, work: Pipeline | HandlerOrName | type, key: str) -> Any:
        """Return a handle on the open run that has this name and key, or None.

        If several are open, this is the one that is under way or is next, and that is not being cancelled.
        """
        return self._drive(self._current_run(work, key))

    @overload
    def entity(self, entity: type[E], key: str) -> Entity[E]: ...
    @overload
    def entity(self, entity: str, key: str) -> Entity[Any]: ...
    def entity(self, entity: type | str, key: str) -> Any:
        """Return a handle on the entity of this class or name that has this key. This sends nothing."""
        return Entity(self, entity, key)

    def find_run(self, idempotency_key: str) -> Run[Any] | None:
        """Return a handle on the run that was started with this idempotency key, or None."""
        run: Run[Any] | None = self._drive(self._find_run(idempotency_key))
        return run

    def follow_logs(
        self, *, labels: Mapping[str, str] | None = None, level: int | str = "DEBUG", tail: int | None = None
    ) -> Iterator[LogEntry]:
        """Yield the lines that `logs` returns, and then each new line, for ever. This outlasts server outages."""
        return LogReader(labels=labels, level=level, tail=tail).follow(self)

    def close(self) -> None:
        """Close the connection. This does not affect any run."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
