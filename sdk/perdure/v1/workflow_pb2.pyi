import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from perdure.v1 import pipeline_pb2 as _pipeline_pb2
from perdure.v1 import run_pb2 as _run_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StepKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STEP_KIND_UNSPECIFIED: _ClassVar[StepKind]
    STEP_KIND_HANDLER: _ClassVar[StepKind]
    STEP_KIND_SLEEP: _ClassVar[StepKind]
    STEP_KIND_SIGNAL: _ClassVar[StepKind]
    STEP_KIND_APPROVAL: _ClassVar[StepKind]
    STEP_KIND_START: _ClassVar[StepKind]
    STEP_KIND_REQUEST: _ClassVar[StepKind]
STEP_KIND_UNSPECIFIED: StepKind
STEP_KIND_HANDLER: StepKind
STEP_KIND_SLEEP: StepKind
STEP_KIND_SIGNAL: StepKind
STEP_KIND_APPROVAL: StepKind
STEP_KIND_START: StepKind
STEP_KIND_REQUEST: StepKind

class Turn(_message.Message):
    __slots__ = ("execution", "last_turn", "replay_until", "entry_count", "step_count", "records", "patches", "published", "unmatched_names", "local_steps", "waiting_calls", "version", "is_stopping")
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
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    LAST_TURN_FIELD_NUMBER: _ClassVar[int]
    REPLAY_UNTIL_FIELD_NUMBER: _ClassVar[int]
    ENTRY_COUNT_FIELD_NUMBER: _ClassVar[int]
    STEP_COUNT_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    UNMATCHED_NAMES_FIELD_NUMBER: _ClassVar[int]
    LOCAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    WAITING_CALLS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_STOPPING_FIELD_NUMBER: _ClassVar[int]
    execution: str
    last_turn: int
    replay_until: int
    entry_count: int
    step_count: int
    records: _containers.RepeatedCompositeFieldContainer[HistoryRecord]
    patches: _containers.ScalarMap[str, int]
    published: _containers.ScalarMap[str, int]
    unmatched_names: _containers.RepeatedScalarFieldContainer[int]
    local_steps: LocalStepTerms
    waiting_calls: _containers.RepeatedCompositeFieldContainer[WaitingCall]
    version: int
    is_stopping: bool
    def __init__(self, execution: _Optional[str] = ..., last_turn: _Optional[int] = ..., replay_until: _Optional[int] = ..., entry_count: _Optional[int] = ..., step_count: _Optional[int] = ..., records: _Optional[_Iterable[_Union[HistoryRecord, _Mapping]]] = ..., patches: _Optional[_Mapping[str, int]] = ..., published: _Optional[_Mapping[str, int]] = ..., unmatched_names: _Optional[_Iterable[int]] = ..., local_steps: _Optional[_Union[LocalStepTerms, _Mapping]] = ..., waiting_calls: _Optional[_Iterable[_Union[WaitingCall, _Mapping]]] = ..., version: _Optional[int] = ..., is_stopping: _Optional[bool] = ...) -> None: ...

class WaitingCall(_message.Message):
    __slots__ = ("run_id", "method", "input_json", "input_hints", "labels", "seed", "method_exists")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    INPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    INPUT_HINTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    METHOD_EXISTS_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    method: str
    input_json: str
    input_hints: str
    labels: _containers.ScalarMap[str, str]
    seed: str
    method_exists: bool
    def __init__(self, run_id: _Optional[str] = ..., method: _Optional[str] = ..., input_json: _Optional[str] = ..., input_hints: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., seed: _Optional[str] = ..., method_exists: _Optional[bool] = ...) -> None: ...

class LocalStepTerms(_message.Message):
    __slots__ = ("time_micros", "key_prefix", "limited_handlers", "naming")
    class Naming(_message.Message):
        __slots__ = ("position", "tag", "suffixes")
        class SuffixesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        POSITION_FIELD_NUMBER: _ClassVar[int]
        TAG_FIELD_NUMBER: _ClassVar[int]
        SUFFIXES_FIELD_NUMBER: _ClassVar[int]
        position: int
        tag: str
        suffixes: _containers.ScalarMap[str, int]
        def __init__(self, position: _Optional[int] = ..., tag: _Optional[str] = ..., suffixes: _Optional[_Mapping[str, int]] = ...) -> None: ...
    TIME_MICROS_FIELD_NUMBER: _ClassVar[int]
    KEY_PREFIX_FIELD_NUMBER: _ClassVar[int]
    LIMITED_HANDLERS_FIELD_NUMBER: _ClassVar[int]
    NAMING_FIELD_NUMBER: _ClassVar[int]
    time_micros: int
    key_prefix: str
    limited_handlers: _containers.RepeatedScalarFieldContainer[str]
    naming: LocalStepTerms.Naming
    def __init__(self, time_micros: _Optional[int] = ..., key_prefix: _Optional[str] = ..., limited_handlers: _Optional[_Iterable[str]] = ..., naming: _Optional[_Union[LocalStepTerms.Naming, _Mapping]] = ...) -> None: ...

