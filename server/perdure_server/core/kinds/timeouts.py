"""The optional timeout of a wait for an approval or a signal."""

from perdure._shared import validation
from perdure.v1 import pipeline_pb2
from perdure_server.core.model.kind import Formatter
from perdure_server.core.model.stage import Stage

Wait = pipeline_pb2.Approval | pipeline_pb2.SignalWait


def validate(wait: Wait) -> None:
    if wait.HasField("timeout_seconds"):
        validation.check_seconds(wait.timeout_seconds, "timeout", zero_allowed=True)


def start(stage: Stage, wait: Wait, now: float) -> None:
    """Record that the wait begins now, and set the stage's deadline if the wait has a timeout."""
    stage.waiting_since = now
    stage.deadline = now + wait.timeout_seconds if wait.HasField("timeout_seconds") else None


def describe(stage: Stage, formatter: Formatter) -> str:
    """Return the end of a sentence about the wait, which is empty if it has no timeout."""
    return "" if stage.deadline is None else f", until {formatter.time(stage.deadline)}"
