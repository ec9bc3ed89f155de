from google.protobuf import struct_pb2 as _struct_pb2
from perdure.v1 import run_request_pb2 as _run_request_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class IfOpen(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    IF_OPEN_UNSPECIFIED: _ClassVar[IfOpen]
    IF_OPEN_FAIL: _ClassVar[IfOpen]
    IF_OPEN_USE: _ClassVar[IfOpen]
    IF_OPEN_QUEUE: _ClassVar[IfOpen]
    IF_OPEN_REPLACE: _ClassVar[IfOpen]

class Backoff(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BACKOFF_UNSPECIFIED: _ClassVar[Backoff]
    BACKOFF_FIXED: _ClassVar[Backoff]
    BACKOFF_LINEAR: _ClassVar[Backoff]
    BACKOFF_EXPONENTIAL: _ClassVar[Backoff]
IF_OPEN_UNSPECIFIED: IfOpen
IF_OPEN_FAIL: IfOpen
IF_OPEN_USE: IfOpen
IF_OPEN_QUEUE: IfOpen
IF_OPEN_REPLACE: IfOpen
BACKOFF_UNSPECIFIED: Backoff
BACKOFF_FIXED: Backoff
BACKOFF_LINEAR: Backoff
BACKOFF_EXPONENTIAL: Backoff

class Pipeline(_message.Message):
    __slots__ = ("name", "stages", "labels", "values_json", "secrets_json", "result", "priority", "delay_seconds", "values_hints", "key", "if_open", "signal", "debounce")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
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
    NAME_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    VALUES_JSON_FIELD_NUMBER: _ClassVar[int]
    SECRETS_JSON_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    DELAY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VALUES_HINTS_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    IF_OPEN_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    DEBOUNCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    stages: _containers.RepeatedCompositeFieldContainer[Stage]
    labels: _containers.ScalarMap[str, str]
    values_json: _containers.ScalarMap[str, str]
    secrets_json: _containers.ScalarMap[str, str]
    result: str
    priority: int
    delay_seconds: float
    values_hints: _containers.ScalarMap[str, str]
    key: str
    if_open: IfOpen
    signal: StartSignal
    debounce: Debounce
    def __init__(self, name: _Optional[str] = ..., stages: _Optional[_Iterable[_Union[Stage, _Mapping]]] = ..., labels: _Optional[_Mapping[str, str]] = ..., values_json: _Optional[_Mapping[str, str]] = ..., secrets_json: _Optional[_Mapping[str, str]] = ..., result: _Optional[str] = ..., priority: _Optional[int] = ..., delay_seconds: _Optional[float] = ..., values_hints: _Optional[_Mapping[str, str]] = ..., key: _Optional[str] = ..., if_open: _Optional[_Union[IfOpen, str]] = ..., signal: _Optional[_Union[StartSignal, _Mapping]] = ..., debounce: _Optional[_Union[Debounce, _Mapping]] = ...) -> None: ...

class StartSignal(_message.Message):
    __slots__ = ("name", "payload_json", "payload_hints")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_JSON_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_HINTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    payload_json: str
    payload_hints: str
    def __init__(self, name: _Optional[str] = ..., payload_json: _Optional[str] = ..., payload_hints: _Optional[str] = ...) -> None: ...

class Debounce(_message.Message):
    __slots__ = ("quiet_seconds", "longest_seconds", "count", "keep_all")
    QUIET_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LONGEST_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    KEEP_ALL_FIELD_NUMBER: _ClassVar[int]
    quiet_seconds: float
    longest_seconds: float
    count: int
    keep_all: bool
    def __init__(self, quiet_seconds: _Optional[float] = ..., longest_seconds: _Optional[float] = ..., count: _Optional[int] = ..., keep_all: _Optional[bool] = ...) -> None: ...

class Stage(_message.Message):
    __slots__ = ("name", "handler", "input_json", "input_hints", "depends_on", "run_if_failed", "continue_on_failure", "timeout_seconds", "progress_timeout_seconds", "retry", "priority", "labels", "event", "poll", "approval", "wait_for_signal", "sleep_seconds", "run_request", "reads", "queue", "origin")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    HANDLER_FIELD_NUMBER: _ClassVar[int]
    INPUT_JSON_FIELD_NUMBER: _ClassVar[int]
    INPUT_HINTS_FIELD_NUMBER: _ClassVar[int]
    DEPENDS_ON_FIELD_NUMBER: _ClassVar[int]
    RUN_IF_FAILED_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_ON_FAILURE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    EVENT_FIELD_NUMBER: _ClassVar[int]
    POLL_FIELD_NUMBER: _ClassVar[int]
    APPROVAL_FIELD_NUMBER: _ClassVar[int]
    WAIT_FOR_SIGNAL_FIELD_NUMBER: _ClassVar[int]
    SLEEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RUN_REQUEST_FIELD_NUMBER: _ClassVar[int]
    READS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    name: str
    handler: str
    input_json: str
    input_hints: str
    depends_on: _struct_pb2.ListValue
    run_if_failed: bool
    continue_on_failure: bool
    timeout_seconds: float
    progress_timeout_seconds: float
    retry: Retry
    priority: int
    labels: _containers.ScalarMap[str, str]
    event: bool
    poll: Poll
    approval: Approval
    wait_for_signal: SignalWait
    sleep_seconds: float
    run_request: _run_request_pb2.RunRequest
    reads: str
    queue: str
    origin: str
    def __init__(self, name: _Optional[str] = ..., handler: _Optional[str] = ..., input_json: _Optional[str] = ..., input_hints: _Optional[str] = ..., depends_on: _Optional[_Union[_struct_pb2.ListValue, _Mapping]] = ..., run_if_failed: _Optional[bool] = ..., continue_on_failure: _Optional[bool] = ..., timeout_seconds: _Optional[float] = ..., progress_timeout_seconds: _Optional[float] = ..., retry: _Optional[_Union[Retry, _Mapping]] = ..., priority: _Optional[int] = ..., labels: _Optional[_Mapping[str, str]] = ..., event: _Optional[bool] = ..., poll: _Optional[_Union[Poll, _Mapping]] = ..., approval: _Optional[_Union[Approval, _Mapping]] = ..., wait_for_signal: _Optional[_Union[SignalWait, _Mapping]] = ..., sleep_seconds: _Optional[float] = ..., run_request: _Optional[_Union[_run_request_pb2.RunRequest, _Mapping]] = ..., reads: _Optional[str] = ..., queue: _Optional[str] = ..., origin: _Optional[str] = ...) -> None: ...

class Approval(_message.Message):
    __slots__ = ("message", "timeout_seconds")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    message: str
    timeout_seconds: float
    def __init__(self, message: _Optional[str] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class SignalWait(_message.Message):
    __slots__ = ("signal", "timeout_seconds", "other_signals", "payload_example")
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OTHER_SIGNALS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_EXAMPLE_FIELD_NUMBER: _ClassVar[int]
    signal: str
    timeout_seconds: float
    other_signals: _containers.RepeatedScalarFieldContainer[str]
    payload_example: str
    def __init__(self, signal: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., other_signals: _Optional[_Iterable[str]] = ..., payload_example: _Optional[str] = ...) -> None: ...

class Poll(_message.Message):
    __slots__ = ("path", "equals", "interval_seconds", "timeout_seconds", "min_attempts")
    PATH_FIELD_NUMBER: _ClassVar[int]
    EQUALS_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MIN_ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    path: str
    equals: str
    interval_seconds: float
    timeout_seconds: float
    min_attempts: int
    def __init__(self, path: _Optional[str] = ..., equals: _Optional[str] = ..., interval_seconds: _Optional[float] = ..., timeout_seconds: _Optional[float] = ..., min_attempts: _Optional[int] = ...) -> None: ...

class Retry(_message.Message):
    __slots__ = ("max_retries", "interval_seconds", "backoff", "max_interval_seconds", "jitter", "on")
    MAX_RETRIES_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BACKOFF_FIELD_NUMBER: _ClassVar[int]
    MAX_INTERVAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    JITTER_FIELD_NUMBER: _ClassVar[int]
    ON_FIELD_NUMBER: _ClassVar[int]
    max_retries: int
    interval_seconds: float
    backoff: Backoff
    max_interval_seconds: float
    jitter: bool
    on: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, max_retries: _Optional[int] = ..., interval_seconds: _Optional[float] = ..., backoff: _Optional[_Union[Backoff, str]] = ..., max_interval_seconds: _Optional[float] = ..., jitter: _Optional[bool] = ..., on: _Optional[_Iterable[str]] = ...) -> None: ...
