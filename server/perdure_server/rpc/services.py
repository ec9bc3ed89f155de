"""The table of all RPCs, `METHODS`, which gives each one's allowed roles and the function that serves it.

Most RPCs are either a command for the commit loop (`_command`) or a view for a reader thread (`_view`). The others
have a function here, which takes the backend, the caller and the request.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import Message

from perdure._shared import limits, validation, versions
from perdure._shared.api_keys import new_key
from perdure._shared.enums import RunStatus
from perdure._shared.errors import Conflict, PerdureError
from perdure._shared.status_codes import details_of, status_of
from perdure.v1 import entity_service_pb2 as entity_wire
from perdure.v1 import key_service_pb2 as key_wire
from perdure.v1 import policy_service_pb2 as policy_wire
from perdure.v1 import run_service_pb2 as run_wire
from perdure.v1 import schedule_service_pb2 as schedule_wire
from perdure.v1 import web_service_pb2 as web_wire
from perdure.v1 import worker_service_pb2 as worker_wire
from perdure_server.core import api_keys
from perdure_server.core import webhooks as webhook_rules
from perdure_server.engine.commands import (
    call_commands,
    control_commands,
    key_commands,
    policy_changes,
    policy_commands,
    run_commands,
    schedule_commands,
    webhook_commands,
    worker_commands,
)
from perdure_server.engine.commands.base import Command
from perdure_server.rpc import outbox_relay, stream_reading
from perdure_server.rpc.auth import signed_urls, webhook_signatures
from perdure_server.rpc.auth.access import ADMINS, EVERYONE, OPERATORS, VIEWERS, WORKERS, Caller, Roles
from perdure_server.rpc.backend import Backend
from perdure_server.rpc.blobs import Blobs
from perdure_server.rpc.detached import detached
from perdure_server.store.database import STALE_SECONDS
from perdure_server.store.queries.policies import running_stages
from perdure_server.views import entities
from perdure_server.views.fleet import policies, schedules, webhooks, workers_and_keys
from perdure_server.views.fleet.versions import list_versions
from perdure_server.views.histories import history_export
from perdure_server.views.logs import log_lines
from perdure_server.views.reader import ViewReader
from perdure_server.views.runs import (
    current_run,
    idempotency_keys,
    listing,
    outlines,
    rerun_preview,
    results,
    run_views,
    stage_views,
)
from perdure_server.views.streams import pages as stream_pages

# A read-only RPC returns this function in place of its response. The function does the reading, and is called only
# once memory has been reserved for a large response.
Read = Callable[[], Awaitable[Message]]
Serve = Callable[[Backend, Caller, Any], Awaitable[Message | Read]]

_DEFAULT_LEASE_WAIT = 20
# A local step that was allowed before a policy changed is reported within this time, and then counts under that policy.
_UNREPORTED_STEP_SECONDS = 0.2


class Method(NamedTuple):
    roles: Roles
    serve: Serve
    # Whether this request is a long poll, which waits until something happens or its time is up.
    waits: Callable[[Any], bool] = lambda _: False


async def call(backend: Backend, caller: Caller, method: str, request: Message) -> Any:
    """Serve an RPC for a caller inside the server, such as the dashboard. The caller's role is checked as usual."""
    caller.require(METHODS[method].roles, method)
    response = await METHODS[method].serve(backend, caller, request)
    return response if isinstance(response, Message) else await response()


def _command(make: Callable[[str, Any], Command[Any]]) -> Serve:
    return lambda backend, caller, request: backend.ask(caller, make(caller.app, request))


def _view(read: Callable[[ViewReader, Any], Message]) -> Serve:
    async def serve(backend: Backend, caller: Caller, request: Any) -> Read:
        return partial(backend.view, caller, read, request)

    return serve


def _blob_method(serve: Callable[[Blobs, Caller, Any], Awaitable[Message]]) -> Method:
    """A blob can't be masked, so viewers may not read it. Its calls count as waits, since the store may be slow."""
    return Method(
        OPERATORS | WORKERS,
        lambda backend, caller, request: serve(backend.blobs, caller, request),
        lambda _: True,
    )


def _has_wait(request: Any) -> bool:
    return bool(request.wait_seconds > 0)


def _lease_wait(request: worker_wire.LeaseRequest) -> float:
    return request.wait_seconds if request.HasField("wait_seconds") else _DEFAULT_LEASE_WAIT


def _lease_may_wait(request: worker_wire.LeaseRequest) -> bool:
    has_room = request.max_tasks > 0 or not request.HasField("max_tasks")
    return has_room and _lease_wait(request) > 0


