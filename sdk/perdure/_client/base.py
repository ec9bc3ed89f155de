"""The calls that `Client` and `AsyncClient` share, each written once as a generator. See `drivers`."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, ClassVar, Unpack

from perdure._client import starting, views
from perdure._client.drivers import Call, CallSequence, Connected, operation, pages
from perdure._client.logs import LogReader
from perdure._client.request_ids import request_id
from perdure._client.run import BaseRun
from perdure._definitions.arguments import Duration, aware, names, seconds, sendable_labels
from perdure._definitions.entity import name_of
from perdure._definitions.handler import Handler
from perdure._definitions.pipeline import Pipeline
from perdure._definitions.stage import HandlerOrName, handler_name
from perdure._definitions.start_options import StartOptions
from perdure._payloads.codec import PLAIN, Codec
from perdure._rpc.transport import Connection
from perdure._shared import limits, truncation, validation
from perdure._shared.endpoints import Addresses, Endpoints, Tls
from perdure._shared.enums import RunStatus
from perdure._shared.errors import BatchError, InvalidRequest, PerdureError
from perdure._shared.log_levels import wire_level
from perdure.v1 import entity_service_pb2, log_service_pb2
from perdure.v1 import run_service_pb2 as wire


class BaseClient(Connected):
    _run_type: ClassVar[type[BaseRun]]

    def __init__(
        self,
        address: Addresses | None = None,
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
        timeout: Duration = 30,
    ) -> None:
        self._timeout = seconds(timeout, "timeout")
        validation.check_seconds(self._timeout, "timeout")
        self._connection = Connection(Endpoints(address, api_key, tls))

    @property
    def address(self) -> str:
        """The address of the server that is in use."""
        return self._connection.address

    @operation
    def runs(
        self,
        *,
        status: str | Iterable[str] | None = None,
        name: str | None = None,
        key: str | None = None,
        labels: Mapping[str, str] | None = None,
        schedule: str | None = None,
        id_prefix: str | None = None,
        created_after: datetime | None = None,
        created_before: datetime | None = None,
        failed_type: str | None = None,
        limit: int | None = None,
    ) -> CallSequence[list[views.RunSummary]]:
        """Return the runs that match every filter, newest first: all of them, or the first `limit`.

        A run must have one of the statuses in `status`, so an empty list matches no run. `failed_type` is the class
        of the exception that failed the run, such as "KeyError", or "(rejection)" for a rejected approval.
        """
        validation.check_text(name or "", "name")
        if key is not None:
            validation.check_name(key, "key")
        validation.check_text(schedule or "", "schedule")
        validation.check_text(id_prefix or "", "id_prefix")
        if failed_type is not None:
            validation.check_text(failed_type, "failed_type")
        request = wire.ListRunsRequest(
            statuses=_statuses(status),
            name=name,
            key=key,
            labels=sendable_labels(labels),
            schedule=schedule,
            id_prefix=id_prefix,
            created_after=created_after and aware(created_after, "created_after"),
            created_before=created_before and aware(created_before, "created_before"),
            failed_type=failed_type,
        )
        if status is not None and not request.statuses:
            # The server would take a request with no statuses to mean every run.
            return []
        return [views.run_summary(run) for run in (yield from pages("ListRuns", request, "runs", limit))]

    @operation
    def log(
        self, message: str, level: int | str = "INFO", labels: Mapping[str, str] | None = None
    ) -> CallSequence[None]:
        """Store a log line that belongs to no run."""
        request = log_service_pb2.WriteLogRequest(
            message=truncation.cut(str(message), limits.LOG_LINE_BYTES),
            level=wire_level(level),
            labels=sendable_labels(labels),
            request_id=request_id(),
        )
        yield Call("WriteLog", request)

    @operation
    def logs(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        level: int | str = "DEBUG",
        limit: int | None = None,
        tail: int | None = None,
    ) -> CallSequence[list[views.LogEntry]]:
        """Return the lines that `log` stored at `level` or above and with all of `labels`, oldest first.

        `limit` keeps only that many of the first lines, and `tail` only that many of the last.
        """
        return (yield from LogReader(labels=labels, level=level, tail=tail).stored(limit))

    @operation
    def entities(
        self, entity: type | str, *, prefix: str = "", limit: int | None = None
    ) -> CallSequence[list[str]]:
        """Return the keys that have state and begin with `prefix`, in order: all of them, or the first `limit`."""
        validation.check_text(prefix, "prefix")
        request = entity_service_pb2.ListEntitiesRequest(name=name_of(entity), key_prefix=prefix)
        return [each.key for each in (yield from pages("ListEntities", request, "entities", limit))]

    @operation
    def workers(self) -> CallSequence[list[views.WorkerView]]:
        """Return the workers that are asking the server for work."""
        workers = yield from pages("ListWorkers", wire.ListWorkersRequest(), "workers")
        return [views.worker_view(worker) for worker in workers]

    @operation
    def versions(self) -> CallSequence[list[views.VersionView]]:
        """Return each version of a workflow that has open runs, or that a worker offers."""
        found = yield from pages("ListVersions", wire.ListVersionsRequest(), "versions")
        return [
            views.VersionView(each.workflow, each.version, each.open_runs, each.workers, each.can_be_deleted)
            for each in found
        ]

    @operation
    def server_version(self) -> CallSequence[str]:
        """The server's release, such as "0.1.0"."""
        info: wire.GetServerInfoResponse = yield Call("GetServerInfo", wire.GetServerInfoRequest())
        return info.version

    # The calls below return a `Run` or an `AsyncRun`, so each client wraps them in a method with its own type.

    def _start(
        self, work: Pipeline | HandlerOrName, input: Any, **options: Unpack[StartOptions]
    ) -> CallSequence[Any]:
        reply = yield Call("StartRun", starting.start_request(work, input, options))
        return self._run_type(self, reply.run_id, existed=reply.existed, result_codec=_result_codec(work))

    def _start_event(
        self, name: str, handler: HandlerOrName, **options: Unpack[StartOptions]
    ) -> CallSequence[Any]:
        return (yield from self._start(Pipeline(name).event(name, handler), None, **options))

    def _start_many(
        self, pipelines: Iterable[Pipeline], keys: Iterable[str | None] | None
    ) -> CallSequence[list[Any]]:
        outcomes = yield from starting.start_many(pipelines, keys)
        errors = {index: each for index, each in enumerate(outcomes) if isinstance(each, PerdureError)}
        runs = [
            None
            if isinstance(each, PerdureError)
            else self._run_type(self, each.run_id, existed=each.existed)
            for each in outcomes
        ]
        if not errors:
            return runs

        index, first = next(iter(errors.items()))
        error = BatchError(
            f"{len(errors)} of {len(runs)} pipelines were refused, and the others started; at index {index}: {first}"
        )
        error.runs, error.errors = runs, errors
        raise error

    def _get_run(self, run_id: str) -> CallSequence[Any]:
        validation.check_text(run_id, "the run id")
        yield Call("WaitRun", wire.WaitRunRequest(run_id=run_id))
        return self._run_type(self, run_id)

    def _current_run(self, work: Pipeline | HandlerOrName | type, key: str) -> CallSequence[Any]:
        validation.check_name(key, "key")
        if isinstance(work, Pipeline):
            name = work.name
        else:
            name = name_of(work) if isinstance(work, type) else handler_name(work)
        reply = yield Call("GetCurrentRun", wire.GetCurrentRunRequest(name=name, key=key))
        return self._run_type(self, reply.run_id, result_codec=_result_codec(work)) if reply.run_id else None

    def _find_run(self, idempotency_key: str) -> CallSequence[Any]:
        validation.check_name(idempotency_key, "idempotency_key")
        reply = yield Call("ListRuns", wire.ListRunsRequest(idempotency_key=idempotency_key))
        return self._run_type(self, reply.runs[0].id) if reply.runs else None


def _result_codec(work: object) -> Callable[[], Codec]:
    """Return how to get the codec of a run's result. An annotation is read only if the result is."""
    return lambda: work._signature.output if isinstance(work, Handler) else PLAIN


def _statuses(given: str | Iterable[str] | None) -> list[str]:
    wanted = [] if given is None else [name.upper() for name in names(given, "status")]
    for name in wanted:
        if name not in RunStatus.__members__:
            raise InvalidRequest(f"status must be one of {', '.join(RunStatus)}, not {name!r}")
    return [f"RUN_STATUS_{name}" for name in wanted]
