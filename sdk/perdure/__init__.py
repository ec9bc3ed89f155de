"""Perdure: work that finishes, through crashes, deploys and long waits."""

import logging

from perdure._app import App
from perdure._client.awaiting import AsyncClient
from perdure._client.blocking import Client
from perdure._client.run import AsyncRun, Run
from perdure._client.views import AttemptView, ErrorView, LogEntry, RunSummary, RunView, StageView, WorkerView
from perdure._embedded import embedded
from perdure._enums import AttemptOutcome, CancelReason, Disposition, ErrorCode, RunStatus, StageStatus
from perdure._errors import (
    BatchError,
    Conflict,
    Failure,
    InvalidRequest,
    NotFound,
    PerdureError,
    RunCancelled,
    RunFailed,
    Unauthorized,
    Unavailable,
)
from perdure._handler import Handler
from perdure._options import Retry
from perdure._pipeline import Pipeline, Stage
from perdure._worker.cancellation import CancellationToken
from perdure._worker.context import Context
from perdure._worker.worker import Worker

__all__ = [
    "App",
    "AsyncClient",
    "AsyncRun",
    "AttemptOutcome",
    "AttemptView",
    "BatchError",
    "CancelReason",
    "CancellationToken",
    "Client",
    "Conflict",
    "Context",
    "Disposition",
    "ErrorCode",
    "ErrorView",
    "Failure",
    "Handler",
    "InvalidRequest",
    "LogEntry",
    "NotFound",
    "PerdureError",
    "Pipeline",
    "Retry",
    "Run",
    "RunCancelled",
    "RunFailed",
    "RunStatus",
    "RunSummary",
    "RunView",
    "Stage",
    "StageStatus",
    "StageView",
    "Unauthorized",
    "Unavailable",
    "Worker",
    "WorkerView",
    "embedded",
]

logging.getLogger("perdure").addHandler(logging.NullHandler())