async def _read_task(backend: Backend, caller: Caller, request: worker_wire.ReadTaskRequest) -> Read:
    return partial(backend.ask, caller, worker_commands.ReadTask(caller.app, request))


async def _lease(backend: Backend, caller: Caller, request: worker_wire.LeaseRequest) -> Message:
    command = worker_commands.Lease(backend.workers.task_request(caller.app, request))
    if earlier := backend.workers.waiting_call(caller.app, request):
        backend.writer.withdraw(earlier)

    with backend.workers.register(caller, request, command):
        return (
            await backend.ask(caller, command, _lease_wait(request))
            if command.task_request.max_tasks
            else command.give_up()
        )


async def _report(backend: Backend, caller: Caller, request: worker_wire.ReportResultsRequest) -> Message:
    task_request = (
        backend.workers.task_request(caller.app, request.lease) if request.HasField("lease") else None
    )
    return await backend.ask(caller, worker_commands.Report(caller.app, request, task_request))


async def _heartbeat(backend: Backend, caller: Caller, request: worker_wire.HeartbeatRequest) -> Message:
    return await backend.ask(
        caller, worker_commands.Heartbeat(caller.app, request), request.wait_seconds or None
    )


async def _start_run(backend: Backend, caller: Caller, request: run_wire.StartRunRequest) -> Message:
    backend.writer.admit(caller.fairness_key)
    return await backend.ask(caller, run_commands.Start(caller.app, request))


async def _start_runs(backend: Backend, caller: Caller, request: run_wire.StartRunsRequest) -> Message:
    validation.check_count(len(request.requests), limits.STARTS_PER_CALL, "requests")

    async def start(each: run_wire.StartRunRequest) -> run_wire.StartRunResponse:
        return await backend.ask(caller, run_commands.Start(caller.app, each))

    response = run_wire.StartRunsResponse()
    for outcome in await backend.ask_batch(caller, start, request.requests):
        if isinstance(outcome, PerdureError):
            response.answers.add(
                refused={"code": status_of(outcome).value[0], "message": details_of(outcome)}
            )
        else:
            response.answers.add(started=outcome)
    return response


async def _get_result(backend: Backend, caller: Caller, request: run_wire.GetResultRequest) -> Message | Read:
    command = run_commands.AwaitRun(caller.app, request.run_id, with_output=True)
    return _result_of(
        backend, caller, request.run_id, await backend.ask(caller, command, request.wait_seconds)
    )


def _result_of(backend: Backend, caller: Caller, run_id: str, state: run_commands.RunState) -> Message | Read:
    if state.output_json is None or state.status is RunStatus.FAILED:
        return partial(backend.view, caller, results.get_result, run_id)
    return results.response(state.status, state.output_json)


async def _call_run(backend: Backend, caller: Caller, request: run_wire.CallRunRequest) -> Message | Read:
    number, state, text = await backend.ask(
        caller, call_commands.Call(caller.app, request), request.wait_seconds
    )
    if text is None:
        return partial(backend.view, caller, results.get_answer, (request.run_id, number, state))
    return results.call_response(request.run_id, state, text)


async def _call_entity(
    backend: Backend, caller: Caller, request: entity_wire.CallEntityRequest
) -> Message | Read:
    backend.writer.admit(caller.fairness_key)
    # A repeat of the request may have less time left to wait, and must still count as the same request.
    wait_seconds, request.wait_seconds = request.wait_seconds, 0
    send = call_commands.SendToEntity(caller.app, request)
    if not wait_seconds > 0:
        return await backend.ask(caller, send)
    started, state = await backend.ask(caller, call_commands.CallEntity(send), wait_seconds)

    def with_result(result: Any) -> Message:
        return entity_wire.CallEntityResponse(run_id=started.run_id, existed=started.existed, result=result)

    async def read_result(read: Read) -> Message:
        return with_result(await read())

    result = _result_of(backend, caller, started.run_id, state)
    return with_result(result) if isinstance(result, Message) else partial(read_result, result)


async def _get_entity(backend: Backend, caller: Caller, request: entity_wire.GetEntityRequest) -> Read:
    if request.unmasked:
        caller.require(OPERATORS, "an entity's unmasked state")
    return partial(backend.view, caller, entities.get_entity, request)


async def _wait_run(backend: Backend, caller: Caller, request: run_wire.WaitRunRequest) -> Message:
    after_version = request.after_version if request.HasField("after_version") else None
    command = run_commands.AwaitRun(caller.app, request.run_id, after_version=after_version)
    state = await backend.ask(caller, command, request.wait_seconds)
    return run_wire.WaitRunResponse(status=f"RUN_STATUS_{state.status}", version=state.version)


