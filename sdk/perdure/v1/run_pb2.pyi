import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RunStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RUN_STATUS_UNSPECIFIED: _ClassVar[RunStatus]
    RUN_STATUS_RUNNING: _ClassVar[RunStatus]
    RUN_STATUS_PAUSED: _ClassVar[RunStatus]
    RUN_STATUS_CANCELLING: _ClassVar[RunStatus]
    RUN_STATUS_COMPLETED: _ClassVar[RunStatus]
    RUN_STATUS_FAILED: _ClassVar[RunStatus]
    RUN_STATUS_CANCELLED: _ClassVar[RunStatus]

class StageStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STAGE_STATUS_UNSPECIFIED: _ClassVar[StageStatus]
    STAGE_STATUS_PENDING: _ClassVar[StageStatus]
    STAGE_STATUS_READY: _ClassVar[StageStatus]
    STAGE_STATUS_RUNNING: _ClassVar[StageStatus]
    STAGE_STATUS_RETRY_SCHEDULED: _ClassVar[StageStatus]
    STAGE_STATUS_SLEEPING: _ClassVar[StageStatus]
    STAGE_STATUS_WAITING_FOR_APPROVAL: _ClassVar[StageStatus]
    STAGE_STATUS_WAITING_FOR_SIGNAL: _ClassVar[StageStatus]
    STAGE_STATUS_SUSPENDED: _ClassVar[StageStatus]
    STAGE_STATUS_STALLED: _ClassVar[StageStatus]
    STAGE_STATUS_COMPLETED: _ClassVar[StageStatus]
    STAGE_STATUS_FAILED: _ClassVar[StageStatus]
    STAGE_STATUS_SKIPPED: _ClassVar[StageStatus]
    STAGE_STATUS_UPSTREAM_FAILED: _ClassVar[StageStatus]
    STAGE_STATUS_CANCELLED: _ClassVar[StageStatus]

class AttemptOutcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ATTEMPT_OUTCOME_UNSPECIFIED: _ClassVar[AttemptOutcome]
    ATTEMPT_OUTCOME_SUCCEEDED: _ClassVar[AttemptOutcome]
    ATTEMPT_OUTCOME_FAILED: _ClassVar[AttemptOutcome]
    ATTEMPT_OUTCOME_TIMED_OUT: _ClassVar[AttemptOutcome]
    ATTEMPT_OUTCOME_LEASE_LOST: _ClassVar[AttemptOutcome]
    ATTEMPT_OUTCOME_RELEASED: _ClassVar[AttemptOutcome]
    ATTEMPT_OUTCOME_CANCELLED: _ClassVar[AttemptOutcome]
    ATTEMPT_OUTCOME_SKIPPED: _ClassVar[AttemptOutcome]
    ATTEMPT_OUTCOME_RESET: _ClassVar[AttemptOutcome]
    ATTEMPT_OUTCOME_SUSPENDED: _ClassVar[AttemptOutcome]
    ATTEMPT_OUTCOME_STALLED: _ClassVar[AttemptOutcome]