class HistoryCursor(_message.Message):
    __slots__ = ("entries", "steps")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    entries: int
    steps: int
    def __init__(self, entries: _Optional[int] = ..., steps: _Optional[int] = ...) -> None: ...

class HistoryRecord(_message.Message):
    __slots__ = ("entry", "step")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    entry: HistoryEntry
    step: RecordedStep
    def __init__(self, entry: _Optional[_Union[HistoryEntry, _Mapping]] = ..., step: _Optional[_Union[RecordedStep, _Mapping]] = ...) -> None: ...

class HistoryEntry(_message.Message):
    __slots__ = ("number", "time", "started", "step_ended", "cancelled")
    class Started(_message.Message):
        __slots__ = ("input_json", "input_hints", "values_json", "secrets_json", "values_hints", "seed", "rules", "labels", "entity", "key")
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
        class LabelsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        INPUT_JSON_FIELD_NUMBER: _ClassVar[int]
        INPUT_HINTS_FIELD_NUMBER: _ClassVar[int]
        VALUES_JSON_FIELD_NUMBER: _ClassVar[int]
        SECRETS_JSON_FIELD_NUMBER: _ClassVar[int]
        VALUES_HINTS_FIELD_NUMBER: _ClassVar[int]
        SEED_FIELD_NUMBER: _ClassVar[int]
        RULES_FIELD_NUMBER: _ClassVar[int]
        LABELS_FIELD_NUMBER: _ClassVar[int]
        ENTITY_FIELD_NUMBER: _ClassVar[int]
        KEY_FIELD_NUMBER: _ClassVar[int]
        input_json: str
        input_hints: str
        values_json: _containers.ScalarMap[str, str]
        secrets_json: _containers.ScalarMap[str, str]
        values_hints: _containers.ScalarMap[str, str]
        seed: str
        rules: int
        labels: _containers.ScalarMap[str, str]
        entity: EntityStart
        key: str
        def __init__(self, input_json: _Optional[str] = ..., input_hints: _Optional[str] = ..., values_json: _Optional[_Mapping[str, str]] = ..., secrets_json: _Optional[_Mapping[str, str]] = ..., values_hints: _Optional[_Mapping[str, str]] = ..., seed: _Optional[str] = ..., rules: _Optional[int] = ..., labels: _Optional[_Mapping[str, str]] = ..., entity: _Optional[_Union[EntityStart, _Mapping]] = ..., key: _Optional[str] = ...) -> None: ...
    class StepEnded(_message.Message):
        __slots__ = ("step", "output_json", "error", "output_hints", "signal", "call", "call_is_open")
        STEP_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_JSON_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_HINTS_FIELD_NUMBER: _ClassVar[int]
        SIGNAL_FIELD_NUMBER: _ClassVar[int]
        CALL_FIELD_NUMBER: _ClassVar[int]
        CALL_IS_OPEN_FIELD_NUMBER: _ClassVar[int]
        step: int
        output_json: str
        error: _run_pb2.Error
        output_hints: str
        signal: str
        call: bool
        call_is_open: bool
        def __init__(self, step: _Optional[int] = ..., output_json: _Optional[str] = ..., error: _Optional[_Union[_run_pb2.Error, _Mapping]] = ..., output_hints: _Optional[str] = ..., signal: _Optional[str] = ..., call: _Optional[bool] = ..., call_is_open: _Optional[bool] = ...) -> None: ...
    class Cancelled(_message.Message):
        __slots__ = ("spared",)
        SPARED_FIELD_NUMBER: _ClassVar[int]
        spared: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, spared: _Optional[_Iterable[int]] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    STEP_ENDED_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    number: int
    time: _timestamp_pb2.Timestamp
    started: HistoryEntry.Started
    step_ended: HistoryEntry.StepEnded
    cancelled: HistoryEntry.Cancelled
    def __init__(self, number: _Optional[int] = ..., time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., started: _Optional[_Union[HistoryEntry.Started, _Mapping]] = ..., step_ended: _Optional[_Union[HistoryEntry.StepEnded, _Mapping]] = ..., cancelled: _Optional[_Union[HistoryEntry.Cancelled, _Mapping]] = ...) -> None: ...

