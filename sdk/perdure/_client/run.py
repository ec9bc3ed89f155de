"""`Run` and `AsyncRun`: handles through which a client reads, waits for and changes one run."""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar, overload

from google.protobuf.json_format import MessageToDict

from perdure._client import views
from perdure._client.deadlines import LONG_POLL_SECONDS, REPLY_SECONDS, Deadline
from perdure._client.drivers import (
    AsyncDriver,
    BlockingDriver,
    Call,
    CallSequence,
    Connected,
    Pause,
    SubClient,
    operation,
    pages,
)
from perdure._client.logs import LogReader
from perdure._client.request_ids import request_id
from perdure._client.streams import Chunk, StreamReader
from perdure._client.wire_enums import member_of
from perdure._definitions import signed_urls
from perdure._definitions.arguments import Duration
from perdure._definitions.failures import failure_of
from perdure._definitions.stage import Stage, stage_messages
from perdure._payloads.blob import with_blobs
from perdure._payloads.codec import PLAIN, Codec, codec_for
from perdure._shared import limits, truncation, validation
from perdure._shared.enums import RunStatus, SignalResult
from perdure._shared.errors import InvalidRequest, PerdureError, RunCancelled, RunFailed, Unavailable
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure.v1.stream_service_pb2 import ListStreamsRequest

Result = TypeVar("Result", covariant=True)
T = TypeVar("T")

# A page token that is past the last stage, so that GetRun returns only the run's summary.
_PAGE_WITHOUT_STAGES = "999999999"
# Between two views, `watch` pauses for this many times as long as reading the last view took.
_PAUSE_FACTOR = 4
_SHORTEST_PAUSE = 0.25

_FIELD_OF_PART = {
    run_pb2.STAGE_PART_INPUT: "input_json",
    run_pb2.STAGE_PART_OUTPUT: "output_json",
    run_pb2.STAGE_PART_PROGRESS: "progress_json",
}


class _LastView(NamedTuple):
    """The last view that `watch` yielded, and how long it took to read."""

    view: views.RunView
    read_seconds: float