class Disposition(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DISPOSITION_UNSPECIFIED: _ClassVar[Disposition]
    DISPOSITION_RETRYABLE: _ClassVar[Disposition]
    DISPOSITION_TERMINAL: _ClassVar[Disposition]

class RequestError(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REQUEST_ERROR_UNSPECIFIED: _ClassVar[RequestError]
    REQUEST_ERROR_INVALID_REQUEST: _ClassVar[RequestError]
    REQUEST_ERROR_NOT_FOUND: _ClassVar[RequestError]
    REQUEST_ERROR_CONFLICT: _ClassVar[RequestError]
    REQUEST_ERROR_RUN_FAILED: _ClassVar[RequestError]
    REQUEST_ERROR_RUN_CANCELLED: _ClassVar[RequestError]

class StagePart(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STAGE_PART_UNSPECIFIED: _ClassVar[StagePart]
    STAGE_PART_INPUT: _ClassVar[StagePart]
    STAGE_PART_OUTPUT: _ClassVar[StagePart]
    STAGE_PART_PROGRESS: _ClassVar[StagePart]
    STAGE_PART_ATTEMPTS: _ClassVar[StagePart]

class LogLevel(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LOG_LEVEL_UNSPECIFIED: _ClassVar[LogLevel]
    LOG_LEVEL_DEBUG: _ClassVar[LogLevel]
    LOG_LEVEL_INFO: _ClassVar[LogLevel]
    LOG_LEVEL_WARNING: _ClassVar[LogLevel]
    LOG_LEVEL_ERROR: _ClassVar[LogLevel]
    LOG_LEVEL_CRITICAL: _ClassVar[LogLevel]
RUN_STATUS_UNSPECIFIED: RunStatus
RUN_STATUS_RUNNING: RunStatus
RUN_STATUS_PAUSED: RunStatus
RUN_STATUS_CANCELLING: RunStatus
RUN_STATUS_COMPLETED: RunStatus
RUN_STATUS_FAILED: RunStatus
RUN_STATUS_CANCELLED: RunStatus
STAGE_STATUS_UNSPECIFIED: StageStatus
STAGE_STATUS_PENDING: StageStatus
STAGE_STATUS_READY: StageStatus
STAGE_STATUS_RUNNING: StageStatus
STAGE_STATUS_RETRY_SCHEDULED: StageStatus
STAGE_STATUS_SLEEPING: StageStatus
STAGE_STATUS_WAITING_FOR_APPROVAL: StageStatus
STAGE_STATUS_WAITING_FOR_SIGNAL: StageStatus
STAGE_STATUS_SUSPENDED: StageStatus
STAGE_STATUS_STALLED: StageStatus
STAGE_STATUS_COMPLETED: StageStatus
STAGE_STATUS_FAILED: StageStatus
STAGE_STATUS_SKIPPED: StageStatus
STAGE_STATUS_UPSTREAM_FAILED: StageStatus
STAGE_STATUS_CANCELLED: StageStatus
ATTEMPT_OUTCOME_UNSPECIFIED: AttemptOutcome
ATTEMPT_OUTCOME_SUCCEEDED: AttemptOutcome
ATTEMPT_OUTCOME_FAILED: AttemptOutcome
ATTEMPT_OUTCOME_TIMED_OUT: AttemptOutcome
ATTEMPT_OUTCOME_LEASE_LOST: AttemptOutcome
ATTEMPT_OUTCOME_RELEASED: AttemptOutcome
ATTEMPT_OUTCOME_CANCELLED: AttemptOutcome
ATTEMPT_OUTCOME_SKIPPED: AttemptOutcome
ATTEMPT_OUTCOME_RESET: AttemptOutcome
ATTEMPT_OUTCOME_SUSPENDED: AttemptOutcome
ATTEMPT_OUTCOME_STALLED: AttemptOutcome
DISPOSITION_UNSPECIFIED: Disposition
DISPOSITION_RETRYABLE: Disposition
DISPOSITION_TERMINAL: Disposition
REQUEST_ERROR_UNSPECIFIED: RequestError
REQUEST_ERROR_INVALID_REQUEST: RequestError
REQUEST_ERROR_NOT_FOUND: RequestError
REQUEST_ERROR_CONFLICT: RequestError
REQUEST_ERROR_RUN_FAILED: RequestError
REQUEST_ERROR_RUN_CANCELLED: RequestError
STAGE_PART_UNSPECIFIED: StagePart
STAGE_PART_INPUT: StagePart
STAGE_PART_OUTPUT: StagePart
STAGE_PART_PROGRESS: StagePart
STAGE_PART_ATTEMPTS: StagePart
LOG_LEVEL_UNSPECIFIED: LogLevel
LOG_LEVEL_DEBUG: LogLevel
LOG_LEVEL_INFO: LogLevel
LOG_LEVEL_WARNING: LogLevel
LOG_LEVEL_ERROR: LogLevel
LOG_LEVEL_CRITICAL: LogLevel

class Error(_message.Message):
    __slots__ = ("code", "message", "traceback", "disposition", "details_json", "exception_types", "request_error", "run_id", "stage")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    DISPOSITION_FIELD_NUMBER: _ClassVar[int]
    DETAILS_JSON_FIELD_NUMBER: _ClassVar[int]
    EXCEPTION_TYPES_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ERROR_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    code: str
    message: str
    traceback: str
    disposition: Disposition
    details_json: str
    exception_types: _containers.RepeatedScalarFieldContainer[str]
    request_error: RequestError
    run_id: str
    stage: str
    def __init__(self, code: _Optional[str] = ..., message: _Optional[str] = ..., traceback: _Optional[str] = ..., disposition: _Optional[_Union[Disposition, str]] = ..., details_json: _Optional[str] = ..., exception_types: _Optional[_Iterable[str]] = ..., request_error: _Optional[_Union[RequestError, str]] = ..., run_id: _Optional[str] = ..., stage: _Optional[str] = ...) -> None: ...

class RunSummary(_message.Message):
    __slots__ = ("id", "name", "status", "waiting_on", "labels", "idempotency_key", "created_at", "ended_at", "failed_stage", "error", "stage_count", "open_stage_count", "version", "schedule", "scheduled_for", "unread_signal_count", "key", "method", "waiting_for_turn", "waiting_behind", "successor", "stalled")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    WAITING_ON_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    FAILED_STAGE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    STAGE_COUNT_FIELD_NUMBER: _ClassVar[int]
    OPEN_STAGE_COUNT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    SCHEDULED_FOR_FIELD_NUMBER: _ClassVar[int]
    UNREAD_SIGNAL_COUNT_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_TURN_FIELD_NUMBER: _ClassVar[int]
    WAITING_BEHIND_FIELD_NUMBER: _ClassVar[int]
    SUCCESSOR_FIELD_NUMBER: _ClassVar[int]
    STALLED_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    status: RunStatus
    waiting_on: str
    labels: _containers.ScalarMap[str, str]
    idempotency_key: str
    created_at: _timestamp_pb2.Timestamp
    ended_at: _timestamp_pb2.Timestamp
    failed_stage: str
    error: Error
    stage_count: int
    open_stage_count: int
    version: int
    schedule: str
    scheduled_for: _timestamp_pb2.Timestamp
    unread_signal_count: int
    key: str
    method: str
    waiting_for_turn: bool
    waiting_behind: str
    successor: str
    stalled: bool
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., status: _Optional[_Union[RunStatus, str]] = ..., waiting_on: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., idempotency_key: _Optional[str] = ..., created_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., ended_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., failed_stage: _Optional[str] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., stage_count: _Optional[int] = ..., open_stage_count: _Optional[int] = ..., version: _Optional[int] = ..., schedule: _Optional[str] = ..., scheduled_for: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., unread_signal_count: _Optional[int] = ..., key: _Optional[str] = ..., method: _Optional[str] = ..., waiting_for_turn: _Optional[bool] = ..., waiting_behind: _Optional[str] = ..., successor: _Optional[str] = ..., stalled: _Optional[bool] = ...) -> None: ...

class SignalView(_message.Message):
    __slots__ = ("name", "id", "sent_at", "payload_json", "reason", "call")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_JSON_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    sent_at: _timestamp_pb2.Timestamp
    payload_json: str
    reason: str
    call: bool
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., sent_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., payload_json: _Optional[str] = ..., reason: _Optional[str] = ..., call: _Optional[bool] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("approved", "by", "comment", "decided_at")
    APPROVED_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    COMMENT_FIELD_NUMBER: _ClassVar[int]
    DECIDED_AT_FIELD_NUMBER: _ClassVar[int]
    approved: bool
    by: str
    comment: str
    decided_at: _timestamp_pb2.Timestamp
    def __init__(self, approved: _Optional[bool] = ..., by: _Optional[str] = ..., comment: _Optional[str] = ..., decided_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class StageView(_message.Message):
    __slots__ = ("name", "handler", "status", "waiting_on", "input_json", "output_json", "progress_json", "attempts", "omitted", "retry_count", "next_retry_at", "error", "labels", "event", "appended_by", "position", "created_at", "ended_at", "approval_message", "decision", "poll_count", "poll_started_at", "deadline", "workflow", "began_at", "ready_at", "signal", "signal_payload_example", "waiting_since", "earlier_decisions")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    HANDLER_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    WAITING_ON_FIELD_NUMBER: _ClassVar[int]
    INPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_JSON_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    OMITTED_FIELD_NUMBER: _ClassVar[int]
    RETRY_COUNT_FIELD_NUMBER: _ClassVar[int]
    NEXT_RETRY_AT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    EVENT_FIELD_NUMBER: _ClassVar[int]
    APPENDED_BY_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    APPROVAL_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    DECISION_FIELD_NUMBER: _ClassVar[int]
    POLL_COUNT_FIELD_NUMBER: _ClassVar[int]
    POLL_STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    WORKFLOW_FIELD_NUMBER: _ClassVar[int]
    BEGAN_AT_FIELD_NUMBER: _ClassVar[int]
    READY_AT_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_PAYLOAD_EXAMPLE_FIELD_NUMBER: _ClassVar[int]
    WAITING_SINCE_FIELD_NUMBER: _ClassVar[int]
    EARLIER_DECISIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    handler: str
    status: StageStatus
    waiting_on: str
    input_json: str
    output_json: str
    progress_json: str
    attempts: _containers.RepeatedCompositeFieldContainer[Attempt]
    omitted: _containers.RepeatedScalarFieldContainer[StagePart]
    retry_count: int
    next_retry_at: _timestamp_pb2.Timestamp
    error: Error
    labels: _containers.ScalarMap[str, str]
    event: bool
    appended_by: str
    position: int
    created_at: _timestamp_pb2.Timestamp
    ended_at: _timestamp_pb2.Timestamp
    approval_message: str
    decision: Decision
    poll_count: int
    poll_started_at: _timestamp_pb2.Timestamp
    deadline: _timestamp_pb2.Timestamp
    workflow: bool
    began_at: _timestamp_pb2.Timestamp
    ready_at: _timestamp_pb2.Timestamp
    signal: str
    signal_payload_example: str
    waiting_since: _timestamp_pb2.Timestamp
    earlier_decisions: _containers.RepeatedCompositeFieldContainer[Decision]
    def __init__(self, name: _Optional[str] = ..., handler: _Optional[str] = ..., status: _Optional[_Union[StageStatus, str]] = ..., waiting_on: _Optional[str] = ..., input_json: _Optional[str] = ..., output_json: _Optional[str] = ..., progress_json: _Optional[str] = ..., attempts: _Optional[_Iterable[_Union[Attempt, _Mapping]]] = ..., omitted: _Optional[_Iterable[_Union[StagePart, str]]] = ..., retry_count: _Optional[int] = ..., next_retry_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., labels: _Optional[_Mapping[str, str]] = ..., event: _Optional[bool] = ..., appended_by: _Optional[str] = ..., position: _Optional[int] = ..., created_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., ended_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., approval_message: _Optional[str] = ..., decision: _Optional[_Union[Decision, _Mapping]] = ..., poll_count: _Optional[int] = ..., poll_started_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., deadline: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., workflow: _Optional[bool] = ..., began_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., ready_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., signal: _Optional[str] = ..., signal_payload_example: _Optional[str] = ..., waiting_since: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., earlier_decisions: _Optional[_Iterable[_Union[Decision, _Mapping]]] = ...) -> None: ...

class Attempt(_message.Message):
    __slots__ = ("number", "execution_id", "worker_id", "started_at", "ended_at", "outcome", "error", "ready_at")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    READY_AT_FIELD_NUMBER: _ClassVar[int]
    number: int
    execution_id: str
    worker_id: str
    started_at: _timestamp_pb2.Timestamp
    ended_at: _timestamp_pb2.Timestamp
    outcome: AttemptOutcome
    error: Error
    ready_at: _timestamp_pb2.Timestamp
    def __init__(self, number: _Optional[int] = ..., execution_id: _Optional[str] = ..., worker_id: _Optional[str] = ..., started_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., ended_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., outcome: _Optional[_Union[AttemptOutcome, str]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., ready_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...
