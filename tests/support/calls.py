"""Calls any RPC by its name, and makes a request that works for each."""

import importlib
import pkgutil
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple
from uuid import uuid4

import grpc
from google.protobuf.message_factory import GetMessageClass

import perdure.v1
from perdure.v1.batch_service_pb2 import ExchangeRequest, ExchangeResponse
from tests.support.blobs import digest_of
from tests.support.cluster import perdure as cli

_FILES = [
    importlib.import_module(f"perdure.v1.{module.name}").DESCRIPTOR
    for module in pkgutil.iter_modules(perdure.v1.__path__)
    if module.name.endswith("_pb2")
]

# Every RPC in proto/, except the batch stream, which only carries the other RPCs.
METHODS = {
    method.name: method
    for file in _FILES
    for service in file.services_by_name.values()
    for method in service.methods
    if method.full_name != "perdure.v1.BatchService.Exchange"
}

# This word is in everything that `Things` stores, so a reply that contains it has leaked the owner's data.
PRIVATE = "private"
SECRET = "hunter2-hunter2"

_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


def request_for(method, /, **fields):
    return GetMessageClass(METHODS[method].input_type)(**fields)


def admin_key(db, app):
    made = cli("key", "create", "--db", db, "--app", app)
    assert made.returncode == 0, made.stderr
    return made.stdout.strip()


class Answer(NamedTuple):
    code: str
    message: str = ""
    response: Any = None


class Caller(ExitStack):
    """A raw gRPC client that never retries, and returns a refusal as an answer instead of raising it."""

    def __init__(self, address, key=None):
        super().__init__()
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.key = key
        self.channel = self.enter_context(grpc.insecure_channel(address, options))
        self.metadata = [("authorization", f"Bearer {key}")] if key else []

    def __call__(self, method, /, **fields):
        """The response of a call that must succeed."""
        answer = self.unary(method, request_for(method, **fields))
        assert answer.code == "OK", f"{method}: {answer.code}: {answer.message}"
        return answer.response

    def unary(self, method, request, timeout=30):
        call = self.channel.unary_unary(f"/{METHODS[method].containing_service.full_name}/{method}")
        try:
            return _success(method, call(_serialized(request), timeout=timeout, metadata=self.metadata))
        except grpc.RpcError as error:
            return Answer(error.code().name, error.details())

    def streamed(self, method, request, timeout=30):
        message = ExchangeRequest(calls=[{"id": 1, "method": method, "request": _serialized(request)}])
        try:
            ((answer,),) = [response.answers for response in self.exchange([message], timeout)]
        except grpc.RpcError as error:
            return Answer(error.code().name, error.details())

        if answer.code:
            return Answer(_CODE_NAMES[answer.code], answer.message)
        return _success(method, answer.response)

    def exchange(self, messages, timeout=30):
        stream = self.channel.stream_stream(
            "/perdure.v1.BatchService/Exchange", _serialized, ExchangeResponse.FromString
        )
        return stream(iter(messages), timeout=timeout, metadata=self.metadata)


def _serialized(request):
    return request if isinstance(request, bytes) else request.SerializeToString()


def _success(method, data):
    return Answer("OK", response=GetMessageClass(METHODS[method].output_type).FromString(data))


