import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from perdure.v1 import pipeline_pb2 as _pipeline_pb2
from perdure.v1 import run_pb2 as _run_pb2
from perdure.v1 import workflow_pb2 as _workflow_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SignalResult(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SIGNAL_RESULT_UNSPECIFIED: _ClassVar[SignalResult]
    SIGNAL_RESULT_DELIVERED: _ClassVar[SignalResult]
    SIGNAL_RESULT_BUFFERED: _ClassVar[SignalResult]
    SIGNAL_RESULT_DUPLICATE: _ClassVar[SignalResult]
SIGNAL_RESULT_UNSPECIFIED: SignalResult
SIGNAL_RESULT_DELIVERED: SignalResult
SIGNAL_RESULT_BUFFERED: SignalResult
SIGNAL_RESULT_DUPLICATE: SignalResult

class StartRunRequest(_message.Message):
    __slots__ = ("pipeline", "idempotency_key", "request_id", "traceparent", "tracestate")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    pipeline: _pipeline_pb2.Pipeline
    idempotency_key: str
    request_id: str
    traceparent: str
    tracestate: str
    def __init__(self, pipeline: _Optional[_Union[_pipeline_pb2.Pipeline, _Mapping]] = ..., idempotency_key: _Optional[str] = ..., request_id: _Optional[str] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ...) -> None: ...

class StartRunResponse(_message.Message):
    __slots__ = ("run_id", "existed")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    EXISTED_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    existed: bool
    def __init__(self, run_id: _Optional[str] = ..., existed: _Optional[bool] = ...) -> None: ...

class StartRunsRequest(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[StartRunRequest]
    def __init__(self, requests: _Optional[_Iterable[_Union[StartRunRequest, _Mapping]]] = ...) -> None: ...

class StartRunsResponse(_message.Message):
    __slots__ = ("answers",)
    class Answer(_message.Message):
        __slots__ = ("started", "refused")
        STARTED_FIELD_NUMBER: _ClassVar[int]
        REFUSED_FIELD_NUMBER: _ClassVar[int]
        started: StartRunResponse
        refused: StartRunsResponse.Refusal
        def __init__(self, started: _Optional[_Union[StartRunResponse, _Mapping]] = ..., refused: _Optional[_Union[StartRunsResponse.Refusal, _Mapping]] = ...) -> None: ...
    class Refusal(_message.Message):
        __slots__ = ("code", "message")
        CODE_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        code: int
        message: str
        def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[StartRunsResponse.Answer]
    def __init__(self, answers: _Optional[_Iterable[_Union[StartRunsResponse.Answer, _Mapping]]] = ...) -> None: ...

class GetRunRequest(_message.Message):
    __slots__ = ("run_id", "page_token")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    page_token: str
    def __init__(self, run_id: _Optional[str] = ..., page_token: _Optional[str] = ...) -> None: ...

class GetRunResponse(_message.Message):
    __slots__ = ("run", "values_json", "stages", "next_page_token", "unread_signals")
    class ValuesJsonEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    RUN_FIELD_NUMBER: _ClassVar[int]
    VALUES_JSON_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    UNREAD_SIGNALS_FIELD_NUMBER: _ClassVar[int]
    run: _run_pb2.RunSummary
    values_json: _containers.ScalarMap[str, str]
    stages: _containers.RepeatedCompositeFieldContainer[_run_pb2.StageView]
    next_page_token: str
    unread_signals: _containers.RepeatedCompositeFieldContainer[_run_pb2.SignalView]
    def __init__(self, run: _Optional[_Union[_run_pb2.RunSummary, _Mapping]] = ..., values_json: _Optional[_Mapping[str, str]] = ..., stages: _Optional[_Iterable[_Union[_run_pb2.StageView, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., unread_signals: _Optional[_Iterable[_Union[_run_pb2.SignalView, _Mapping]]] = ...) -> None: ...

class ReadStageRequest(_message.Message):
    __slots__ = ("run_id", "position", "part", "page_token")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    position: int
    part: _run_pb2.StagePart
    page_token: str
    def __init__(self, run_id: _Optional[str] = ..., position: _Optional[int] = ..., part: _Optional[_Union[_run_pb2.StagePart, str]] = ..., page_token: _Optional[str] = ...) -> None: ...

class ReadStageResponse(_message.Message):
    __slots__ = ("text", "attempts", "next_page_token")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    text: str
    attempts: _containers.RepeatedCompositeFieldContainer[_run_pb2.Attempt]
    next_page_token: str
    def __init__(self, text: _Optional[str] = ..., attempts: _Optional[_Iterable[_Union[_run_pb2.Attempt, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class GetHistoryRequest(_message.Message):
    __slots__ = ("run_id", "page_token", "unmasked")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    UNMASKED_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    page_token: str
    unmasked: bool
    def __init__(self, run_id: _Optional[str] = ..., page_token: _Optional[str] = ..., unmasked: _Optional[bool] = ...) -> None: ...

class GetHistoryResponse(_message.Message):
    __slots__ = ("pieces", "next_page_token")
    class Piece(_message.Message):
        __slots__ = ("position", "data")
        POSITION_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        position: int
        data: bytes
        def __init__(self, position: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...
    PIECES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedCompositeFieldContainer[GetHistoryResponse.Piece]
    next_page_token: str
    def __init__(self, pieces: _Optional[_Iterable[_Union[GetHistoryResponse.Piece, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class WorkflowHistory(_message.Message):
    __slots__ = ("stage", "handler", "status", "replay_until", "patches", "records", "published", "code_failed", "unmatched_names", "version")
    class PatchesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class PublishedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STAGE_FIELD_NUMBER: _ClassVar[int]
    HANDLER_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    REPLAY_UNTIL_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    CODE_FAILED_FIELD_NUMBER: _ClassVar[int]
    UNMATCHED_NAMES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    stage: str
    handler: str
    status: _run_pb2.StageStatus
    replay_until: int
    patches: _containers.ScalarMap[str, int]
    records: _containers.RepeatedCompositeFieldContainer[_workflow_pb2.HistoryRecord]
    published: _containers.ScalarMap[str, int]
    code_failed: bool
    unmatched_names: _containers.RepeatedScalarFieldContainer[int]
    version: int
    def __init__(self, stage: _Optional[str] = ..., handler: _Optional[str] = ..., status: _Optional[_Union[_run_pb2.StageStatus, str]] = ..., replay_until: _Optional[int] = ..., patches: _Optional[_Mapping[str, int]] = ..., records: _Optional[_Iterable[_Union[_workflow_pb2.HistoryRecord, _Mapping]]] = ..., published: _Optional[_Mapping[str, int]] = ..., code_failed: _Optional[bool] = ..., unmatched_names: _Optional[_Iterable[int]] = ..., version: _Optional[int] = ...) -> None: ...

class ListRunsRequest(_message.Message):
    __slots__ = ("statuses", "name", "labels", "idempotency_key", "page_size", "page_token", "schedule", "id_prefix", "idempotency_key_part", "created_after", "created_before", "failed_handler", "failed_code", "key", "stalled", "failed_step", "failed_type", "failed_place")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STATUSES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    ID_PREFIX_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_PART_FIELD_NUMBER: _ClassVar[int]
    CREATED_AFTER_FIELD_NUMBER: _ClassVar[int]
    CREATED_BEFORE_FIELD_NUMBER: _ClassVar[int]
    FAILED_HANDLER_FIELD_NUMBER: _ClassVar[int]
    FAILED_CODE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    STALLED_FIELD_NUMBER: _ClassVar[int]
    FAILED_STEP_FIELD_NUMBER: _ClassVar[int]
    FAILED_TYPE_FIELD_NUMBER: _ClassVar[int]
    FAILED_PLACE_FIELD_NUMBER: _ClassVar[int]
    statuses: _containers.RepeatedScalarFieldContainer[_run_pb2.RunStatus]
    name: str
    labels: _containers.ScalarMap[str, str]
    idempotency_key: str
    page_size: int
    page_token: str
    schedule: str
    id_prefix: str
    idempotency_key_part: str
    created_after: _timestamp_pb2.Timestamp
    created_before: _timestamp_pb2.Timestamp
    failed_handler: str
    failed_code: str
    key: str
    stalled: bool
    failed_step: str
    failed_type: str
    failed_place: str
    def __init__(self, statuses: _Optional[_Iterable[_Union[_run_pb2.RunStatus, str]]] = ..., name: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., idempotency_key: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., schedule: _Optional[str] = ..., id_prefix: _Optional[str] = ..., idempotency_key_part: _Optional[str] = ..., created_after: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., created_before: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., failed_handler: _Optional[str] = ..., failed_code: _Optional[str] = ..., key: _Optional[str] = ..., stalled: _Optional[bool] = ..., failed_step: _Optional[str] = ..., failed_type: _Optional[str] = ..., failed_place: _Optional[str] = ...) -> None: ...

class ListRunsResponse(_message.Message):
    __slots__ = ("runs", "next_page_token")
    RUNS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[_run_pb2.RunSummary]
    next_page_token: str
    def __init__(self, runs: _Optional[_Iterable[_Union[_run_pb2.RunSummary, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class GetCurrentRunRequest(_message.Message):
    __slots__ = ("name", "key")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    name: str
    key: str
    def __init__(self, name: _Optional[str] = ..., key: _Optional[str] = ...) -> None: ...

class GetCurrentRunResponse(_message.Message):
    __slots__ = ("run_id",)
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    def __init__(self, run_id: _Optional[str] = ...) -> None: ...

class GetResultRequest(_message.Message):
    __slots__ = ("run_id", "wait_seconds")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    wait_seconds: float
    def __init__(self, run_id: _Optional[str] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class GetResultResponse(_message.Message):
    __slots__ = ("status", "output_json", "output_hints", "failed_stage", "error")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_HINTS_FIELD_NUMBER: _ClassVar[int]
    FAILED_STAGE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    status: _run_pb2.RunStatus
    output_json: str
    output_hints: str
    failed_stage: str
    error: _run_pb2.Error
    def __init__(self, status: _Optional[_Union[_run_pb2.RunStatus, str]] = ..., output_json: _Optional[str] = ..., output_hints: _Optional[str] = ..., failed_stage: _Optional[str] = ..., error: _Optional[_Union[_run_pb2.Error, _Mapping]] = ...) -> None: ...

class WaitRunRequest(_message.Message):
    __slots__ = ("run_id", "wait_seconds", "after_version")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    AFTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    wait_seconds: float
    after_version: int
    def __init__(self, run_id: _Optional[str] = ..., wait_seconds: _Optional[float] = ..., after_version: _Optional[int] = ...) -> None: ...

class WaitRunResponse(_message.Message):
    __slots__ = ("status", "version")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    status: _run_pb2.RunStatus
    version: int
    def __init__(self, status: _Optional[_Union[_run_pb2.RunStatus, str]] = ..., version: _Optional[int] = ...) -> None: ...

class CancelRunRequest(_message.Message):
    __slots__ = ("run_id", "force", "request_id", "seen_version")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEEN_VERSION_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    force: bool
    request_id: str
    seen_version: int
    def __init__(self, run_id: _Optional[str] = ..., force: _Optional[bool] = ..., request_id: _Optional[str] = ..., seen_version: _Optional[int] = ...) -> None: ...

class CancelRunResponse(_message.Message):
    __slots__ = ("status",)
    STATUS_FIELD_NUMBER: _ClassVar[int]
    status: _run_pb2.RunStatus
    def __init__(self, status: _Optional[_Union[_run_pb2.RunStatus, str]] = ...) -> None: ...

class SignalRunRequest(_message.Message):
    __slots__ = ("run_id", "name", "payload_json", "payload_hints", "id", "request_id")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_JSON_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_HINTS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    name: str
    payload_json: str
    payload_hints: str
    id: str
    request_id: str
    def __init__(self, run_id: _Optional[str] = ..., name: _Optional[str] = ..., payload_json: _Optional[str] = ..., payload_hints: _Optional[str] = ..., id: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class SignalRunResponse(_message.Message):
    __slots__ = ("result",)
    RESULT_FIELD_NUMBER: _ClassVar[int]
    result: SignalResult
    def __init__(self, result: _Optional[_Union[SignalResult, str]] = ...) -> None: ...

class CallRunRequest(_message.Message):
    __slots__ = ("run_id", "name", "payload_json", "payload_hints", "id", "wait_seconds")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_JSON_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_HINTS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    name: str
    payload_json: str
    payload_hints: str
    id: str
    wait_seconds: float
    def __init__(self, run_id: _Optional[str] = ..., name: _Optional[str] = ..., payload_json: _Optional[str] = ..., payload_hints: _Optional[str] = ..., id: _Optional[str] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class CallRunResponse(_message.Message):
    __slots__ = ("reply_json", "refusal", "reply_hints")
    REPLY_JSON_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    REPLY_HINTS_FIELD_NUMBER: _ClassVar[int]
    reply_json: str
    refusal: _run_pb2.Error
    reply_hints: str
    def __init__(self, reply_json: _Optional[str] = ..., refusal: _Optional[_Union[_run_pb2.Error, _Mapping]] = ..., reply_hints: _Optional[str] = ...) -> None: ...

class ApproveStageRequest(_message.Message):
    __slots__ = ("run_id", "stage", "by", "comment", "request_id", "began_at")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    COMMENT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    BEGAN_AT_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    stage: str
    by: str
    comment: str
    request_id: str
    began_at: _timestamp_pb2.Timestamp
    def __init__(self, run_id: _Optional[str] = ..., stage: _Optional[str] = ..., by: _Optional[str] = ..., comment: _Optional[str] = ..., request_id: _Optional[str] = ..., began_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class ApproveStageResponse(_message.Message):
    __slots__ = ("already_decided",)
    ALREADY_DECIDED_FIELD_NUMBER: _ClassVar[int]
    already_decided: bool
    def __init__(self, already_decided: _Optional[bool] = ...) -> None: ...

class RejectStageRequest(_message.Message):
    __slots__ = ("run_id", "stage", "by", "reason", "request_id", "began_at")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    BEGAN_AT_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    stage: str
    by: str
    reason: str
    request_id: str
    began_at: _timestamp_pb2.Timestamp
    def __init__(self, run_id: _Optional[str] = ..., stage: _Optional[str] = ..., by: _Optional[str] = ..., reason: _Optional[str] = ..., request_id: _Optional[str] = ..., began_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class RejectStageResponse(_message.Message):
    __slots__ = ("already_decided",)
    ALREADY_DECIDED_FIELD_NUMBER: _ClassVar[int]
    already_decided: bool
    def __init__(self, already_decided: _Optional[bool] = ...) -> None: ...

class PauseRunRequest(_message.Message):
    __slots__ = ("run_id", "request_id")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    request_id: str
    def __init__(self, run_id: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class PauseRunResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeRunRequest(_message.Message):
    __slots__ = ("run_id", "request_id", "seen_version")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEEN_VERSION_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    request_id: str
    seen_version: int
    def __init__(self, run_id: _Optional[str] = ..., request_id: _Optional[str] = ..., seen_version: _Optional[int] = ...) -> None: ...

class ResumeRunResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RerunStageRequest(_message.Message):
    __slots__ = ("run_id", "stage", "force", "request_id", "seen_version")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEEN_VERSION_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    stage: str
    force: bool
    request_id: str
    seen_version: int
    def __init__(self, run_id: _Optional[str] = ..., stage: _Optional[str] = ..., force: _Optional[bool] = ..., request_id: _Optional[str] = ..., seen_version: _Optional[int] = ...) -> None: ...

class RerunStageResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PreviewRerunRequest(_message.Message):
    __slots__ = ("run_id", "stage", "force")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    stage: str
    force: bool
    def __init__(self, run_id: _Optional[str] = ..., stage: _Optional[str] = ..., force: _Optional[bool] = ...) -> None: ...

class PreviewRerunResponse(_message.Message):
    __slots__ = ("reset", "reset_count", "removed", "removed_count", "resumed", "resumed_count", "completed", "completed_count", "version")
    RESET_FIELD_NUMBER: _ClassVar[int]
    RESET_COUNT_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_COUNT_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    RESUMED_COUNT_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_COUNT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    reset: _containers.RepeatedScalarFieldContainer[str]
    reset_count: int
    removed: _containers.RepeatedScalarFieldContainer[str]
    removed_count: int
    resumed: _containers.RepeatedScalarFieldContainer[str]
    resumed_count: int
    completed: _containers.RepeatedScalarFieldContainer[str]
    completed_count: int
    version: int
    def __init__(self, reset: _Optional[_Iterable[str]] = ..., reset_count: _Optional[int] = ..., removed: _Optional[_Iterable[str]] = ..., removed_count: _Optional[int] = ..., resumed: _Optional[_Iterable[str]] = ..., resumed_count: _Optional[int] = ..., completed: _Optional[_Iterable[str]] = ..., completed_count: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...

class SkipStageRequest(_message.Message):
    __slots__ = ("run_id", "stage", "request_id", "seen_version")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEEN_VERSION_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    stage: str
    request_id: str
    seen_version: int
    def __init__(self, run_id: _Optional[str] = ..., stage: _Optional[str] = ..., request_id: _Optional[str] = ..., seen_version: _Optional[int] = ...) -> None: ...

class SkipStageResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExtendRunRequest(_message.Message):
    __slots__ = ("run_id", "stages", "request_id")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    stages: _containers.RepeatedCompositeFieldContainer[_pipeline_pb2.Stage]
    request_id: str
    def __init__(self, run_id: _Optional[str] = ..., stages: _Optional[_Iterable[_Union[_pipeline_pb2.Stage, _Mapping]]] = ..., request_id: _Optional[str] = ...) -> None: ...

class ExtendRunResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DeleteRunRequest(_message.Message):
    __slots__ = ("run_id", "request_id", "seen_version")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEEN_VERSION_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    request_id: str
    seen_version: int
    def __init__(self, run_id: _Optional[str] = ..., request_id: _Optional[str] = ..., seen_version: _Optional[int] = ...) -> None: ...

class DeleteRunResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListWorkersRequest(_message.Message):
    __slots__ = ("page_token",)
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_token: str
    def __init__(self, page_token: _Optional[str] = ...) -> None: ...

class ListWorkersResponse(_message.Message):
    __slots__ = ("workers", "next_page_token")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerView]
    next_page_token: str
    def __init__(self, workers: _Optional[_Iterable[_Union[WorkerView, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class WorkerView(_message.Message):
    __slots__ = ("id", "handlers", "last_seen_at", "sdk", "queues", "clashes")
    class ClashesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    HANDLERS_FIELD_NUMBER: _ClassVar[int]
    LAST_SEEN_AT_FIELD_NUMBER: _ClassVar[int]
    SDK_FIELD_NUMBER: _ClassVar[int]
    QUEUES_FIELD_NUMBER: _ClassVar[int]
    CLASHES_FIELD_NUMBER: _ClassVar[int]
    id: str
    handlers: _containers.RepeatedScalarFieldContainer[str]
    last_seen_at: _timestamp_pb2.Timestamp
    sdk: str
    queues: _containers.RepeatedScalarFieldContainer[str]
    clashes: _containers.ScalarMap[str, str]
    def __init__(self, id: _Optional[str] = ..., handlers: _Optional[_Iterable[str]] = ..., last_seen_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., sdk: _Optional[str] = ..., queues: _Optional[_Iterable[str]] = ..., clashes: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ListVersionsRequest(_message.Message):
    __slots__ = ("page_token",)
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_token: str
    def __init__(self, page_token: _Optional[str] = ...) -> None: ...

class ListVersionsResponse(_message.Message):
    __slots__ = ("versions", "next_page_token")
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedCompositeFieldContainer[VersionView]
    next_page_token: str
    def __init__(self, versions: _Optional[_Iterable[_Union[VersionView, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class VersionView(_message.Message):
    __slots__ = ("workflow", "version", "open_runs", "workers", "can_be_deleted")
    WORKFLOW_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OPEN_RUNS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    CAN_BE_DELETED_FIELD_NUMBER: _ClassVar[int]
    workflow: str
    version: int
    open_runs: int
    workers: int
    can_be_deleted: bool
    def __init__(self, workflow: _Optional[str] = ..., version: _Optional[int] = ..., open_runs: _Optional[int] = ..., workers: _Optional[int] = ..., can_be_deleted: _Optional[bool] = ...) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("version", "protocol")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    version: str
    protocol: int
    def __init__(self, version: _Optional[str] = ..., protocol: _Optional[int] = ...) -> None: ...