class BaseRun(SubClient):
    """What `Run` and `AsyncRun` share."""

    def __init__(
        self,
        client: Connected,
        id: str,
        *,
        existed: bool = True,
        result_codec: Callable[[], Codec] = lambda: PLAIN,
    ) -> None:
        super().__init__(client)
        self.id = id
        self.existed = existed
        self._result_codec = result_codec

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @operation
    def view(self) -> CallSequence[views.RunView]:
        """Return the run's present state, with all its stages."""
        return (yield from self._view())

    @operation
    def wait(self, timeout: Duration | None = None) -> CallSequence[views.RunView]:
        """Wait until the run ends, whatever its outcome, and return its view.

        If `timeout` passes first, this raises `TimeoutError`, and the run goes on.
        """
        yield from self._until_ended("WaitRun", wire.WaitRunRequest(run_id=self.id), Deadline(timeout))
        return (yield from self._view())

    @operation
    def logs(
        self, stage: str | None = None, *, level: int | str = "DEBUG", tail: int | None = None
    ) -> CallSequence[list[views.LogEntry]]:
        """Return the lines that the run's handlers logged at `level` or above, oldest first.

        `stage` keeps only that stage's lines, and `tail` keeps only that many of the last lines.
        """
        return (yield from LogReader(run_id=self.id, stage=stage, level=level, tail=tail).stored())

    @operation
    def streams(self) -> CallSequence[list[str]]:
        """Return the names of the streams to which the run has emitted, in order, up to 100."""
        return list((yield Call("ListStreams", ListStreamsRequest(run_id=self.id))).names)

    @operation
    def url(
        self, *, signal: str | None = None, stream: str | None = None, expires_in: Duration | None = None
    ) -> CallSequence[str]:
        """Return a signed address, which allows one thing with no API key until it expires.

        A POST to a `signal`'s address sends that signal, with the body as its payload. A GET of a `stream`'s address
        follows that stream as server-sent events. `expires_in` defaults to 30 days for a signal, and 1 for a stream.
        """
        url: str = (yield Call("SignUrl", signed_urls.request_for(self.id, signal, stream, expires_in))).url
        return url

    @operation
    def history(self, *, unmasked: bool = False) -> CallSequence[dict[str, Any]]:
        """Return the histories of the run's workflows as plain JSON, for `testing.replay`.

        Secrets are replaced by placeholders. `unmasked` leaves them in, for workflows that compute with a secret.
        Never commit an unmasked history.
        """
        run = yield from self._summary()
        request = wire.GetHistoryRequest(run_id=self.id, unmasked=unmasked)
        pieces: dict[int, list[bytes]] = {}
        for piece in (yield from pages("GetHistory", request, "pieces")):
            pieces.setdefault(piece.position, []).append(piece.data)

        tick = run.scheduled_for
        histories = (wire.WorkflowHistory.FromString(b"".join(data)) for data in pieces.values())
        return {
            "run_id": self.id,
            "scheduled_for": tick and tick.isoformat(),
            "workflows": [MessageToDict(each, preserving_proto_field_name=True) for each in histories],
        }

    @operation
    def cancel(self, force: bool = False, *, seen_version: int | None = None) -> CallSequence[None]:
        """Cancel the run's open stages. A workflow may compensate before it ends, unless `force` is given.

        This raises `Conflict` if the run has completed or failed. If `seen_version` is the `version` of a
        view, it also raises `Conflict` if the run has ended, been reopened or been resumed since that view.
        """
        yield from self._change("CancelRun", force=force, seen_version=seen_version)

    @operation
    def signal(self, name: str, payload: Any = None, *, id: str | None = None) -> CallSequence[SignalResult]:
        """Send a signal to the stage that waits for it. If none is waiting, the signal is stored for the next wait.

        A signal with an `id` that the run has already received is dropped.
        """
        validation.check_name(name, "the signal's name")
        if id is not None:
            validation.check_name(id, "id")
        packed = PLAIN.pack(payload, "payload")
        reply = yield from self._change(
            "SignalRun", name=name, payload_json=packed.json, payload_hints=packed.hints, id=id
        )
        return member_of(SignalResult, wire.SignalResult, reply.result)

    @operation
    def approve(
        self,
        stage: str,
        *,
        by: str | None = None,
        comment: str | None = None,
        began_at: datetime | None = None,
    ) -> CallSequence[None]:
        """Complete a stage that waits for approval. Raise `Conflict` if the stage was rejected or is not waiting.

        If `began_at` is that of the `StageView` that the person saw, this also raises `Conflict` if the name has since
        passed to another question, through a rerun or `continue_as_new`.
        """
        yield from self._change("ApproveStage", stage=stage, by=by, comment=comment, began_at=began_at)

    @operation
    def reject(
        self, stage: str, reason: str = "", *, by: str | None = None, began_at: datetime | None = None
    ) -> CallSequence[None]:
        """Fail a stage that waits for approval, with BUSINESS_REJECTED. The reason must not be blank.

        `began_at` is as in `approve`.
        """
        yield from self._change("RejectStage", stage=stage, by=by, reason=reason, began_at=began_at)

    @operation
    def pause(self) -> CallSequence[None]:
        """Stop giving the run's stages to workers. Results, signals, approvals and timers still take effect."""
        yield from self._change("PauseRun")

    @operation
    def resume(self, *, seen_version: int | None = None) -> CallSequence[None]:
        """Undo a pause. `seen_version` is as in `cancel`."""
        yield from self._change("ResumeRun", seen_version=seen_version)

    @operation
    def rerun(
        self, stage: str | None = None, *, force: bool = False, seen_version: int | None = None
    ) -> CallSequence[None]:
        """Reset a stage and everything that follows from it, and reopen the run.

        Without `stage`, this resets whatever made the run fail. A workflow goes on from the point at which it
        failed. If it has compensated since then, `force` is needed.

        If `seen_version` is the `version` of a preview or a view, this raises `Conflict` if, since that
        version, the run has been cancelled or a stage that would be reset has ended.
        """
        yield from self._change("RerunStage", stage=stage, force=force, seen_version=seen_version)

    @operation
    def preview_rerun(
        self, stage: str | None = None, *, force: bool = False
    ) -> CallSequence[views.RerunPreview]:
        """Return what `rerun` would do now, without changing anything. This raises the errors that `rerun` would."""
        validation.check_text(stage or "", "stage")
        request = wire.PreviewRerunRequest(run_id=self.id, stage=stage, force=force)
        return views.rerun_preview((yield Call("PreviewRerun", request)))

    @operation
    def skip(self, stage: str, *, seen_version: int | None = None) -> CallSequence[None]:
        """End an open or failed stage as SKIPPED, and let its dependents run.

        If `seen_version` is the `version` of a view, this raises `Conflict` if the stage has ended or been
        rerun since that view.
        """
        yield from self._change("SkipStage", stage=stage, seen_version=seen_version)

    @operation
    def append(self, *stages: Stage | Iterable[Stage]) -> CallSequence[None]:
        """Add stages at the end of an open run."""
        yield from self._change("ExtendRun", stages=stage_messages(stages))

    @operation
    def delete(self, *, seen_version: int | None = None) -> CallSequence[None]:
        """Remove an ended run and all that it stored, which frees its idempotency key.

        `seen_version` is as in `cancel`.
        """
        yield from self._change("DeleteRun", seen_version=seen_version)

    def _change(self, method: str, **fields: Any) -> CallSequence[Any]:
        """Call an RPC that changes the run. Fields are set one by one, so that an error can name the bad argument."""
        request = getattr(wire, f"{method}Request")(run_id=self.id, request_id=request_id())
        for name, value in fields.items():
            try:
                request.MergeFrom(type(request)(**{name: value}))
            except (TypeError, ValueError):
                raise InvalidRequest(f"{name} cannot be {truncation.cut(ascii(value), 60)}") from None
        return (yield Call(method, request))

    def _next_view(self, last: _LastView | None) -> CallSequence[_LastView]:
        """Wait until the run differs from the `last` view, and read it. With no last view, read it at once."""
        while True:
            try:
                if last is not None:
                    yield from self._await_change(last)
                began = time.monotonic()
                view = yield from self._view()
            except Unavailable:
                if last is None:
                    raise
            else:
                return _LastView(view, time.monotonic() - began)

    def _await_change(self, last: _LastView) -> CallSequence[None]:
        """Wait for a new version of the run.

        If the last view was slow to read, as that of a large run is, pause first to limit the server's load.
        """
        if (pause := last.read_seconds * _PAUSE_FACTOR) > _SHORTEST_PAUSE:
            yield Pause(pause)

        request = wire.WaitRunRequest(
            run_id=self.id, wait_seconds=LONG_POLL_SECONDS, after_version=last.view.version
        )
        while (
            yield Call("WaitRun", request, LONG_POLL_SECONDS + REPLY_SECONDS)
        ).version == last.view.version:
            pass

    def _call(
        self, name: str, payload: Any, returns: Any, id: str | None, timeout: Duration | None
    ) -> CallSequence[Any]:
        validation.check_name(name, "the call's name")
        validation.check_name(id := request_id() if id is None else id, "id")
        codec, deadline, packed = codec_for(returns), Deadline(timeout), PLAIN.pack(payload, "payload")
        request = wire.CallRunRequest(
            run_id=self.id, name=name, payload_json=packed.json, payload_hints=packed.hints, id=id
        )

        reply = yield deadline.first_poll("CallRun", request, self._timeout)
        if not reply.HasField("answer"):
            what = f"has not answered call {name!r}, whose id is {id!r},"
            reply = yield from self._poll("CallRun", request, deadline, what, _has_answer)
        if reply.HasField("refusal"):
            raise failure_of(reply.refusal)
        return codec.decode(reply.reply_json, "the reply", reply.reply_hints)

    def _result(self, deadline: Deadline, reply: wire.GetResultResponse | None = None) -> CallSequence[Any]:
        """Return the run's result. `reply` is the answer to a first long poll, if one was made."""
        if reply is None or not views.run_status(reply.status).is_terminal:
            reply = yield from self._until_ended("GetResult", wire.GetResultRequest(run_id=self.id), deadline)
        assert reply is not None

        status = views.run_status(reply.status)

        if status is RunStatus.CANCELLED:
            raise RunCancelled(self.id)
        if status is RunStatus.FAILED:
            error = views.error_view(reply.error)
            failed = RunFailed(
                self.id, reply.failed_stage, error.code, error.message, with_blobs(error.details)
            )
            if error.traceback:
                failed.add_note(f"\nIn the worker:\n{error.traceback}")
            raise failed
        if status is not RunStatus.COMPLETED:
            raise PerdureError(
                f"run {self.id} has ended with a status that this release of Perdure does not know ({status}); "
                "upgrade the client"
            )

        return self._result_codec().decode(reply.output_json, "result", reply.output_hints)

    def _until_ended(self, method: str, request: Any, deadline: Deadline) -> CallSequence[Any]:
        def has_ended(reply: Any) -> CallSequence[bool]:
            return self._has_ended(views.run_status(reply.status))

        return self._poll(method, request, deadline, "has not ended", has_ended)

    def _poll(
        self,
        method: str,
        request: Any,
        deadline: Deadline,
        what: str,
        is_last: Callable[[Any], CallSequence[bool]],
    ) -> CallSequence[Any]:
        """Repeat a long poll until its reply `is_last`, and return that reply. This outlasts server outages."""
        while True:
            try:
                reply = yield deadline.poll(method, request)
                if (yield from is_last(reply)):
                    return reply
                why = ""
            except Unavailable as error:
                why = f": {error}"

            if deadline.has_passed:
                why = why or (yield from self._waiting_on())
                raise TimeoutError(f"run {self.id} {what} after {deadline.allowed:g} s{why}")

    def _has_ended(self, status: RunStatus) -> CallSequence[bool]:
        """Return whether the run has ended. For a status that this release does not know, ask the server."""
        if status.is_known:
            return status.is_terminal
        run = yield from self._summary()
        # If the status has changed meanwhile, the caller's reply is out of date, and the caller must ask again.
        return run.status == status and run.is_terminal

    def _waiting_on(self) -> CallSequence[str]:
        """Return ": " and what the run is waiting on, to append to a `TimeoutError`'s message.

        Return "" if the run gives no reason, or if the server does not answer at once.
        """
        try:
            reason = (yield from self._summary(REPLY_SECONDS)).waiting_on
        except PerdureError:
            return ""
        return f": {reason}" if reason else ""

    def _summary(self, seconds: float | None = None) -> CallSequence[views.RunSummary]:
        request = wire.GetRunRequest(run_id=self.id, page_token=_PAGE_WITHOUT_STAGES)
        return views.run_summary((yield Call("GetRun", request, seconds)).run)

    def _view(self) -> CallSequence[views.RunView]:
        first_page = yield Call("GetRun", wire.GetRunRequest(run_id=self.id))
        stages = list(first_page.stages)
        if first_page.next_page_token:
            request = wire.GetRunRequest(run_id=self.id, page_token=first_page.next_page_token)
            stages += yield from pages("GetRun", request, "stages")

        for stage in stages:
            for part in stage.omitted:
                yield from self._read_omitted(stage, part)
        return views.run_view(first_page, stages)

    def _read_omitted(self, stage: run_pb2.StageView, part: run_pb2.StagePart) -> CallSequence[None]:
        """Fetch a part of a stage that was too large for its page, and put it in `stage`."""
        request = wire.ReadStageRequest(run_id=self.id, position=stage.position, part=part)
        if part == run_pb2.STAGE_PART_ATTEMPTS:
            stage.attempts.extend((yield from pages("ReadStage", request, "attempts")))
        elif part in _FIELD_OF_PART:
            setattr(stage, _FIELD_OF_PART[part], "".join((yield from pages("ReadStage", request, "text"))))


