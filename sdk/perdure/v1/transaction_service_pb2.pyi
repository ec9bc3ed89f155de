from perdure.v1 import pipeline_pb2 as _pipeline_pb2
from perdure.v1 import run_service_pb2 as _run_service_pb2
from perdure.v1 import worker_service_pb2 as _worker_service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CheckIdempotencyKeysRequest(_message.Message):
    __slots__ = ("keys",)
    class Key(_message.Message):
        __slots__ = ("run_id", "idempotency_key")
        RUN_ID_FIELD_NUMBER: _ClassVar[int]
        IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
        run_id: str
        idempotency_key: str
        def __init__(self, run_id: _Optional[str] = ..., idempotency_key: _Optional[str] = ...) -> None: ...
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedCompositeFieldContainer[CheckIdempotencyKeysRequest.Key]
    def __init__(self, keys: _Optional[_Iterable[_Union[CheckIdempotencyKeysRequest.Key, _Mapping]]] = ...) -> None: ...

class CheckIdempotencyKeysResponse(_message.Message):
    __slots__ = ("owner", "now", "spent", "in_use")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    NOW_FIELD_NUMBER: _ClassVar[int]
    SPENT_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    owner: str
    now: float
    spent: _containers.RepeatedScalarFieldContainer[str]
    in_use: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, owner: _Optional[str] = ..., now: _Optional[float] = ..., spent: _Optional[_Iterable[str]] = ..., in_use: _Optional[_Iterable[str]] = ...) -> None: ...

class RelayOutboxRequest(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[OutboxRequest]
    def __init__(self, requests: _Optional[_Iterable[_Union[OutboxRequest, _Mapping]]] = ...) -> None: ...

class RelayOutboxResponse(_message.Message):
    __slots__ = ("refusals",)
    class RefusalsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: _run_service_pb2.StartRunsResponse.Refusal
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[_run_service_pb2.StartRunsResponse.Refusal, _Mapping]] = ...) -> None: ...
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    refusals: _containers.MessageMap[int, _run_service_pb2.StartRunsResponse.Refusal]
    def __init__(self, refusals: _Optional[_Mapping[int, _run_service_pb2.StartRunsResponse.Refusal]] = ...) -> None: ...

class OutboxRequest(_message.Message):
    __slots__ = ("start", "signal")
    START_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    start: _run_service_pb2.StartRunRequest
    signal: _run_service_pb2.SignalRunRequest
    def __init__(self, start: _Optional[_Union[_run_service_pb2.StartRunRequest, _Mapping]] = ..., signal: _Optional[_Union[_run_service_pb2.SignalRunRequest, _Mapping]] = ...) -> None: ...

class StoredOutcome(_message.Message):
    __slots__ = ("result", "spawned")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    SPAWNED_FIELD_NUMBER: _ClassVar[int]
    result: _worker_service_pb2.Result
    spawned: _containers.RepeatedCompositeFieldContainer[_pipeline_pb2.Stage]
    def __init__(self, result: _Optional[_Union[_worker_service_pb2.Result, _Mapping]] = ..., spawned: _Optional[_Iterable[_Union[_pipeline_pb2.Stage, _Mapping]]] = ...) -> None: ...