class Things:
    """What an application owns, for requests to name. Each is made when it is first needed."""

    def __init__(self, owner):
        self.owner = owner
        self.name = uuid4().hex
        self.run_ids = []

    def request(self, method):
        """Return a request for the method that succeeds when the owner sends it."""
        return request_for(method, **_REQUESTS[method](self))

    def pipeline(self, handler="unserved"):
        return {"name": "plain", "stages": [{"name": "work", "handler": handler}]}

    def offer(self, handler, **fields):
        handlers = [{"name": handler, **fields}]
        return {"worker_id": self.name, "session_id": self.name, "handlers": handlers, "wait_seconds": 0}

    @cached_property
    def open_run(self):
        return self._start(
            {"name": "work", "handler": "unserved"},
            {"name": "signoff", "approval": {"message": PRIVATE}, "depends_on": []},
            {"name": "wait", "wait_for_signal": {"signal": "go"}, "depends_on": []},
        )

    @cached_property
    def paused_run(self):
        run_id = self._start({"name": "work", "handler": "unserved"})
        self.owner("PauseRun", run_id=run_id)
        return run_id

    @cached_property
    def ended_run(self):
        task = self._lease("ended")
        result = {
            "success": {"output_json": f'"{PRIVATE} {SECRET}"'},
            "notes": {"logs": [{"message": PRIVATE}], "chunks": [{"value_json": f'"{PRIVATE} {SECRET}"'}]},
        }
        self.owner("ReportResults", results=[{"lease_token": task.lease_token, **result}])
        return task.run_id

    @cached_property
    def ready_handler(self):
        self._start({"name": "work", "handler": f"ready-{self.name}"})
        return f"ready-{self.name}"

    @cached_property
    def lease_token(self):
        return self._lease("leased").lease_token

    @cached_property
    def turn(self):
        return self._lease("workflow", workflow=True)

    @cached_property
    def turn_token(self):
        return self.turn.lease_token

    @cached_property
    def workflow_run(self):
        return self.turn.run_id

    @cached_property
    def used_start(self):
        """A request whose idempotency key and request id have been used."""
        fields = {"pipeline": self.pipeline(), "idempotency_key": self.name, "request_id": uuid4().hex}
        self.run_ids.append(self.owner("StartRun", **fields).run_id)
        return fields

    @cached_property
    def used_log(self):
        self.owner("WriteLog", message=PRIVATE, labels={"of": self.name})
        return {"of": self.name}

    @cached_property
    def schedule(self):
        pipeline = self.pipeline() | {"name": PRIVATE}
        self.owner("PutSchedule", name=self.name, pipeline=pipeline, timing={"cron": "0 0 29 2 *"})
        return self.name

    @cached_property
    def policy(self):
        self.owner("PutPolicy", policy={"name": self.name, "handler": PRIVATE, "concurrency": 1})
        return self.name

    @cached_property
    def webhook(self):
        self.owner("PutWebhook", webhook=self.webhook_fields(PRIVATE))
        return self.name

    def webhook_fields(self, start):
        return {"name": self.name, "verify": "SIGNATURE_SCHEME_HMAC", "secret": SECRET, "start": start}

    @cached_property
    def key_id(self):
        return self.owner("CreateKey", role="ROLE_VIEWER", name=PRIVATE).view.id

    @cached_property
    def entity(self):
        """An entity that has a secret in its state, and an open call that nobody serves."""
        entity = {"name": self.name, "key": "k"}
        self.run_ids.append(self.owner("CallEntity", call={"entity": entity, "method": "fill"}).run_id)
        (task,) = self.owner(
            "Lease", **self.offer(f"entity:{self.name}", workflow=True) | {"wait_seconds": 20}
        ).tasks
        turn = {
            "consumed": 1,
            "output_json": "null",
            "entity": {"state_json": f'{{"a": "{PRIVATE} {SECRET}"}}'},
        }
        notes = {"secrets_json": [f'"{SECRET}"']}
        self.owner("ReportResults", results=[{"lease_token": task.lease_token, "turn": turn, "notes": notes}])
        self.run_ids.append(self.owner("CallEntity", call={"entity": entity, "method": "wait"}).run_id)
        return entity

    def blob_fields(self, kind):
        data = self._content(kind)
        return {"digest": digest_of(data), "size": len(data), "holder": f"{kind}-{self.name}"}

    @cached_property
    def first_part(self):
        """The only part of an upload that has begun."""
        return self._begin("begun")

    @cached_property
    def written_upload(self):
        self.owner("WriteBlobPart", **(part := self._begin("written")))
        return part["upload_id"]

    @cached_property
    def blob(self):
        self.owner("WriteBlobPart", **(part := self._begin("stored")))
        assert self.owner("FinishBlob", upload_id=part["upload_id"], wait_seconds=20).stored
        return self.blob_fields("stored")

    def _content(self, kind):
        return f"{PRIVATE} {SECRET} {kind} {self.name}".encode()

    def _begin(self, kind):
        begun = self.owner("BeginBlob", **self.blob_fields(kind))
        return {"upload_id": begun.upload_id, "data": self._content(kind)}

    def _start(self, *stages):
        pipeline = {"name": PRIVATE, "stages": stages, "secrets_json": {"password": f'"{SECRET}"'}}
        self.run_ids.append(self.owner("StartRun", pipeline=pipeline).run_id)
        return self.run_ids[-1]

    def _lease(self, kind, **fields):
        handler = f"{kind}-{self.name}"
        self._start({"name": "work", "handler": handler, "input_json": f'"{PRIVATE} {SECRET}"'})
        offer = self.offer(handler, **fields) | {"worker_id": PRIVATE, "wait_seconds": 20}
        (task,) = self.owner("Lease", **offer).tasks
        return task


_MORE = [{"name": "more", "handler": "unserved"}]
_LEAP_YEAR = {"start": {"seconds": 1_704_067_200}, "end": {"seconds": 1_735_689_600}}