def _has_answer(reply: wire.CallRunResponse) -> CallSequence[bool]:
    yield from ()
    return reply.HasField("answer")


class Run(BaseRun, BlockingDriver, Generic[Result]):
    """A handle on a run, as `Client.start` and `Client.get_run` return it.

    `id` is the run's id. `existed` is False only if the call that returned this handle started the run.
    """

    def result(self, timeout: Duration | None = None) -> Result:
        """Wait until the run ends, and return its result, or raise `RunFailed` or `RunCancelled`.

        If `timeout` passes first, this raises `TimeoutError`, and the run goes on.
        """
        result: Result = self._drive(self._result(Deadline(timeout)))
        return result

    @overload
    def call(
        self,
        name: str,
        payload: Any = None,
        *,
        returns: type[T],
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    def call(
        self,
        name: str,
        payload: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any: ...
    def call(
        self,
        name: str,
        payload: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Send a call, which the workflow takes with `workflow.receive`, and return its reply as `returns`.

        This raises the `Failure` with which the workflow refuses the call, `InvalidRequest` if the payload does not fit
        the workflow's type, or `Conflict` if the run ends without answering. If `timeout` passes first, this raises
        `TimeoutError`, and the call stays in the run's inbox. A call with the name and the `id` of an earlier one is
        not delivered, and gets that call's answer.
        """
        return self._drive(self._call(name, payload, returns, id, timeout))

    def watch(self) -> Iterator[views.RunView]:
        """Yield a view of the run now, and again after each change, until the run ends.

        This outlasts server outages.
        """
        last = None
        while last is None or not last.view.is_terminal:
            last = self._drive(self._next_view(last))
            yield last.view

    def follow_logs(
        self, stage: str | None = None, *, level: int | str = "DEBUG", tail: int | None = None
    ) -> Iterator[views.LogEntry]:
        """Yield the lines that `logs` returns, and then each new line, until the run ends. This outlasts outages."""
        return LogReader(run_id=self.id, stage=stage, level=level, tail=tail).follow(self)

    def stream(
        self, name: str = limits.DEFAULT_STREAM, *, after: int | None = None, timeout: Duration | None = None
    ) -> Iterator[Chunk]:
        """Yield the stream's chunks after the offset `after`, and then each new chunk, until the run ends in any way.

        This outlasts outages. If `timeout` passes before the run ends, it raises `TimeoutError`.
        """
        return StreamReader(self.id, name, after, timeout).follow(self)


class AsyncRun(BaseRun, AsyncDriver, Generic[Result]):
    """A `Run` whose methods are awaited."""

    async def result(self, timeout: Duration | None = None) -> Result:
        """See `Run.result`."""
        result: Result = await self._drive(self._result(Deadline(timeout)))
        return result

    @overload
    async def call(
        self,
        name: str,
        payload: Any = None,
        *,
        returns: type[T],
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    async def call(
        self,
        name: str,
        payload: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any: ...
    async def call(
        self,
        name: str,
        payload: Any = None,
        *,
        returns: Any = Any,
        id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """See `Run.call`."""
        return await self._drive(self._call(name, payload, returns, id, timeout))

    async def watch(self) -> AsyncIterator[views.RunView]:
        """See `Run.watch`. Use it with `async for`."""
        last = None
        while last is None or not last.view.is_terminal:
            last = await self._drive(self._next_view(last))
            yield last.view

    async def follow_logs(
        self, stage: str | None = None, *, level: int | str = "DEBUG", tail: int | None = None
    ) -> AsyncIterator[views.LogEntry]:
        """See `Run.follow_logs`. Use it with `async for`."""
        async for line in LogReader(run_id=self.id, stage=stage, level=level, tail=tail).follow_async(self):
            yield line

    async def stream(
        self, name: str = limits.DEFAULT_STREAM, *, after: int | None = None, timeout: Duration | None = None
    ) -> AsyncIterator[Chunk]:
        """See `Run.stream`. Use it with `async for`."""
        async for chunk in StreamReader(self.id, name, after, timeout).follow_async(self):
            yield chunk
