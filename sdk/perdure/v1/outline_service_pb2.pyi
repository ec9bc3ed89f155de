import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from perdure.v1 import run_pb2 as _run_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ActionKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTION_KIND_UNSPECIFIED: _ClassVar[ActionKind]
    ACTION_KIND_RESUME: _ClassVar[ActionKind]
    ACTION_KIND_FORCE_CANCEL: _ClassVar[ActionKind]
    ACTION_KIND_RERUN_CANCELLED: _ClassVar[ActionKind]
    ACTION_KIND_RERUN_FAILED: _ClassVar[ActionKind]
    ACTION_KIND_RETRY_NOW: _ClassVar[ActionKind]
    ACTION_KIND_RESTART_WORKFLOW: _ClassVar[ActionKind]
    ACTION_KIND_SKIP: _ClassVar[ActionKind]
    ACTION_KIND_APPROVE: _ClassVar[ActionKind]
    ACTION_KIND_REJECT: _ClassVar[ActionKind]
    ACTION_KIND_SEND_SIGNAL: _ClassVar[ActionKind]
    ACTION_KIND_READ_LOGS: _ClassVar[ActionKind]
    ACTION_KIND_START_WORKER: _ClassVar[ActionKind]
    ACTION_KIND_DEPLOY_MATCHING_CODE: _ClassVar[ActionKind]
    ACTION_KIND_INSPECT_POLICY: _ClassVar[ActionKind]
    ACTION_KIND_FORCE_RERUN: _ClassVar[ActionKind]
ACTION_KIND_UNSPECIFIED: ActionKind
ACTION_KIND_RESUME: ActionKind
ACTION_KIND_FORCE_CANCEL: ActionKind
ACTION_KIND_RERUN_CANCELLED: ActionKind
ACTION_KIND_RERUN_FAILED: ActionKind
ACTION_KIND_RETRY_NOW: ActionKind
ACTION_KIND_RESTART_WORKFLOW: ActionKind
ACTION_KIND_SKIP: ActionKind
ACTION_KIND_APPROVE: ActionKind
ACTION_KIND_REJECT: ActionKind
ACTION_KIND_SEND_SIGNAL: ActionKind
ACTION_KIND_READ_LOGS: ActionKind
ACTION_KIND_START_WORKER: ActionKind
ACTION_KIND_DEPLOY_MATCHING_CODE: ActionKind
ACTION_KIND_INSPECT_POLICY: ActionKind
ACTION_KIND_FORCE_RERUN: ActionKind

class GetOutlineRequest(_message.Message):
    __slots__ = ("run_id", "max_stages", "every_stage", "page_token")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_STAGES_FIELD_NUMBER: _ClassVar[int]
    EVERY_STAGE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    max_stages: int
    every_stage: bool
    page_token: str
    def __init__(self, run_id: _Optional[str] = ..., max_stages: _Optional[int] = ..., every_stage: _Optional[bool] = ..., page_token: _Optional[str] = ...) -> None: ...

