"""Perdure: durable execution for Python. Work finishes, through crashes, deploys and long waits.

Register handlers and workflows on an `App`, serve the app with a `Worker`, and start runs with a `Client`.
`embedded` does all three in one process. `perdure.testing` and `perdure.agents` are public too. Every module whose
name begins with an underscore is private.
"""

import importlib
import logging
from types import ModuleType
from typing import TYPE_CHECKING

from perdure._app.app import App
from perdure._client.async_client import AsyncClient
from perdure._client.client import Client
from perdure._client.entities import AsyncEntity, Entity
from perdure._client.keys import KeyView, NewKey
from perdure._client.policies import Breaker, Policy, PolicyView, Rate
from perdure._client.run import AsyncRun, Run
from perdure._client.schedules import ScheduleView, TickView
from perdure._client.streams import Chunk
from perdure._client.views import (
    AttemptView,
    DecisionView,
    ErrorView,
    LogEntry,
    RerunPreview,
    RunSummary,
    RunView,
    SignalView,
    StageView,
    VersionView,
    WorkerView,
)
from perdure._client.webhooks import DeliveryView, Webhook, WebhookView
from perdure._context.cancellation import CancellationToken
from perdure._context.context import Context
from perdure._database.outbox import AsyncOutbox, Outbox, RefusedRow
from perdure._database.schema import define_tables
from perdure._definitions.handler import Handler
from perdure._definitions.options import AwaitApproval, Debounce, Poll, Retry
from perdure._definitions.pipeline import Pipeline
from perdure._definitions.stage import Stage
from perdure._local.embedded import embedded
from perdure._payloads.blob import Blob
from perdure._shared.enums import (
    AttemptOutcome,
    CancelReason,
    DeliveryOutcome,
    Disposition,
    ErrorCode,
    Role,
    RunStatus,
    SignalResult,
    StageStatus,
    TickOutcome,
)
from perdure._shared.errors import (
    BatchError,
    Conflict,
    DataLoss,
    Failure,
    HistoryMismatch,
    InvalidRequest,
    NotFound,
    PerdureError,
    RunCancelled,
    RunFailed,
    Unauthorized,
    Unavailable,
)
from perdure._worker.worker import Worker
from perdure._workflow.api import workflow
from perdure._workflow.handles import WorkflowEntity, WorkflowRun
from perdure._workflow.steps.messages import Message

__all__ = [
    "App",
    "AsyncClient",
    "AsyncEntity",
    "AsyncOutbox",
    "AsyncRun",
    "AttemptOutcome",
    "AttemptView",
    "AwaitApproval",
    "BatchError",
    "Blob",
    "Breaker",
    "CancelReason",
    "CancellationToken",
    "Chunk",
    "Client",
    "Conflict",
    "Context",
    "DataLoss",
    "Debounce",
    "DecisionView",
    "DeliveryOutcome",
    "DeliveryView",
    "Disposition",
    "Entity",
    "ErrorCode",
    "ErrorView",
    "Failure",
    "Handler",
    "HistoryMismatch",
    "InvalidRequest",
    "KeyView",
    "LogEntry",
    "Message",
    "NewKey",
    "NotFound",
    "Outbox",
    "PerdureError",
    "Pipeline",
    "Policy",
    "PolicyView",
    "Poll",
    "Rate",
    "RefusedRow",
    "RerunPreview",
    "Retry",
    "Role",
    "Run",
    "RunCancelled",
    "RunFailed",
    "RunStatus",
    "RunSummary",
    "RunView",
    "ScheduleView",
    "SignalResult",
    "SignalView",
    "Stage",
    "StageStatus",
    "StageView",
    "TickOutcome",
    "TickView",
    "Unauthorized",
    "Unavailable",
    "VersionView",
    "Webhook",
    "WebhookView",
    "Worker",
    "WorkerView",
    "WorkflowEntity",
    "WorkflowRun",
    "define_tables",
    "embedded",
    "workflow",
]

logging.getLogger("perdure").addHandler(logging.NullHandler())

if TYPE_CHECKING:
    from perdure import testing as testing
else:

    def __getattr__(name: str) -> ModuleType:
        """`perdure.testing` loads the server, so it is imported only when it is used."""
        if name != "testing":
            raise AttributeError(f"module 'perdure' has no attribute {name!r}")
        return importlib.import_module("perdure.testing")
