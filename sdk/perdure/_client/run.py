"""Handles on runs."""

import time
from math import inf
from typing import Any, Generic, TypeVar

from perdure import _limits as limits
from perdure._client import views
from perdure._client.driving import Awaiting, Blocking, Call, Driven, Steps, operation, pages
from perdure._client.requests import request_id
from perdure._codec import PLAIN
from perdure._enums import RunStatus
from perdure._errors import RunCancelled, RunFailed, Unavailable
from perdure._handler import Handler
from perdure._levels import wire_level
from perdure._options import Duration, seconds
from perdure.v1 import log_service_pb2, run_pb2
from perdure.v1 import run_service_pb2 as wire

Result = TypeVar("Result", covariant=True)

_POLL_SECONDS = 30
# Time for the answer to come back, once the server's wait has run out.
_REPLY_SECONDS = 1

_FIELD_OF_PART = {
    run_pb2.STAGE_PART_INPUT: "input_json",
    run_pb2.STAGE_PART_OUTPUT: "output_json",
    run_pb2.STAGE_PART_PROGRESS: "progress_json",
}


class BaseRun(Driven):
    """What `Run` and `AsyncRun` share."""

    def __init__(
        self, client: Driven, id: str, *, existed: bool = True, handler: Handler[Any, Any] | None = None
    ) -> None:
        self.id = id
        self.existed = existed
        self._connection, self._timeout = client._connection, client._timeout
        self._handler = handler

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @operation
    def view(self) -> Steps[views.RunView]:
        """The run as it stands, with all its stages."""
        return (yield from self._view())

    @operation
    def wait(self, timeout: Duration | None = None) -> Steps[views.RunView]:
        """Wait until the run ends, however it ends. On `TimeoutError`, the run goes on."""
        yield from self._until_ended("WaitRun", wire.WaitRunRequest(run_id=self.id), timeout)
        return (yield from self._view())

    @operation
    def logs(self, stage: str | None = None, *, level: int | str = "DEBUG") -> Steps[list[views.LogEntry]]:
        """The lines that the run's handlers logged, oldest first, of `level` and above."""
        limits.check_text(stage or "", "stage")
        request = log_service_pb2.ListLogsRequest(run_id=self.id, stage=stage, level=wire_level(level))
        return [views.log_entry(entry) for entry in (yield from pages("ListLogs", request, "entries"))]

    @operation
    def cancel(self, force: bool = False) -> Steps[None]:
        """End the open stages at once. It undoes nothing. A run that completed or failed raises `Conflict`."""
        yield Call("CancelRun", wire.CancelRunRequest(run_id=self.id, force=force, request_id=request_id()))

    def _result(self, timeout: Duration | None) -> Steps[Any]:
        reply = yield from self._until_ended("GetResult", wire.GetResultRequest(run_id=self.id), timeout)
        status = views.run_status(reply.status)

        if status is RunStatus.CANCELLED:
            raise RunCancelled(self.id)
        if status is RunStatus.FAILED:
            error = views.error_view(reply.error)
            failed = RunFailed(self.id, reply.failed_stage, error.code, error.message, error.details)
            if error.traceback:
                failed.add_note(f"\nIn the worker:\n{error.traceback}")
            raise failed

        codec = PLAIN if self._handler is None else self._handler._signature.output
        return codec.decode(reply.output_json, "result")

    def _until_ended(self, method: str, request: Any, timeout: Duration | None) -> Steps[Any]:
        """Waiting outlasts any outage of the server, as the run does."""
        allowed = inf if timeout is None else seconds(timeout, "timeout")
        deadline = time.monotonic() + allowed

        while True:
            request.wait_seconds = wait = min(max(deadline - time.monotonic(), 0), _POLL_SECONDS)
            try:
                reply = yield Call(method, request, wait + _REPLY_SECONDS)
            except Unavailable as error:
                why = f": {error}"
            else:
                if views.run_status(reply.status).is_terminal:
                    return reply
                why = ""

            if not time.monotonic() < deadline:
                raise TimeoutError(f"run {self.id} has not ended after {allowed:g} s{why}")

    def _view(self) -> Steps[views.RunView]:
        first_page = yield Call("GetRun", wire.GetRunRequest(run_id=self.id))
        stages = list(first_page.stages)
        if first_page.next_page_token:
            request = wire.GetRunRequest(run_id=self.id, page_token=first_page.next_page_token)
            stages += yield from pages("GetRun", request, "stages")

        for stage in stages:
            for part in stage.omitted:
                yield from self._read_omitted(stage, part)
        return views.run_view(first_page, stages)

    def _read_omitted(self, stage: run_pb2.StageView, part: run_pb2.StagePart) -> Steps[None]:
        request = wire.ReadStageRequest(run_id=self.id, position=stage.position, part=part)
        if part == run_pb2.STAGE_PART_ATTEMPTS:
            stage.attempts.extend((yield from pages("ReadStage", request, "attempts")))
        else:
            setattr(stage, _FIELD_OF_PART[part], "".join((yield from pages("ReadStage", request, "text"))))


class Run(BaseRun, Blocking, Generic[Result]):
    """A handle on a run. `existed` is False only if the call that returned it started the run."""

    def result(self, timeout: Duration | None = None) -> Result:
        """Wait for the run's result. Raises `RunFailed`, `RunCancelled`, or `TimeoutError` (the run goes on)."""
        result: Result = self._drive(self._result(timeout))
        return result


class AsyncRun(BaseRun, Awaiting, Generic[Result]):
    """A `Run` whose methods are awaited."""

    async def result(self, timeout: Duration | None = None) -> Result:
        """Wait for the run's result. Raises `RunFailed`, `RunCancelled`, or `TimeoutError` (the run goes on)."""
        result: Result = await self._drive(self._result(timeout))
        return result
