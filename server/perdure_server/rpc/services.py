"""One method per RPC, named as in proto/. Each gets the caller's application and the request."""

import asyncio

from perdure import _limits as limits
from perdure._enums import RunStatus
from perdure._errors import PerdureError, Unavailable
from perdure._statuses import details_of, status_of
from perdure.v1 import log_service_pb2 as log_wire
from perdure.v1 import run_service_pb2 as run_wire
from perdure.v1 import worker_service_pb2 as worker_wire
from perdure_server.engine import run_commands, worker_commands
from perdure_server.engine.polls import Poll
from perdure_server.rpc.backend import Backend
from perdure_server.views import logs, runs, stages
from perdure_server.views.common import fitting, timestamp

_DEFAULT_LEASE_WAIT = 20


class Service:
    def __init__(self, backend: Backend) -> None:
        self._ask = backend.writer.ask
        self._withdraw = backend.writer.withdraw
        self._view = backend.view
        self._roster = backend.roster


class WorkerService(Service):
    async def Lease(self, app: str, request: worker_wire.LeaseRequest) -> worker_wire.LeaseResponse:
        poll = Poll(app, request)
        if earlier := self._roster.waiting_poll(app, request):
            self._withdraw(earlier)

        wait = request.wait_seconds if request.HasField("wait_seconds") else _DEFAULT_LEASE_WAIT
        with self._roster.attend(request, poll):
            return await self._ask(poll, wait) if poll.room else poll.give_up()

    async def Heartbeat(
        self, app: str, request: worker_wire.HeartbeatRequest
    ) -> worker_wire.HeartbeatResponse:
        return await self._ask(worker_commands.Heartbeat(app, request), request.wait_seconds)

    async def ReportResults(
        self, app: str, request: worker_wire.ReportResultsRequest
    ) -> worker_wire.ReportResultsResponse:
        return await self._ask(worker_commands.Report(app, request))

    async def AppendStages(
        self, app: str, request: worker_wire.AppendStagesRequest
    ) -> worker_wire.AppendStagesResponse:
        return await self._ask(worker_commands.Spawn(app, request))

    async def ReadTask(self, app: str, request: worker_wire.ReadTaskRequest) -> worker_wire.ReadTaskResponse:
        return await self._ask(worker_commands.ReadOutputs(app, request))


class RunService(Service):
    async def StartRun(self, app: str, request: run_wire.StartRunRequest) -> run_wire.StartRunResponse:
        return await self._ask(run_commands.Start(app, request))

    async def StartRuns(self, app: str, request: run_wire.StartRunsRequest) -> run_wire.StartRunsResponse:
        limits.check_count(len(request.requests), limits.STARTS_PER_CALL, "requests")
        starts = (self.StartRun(app, each) for each in request.requests)

        response = run_wire.StartRunsResponse()
        for outcome in await asyncio.gather(*starts, return_exceptions=True):
            if not isinstance(outcome, BaseException):
                response.answers.add(started=outcome)
            elif isinstance(outcome, PerdureError) and not isinstance(outcome, Unavailable):
                response.answers.add(
                    refused={"code": status_of(outcome).value[0], "message": details_of(outcome)}
                )
            else:
                raise outcome
        return response

    async def GetRun(self, app: str, request: run_wire.GetRunRequest) -> run_wire.GetRunResponse:
        return await self._view(app, runs.get_run, request)

    async def ReadStage(self, app: str, request: run_wire.ReadStageRequest) -> run_wire.ReadStageResponse:
        return await self._view(app, stages.read_stage, request)

    async def ListRuns(self, app: str, request: run_wire.ListRunsRequest) -> run_wire.ListRunsResponse:
        return await self._view(app, runs.list_runs, request)

    async def GetResult(self, app: str, request: run_wire.GetResultRequest) -> run_wire.GetResultResponse:
        ending = await self._ask(
            run_commands.AwaitEnd(app, request.run_id, with_output=True), request.wait_seconds
        )
        if ending.status is not RunStatus.FAILED:
            return run_wire.GetResultResponse(
                status=f"RUN_STATUS_{ending.status}", output_json=ending.output_json
            )

        run = await self._view(app, runs.get_summary, request.run_id)
        return run_wire.GetResultResponse(status=run.status, failed_stage=run.failed_stage, error=run.error)

    async def WaitRun(self, app: str, request: run_wire.WaitRunRequest) -> run_wire.WaitRunResponse:
        ending = await self._ask(
            run_commands.AwaitEnd(app, request.run_id, with_output=False), request.wait_seconds
        )
        return run_wire.WaitRunResponse(status=f"RUN_STATUS_{ending.status}")

    async def CancelRun(self, app: str, request: run_wire.CancelRunRequest) -> run_wire.CancelRunResponse:
        return await self._ask(run_commands.Cancel(app, request))

    async def ListWorkers(
        self, app: str, request: run_wire.ListWorkersRequest
    ) -> run_wire.ListWorkersResponse:
        members = sorted(self._roster.members(app), key=lambda member: member.worker_id)
        first = limits.page_number(request.page_token)
        views = (
            run_wire.WorkerView(
                id=each.worker_id, handlers=each.handlers, last_seen_at=timestamp(each.last_seen)
            )
            for each in members[first:]
        )

        response = run_wire.ListWorkersResponse(workers=fitting(views))
        if (following := first + len(response.workers)) < len(members):
            response.next_page_token = str(following)
        return response


class LogService(Service):
    async def WriteLog(self, app: str, request: log_wire.WriteLogRequest) -> log_wire.WriteLogResponse:
        return await self._ask(run_commands.WriteLog(app, request))

    async def ListLogs(self, app: str, request: log_wire.ListLogsRequest) -> log_wire.ListLogsResponse:
        return await self._view(app, logs.list_logs, request)
