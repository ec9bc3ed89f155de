from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RunRequest(_message.Message):
    __slots__ = ("start", "signal", "call", "cancel", "result_of", "call_entity", "send_to_entity", "state_of")
    class Start(_message.Message):
        __slots__ = ("idempotency_key",)
        IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
        idempotency_key: str
        def __init__(self, idempotency_key: _Optional[str] = ...) -> None: ...
    class Message(_message.Message):
        __slots__ = ("run_id", "name", "id")
        RUN_ID_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        run_id: str
        name: str
        id: str
        def __init__(self, run_id: _Optional[str] = ..., name: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...
    class Cancel(_message.Message):
        __slots__ = ("run_id", "force")
        RUN_ID_FIELD_NUMBER: _ClassVar[int]
        FORCE_FIELD_NUMBER: _ClassVar[int]
        run_id: str
        force: bool
        def __init__(self, run_id: _Optional[str] = ..., force: _Optional[bool] = ...) -> None: ...
    START_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    RESULT_OF_FIELD_NUMBER: _ClassVar[int]
    CALL_ENTITY_FIELD_NUMBER: _ClassVar[int]
    SEND_TO_ENTITY_FIELD_NUMBER: _ClassVar[int]
    STATE_OF_FIELD_NUMBER: _ClassVar[int]
    start: RunRequest.Start
    signal: RunRequest.Message
    call: RunRequest.Message
    cancel: RunRequest.Cancel
    result_of: str
    call_entity: EntityCall
    send_to_entity: EntityCall
    state_of: EntityId
    def __init__(self, start: _Optional[_Union[RunRequest.Start, _Mapping]] = ..., signal: _Optional[_Union[RunRequest.Message, _Mapping]] = ..., call: _Optional[_Union[RunRequest.Message, _Mapping]] = ..., cancel: _Optional[_Union[RunRequest.Cancel, _Mapping]] = ..., result_of: _Optional[str] = ..., call_entity: _Optional[_Union[EntityCall, _Mapping]] = ..., send_to_entity: _Optional[_Union[EntityCall, _Mapping]] = ..., state_of: _Optional[_Union[EntityId, _Mapping]] = ...) -> None: ...

class EntityId(_message.Message):
    __slots__ = ("name", "key")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    name: str
    key: str
    def __init__(self, name: _Optional[str] = ..., key: _Optional[str] = ...) -> None: ...

class EntityCall(_message.Message):
    __slots__ = ("entity", "method", "delete", "id", "delay_seconds", "method_exists")
    ENTITY_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    DELAY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    METHOD_EXISTS_FIELD_NUMBER: _ClassVar[int]
    entity: EntityId
    method: str
    delete: bool
    id: str
    delay_seconds: float
    method_exists: bool
    def __init__(self, entity: _Optional[_Union[EntityId, _Mapping]] = ..., method: _Optional[str] = ..., delete: _Optional[bool] = ..., id: _Optional[str] = ..., delay_seconds: _Optional[float] = ..., method_exists: _Optional[bool] = ...) -> None: ...
