"""Handles on runs."""

import time
from collections.abc import AsyncIterator, Iterable, Iterator
from math import inf, isnan
from typing import Any, Generic, NamedTuple, TypeVar

from google.protobuf.json_format import MessageToDict

from perdure._client import views
from perdure._client.drivers import Awaiting, Blocking, Call, Driven, Pause, Steps, operation, pages
from perdure._client.logs import LogReader
from perdure._client.request_ids import request_id
from perdure._definitions.handler import Handler
from perdure._definitions.options import Duration, seconds
from perdure._definitions.pipeline import Stage, stage_messages
from perdure._payloads.codec import PLAIN
from perdure._shared import truncation, validation
from perdure._shared.enums import RunStatus, SignalResult
from perdure._shared.errors import InvalidRequest, PerdureError, RunCancelled, RunFailed, Unavailable
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire

Result = TypeVar("Result", covariant=True)

_POLL_SECONDS = 30
# Time for the answer to come back, once the server's wait has run out.
_REPLY_SECONDS = 1
_PAST_THE_STAGES = "999999999"
_PAUSE_PER_READ = 4
_LEAST_PAUSE = 0.25

_FIELD_OF_PART = {
    run_pb2.STAGE_PART_INPUT: "input_json",
    run_pb2.STAGE_PART_OUTPUT: "output_json",
    run_pb2.STAGE_PART_PROGRESS: "progress_json",
}