class EntityStart(_message.Message):
    __slots__ = ("method", "state_json", "state_hints", "method_exists")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    STATE_JSON_FIELD_NUMBER: _ClassVar[int]
    STATE_HINTS_FIELD_NUMBER: _ClassVar[int]
    METHOD_EXISTS_FIELD_NUMBER: _ClassVar[int]
    method: str
    state_json: str
    state_hints: str
    method_exists: bool
    def __init__(self, method: _Optional[str] = ..., state_json: _Optional[str] = ..., state_hints: _Optional[str] = ..., method_exists: _Optional[bool] = ...) -> None: ...

class EntityUpdate(_message.Message):
    __slots__ = ("state_json", "state_hints", "idle_ttl_seconds")
    STATE_JSON_FIELD_NUMBER: _ClassVar[int]
    STATE_HINTS_FIELD_NUMBER: _ClassVar[int]
    IDLE_TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    state_json: str
    state_hints: str
    idle_ttl_seconds: float
    def __init__(self, state_json: _Optional[str] = ..., state_hints: _Optional[str] = ..., idle_ttl_seconds: _Optional[float] = ...) -> None: ...

class RecordedStep(_message.Message):
    __slots__ = ("number", "kind", "target", "input_json", "input_hints", "stage", "place")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    INPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    INPUT_HINTS_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    number: int
    kind: StepKind
    target: str
    input_json: str
    input_hints: str
    stage: str
    place: str
    def __init__(self, number: _Optional[int] = ..., kind: _Optional[_Union[StepKind, str]] = ..., target: _Optional[str] = ..., input_json: _Optional[str] = ..., input_hints: _Optional[str] = ..., stage: _Optional[str] = ..., place: _Optional[str] = ...) -> None: ...

class NewStep(_message.Message):
    __slots__ = ("entry", "stage", "start_run", "may_compensate", "place", "cleanup", "undoes_nothing")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    START_RUN_FIELD_NUMBER: _ClassVar[int]
    MAY_COMPENSATE_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    CLEANUP_FIELD_NUMBER: _ClassVar[int]
    UNDOES_NOTHING_FIELD_NUMBER: _ClassVar[int]
    entry: int
    stage: _pipeline_pb2.Stage
    start_run: _pipeline_pb2.Pipeline
    may_compensate: bool
    place: str
    cleanup: bool
    undoes_nothing: bool
    def __init__(self, entry: _Optional[int] = ..., stage: _Optional[_Union[_pipeline_pb2.Stage, _Mapping]] = ..., start_run: _Optional[_Union[_pipeline_pb2.Pipeline, _Mapping]] = ..., may_compensate: _Optional[bool] = ..., place: _Optional[str] = ..., cleanup: _Optional[bool] = ..., undoes_nothing: _Optional[bool] = ...) -> None: ...

class RefusedSignal(_message.Message):
    __slots__ = ("step", "reason")
    STEP_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    step: int
    reason: str
    def __init__(self, step: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class FilledPayload(_message.Message):
    __slots__ = ("entry", "value_json", "value_hints", "entity_state")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    VALUE_JSON_FIELD_NUMBER: _ClassVar[int]
    VALUE_HINTS_FIELD_NUMBER: _ClassVar[int]
    ENTITY_STATE_FIELD_NUMBER: _ClassVar[int]
    entry: int
    value_json: str
    value_hints: str
    entity_state: bool
    def __init__(self, entry: _Optional[int] = ..., value_json: _Optional[str] = ..., value_hints: _Optional[str] = ..., entity_state: _Optional[bool] = ...) -> None: ...

class CancelStep(_message.Message):
    __slots__ = ("step", "entry")
    STEP_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    step: int
    entry: int
    def __init__(self, step: _Optional[int] = ..., entry: _Optional[int] = ...) -> None: ...
