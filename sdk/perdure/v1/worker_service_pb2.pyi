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

class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    VERDICT_UNSPECIFIED: _ClassVar[Verdict]
    VERDICT_ACCEPTED: _ClassVar[Verdict]
    VERDICT_FENCED: _ClassVar[Verdict]
    VERDICT_INVALID: _ClassVar[Verdict]
VERDICT_UNSPECIFIED: Verdict
VERDICT_ACCEPTED: Verdict
VERDICT_FENCED: Verdict
VERDICT_INVALID: Verdict

class LeaseRequest(_message.Message):
    __slots__ = ("worker_id", "handlers", "max_tasks", "wait_seconds", "session_id", "shares_contexts", "held_tasks", "queues", "code_id")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    HANDLERS_FIELD_NUMBER: _ClassVar[int]
    MAX_TASKS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    SHARES_CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    HELD_TASKS_FIELD_NUMBER: _ClassVar[int]
    QUEUES_FIELD_NUMBER: _ClassVar[int]
    CODE_ID_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    handlers: _containers.RepeatedCompositeFieldContainer[HandlerOffer]
    max_tasks: int
    wait_seconds: float
    session_id: str
    shares_contexts: bool
    held_tasks: int
    queues: _containers.RepeatedScalarFieldContainer[str]
    code_id: str
    def __init__(self, worker_id: _Optional[str] = ..., handlers: _Optional[_Iterable[_Union[HandlerOffer, _Mapping]]] = ..., max_tasks: _Optional[int] = ..., wait_seconds: _Optional[float] = ..., session_id: _Optional[str] = ..., shares_contexts: _Optional[bool] = ..., held_tasks: _Optional[int] = ..., queues: _Optional[_Iterable[str]] = ..., code_id: _Optional[str] = ...) -> None: ...

class HandlerOffer(_message.Message):
    __slots__ = ("name", "max_tasks", "timeout_seconds", "progress_timeout_seconds", "retry", "poll", "workflow", "input_only", "workflow_rules", "blocked_by", "local_steps", "version", "queue", "function", "origin")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MAX_TASKS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    POLL_FIELD_NUMBER: _ClassVar[int]
    WORKFLOW_FIELD_NUMBER: _ClassVar[int]
    INPUT_ONLY_FIELD_NUMBER: _ClassVar[int]
    WORKFLOW_RULES_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_BY_FIELD_NUMBER: _ClassVar[int]
    LOCAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    name: str
    max_tasks: int
    timeout_seconds: float
    progress_timeout_seconds: float
    retry: _pipeline_pb2.Retry
    poll: _pipeline_pb2.Poll
    workflow: bool
    input_only: bool
    workflow_rules: int
    blocked_by: str
    local_steps: bool
    version: int
    queue: str
    function: str
    origin: str
    def __init__(self, name: _Optional[str] = ..., max_tasks: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., progress_timeout_seconds: _Optional[float] = ..., retry: _Optional[_Union[_pipeline_pb2.Retry, _Mapping]] = ..., poll: _Optional[_Union[_pipeline_pb2.Poll, _Mapping]] = ..., workflow: _Optional[bool] = ..., input_only: _Optional[bool] = ..., workflow_rules: _Optional[int] = ..., blocked_by: _Optional[str] = ..., local_steps: _Optional[bool] = ..., version: _Optional[int] = ..., queue: _Optional[str] = ..., function: _Optional[str] = ..., origin: _Optional[str] = ...) -> None: ...

