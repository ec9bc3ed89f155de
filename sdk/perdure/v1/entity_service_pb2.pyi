import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from perdure.v1 import run_request_pb2 as _run_request_pb2
from perdure.v1 import run_service_pb2 as _run_service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CallEntityRequest(_message.Message):
    __slots__ = ("call", "input_json", "input_hints", "wait_seconds", "request_id", "traceparent", "tracestate")
    CALL_FIELD_NUMBER: _ClassVar[int]
    INPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    INPUT_HINTS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    call: _run_request_pb2.EntityCall
    input_json: str
    input_hints: str
    wait_seconds: float
    request_id: str
    traceparent: str
    tracestate: str
    def __init__(self, call: _Optional[_Union[_run_request_pb2.EntityCall, _Mapping]] = ..., input_json: _Optional[str] = ..., input_hints: _Optional[str] = ..., wait_seconds: _Optional[float] = ..., request_id: _Optional[str] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ...) -> None: ...

class CallEntityResponse(_message.Message):
    __slots__ = ("run_id", "existed", "result")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    EXISTED_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    existed: bool
    result: _run_service_pb2.GetResultResponse
    def __init__(self, run_id: _Optional[str] = ..., existed: _Optional[bool] = ..., result: _Optional[_Union[_run_service_pb2.GetResultResponse, _Mapping]] = ...) -> None: ...

class GetEntityRequest(_message.Message):
    __slots__ = ("entity", "unmasked")
    ENTITY_FIELD_NUMBER: _ClassVar[int]
    UNMASKED_FIELD_NUMBER: _ClassVar[int]
    entity: _run_request_pb2.EntityId
    unmasked: bool
    def __init__(self, entity: _Optional[_Union[_run_request_pb2.EntityId, _Mapping]] = ..., unmasked: _Optional[bool] = ...) -> None: ...

class GetEntityResponse(_message.Message):
    __slots__ = ("summary", "state_json", "state_hints")
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    STATE_JSON_FIELD_NUMBER: _ClassVar[int]
    STATE_HINTS_FIELD_NUMBER: _ClassVar[int]
    summary: EntitySummary
    state_json: str
    state_hints: str
    def __init__(self, summary: _Optional[_Union[EntitySummary, _Mapping]] = ..., state_json: _Optional[str] = ..., state_hints: _Optional[str] = ...) -> None: ...

class EntitySummary(_message.Message):
    __slots__ = ("name", "key", "updated_at", "expires_at", "state_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    UPDATED_AT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    key: str
    updated_at: _timestamp_pb2.Timestamp
    expires_at: _timestamp_pb2.Timestamp
    state_bytes: int
    def __init__(self, name: _Optional[str] = ..., key: _Optional[str] = ..., updated_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., expires_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., state_bytes: _Optional[int] = ...) -> None: ...

class ListEntitiesRequest(_message.Message):
    __slots__ = ("name", "key_prefix", "page_size", "page_token")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_PREFIX_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    name: str
    key_prefix: str
    page_size: int
    page_token: str
    def __init__(self, name: _Optional[str] = ..., key_prefix: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListEntitiesResponse(_message.Message):
    __slots__ = ("entities", "next_page_token")
    ENTITIES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    entities: _containers.RepeatedCompositeFieldContainer[EntitySummary]
    next_page_token: str
    def __init__(self, entities: _Optional[_Iterable[_Union[EntitySummary, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...
