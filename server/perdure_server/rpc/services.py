"""What serves each RPC of proto/. Each gets the backend, the caller's application and the request."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf.message import Message

from perdure import _limits as limits
from perdure._enums import RunStatus
from perdure._errors import PerdureError, Unavailable
from perdure._statuses import details_of, status_of
from perdure.v1 import run_service_pb2 as run_wire
from perdure.v1 import worker_service_pb2 as worker_wire
from perdure_server.engine import control_commands, run_commands, schedule_commands, worker_commands
from perdure_server.engine.commands import Command
from perdure_server.rpc.backend import Backend
from perdure_server.views import histories, listing, logs, runs, schedules, stages
from perdure_server.views.common import Look, fitting, timestamp

Serve = Callable[[Backend, str, Any], Awaitable[Message]]

_DEFAULT_LEASE_WAIT = 20


def _command(make: Callable[[str, Any], Command[Any]]) -> Serve:
    return lambda backend, app, request: backend.writer.ask(make(app, request))


def _view(read: Callable[[Look, Any], Message]) -> Serve:
    return lambda backend, app, request: backend.view(app, read, request)


async def _lease(backend: Backend, app: str, request: worker_wire.LeaseRequest) -> Message:
    command = worker_commands.Lease(backend.roster.poll(app, request))
    if earlier := backend.roster.waiting_call(app, request):
        backend.writer.withdraw(earlier)

    wait = request.wait_seconds if request.HasField("wait_seconds") else _DEFAULT_LEASE_WAIT
    with backend.roster.attend(request, command):
        return await backend.writer.ask(command, wait) if command.poll.room else command.give_up()


async def _report(backend: Backend, app: str, request: worker_wire.ReportResultsRequest) -> Message:
    poll = backend.roster.poll(app, request.lease) if request.HasField("lease") else None
    return await backend.writer.ask(worker_commands.Report(app, request, poll))


async def _heartbeat(backend: Backend, app: str, request: worker_wire.HeartbeatRequest) -> Message:
    return await backend.writer.ask(worker_commands.Heartbeat(app, request), request.wait_seconds)


async def _start_run(backend: Backend, app: str, request: run_wire.StartRunRequest) -> Message:
    backend.writer.admit()
    return await backend.writer.ask(run_commands.Start(app, request))


async def _start_runs(backend: Backend, app: str, request: run_wire.StartRunsRequest) -> Message:
    limits.check_count(len(request.requests), limits.STARTS_PER_CALL, "requests")
    backend.writer.admit()

    async def start(each: run_wire.StartRunRequest) -> run_wire.StartRunResponse:
        return await backend.writer.ask(run_commands.Start(app, each))

    response = run_wire.StartRunsResponse()
    for outcome in await asyncio.gather(*map(start, request.requests), return_exceptions=True):
        if not isinstance(outcome, BaseException):
            response.answers.add(started=outcome)
        elif isinstance(outcome, PerdureError) and not isinstance(outcome, Unavailable):
            response.answers.add(
                refused={"code": status_of(outcome).value[0], "message": details_of(outcome)}
            )
        else:
            raise outcome
    return response


async def _get_result(backend: Backend, app: str, request: run_wire.GetResultRequest) -> Message:
    command = run_commands.AwaitRun(app, request.run_id, with_output=True)
    standing = await backend.writer.ask(command, request.wait_seconds)
    if standing.status is not RunStatus.FAILED:
        return run_wire.GetResultResponse(
            status=f"RUN_STATUS_{standing.status}", output_json=standing.output_json
        )

    run = await backend.view(app, runs.get_summary, request.run_id)
    if not run.HasField("error"):
        # It has been rerun in the meantime, so the caller is to ask again.
        return run_wire.GetResultResponse(status="RUN_STATUS_RUNNING")
    return run_wire.GetResultResponse(status=run.status, failed_stage=run.failed_stage, error=run.error)


async def _wait_run(backend: Backend, app: str, request: run_wire.WaitRunRequest) -> Message:
    after_version = request.after_version if request.HasField("after_version") else None
    command = run_commands.AwaitRun(app, request.run_id, after_version=after_version)
    standing = await backend.writer.ask(command, request.wait_seconds)
    return run_wire.WaitRunResponse(status=f"RUN_STATUS_{standing.status}", version=standing.version)


async def _list_workers(backend: Backend, app: str, request: run_wire.ListWorkersRequest) -> Message:
    members = sorted(backend.roster.members(app), key=lambda member: member.worker_id)
    first = limits.page_number(request.page_token)
    views = (
        run_wire.WorkerView(id=each.worker_id, handlers=each.handlers, last_seen_at=timestamp(each.last_seen))
        for each in members[first:]
    )

    response = run_wire.ListWorkersResponse(workers=fitting(views))
    if (following := first + len(response.workers)) < len(members):
        response.next_page_token = str(following)
    return response


METHODS: dict[str, Serve] = {
    # WorkerService
    "Lease": _lease,
    "Heartbeat": _heartbeat,
    "ReportResults": _report,
    "AppendStages": _command(worker_commands.Spawn),
    "ReadTask": _command(worker_commands.ReadTask),
    # RunService
    "StartRun": _start_run,
    "StartRuns": _start_runs,
    "GetRun": _view(runs.get_run),
    "ReadStage": _view(stages.read_stage),
    "GetHistory": _view(histories.get_history),
    "ListRuns": _view(listing.list_runs),
    "GetResult": _get_result,
    "WaitRun": _wait_run,
    "CancelRun": _command(control_commands.Cancel),
    "SignalRun": _command(control_commands.Signal),
    "ApproveStage": _command(control_commands.Approve),
    "RejectStage": _command(control_commands.Reject),
    "PauseRun": _command(control_commands.Pause),
    "ResumeRun": _command(control_commands.Resume),
    "RerunStage": _command(control_commands.Rerun),
    "SkipStage": _command(control_commands.Skip),
    "ExtendRun": _command(control_commands.Extend),
    "DeleteRun": _command(control_commands.Delete),
    "ListWorkers": _list_workers,
    # LogService
    "WriteLog": _command(run_commands.WriteLog),
    "ListLogs": _view(logs.list_logs),
    # ScheduleService
    "PutSchedule": _command(schedule_commands.Put),
    "GetSchedule": _view(schedules.get_schedule),
    "ListSchedules": _view(schedules.list_schedules),
    "ListTicks": _view(schedules.list_ticks),
    "PauseSchedule": _command(schedule_commands.Pause),
    "ResumeSchedule": _command(schedule_commands.Resume),
    "TriggerSchedule": _command(schedule_commands.Trigger),
    "BackfillSchedule": _command(schedule_commands.Backfill),
    "DeleteSchedule": _command(schedule_commands.Delete),
}