class GetOutlineResponse(_message.Message):
    __slots__ = ("run", "value_previews", "value_count", "unread_signals", "stages", "totals", "left_out", "next_page_token", "suggested_actions")
    class ValuePreviewsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    RUN_FIELD_NUMBER: _ClassVar[int]
    VALUE_PREVIEWS_FIELD_NUMBER: _ClassVar[int]
    VALUE_COUNT_FIELD_NUMBER: _ClassVar[int]
    UNREAD_SIGNALS_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SUGGESTED_ACTIONS_FIELD_NUMBER: _ClassVar[int]
    run: _run_pb2.RunSummary
    value_previews: _containers.ScalarMap[str, str]
    value_count: int
    unread_signals: _containers.RepeatedScalarFieldContainer[str]
    stages: _containers.RepeatedCompositeFieldContainer[StageOutline]
    totals: _containers.RepeatedCompositeFieldContainer[StageCount]
    left_out: _containers.RepeatedCompositeFieldContainer[StageCount]
    next_page_token: str
    suggested_actions: _containers.RepeatedCompositeFieldContainer[SuggestedAction]
    def __init__(self, run: _Optional[_Union[_run_pb2.RunSummary, _Mapping]] = ..., value_previews: _Optional[_Mapping[str, str]] = ..., value_count: _Optional[int] = ..., unread_signals: _Optional[_Iterable[str]] = ..., stages: _Optional[_Iterable[_Union[StageOutline, _Mapping]]] = ..., totals: _Optional[_Iterable[_Union[StageCount, _Mapping]]] = ..., left_out: _Optional[_Iterable[_Union[StageCount, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., suggested_actions: _Optional[_Iterable[_Union[SuggestedAction, _Mapping]]] = ...) -> None: ...

class StageOutline(_message.Message):
    __slots__ = ("name", "handler", "status", "waiting_on", "appended_by", "attempt_count", "error", "output_preview", "progress_preview", "began_at", "ended_at", "signal", "workflow", "in_workflow", "unserved", "held", "needs_attention")
    NAME_FIELD_NUMBER: _ClassVar[int]
    HANDLER_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    WAITING_ON_FIELD_NUMBER: _ClassVar[int]
    APPENDED_BY_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_COUNT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_PREVIEW_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_PREVIEW_FIELD_NUMBER: _ClassVar[int]
    BEGAN_AT_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    WORKFLOW_FIELD_NUMBER: _ClassVar[int]
    IN_WORKFLOW_FIELD_NUMBER: _ClassVar[int]
    UNSERVED_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    NEEDS_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    name: str
    handler: str
    status: _run_pb2.StageStatus
    waiting_on: str
    appended_by: str
    attempt_count: int
    error: _run_pb2.Error
    output_preview: str
    progress_preview: str
    began_at: _timestamp_pb2.Timestamp
    ended_at: _timestamp_pb2.Timestamp
    signal: str
    workflow: bool
    in_workflow: bool
    unserved: bool
    held: bool
    needs_attention: bool
    def __init__(self, name: _Optional[str] = ..., handler: _Optional[str] = ..., status: _Optional[_Union[_run_pb2.StageStatus, str]] = ..., waiting_on: _Optional[str] = ..., appended_by: _Optional[str] = ..., attempt_count: _Optional[int] = ..., error: _Optional[_Union[_run_pb2.Error, _Mapping]] = ..., output_preview: _Optional[str] = ..., progress_preview: _Optional[str] = ..., began_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., ended_at: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., signal: _Optional[str] = ..., workflow: _Optional[bool] = ..., in_workflow: _Optional[bool] = ..., unserved: _Optional[bool] = ..., held: _Optional[bool] = ..., needs_attention: _Optional[bool] = ...) -> None: ...

class SuggestedAction(_message.Message):
    __slots__ = ("kind", "stage", "signal", "handlers", "queues", "position")
    KIND_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    HANDLERS_FIELD_NUMBER: _ClassVar[int]
    QUEUES_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    kind: ActionKind
    stage: str
    signal: str
    handlers: _containers.RepeatedScalarFieldContainer[str]
    queues: _containers.RepeatedScalarFieldContainer[str]
    position: int
    def __init__(self, kind: _Optional[_Union[ActionKind, str]] = ..., stage: _Optional[str] = ..., signal: _Optional[str] = ..., handlers: _Optional[_Iterable[str]] = ..., queues: _Optional[_Iterable[str]] = ..., position: _Optional[int] = ...) -> None: ...

class StageCount(_message.Message):
    __slots__ = ("status", "count", "appended_by")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    APPENDED_BY_FIELD_NUMBER: _ClassVar[int]
    status: _run_pb2.StageStatus
    count: int
    appended_by: str
    def __init__(self, status: _Optional[_Union[_run_pb2.StageStatus, str]] = ..., count: _Optional[int] = ..., appended_by: _Optional[str] = ...) -> None: ...
