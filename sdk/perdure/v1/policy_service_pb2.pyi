from perdure.v1 import pipeline_pb2 as _pipeline_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Policy(_message.Message):
    __slots__ = ("name", "handler", "pipeline", "labels", "retry", "timeout_seconds", "concurrency", "rate", "breaker", "per_label", "open_runs")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    HANDLER_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    BREAKER_FIELD_NUMBER: _ClassVar[int]
    PER_LABEL_FIELD_NUMBER: _ClassVar[int]
    OPEN_RUNS_FIELD_NUMBER: _ClassVar[int]
    name: str
    handler: str
    pipeline: str
    labels: _containers.ScalarMap[str, str]
    retry: _pipeline_pb2.Retry
    timeout_seconds: float
    concurrency: int
    rate: Rate
    breaker: Breaker
    per_label: str
    open_runs: int
    def __init__(self, name: _Optional[str] = ..., handler: _Optional[str] = ..., pipeline: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., retry: _Optional[_Union[_pipeline_pb2.Retry, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., concurrency: _Optional[int] = ..., rate: _Optional[_Union[Rate, _Mapping]] = ..., breaker: _Optional[_Union[Breaker, _Mapping]] = ..., per_label: _Optional[str] = ..., open_runs: _Optional[int] = ...) -> None: ...

class Rate(_message.Message):
    __slots__ = ("count", "per_seconds")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    count: int
    per_seconds: float
    def __init__(self, count: _Optional[int] = ..., per_seconds: _Optional[float] = ...) -> None: ...

class Breaker(_message.Message):
    __slots__ = ("failures", "cooldown_seconds")
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    COOLDOWN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    failures: int
    cooldown_seconds: float
    def __init__(self, failures: _Optional[int] = ..., cooldown_seconds: _Optional[float] = ...) -> None: ...

class PolicyView(_message.Message):
    __slots__ = ("policy", "held", "running", "breaker_open", "runs_under_way", "runs_waiting", "may_hold_more")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    BREAKER_OPEN_FIELD_NUMBER: _ClassVar[int]
    RUNS_UNDER_WAY_FIELD_NUMBER: _ClassVar[int]
    RUNS_WAITING_FIELD_NUMBER: _ClassVar[int]
    MAY_HOLD_MORE_FIELD_NUMBER: _ClassVar[int]
    policy: Policy
    held: int
    running: int
    breaker_open: bool
    runs_under_way: int
    runs_waiting: int
    may_hold_more: bool
    def __init__(self, policy: _Optional[_Union[Policy, _Mapping]] = ..., held: _Optional[int] = ..., running: _Optional[int] = ..., breaker_open: _Optional[bool] = ..., runs_under_way: _Optional[int] = ..., runs_waiting: _Optional[int] = ..., may_hold_more: _Optional[bool] = ...) -> None: ...

class PutPolicyRequest(_message.Message):
    __slots__ = ("policy", "request_id")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    policy: Policy
    request_id: str
    def __init__(self, policy: _Optional[_Union[Policy, _Mapping]] = ..., request_id: _Optional[str] = ...) -> None: ...

class PutPolicyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListPoliciesRequest(_message.Message):
    __slots__ = ("page_token",)
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_token: str
    def __init__(self, page_token: _Optional[str] = ...) -> None: ...

class ListPoliciesResponse(_message.Message):
    __slots__ = ("policies", "next_page_token")
    POLICIES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    policies: _containers.RepeatedCompositeFieldContainer[PolicyView]
    next_page_token: str
    def __init__(self, policies: _Optional[_Iterable[_Union[PolicyView, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeletePolicyRequest(_message.Message):
    __slots__ = ("name", "request_id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    request_id: str
    def __init__(self, name: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class DeletePolicyResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
