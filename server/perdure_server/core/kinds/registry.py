"""The list of all kinds of stage. A new kind of wait is added to `_WAITS`, and nowhere else in the server."""

from perdure.v1 import pipeline_pb2
from perdure_server.core.kinds.approval import ApprovalKind
from perdure_server.core.kinds.handler import HandlerKind
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.kinds.run_start import RunStartKind
from perdure_server.core.kinds.signal_wait import SignalWaitKind
from perdure_server.core.kinds.sleep import SleepKind
from perdure_server.core.kinds.workflow import WorkflowKind
from perdure_server.core.model.kind import Kind

# The built-in waits, by their field in the `wait` oneof of a stage's definition.
_WAITS: dict[str, type[Kind]] = {
    "approval": ApprovalKind,
    "run_request": RunRequestKind,
    "sleep_seconds": SleepKind,
    "wait_for_signal": SignalWaitKind,
}

_ALL: list[type[Kind]] = [HandlerKind, WorkflowKind, RunStartKind, *_WAITS.values()]
BY_TAG = {kind.tag: kind for kind in _ALL}


def kind_of(definition: pipeline_pb2.Stage) -> type[Kind]:
    """Return the kind that a stage with this definition starts as."""
    wait = definition.WhichOneof("wait")
    return _WAITS[wait] if wait else HandlerKind
