"""The client for ordinary code."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar, Unpack, overload

from perdure._client.base import BaseClient
from perdure._client.drivers import BlockingDriver
from perdure._client.keys import Keys
from perdure._client.logs import LogReader
from perdure._client.policies import Policies
from perdure._client.run import Run
from perdure._client.schedules import Schedules
from perdure._client.starting import StartOptions
from perdure._client.views import LogEntry
from perdure._definitions.handler import Handler
from perdure._definitions.pipeline import Pipeline
from perdure._definitions.stage import HandlerOrName

In = TypeVar("In")
Out = TypeVar("Out")


class Client(BaseClient, BlockingDriver):
    """Starts and reads runs. It connects on first use, and threads may share it.

    `address` is one server, or several to fail over between. It defaults to PERDURE_ADDRESS, and then to
    127.0.0.1:7420. `api_key` defaults to PERDURE_API_KEY. `tls` is True, False, or the path of a certificate
    authority's PEM file; it defaults to PERDURE_TLS, and then to True if a key would leave this machine.

    A call is repeated through transient errors for `timeout` and then raises `Unavailable`. No repeat is
    ever applied twice.
    """

    _run_type = Run

    @property
    def schedules(self) -> Schedules:
        """Runs that start by the clock."""
        return Schedules(self)

    @property
    def policies(self) -> Policies:
        """Retries, timeouts and limits that the server enforces."""
        return Policies(self)

    @property
    def keys(self) -> Keys:
        """The application's API keys."""
        return Keys(self)

    @overload
    def start(self, work: Handler[In, Out], input: In = ..., **options: Unpack[StartOptions]) -> Run[Out]: ...
    @overload
    def start(self, work: Pipeline | str, input: Any = None, **options: Unpack[StartOptions]) -> Run[Any]: ...
    def start(
        self, work: Pipeline | HandlerOrName, input: Any = None, **options: Unpack[StartOptions]
    ) -> Any:
        """Start a pipeline, or one handler with its input. The run is on disk when this returns.

        The same `idempotency_key` and request return the run that exists; another request raises `Conflict`.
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
        """The run with this id. Raises `NotFound` if there is none."""
        run: Run[Any] = self._drive(self._get_run(id))
        return run

    def find_run(self, idempotency_key: str) -> Run[Any] | None:
        """The run that was started with this key, if any."""
        run: Run[Any] | None = self._drive(self._find_run(idempotency_key))
        return run

    def follow_logs(
        self, *, labels: Mapping[str, str] | None = None, level: int | str = "DEBUG", tail: int | None = None
    ) -> Iterator[LogEntry]:
        """What `logs` gives, and then each new line, without end. It goes on through any outage."""
        return LogReader(labels=labels, level=level, tail=tail).follow(self)

    def close(self) -> None:
        """Close the connection. Runs go on."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