class _Seen(NamedTuple):
    view: views.RunView
    cost: float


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
    def logs(
        self, stage: str | None = None, *, level: int | str = "DEBUG", tail: int | None = None
    ) -> Steps[list[views.LogEntry]]:
        """The lines that the run's handlers logged, oldest first, of `level` and above: all, or the last `tail`."""
        return (yield from LogReader(run_id=self.id, stage=stage, level=level, tail=tail).stored())

    @operation
    def history(self, *, unmasked: bool = False) -> Steps[dict[str, Any]]:
        """The histories of the run's workflows, as plain JSON with no secret in it, for `testing.replay`.

        `unmasked` leaves the secrets in, for code that computes with them. Never commit that.
        """
        run = (yield Call("GetRun", wire.GetRunRequest(run_id=self.id, page_token=_PAST_THE_STAGES))).run
        request = wire.GetHistoryRequest(run_id=self.id, unmasked=unmasked)
        pieces: dict[int, list[bytes]] = {}
        for piece in (yield from pages("GetHistory", request, "pieces")):
            pieces.setdefault(piece.position, []).append(piece.data)

        tick = views.run_summary(run).scheduled_for
        histories = (wire.WorkflowHistory.FromString(b"".join(data)) for data in pieces.values())
        return {
            "run_id": self.id,
            "scheduled_for": tick and tick.isoformat(),
            "workflows": [MessageToDict(each, preserving_proto_field_name=True) for each in histories],
        }

    @operation
    def cancel(self, force: bool = False, *, seen_version: int | None = None) -> Steps[None]:
        """End the open stages at once. A workflow may first compensate, unless `force` is given.

        A run that completed or failed raises `Conflict`. With `seen_version`, the `version` of a view, so does
        one that has ended, been reopened or been resumed since that view.
        """
        yield from self._change("CancelRun", force=force, seen_version=seen_version)

    @operation
    def signal(self, name: str, payload: Any = None, *, id: str | None = None) -> Steps[SignalResult]:
        """Give a signal to the stage that waits for it, or store it for the next. A repeated `id` is dropped."""
        validation.check_name(name, "the signal's name")
        if id is not None:
            validation.check_name(id, "id")
        packed = PLAIN.pack(payload, "payload")
        reply = yield from self._change(
            "SignalRun", name=name, payload_json=packed.json, payload_hints=packed.hints, id=id
        )
        return SignalResult(wire.SignalResult.Name(reply.result).removeprefix("SIGNAL_RESULT_"))

    @operation
    def approve(self, stage: str, *, by: str | None = None, comment: str | None = None) -> Steps[None]:
        """Complete a stage that waits for approval. Raises `Conflict` if it was rejected, or is not waiting."""
        yield from self._change("ApproveStage", stage=stage, by=by, comment=comment)

    @operation
    def reject(self, stage: str, reason: str = "", *, by: str | None = None) -> Steps[None]:
        """Fail a stage that waits for approval, with BUSINESS_REJECTED. The reason must not be blank."""
        yield from self._change("RejectStage", stage=stage, by=by, reason=reason)

    @operation
    def pause(self) -> Steps[None]:
        """Stop new leases. Results, signals, decisions and timers still apply."""
        yield from self._change("PauseRun")

    @operation
    def resume(self, *, seen_version: int | None = None) -> Steps[None]:
        """Undo a pause. `seen_version` is as in `cancel`."""
        yield from self._change("ResumeRun", seen_version=seen_version)

    @operation
    def rerun(
        self, stage: str | None = None, *, force: bool = False, seen_version: int | None = None
    ) -> Steps[None]:
        """Reset a stage and all that follows from it, and reopen the run. By default, what made the run fail.

        A workflow goes on from where it failed. If it has compensated since, that takes `force`.
        With `seen_version`, the `version` of a preview or a view, it raises `Conflict` if since then the run has
        been cancelled, or a stage that it would reset has ended.
        """
        yield from self._change("RerunStage", stage=stage, force=force, seen_version=seen_version)

    @operation
    def preview_rerun(self, stage: str | None = None, *, force: bool = False) -> Steps[views.RerunPreview]:
        """What `rerun` would do now. It changes nothing, and raises what that would."""
        validation.check_text(stage or "", "stage")
        request = wire.PreviewRerunRequest(run_id=self.id, stage=stage, force=force)
        return views.rerun_preview((yield Call("PreviewRerun", request)))

    @operation
    def skip(self, stage: str, *, seen_version: int | None = None) -> Steps[None]:
        """End an open or failed stage as SKIPPED, and let its dependents run.

        With `seen_version`, the `version` of a view, it raises `Conflict` if the stage has ended or been rerun since.
        """
        yield from self._change("SkipStage", stage=stage, seen_version=seen_version)

    @operation
    def append(self, *stages: Stage | Iterable[Stage]) -> Steps[None]:
        """Add stages at the end of an open run."""
        yield from self._change("ExtendRun", stages=stage_messages(stages))

    @operation
    def delete(self, *, seen_version: int | None = None) -> Steps[None]:
        """Remove an ended run and all that it stored, which frees its idempotency key.

        `seen_version` is as in `cancel`.
        """
        yield from self._change("DeleteRun", seen_version=seen_version)

    def _change(self, method: str, **fields: Any) -> Steps[Any]:
        request = getattr(wire, f"{method}Request")(run_id=self.id, request_id=request_id())
        for name, value in fields.items():
            try:
                request.MergeFrom(type(request)(**{name: value}))
            except (TypeError, ValueError):
                raise InvalidRequest(f"{name} cannot be {truncation.cut(ascii(value), 60)}") from None
        return (yield Call(method, request))

    def _next_view(self, seen: _Seen | None) -> Steps[_Seen]:
        """The run once it has changed. A large one is read less often, so that watching costs the server little."""
        while True:
            try:
                if seen is not None:
                    yield from self._await_change(seen)
                began = time.monotonic()
                view = yield from self._view()
            except Unavailable:
                if seen is None:
                    raise
            else:
                return _Seen(view, time.monotonic() - began)

    def _await_change(self, seen: _Seen) -> Steps[None]:
        if (pause := seen.cost * _PAUSE_PER_READ) > _LEAST_PAUSE:
            yield Pause(pause)

        request = wire.WaitRunRequest(
            run_id=self.id, wait_seconds=_POLL_SECONDS, after_version=seen.view.version
        )
        while (yield Call("WaitRun", request, _POLL_SECONDS + _REPLY_SECONDS)).version == seen.view.version:
            pass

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
        return codec.decode(reply.output_json, "result", reply.output_hints)

    def _until_ended(self, method: str, request: Any, timeout: Duration | None) -> Steps[Any]:
        """Waiting outlasts any outage of the server, as the run does."""
        allowed = inf if timeout is None else seconds(timeout, "timeout")
        if isnan(allowed):
            raise InvalidRequest("timeout must be a number of seconds, not NaN")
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
                why = why or (yield from self._waiting_on())
                raise TimeoutError(f"run {self.id} has not ended after {allowed:g} s{why}")

    def _waiting_on(self) -> Steps[str]:
        """The end of a timeout's message. It is empty if the server does not say at once."""
        request = wire.GetRunRequest(run_id=self.id, page_token=_PAST_THE_STAGES)
        try:
            reason = (yield Call("GetRun", request, _REPLY_SECONDS)).run.waiting_on
        except PerdureError:
            return ""
        return f": {reason}" if reason else ""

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

    def watch(self) -> Iterator[views.RunView]:
        """The run now, and again after it changes, until it ends. It goes on through any outage of the server."""
        seen = None
        while seen is None or not seen.view.is_terminal:
            seen = self._drive(self._next_view(seen))
            yield seen.view

    def follow_logs(
        self, stage: str | None = None, *, level: int | str = "DEBUG", tail: int | None = None
    ) -> Iterator[views.LogEntry]:
        """What `logs` gives, and then each new line, until the run ends. It goes on through any outage."""
        return LogReader(run_id=self.id, stage=stage, level=level, tail=tail).follow(self)


class AsyncRun(BaseRun, Awaiting, Generic[Result]):
    """A `Run` whose methods are awaited."""

    async def result(self, timeout: Duration | None = None) -> Result:
        """Wait for the run's result. Raises `RunFailed`, `RunCancelled`, or `TimeoutError` (the run goes on)."""
        result: Result = await self._drive(self._result(timeout))
        return result

    async def watch(self) -> AsyncIterator[views.RunView]:
        """See `Run.watch`. Use it with `async for`."""
        seen = None
        while seen is None or not seen.view.is_terminal:
            seen = await self._drive(self._next_view(seen))
            yield seen.view

    async def follow_logs(
        self, stage: str | None = None, *, level: int | str = "DEBUG", tail: int | None = None
    ) -> AsyncIterator[views.LogEntry]:
        """See `Run.follow_logs`. Use it with `async for`."""
        async for line in LogReader(run_id=self.id, stage=stage, level=level, tail=tail).follow_async(self):
            yield line
