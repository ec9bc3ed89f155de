"""A worker and client made of the generated stubs alone, as one in another language would be.

It does only what it is told, so a test decides the order of everything.
"""

import json
from contextlib import contextmanager

import grpc
import pytest

from perdure._shared.private_servers import metadata_for
from perdure.v1 import (
    entity_service_pb2_grpc,
    log_service_pb2_grpc,
    run_service_pb2,
    run_service_pb2_grpc,
    stream_service_pb2_grpc,
    worker_service_pb2_grpc,
)
from perdure.v1 import worker_service_pb2 as wire


class _AsOwnProcess(grpc.UnaryUnaryClientInterceptor):
    """Sends the secret that an embedded server asks of its own process."""

    def __init__(self, address):
        self._metadata = metadata_for(address)

    def intercept_unary_unary(self, continuation, details, request):
        return continuation(details._replace(metadata=self._metadata), request)


class Raw:
    def __init__(self, address):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 100)]
        self.channel = grpc.insecure_channel(address, [*options, ("grpc.enable_http_proxy", 0)])
        self.channel = (
            grpc.intercept_channel(self.channel, _AsOwnProcess(address))
            if metadata_for(address)
            else self.channel
        )
        self.work = worker_service_pb2_grpc.WorkerServiceStub(self.channel)
        self.runs = run_service_pb2_grpc.RunServiceStub(self.channel)
        self.entities = entity_service_pb2_grpc.EntityServiceStub(self.channel)
        self.logs = log_service_pb2_grpc.LogServiceStub(self.channel)
        self.streams = stream_service_pb2_grpc.StreamServiceStub(self.channel)

    def close(self):
        self.channel.close()

    def start(self, *stages, request_id="", idempotency_key="", **pipeline):
        request = run_service_pb2.StartRunRequest(
            pipeline={"name": "raw", "stages": stages, **pipeline},
            request_id=request_id,
            idempotency_key=idempotency_key,
        )
        return self.runs.StartRun(request, wait_for_ready=True)

    def lease_all(self, handler="h", wait=0, max_tasks=1000, **defaults):
        request = wire.LeaseRequest(
            worker_id="raw", handlers=[{"name": handler, **defaults}], max_tasks=max_tasks, wait_seconds=wait
        )
        return list(self.work.Lease(request, wait_for_ready=True).tasks)

    def ready(self, handler="h"):
        """Lease every task that is ready now, and return the tasks by stage name."""
        return {task.stage: task for task in self.lease_all(handler)}

    def lease(self, handler="h", **defaults):
        (task,) = self.lease_all(handler, wait=60, max_tasks=1, **defaults)
        return task

    def heartbeat(self, *tasks, wait=0, **notes):
        leases = [{"lease_token": task.lease_token, "notes": notes} for task in tasks]
        request = wire.HeartbeatRequest(leases=leases, wait_seconds=wait)
        return list(self.work.Heartbeat(request, wait_for_ready=True).leases)

    def report(self, task, **fields):
        """Report a result for the task, and return the name of the server's verdict."""
        request = wire.ReportResultsRequest(results=[{"lease_token": task.lease_token, **fields}])
        (answer,) = self.work.ReportResults(request, wait_for_ready=True).answers
        return wire.Verdict.Name(answer.verdict).removeprefix("VERDICT_")

    def succeed(self, task, output=None, append=(), **fields):
        return self.report(task, success={"output_json": json.dumps(output), "append": append}, **fields)

    def successes(self, tasks, **fields):
        results = [{"lease_token": task.lease_token, "success": {}} for task in tasks]
        return wire.ReportResultsRequest(results=results, **fields)

    def succeed_and_lease(self, tasks, **fields):
        lease = {"worker_id": "raw", "handlers": [{"name": "h"}], "max_tasks": len(tasks), **fields}
        return list(self.work.ReportResults(self.successes(tasks, lease=lease)).tasks)

    def fail(self, task, code="BROKEN", patch=None, **failure):
        return self.report(task, failure={"code": code, **failure}, patch=patch)

    def spawn(self, task, *stages):
        return self.work.AppendStages(
            wire.AppendStagesRequest(lease_token=task.lease_token, stages=stages)
        ).added


def stage(name, handler="h", **fields):
    return {"name": name, "handler": handler, **fields}


def outputs(task):
    return {each.stage: json.loads(each.output_json) for each in task.outputs}


@contextmanager
def refused(code, *phrases):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    for phrase in phrases:
        assert phrase in caught.value.details()