async def _get_history(backend: Backend, caller: Caller, request: run_wire.GetHistoryRequest) -> Read:
    if request.unmasked:
        caller.require(OPERATORS, "an unmasked history")
    read = partial(history_export.get_history, known_rules=caller.version.workflow_rules)
    return partial(backend.view, caller, read, request)


async def _get_server_info(_backend: Backend, _caller: Caller, _request: Message) -> Message:
    return run_wire.GetServerInfoResponse(version=versions.RELEASE, protocol=versions.PROTOCOL)


async def _put_policy(backend: Backend, caller: Caller, request: policy_wire.PutPolicyRequest) -> Message:
    return await _change_policy(
        backend, caller, policy_commands.Put(caller.app, request), request.policy.name
    )


async def _delete_policy(
    backend: Backend, caller: Caller, request: policy_wire.DeletePolicyRequest
) -> Message:
    return await _change_policy(backend, caller, policy_commands.Delete(caller.app, request), request.name)


async def _change_policy(
    backend: Backend, caller: Caller, command: policy_commands.PolicyChange[Any], name: str
) -> Message:
    async def change() -> Message:
        response: Message = await backend.ask(caller, command)
        if backend.database.shared:
            await asyncio.sleep(STALE_SECONDS)
        if await backend.view(
            caller, lambda reader, _: bool(running_stages(reader.connection, caller.app)), None
        ):
            await asyncio.sleep(_UNREPORTED_STEP_SECONDS)
        await backend.run_script(caller, policy_changes.script(caller.app, name, command.decided_at))
        return response

    # The change runs to its end even if the call is cancelled.
    return await asyncio.shield(detached(change()))


async def _sign_url(backend: Backend, caller: Caller, request: web_wire.SignUrlRequest) -> Message:
    if request.HasField("signal"):
        caller.require(OPERATORS | WORKERS, "an address that sends a signal")
    grant = signed_urls.Grant.asked_by(caller.app, request, backend.writer.now())
    path = await backend.view(caller, signed_urls.signed_path, grant)
    if not (public_url := await backend.public_url()):
        raise Conflict(
            "the server does not know at which address others reach its HTTP port; "
            "give `perdure server` --public-url, or give perdure.embedded http="
        )
    return web_wire.SignUrlResponse(url=public_url + path)


async def _put_webhook(backend: Backend, caller: Caller, request: web_wire.PutWebhookRequest) -> Message:
    webhook_rules.check(request.webhook)
    webhook_signatures.key_of(request.webhook)
    await backend.ask(caller, webhook_commands.Put(caller.app, request))
    return web_wire.PutWebhookResponse(
        view=webhooks.view_of(caller.app, request.webhook, await backend.public_url())
    )


async def _list_webhooks(backend: Backend, caller: Caller, _request: Message) -> Read:
    return partial(backend.view, caller, webhooks.list_webhooks, await backend.public_url())


async def _delete_schedule(
    backend: Backend, caller: Caller, request: schedule_wire.DeleteScheduleRequest
) -> Message:
    while not await backend.ask(caller, schedule_commands.DeletePastTicks(caller.app, request)):
        pass
    return await backend.ask(caller, schedule_commands.Delete(caller.app, request))


async def _create_key(backend: Backend, caller: Caller, request: key_wire.CreateKeyRequest) -> Message:
    text = request.key or new_key()
    reply = await backend.ask(caller, key_commands.CreateKey(caller.app, request, text))
    # After this time, every server has reloaded its cache of the keys.
    await asyncio.sleep(STALE_SECONDS)
    return key_wire.CreateKeyResponse(
        view=reply.view, key=text if reply.view.id == api_keys.id_of(text) else ""
    )


async def _revoke_key(backend: Backend, caller: Caller, request: key_wire.RevokeKeyRequest) -> Message:
    reply = await backend.ask(caller, key_commands.RevokeKey(caller.app, request))
    await asyncio.sleep(STALE_SECONDS)
    return reply


