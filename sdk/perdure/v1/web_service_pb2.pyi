import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from perdure.v1 import pipeline_pb2 as _pipeline_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SignatureScheme(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SIGNATURE_SCHEME_UNSPECIFIED: _ClassVar[SignatureScheme]
    SIGNATURE_SCHEME_STANDARD: _ClassVar[SignatureScheme]
    SIGNATURE_SCHEME_STRIPE: _ClassVar[SignatureScheme]
    SIGNATURE_SCHEME_GITHUB: _ClassVar[SignatureScheme]
    SIGNATURE_SCHEME_SLACK: _ClassVar[SignatureScheme]
    SIGNATURE_SCHEME_HMAC: _ClassVar[SignatureScheme]

class DeliveryOutcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DELIVERY_OUTCOME_UNSPECIFIED: _ClassVar[DeliveryOutcome]
    DELIVERY_OUTCOME_ACCEPTED: _ClassVar[DeliveryOutcome]
    DELIVERY_OUTCOME_DUPLICATE: _ClassVar[DeliveryOutcome]
    DELIVERY_OUTCOME_IGNORED: _ClassVar[DeliveryOutcome]
    DELIVERY_OUTCOME_REFUSED: _ClassVar[DeliveryOutcome]
SIGNATURE_SCHEME_UNSPECIFIED: SignatureScheme
SIGNATURE_SCHEME_STANDARD: SignatureScheme
SIGNATURE_SCHEME_STRIPE: SignatureScheme
SIGNATURE_SCHEME_GITHUB: SignatureScheme
SIGNATURE_SCHEME_SLACK: SignatureScheme
SIGNATURE_SCHEME_HMAC: SignatureScheme
DELIVERY_OUTCOME_UNSPECIFIED: DeliveryOutcome
DELIVERY_OUTCOME_ACCEPTED: DeliveryOutcome
DELIVERY_OUTCOME_DUPLICATE: DeliveryOutcome
DELIVERY_OUTCOME_IGNORED: DeliveryOutcome
DELIVERY_OUTCOME_REFUSED: DeliveryOutcome

class SignUrlRequest(_message.Message):
    __slots__ = ("run_id", "signal", "stream", "expires_in_seconds")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_IN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    signal: str
    stream: str
    expires_in_seconds: float
    def __init__(self, run_id: _Optional[str] = ..., signal: _Optional[str] = ..., stream: _Optional[str] = ..., expires_in_seconds: _Optional[float] = ...) -> None: ...

class SignUrlResponse(_message.Message):
    __slots__ = ("url",)
    URL_FIELD_NUMBER: _ClassVar[int]
    url: str
    def __init__(self, url: _Optional[str] = ...) -> None: ...

class Webhook(_message.Message):
    __slots__ = ("name", "verify", "secret", "start", "key", "signal", "if_open", "signature_header", "id_header")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERIFY_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    IF_OPEN_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_HEADER_FIELD_NUMBER: _ClassVar[int]
    ID_HEADER_FIELD_NUMBER: _ClassVar[int]
    name: str
    verify: SignatureScheme
    secret: str
    start: str
    key: str
    signal: str
    if_open: _pipeline_pb2.IfOpen
    signature_header: str
    id_header: str
    def __init__(self, name: _Optional[str] = ..., verify: _Optional[_Union[SignatureScheme, str]] = ..., secret: _Optional[str] = ..., start: _Optional[str] = ..., key: _Optional[str] = ..., signal: _Optional[str] = ..., if_open: _Optional[_Union[_pipeline_pb2.IfOpen, str]] = ..., signature_header: _Optional[str] = ..., id_header: _Optional[str] = ...) -> None: ...

class WebhookView(_message.Message):
    __slots__ = ("webhook", "url")
    WEBHOOK_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    webhook: Webhook
    url: str
    def __init__(self, webhook: _Optional[_Union[Webhook, _Mapping]] = ..., url: _Optional[str] = ...) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("time", "outcome", "id", "run_id", "reason")
    TIME_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    time: _timestamp_pb2.Timestamp
    outcome: DeliveryOutcome
    id: str
    run_id: str
    reason: str
    def __init__(self, time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., outcome: _Optional[_Union[DeliveryOutcome, str]] = ..., id: _Optional[str] = ..., run_id: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class PutWebhookRequest(_message.Message):
    __slots__ = ("webhook", "request_id")
    WEBHOOK_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    webhook: Webhook
    request_id: str
    def __init__(self, webhook: _Optional[_Union[Webhook, _Mapping]] = ..., request_id: _Optional[str] = ...) -> None: ...

class PutWebhookResponse(_message.Message):
    __slots__ = ("view",)
    VIEW_FIELD_NUMBER: _ClassVar[int]
    view: WebhookView
    def __init__(self, view: _Optional[_Union[WebhookView, _Mapping]] = ...) -> None: ...

class ListWebhooksRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListWebhooksResponse(_message.Message):
    __slots__ = ("webhooks",)
    WEBHOOKS_FIELD_NUMBER: _ClassVar[int]
    webhooks: _containers.RepeatedCompositeFieldContainer[WebhookView]
    def __init__(self, webhooks: _Optional[_Iterable[_Union[WebhookView, _Mapping]]] = ...) -> None: ...

class DeleteWebhookRequest(_message.Message):
    __slots__ = ("name", "request_id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    request_id: str
    def __init__(self, name: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class DeleteWebhookResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListDeliveriesRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class ListDeliveriesResponse(_message.Message):
    __slots__ = ("deliveries",)
    DELIVERIES_FIELD_NUMBER: _ClassVar[int]
    deliveries: _containers.RepeatedCompositeFieldContainer[Delivery]
    def __init__(self, deliveries: _Optional[_Iterable[_Union[Delivery, _Mapping]]] = ...) -> None: ...