_REQUESTS = {
    "Lease": lambda has: has.offer(has.ready_handler),
    "Heartbeat": lambda has: {"leases": [{"lease_token": has.lease_token, "notes": {"progress_json": "1"}}]},
    "ReportResults": lambda has: {"results": [{"lease_token": has.lease_token, "success": {}}]},
    "AppendStages": lambda has: {"lease_token": has.lease_token, "stages": _MORE},
    "ReadTask": lambda has: {"lease_token": has.turn_token},
    "CheckIdempotencyKeys": lambda has: {"keys": [{"run_id": has.open_run, "idempotency_key": "k"}]},
    "RelayOutbox": lambda has: {"requests": [{"start": has.used_start}]},
    "StartRun": lambda has: {"pipeline": has.pipeline(f"ready-{has.name}")},
    "StartRuns": lambda has: {"requests": [has.used_start]},
    "GetRun": lambda has: {"run_id": has.ended_run},
    "GetOutline": lambda has: {"run_id": has.open_run, "max_stages": 2},
    "ReadStage": lambda has: {"run_id": has.ended_run, "part": "STAGE_PART_OUTPUT"},
    "GetHistory": lambda has: {"run_id": has.workflow_run},
    "ListRuns": lambda has: {"idempotency_key": has.used_start["idempotency_key"]},
    "GetResult": lambda has: {"run_id": has.ended_run},
    "WaitRun": lambda has: {"run_id": has.open_run},
    "CancelRun": lambda has: {"run_id": has.open_run},
    "SignalRun": lambda has: {"run_id": has.open_run, "name": "go"},
    "CallRun": lambda has: {"run_id": has.open_run, "name": "ask", "id": "1"},
    "GetCurrentRun": lambda has: has.entity,
    "CallEntity": lambda has: {"call": {"entity": has.entity, "method": "add"}, "input_json": "1"},
    "GetEntity": lambda has: {"entity": has.entity},
    "ListEntities": lambda has: {"name": has.entity["name"]},
    "ApproveStage": lambda has: {"run_id": has.open_run, "stage": "signoff", "by": "ann"},
    "RejectStage": lambda has: {"run_id": has.open_run, "stage": "signoff", "by": "ann", "reason": "no"},
    "PauseRun": lambda has: {"run_id": has.open_run},
    "ResumeRun": lambda has: {"run_id": has.paused_run},
    "PreviewRerun": lambda has: {"run_id": has.ended_run, "stage": "work"},
    "RerunStage": lambda has: {"run_id": has.ended_run, "stage": "work"},
    "SkipStage": lambda has: {"run_id": has.open_run, "stage": "work"},
    "ExtendRun": lambda has: {"run_id": has.open_run, "stages": _MORE},
    "DeleteRun": lambda has: {"run_id": has.ended_run},
    "ListWorkers": lambda has: {},
    "ListVersions": lambda has: {},
    "GetServerInfo": lambda has: {},
    "WriteLog": lambda has: {"message": "hello", "labels": has.used_log},
    "ListLogs": lambda has: {"run_id": has.ended_run},
    "ReadStream": lambda has: {"run_id": has.ended_run, "masked": True},
    "ListStreams": lambda has: {"run_id": has.ended_run},
    "BeginBlob": lambda has: has.blob,
    "WriteBlobPart": lambda has: has.first_part,
    "FinishBlob": lambda has: {"upload_id": has.written_upload, "wait_seconds": 20},
    "CancelBlob": lambda has: {"upload_id": has.written_upload},
    "ReleaseBlobs": lambda has: {"holder": has.blob["holder"]},
    "ReadBlobPart": lambda has: {"digest": has.blob["digest"]},
    "SignUrl": lambda has: {"run_id": has.open_run, "stream": "output"},
    "PutWebhook": lambda has: {"webhook": has.webhook_fields("unserved")},
    "ListWebhooks": lambda has: has.webhook and {},
    "ListDeliveries": lambda has: {"name": has.webhook},
    "DeleteWebhook": lambda has: {"name": has.webhook},
    "GetSchedule": lambda has: {"name": has.schedule, "upcoming": 2},
    "ListSchedules": lambda has: {},
    "ListTicks": lambda has: {"name": has.schedule},
    "PutSchedule": lambda has: {
        "name": has.schedule,
        "pipeline": has.pipeline(),
        "timing": {"cron": "@yearly"},
    },
    "PauseSchedule": lambda has: {"name": has.schedule},
    "ResumeSchedule": lambda has: {"name": has.schedule},
    "TriggerSchedule": lambda has: {"name": has.schedule},
    "BackfillSchedule": lambda has: {"name": has.schedule, **_LEAP_YEAR},
    "DeleteSchedule": lambda has: {"name": has.schedule},
    "ListPolicies": lambda has: {},
    "PutPolicy": lambda has: {"policy": {"name": has.name, "handler": has.ready_handler, "concurrency": 5}},
    "DeletePolicy": lambda has: {"name": has.policy},
    "ListKeys": lambda has: {},
    "CreateKey": lambda has: {"role": "ROLE_VIEWER"},
    "RevokeKey": lambda has: {"id": has.key_id},
}