class LeaseResponse(_message.Message):
    __slots__ = ("tasks",)
    TASKS_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    def __init__(self, tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("lease_token", "lease_seconds", "run_id", "stage", "handler", "input_json", "input_hints", "attempt", "execution_id", "idempotency_key", "values_json", "secrets_json", "values_hints", "outputs", "next_page_token", "progress_json", "timeout_seconds", "progress_timeout_seconds", "scheduled_for", "deleted_secrets", "turn", "same_context", "traceparent", "tracestate", "lost_leases", "leased_at", "resets", "poll_count")
    class ValuesJsonEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SecretsJsonEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ValuesHintsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LEASE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    HANDLER_FIELD_NUMBER: _ClassVar[int]
    INPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    INPUT_HINTS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_ID_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    VALUES_JSON_FIELD_NUMBER: _ClassVar[int]
    SECRETS_JSON_FIELD_NUMBER: _ClassVar[int]
    VALUES_HINTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_JSON_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULED_FOR_FIELD_NUMBER: _ClassVar[int]
    DELETED_SECRETS_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    SAME_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    LOST_LEASES_FIELD_NUMBER: _ClassVar[int]
    LEASED_AT_FIELD_NUMBER: _ClassVar[int]
    RESETS_FIELD_NUMBER: _ClassVar[int]
    POLL_COUNT_FIELD_NUMBER: _ClassVar[int]
    lease_token: str
    lease_seconds: float
    run_id: str
    stage: str
    handler: str
    input_json: str
    input_hints: str
    attempt: int
    execution_id: str
    idempotency_key: str
    values_json: _containers.ScalarMap[str, str]
    secrets_json: _containers.ScalarMap[str, str]
    values_hints: _containers.ScalarMap[str, str]
    outputs: _containers.RepeatedCompositeFieldContainer[StageOutput]
    next_page_token: str
    progress_json: str
    timeout_seconds: float
    progress_timeout_seconds: float
    scheduled_for: _timestamp_pb2.Timestamp
    deleted_secrets: _containers.RepeatedScalarFieldContainer[str]
    turn: _workflow_pb2.Turn
    same_context: int
    traceparent: str
    tracestate: str
    lost_leases: int
    leased_at: float
    resets: int
    poll_count: int
    def __init__(self, lease_token: _Optional[str] = ..., lease_seconds: _Optional[float] = ..., run_id: _Optional[str] = ..., stage: _Optional[str] = ..., handler: _Optional[str] = ..., input_json: _Optional[str] = ..., input_hints: _Optional[str] = ..., attempt: _Optional[int] = ..., execution_id: _Optional[str] = ..., idempotency_key: _Optional[str] = ..., values_json: _Optional[_Mapping[str, str]] = ..., secrets_json: _Optional[_Mapping[str, str]] = ..., values_hints: _Optional[_Mapping[str, str]] = ..., outputs: _Optional[_Iterable[_Union[StageOutput, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., progress_json: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., progress_timeout_seconds: _Optional[float] = ..., scheduled_for: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., deleted_secrets: _Optional[_Iterable[str]] = ..., turn: _Optional[_Union[_workflow_pb2.Turn, _Mapping]] = ..., same_context: _Optional[int] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ..., lost_leases: _Optional[int] = ..., leased_at: _Optional[float] = ..., resets: _Optional[int] = ..., poll_count: _Optional[int] = ...) -> None: ...

class StageOutput(_message.Message):
    __slots__ = ("stage", "output_json")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    stage: str
    output_json: str
    def __init__(self, stage: _Optional[str] = ..., output_json: _Optional[str] = ...) -> None: ...

class Notes(_message.Message):
    __slots__ = ("logs", "progress_json", "secrets_json", "chunks", "chunks_before")
    LOGS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_JSON_FIELD_NUMBER: _ClassVar[int]
    SECRETS_JSON_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    logs: _containers.RepeatedCompositeFieldContainer[LogLine]
    progress_json: str
    secrets_json: _containers.RepeatedScalarFieldContainer[str]
    chunks: _containers.RepeatedCompositeFieldContainer[NewChunk]
    chunks_before: int
    def __init__(self, logs: _Optional[_Iterable[_Union[LogLine, _Mapping]]] = ..., progress_json: _Optional[str] = ..., secrets_json: _Optional[_Iterable[str]] = ..., chunks: _Optional[_Iterable[_Union[NewChunk, _Mapping]]] = ..., chunks_before: _Optional[int] = ...) -> None: ...

class NewChunk(_message.Message):
    __slots__ = ("stream", "value_json", "entry")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    VALUE_JSON_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    stream: str
    value_json: str
    entry: int
    def __init__(self, stream: _Optional[str] = ..., value_json: _Optional[str] = ..., entry: _Optional[int] = ...) -> None: ...

class LogLine(_message.Message):
    __slots__ = ("message", "level", "time", "number")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    message: str
    level: _run_pb2.LogLevel
    time: _timestamp_pb2.Timestamp
    number: int
    def __init__(self, message: _Optional[str] = ..., level: _Optional[_Union[_run_pb2.LogLevel, str]] = ..., time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., number: _Optional[int] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("leases", "wait_seconds")
    LEASES_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    leases: _containers.RepeatedCompositeFieldContainer[Renewal]
    wait_seconds: float
    def __init__(self, leases: _Optional[_Iterable[_Union[Renewal, _Mapping]]] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class Renewal(_message.Message):
    __slots__ = ("lease_token", "notes")
    LEASE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    lease_token: str
    notes: Notes
    def __init__(self, lease_token: _Optional[str] = ..., notes: _Optional[_Union[Notes, _Mapping]] = ...) -> None: ...

class HeartbeatResponse(_message.Message):
    __slots__ = ("leases",)
    LEASES_FIELD_NUMBER: _ClassVar[int]
    leases: _containers.RepeatedCompositeFieldContainer[LeaseState]
    def __init__(self, leases: _Optional[_Iterable[_Union[LeaseState, _Mapping]]] = ...) -> None: ...

class LeaseState(_message.Message):
    __slots__ = ("held", "lease_seconds", "outcome")
    HELD_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    held: bool
    lease_seconds: float
    outcome: _run_pb2.AttemptOutcome
    def __init__(self, held: _Optional[bool] = ..., lease_seconds: _Optional[float] = ..., outcome: _Optional[_Union[_run_pb2.AttemptOutcome, str]] = ...) -> None: ...

class ReportResultsRequest(_message.Message):
    __slots__ = ("results", "lease")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[Result]
    lease: LeaseRequest
    def __init__(self, results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., lease: _Optional[_Union[LeaseRequest, _Mapping]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("lease_token", "success", "failure", "released", "turn", "patch", "notes", "local_step", "kept_results", "busy_seconds", "early_results")
    LEASE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SUCCESS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    PATCH_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    LOCAL_STEP_FIELD_NUMBER: _ClassVar[int]
    KEPT_RESULTS_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EARLY_RESULTS_FIELD_NUMBER: _ClassVar[int]
    lease_token: str
    success: Success
    failure: Failure
    released: Released
    turn: TurnResult
    patch: ContextPatch
    notes: Notes
    local_step: LocalStep
    kept_results: int
    busy_seconds: float
    early_results: _containers.RepeatedCompositeFieldContainer[EarlyResult]
    def __init__(self, lease_token: _Optional[str] = ..., success: _Optional[_Union[Success, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., released: _Optional[_Union[Released, _Mapping]] = ..., turn: _Optional[_Union[TurnResult, _Mapping]] = ..., patch: _Optional[_Union[ContextPatch, _Mapping]] = ..., notes: _Optional[_Union[Notes, _Mapping]] = ..., local_step: _Optional[_Union[LocalStep, _Mapping]] = ..., kept_results: _Optional[int] = ..., busy_seconds: _Optional[float] = ..., early_results: _Optional[_Iterable[_Union[EarlyResult, _Mapping]]] = ...) -> None: ...

class EarlyResult(_message.Message):
    __slots__ = ("run_id", "state_digest", "result")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    state_digest: str
    result: Result
    def __init__(self, run_id: _Optional[str] = ..., state_digest: _Optional[str] = ..., result: _Optional[_Union[Result, _Mapping]] = ...) -> None: ...

class LocalStep(_message.Message):
    __slots__ = ("step", "number", "consumed", "name", "offer", "seconds", "result", "entry_micros", "keeps_lease")
    STEP_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CONSUMED_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ENTRY_MICROS_FIELD_NUMBER: _ClassVar[int]
    KEEPS_LEASE_FIELD_NUMBER: _ClassVar[int]
    step: _workflow_pb2.NewStep
    number: int
    consumed: int
    name: str
    offer: HandlerOffer
    seconds: float
    result: Result
    entry_micros: int
    keeps_lease: bool
    def __init__(self, step: _Optional[_Union[_workflow_pb2.NewStep, _Mapping]] = ..., number: _Optional[int] = ..., consumed: _Optional[int] = ..., name: _Optional[str] = ..., offer: _Optional[_Union[HandlerOffer, _Mapping]] = ..., seconds: _Optional[float] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., entry_micros: _Optional[int] = ..., keeps_lease: _Optional[bool] = ...) -> None: ...

class Success(_message.Message):
    __slots__ = ("output_json", "output_hints", "append", "await_approval")
    OUTPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_HINTS_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    AWAIT_APPROVAL_FIELD_NUMBER: _ClassVar[int]
    output_json: str
    output_hints: str
    append: _containers.RepeatedCompositeFieldContainer[_pipeline_pb2.Stage]
    await_approval: _pipeline_pb2.Approval
    def __init__(self, output_json: _Optional[str] = ..., output_hints: _Optional[str] = ..., append: _Optional[_Iterable[_Union[_pipeline_pb2.Stage, _Mapping]]] = ..., await_approval: _Optional[_Union[_pipeline_pb2.Approval, _Mapping]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "message", "traceback", "retryable", "retry_after_seconds", "details_json", "exception_types")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    RETRYABLE_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_JSON_FIELD_NUMBER: _ClassVar[int]
    EXCEPTION_TYPES_FIELD_NUMBER: _ClassVar[int]
    code: str
    message: str
    traceback: str
    retryable: bool
    retry_after_seconds: float
    details_json: str
    exception_types: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, code: _Optional[str] = ..., message: _Optional[str] = ..., traceback: _Optional[str] = ..., retryable: _Optional[bool] = ..., retry_after_seconds: _Optional[float] = ..., details_json: _Optional[str] = ..., exception_types: _Optional[_Iterable[str]] = ...) -> None: ...

class TurnResult(_message.Message):
    __slots__ = ("consumed", "steps", "more", "cancels", "patches", "output_json", "failure", "cancelled", "continue_input_json", "stalled", "failed_at", "output_hints", "continue_input_hints", "continued_before_cancel", "uncompensated", "shielded", "refused_signals", "filled", "published", "background_error", "unmatched_names", "answers", "labels", "deleted_labels", "entity", "chunks")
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
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CONSUMED_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_INPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    STALLED_FIELD_NUMBER: _ClassVar[int]
    FAILED_AT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_HINTS_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_INPUT_HINTS_FIELD_NUMBER: _ClassVar[int]
    CONTINUED_BEFORE_CANCEL_FIELD_NUMBER: _ClassVar[int]
    UNCOMPENSATED_FIELD_NUMBER: _ClassVar[int]
    SHIELDED_FIELD_NUMBER: _ClassVar[int]
    REFUSED_SIGNALS_FIELD_NUMBER: _ClassVar[int]
    FILLED_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_ERROR_FIELD_NUMBER: _ClassVar[int]
    UNMATCHED_NAMES_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    DELETED_LABELS_FIELD_NUMBER: _ClassVar[int]
    ENTITY_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    consumed: int
    steps: _containers.RepeatedCompositeFieldContainer[_workflow_pb2.NewStep]
    more: bool
    cancels: _containers.RepeatedCompositeFieldContainer[_workflow_pb2.CancelStep]
    patches: _containers.ScalarMap[str, int]
    output_json: str
    failure: Failure
    cancelled: _workflow_pb2.HistoryEntry.Cancelled
    continue_input_json: str
    stalled: str
    failed_at: int
    output_hints: str
    continue_input_hints: str
    continued_before_cancel: bool
    uncompensated: bool
    shielded: _containers.RepeatedScalarFieldContainer[int]
    refused_signals: _containers.RepeatedCompositeFieldContainer[_workflow_pb2.RefusedSignal]
    filled: _containers.RepeatedCompositeFieldContainer[_workflow_pb2.FilledPayload]
    published: _containers.ScalarMap[str, int]
    background_error: str
    unmatched_names: _containers.RepeatedScalarFieldContainer[int]
    answers: _containers.RepeatedCompositeFieldContainer[CallAnswer]
    labels: _containers.ScalarMap[str, str]
    deleted_labels: _containers.RepeatedScalarFieldContainer[str]
    entity: _workflow_pb2.EntityUpdate
    chunks: _containers.RepeatedCompositeFieldContainer[NewChunk]
    def __init__(self, consumed: _Optional[int] = ..., steps: _Optional[_Iterable[_Union[_workflow_pb2.NewStep, _Mapping]]] = ..., more: _Optional[bool] = ..., cancels: _Optional[_Iterable[_Union[_workflow_pb2.CancelStep, _Mapping]]] = ..., patches: _Optional[_Mapping[str, int]] = ..., output_json: _Optional[str] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., cancelled: _Optional[_Union[_workflow_pb2.HistoryEntry.Cancelled, _Mapping]] = ..., continue_input_json: _Optional[str] = ..., stalled: _Optional[str] = ..., failed_at: _Optional[int] = ..., output_hints: _Optional[str] = ..., continue_input_hints: _Optional[str] = ..., continued_before_cancel: _Optional[bool] = ..., uncompensated: _Optional[bool] = ..., shielded: _Optional[_Iterable[int]] = ..., refused_signals: _Optional[_Iterable[_Union[_workflow_pb2.RefusedSignal, _Mapping]]] = ..., filled: _Optional[_Iterable[_Union[_workflow_pb2.FilledPayload, _Mapping]]] = ..., published: _Optional[_Mapping[str, int]] = ..., background_error: _Optional[str] = ..., unmatched_names: _Optional[_Iterable[int]] = ..., answers: _Optional[_Iterable[_Union[CallAnswer, _Mapping]]] = ..., labels: _Optional[_Mapping[str, str]] = ..., deleted_labels: _Optional[_Iterable[str]] = ..., entity: _Optional[_Union[_workflow_pb2.EntityUpdate, _Mapping]] = ..., chunks: _Optional[_Iterable[_Union[NewChunk, _Mapping]]] = ...) -> None: ...

class CallAnswer(_message.Message):
    __slots__ = ("step", "reply_json", "refusal", "reply_hints")
    STEP_FIELD_NUMBER: _ClassVar[int]
    REPLY_JSON_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    REPLY_HINTS_FIELD_NUMBER: _ClassVar[int]
    step: int
    reply_json: str
    refusal: Failure
    reply_hints: str
    def __init__(self, step: _Optional[int] = ..., reply_json: _Optional[str] = ..., refusal: _Optional[_Union[Failure, _Mapping]] = ..., reply_hints: _Optional[str] = ...) -> None: ...

class Released(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ContextPatch(_message.Message):
    __slots__ = ("values_json", "secrets_json", "values_hints", "deleted")
    class ValuesJsonEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SecretsJsonEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ValuesHintsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VALUES_JSON_FIELD_NUMBER: _ClassVar[int]
    SECRETS_JSON_FIELD_NUMBER: _ClassVar[int]
    VALUES_HINTS_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    values_json: _containers.ScalarMap[str, str]
    secrets_json: _containers.ScalarMap[str, str]
    values_hints: _containers.ScalarMap[str, str]
    deleted: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, values_json: _Optional[_Mapping[str, str]] = ..., secrets_json: _Optional[_Mapping[str, str]] = ..., values_hints: _Optional[_Mapping[str, str]] = ..., deleted: _Optional[_Iterable[str]] = ...) -> None: ...

class ReportResultsResponse(_message.Message):
    __slots__ = ("answers", "tasks")
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[ResultAnswer]
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    def __init__(self, answers: _Optional[_Iterable[_Union[ResultAnswer, _Mapping]]] = ..., tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ...) -> None: ...

class ResultAnswer(_message.Message):
    __slots__ = ("verdict", "message", "discards_turn", "keeps_lease", "local_steps", "step_lease_token", "outcome")
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    DISCARDS_TURN_FIELD_NUMBER: _ClassVar[int]
    KEEPS_LEASE_FIELD_NUMBER: _ClassVar[int]
    LOCAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    STEP_LEASE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    verdict: Verdict
    message: str
    discards_turn: bool
    keeps_lease: bool
    local_steps: _workflow_pb2.LocalStepTerms
    step_lease_token: str
    outcome: _run_pb2.AttemptOutcome
    def __init__(self, verdict: _Optional[_Union[Verdict, str]] = ..., message: _Optional[str] = ..., discards_turn: _Optional[bool] = ..., keeps_lease: _Optional[bool] = ..., local_steps: _Optional[_Union[_workflow_pb2.LocalStepTerms, _Mapping]] = ..., step_lease_token: _Optional[str] = ..., outcome: _Optional[_Union[_run_pb2.AttemptOutcome, str]] = ...) -> None: ...

class AppendStagesRequest(_message.Message):
    __slots__ = ("lease_token", "stages", "notes")
    LEASE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    lease_token: str
    stages: _containers.RepeatedCompositeFieldContainer[_pipeline_pb2.Stage]
    notes: Notes
    def __init__(self, lease_token: _Optional[str] = ..., stages: _Optional[_Iterable[_Union[_pipeline_pb2.Stage, _Mapping]]] = ..., notes: _Optional[_Union[Notes, _Mapping]] = ...) -> None: ...

class AppendStagesResponse(_message.Message):
    __slots__ = ("added",)
    ADDED_FIELD_NUMBER: _ClassVar[int]
    added: int
    def __init__(self, added: _Optional[int] = ...) -> None: ...

class ReadTaskRequest(_message.Message):
    __slots__ = ("lease_token", "page_token", "history")
    LEASE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    lease_token: str
    page_token: str
    history: _workflow_pb2.HistoryCursor
    def __init__(self, lease_token: _Optional[str] = ..., page_token: _Optional[str] = ..., history: _Optional[_Union[_workflow_pb2.HistoryCursor, _Mapping]] = ...) -> None: ...

class ReadTaskResponse(_message.Message):
    __slots__ = ("outputs", "next_page_token", "records")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[StageOutput]
    next_page_token: str
    records: _containers.RepeatedCompositeFieldContainer[_workflow_pb2.HistoryRecord]
    def __init__(self, outputs: _Optional[_Iterable[_Union[StageOutput, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., records: _Optional[_Iterable[_Union[_workflow_pb2.HistoryRecord, _Mapping]]] = ...) -> None: ...
