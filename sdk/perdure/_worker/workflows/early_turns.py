"""Runs the calls that wait behind an entity's call, ahead of their turn. See `Turn.waiting_calls` in workflow.proto."""

import time
from collections.abc import Callable

from perdure._shared import limits, run_requests
from perdure.v1 import worker_service_pb2 as wire
from perdure.v1.workflow_pb2 import HistoryRecord

# Runs the call with this id on its first record. Returns the result, or None if the code has not ended.
RunCall = Callable[[str, HistoryRecord], wire.Result | None]


def add_results(task: wire.Task, result: wire.Result, run_call: RunCall, seconds: float) -> None:
    """Add to a call's result those of the waiting calls, until one of them needs a step, or time or room is used up."""
    if not run_requests.ends_call(result):
        return
    record, deadline = HistoryRecord(), time.monotonic() + seconds
    record.CopyFrom(task.turn.records[0])
    started, last, room = record.entry.started, result, limits.EARLY_RESULT_BYTES
    state = started.entity

    for call in task.turn.waiting_calls:
        if (room := room - last.ByteSize()) < 0 or time.monotonic() > deadline:
            return
        if last.turn.HasField("output_json"):
            state.state_json, state.state_hints = last.turn.entity.state_json, last.turn.entity.state_hints
        state.method, state.method_exists, started.seed = call.method, call.method_exists, call.seed
        started.input_json, started.input_hints = call.input_json, call.input_hints
        started.labels.clear()
        started.labels.update(call.labels)

        if (early := run_call(call.run_id, record)) is None or early.ByteSize() > limits.EARLY_RESULT_BYTES:
            return
        digest = run_requests.state_digest(state.state_json, state.state_hints)
        result.early_results.add(run_id=call.run_id, state_digest=digest, result=early)
        last = early