METHODS: dict[str, Method] = {
    # WorkerService
    "Lease": Method(WORKERS, _lease, _lease_may_wait),
    "Heartbeat": Method(WORKERS, _heartbeat, _has_wait),
    "ReportResults": Method(WORKERS, _report),
    "AppendStages": Method(WORKERS, _command(worker_commands.Spawn)),
    "ReadTask": Method(WORKERS, _read_task),
    # TransactionService
    "CheckIdempotencyKeys": Method(WORKERS, _view(idempotency_keys.check_keys)),
    "RelayOutbox": Method(WORKERS, outbox_relay.relay_outbox),
    # RunService
    "StartRun": Method(OPERATORS, _start_run),
    "StartRuns": Method(OPERATORS, _start_runs),
    "GetRun": Method(VIEWERS, _view(run_views.get_run)),
    "ReadStage": Method(VIEWERS, _view(stage_views.read_stage)),
    "GetHistory": Method(VIEWERS, _get_history),
    "ListRuns": Method(VIEWERS, _view(listing.list_runs)),
    "GetCurrentRun": Method(VIEWERS, _view(current_run.get_current_run)),
    "GetResult": Method(OPERATORS, _get_result, _has_wait),
    "WaitRun": Method(VIEWERS, _wait_run, _has_wait),
    "CancelRun": Method(OPERATORS, _command(control_commands.Cancel)),
    "SignalRun": Method(OPERATORS, _command(control_commands.Signal)),
    "CallRun": Method(OPERATORS, _call_run, _has_wait),
    "ApproveStage": Method(OPERATORS, _command(control_commands.Approve)),
    "RejectStage": Method(OPERATORS, _command(control_commands.Reject)),
    "PauseRun": Method(OPERATORS, _command(control_commands.Pause)),
    "ResumeRun": Method(OPERATORS, _command(control_commands.Resume)),
    "RerunStage": Method(OPERATORS, _command(control_commands.Rerun)),
    "PreviewRerun": Method(VIEWERS, _view(rerun_preview.preview_rerun)),
    "SkipStage": Method(OPERATORS, _command(control_commands.Skip)),
    "ExtendRun": Method(OPERATORS, _command(control_commands.Extend)),
    "DeleteRun": Method(OPERATORS, _command(control_commands.Delete)),
    "ListWorkers": Method(VIEWERS, _view(workers_and_keys.list_workers)),
    "ListVersions": Method(VIEWERS, _view(list_versions)),
    "GetServerInfo": Method(EVERYONE, _get_server_info),
    # EntityService
    "CallEntity": Method(OPERATORS, _call_entity, _has_wait),
    "GetEntity": Method(VIEWERS, _get_entity),
    "ListEntities": Method(VIEWERS, _view(entities.list_entities)),
    # OutlineService
    "GetOutline": Method(VIEWERS, _view(outlines.get_outline)),
    # LogService
    "WriteLog": Method(OPERATORS | WORKERS, _command(run_commands.WriteLog)),
    "ListLogs": Method(VIEWERS | WORKERS, _view(log_lines.list_logs)),
    # StreamService
    "ReadStream": Method(VIEWERS, stream_reading.read_stream, _has_wait),
    "ListStreams": Method(VIEWERS, _view(stream_pages.list_streams)),
    # ScheduleService
    "GetSchedule": Method(VIEWERS, _view(schedules.get_schedule)),
    "ListSchedules": Method(VIEWERS, _view(schedules.list_schedules)),
    "ListTicks": Method(VIEWERS, _view(schedules.list_ticks)),
    "PutSchedule": Method(OPERATORS, _command(schedule_commands.Put)),
    "PauseSchedule": Method(OPERATORS, _command(schedule_commands.Pause)),
    "ResumeSchedule": Method(OPERATORS, _command(schedule_commands.Resume)),
    "TriggerSchedule": Method(OPERATORS, _command(schedule_commands.Trigger)),
    "BackfillSchedule": Method(OPERATORS, _command(schedule_commands.Backfill)),
    "DeleteSchedule": Method(OPERATORS, _delete_schedule),
    # PolicyService
    "ListPolicies": Method(VIEWERS, _view(policies.list_policies)),
    "PutPolicy": Method(ADMINS, _put_policy),
    "DeletePolicy": Method(ADMINS, _delete_policy),
    # BlobService
    "BeginBlob": _blob_method(Blobs.begin),
    "WriteBlobPart": _blob_method(Blobs.write_part),
    "FinishBlob": _blob_method(Blobs.finish),
    "CancelBlob": _blob_method(Blobs.cancel),
    "ReleaseBlobs": _blob_method(Blobs.release),
    "ReadBlobPart": _blob_method(Blobs.read_part),
    # WebService
    "SignUrl": Method(EVERYONE, _sign_url),
    "ListWebhooks": Method(VIEWERS, _list_webhooks),
    "ListDeliveries": Method(VIEWERS, _view(webhooks.list_deliveries)),
    "PutWebhook": Method(ADMINS, _put_webhook),
    "DeleteWebhook": Method(ADMINS, _command(webhook_commands.Delete)),
    # KeyService
    "ListKeys": Method(ADMINS, _view(workers_and_keys.list_keys)),
    "CreateKey": Method(ADMINS, _create_key),
    "RevokeKey": Method(ADMINS, _revoke_key),
}
