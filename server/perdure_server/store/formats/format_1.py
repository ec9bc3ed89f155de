"""Format 1, which the first release wrote. A row stays in this format until it is next written.

The functions here return the same fields as those of `format_2.py`, except for fields that format 1 lacks. Those
take their defaults. A stage's state is a list of four: its `STAGE` list, and its `LEASE`, `WORKFLOW` and `STEP`
lists, each of which may be null.
"""

from typing import Any

from perdure.v1 import pipeline_pb2
from perdure.v1.workflow_pb2 import STEP_KIND_START

NUMBER = 1

Fields = dict[str, Any]

RUN = (
    "priority", "fingerprint", "result_position", "created_at", "starts_at", "scheduled_for",
    "graph_version", "released_continuations", "paused", "has_skipped", "failed_position",
    "next_position", "stage_count", "open_count", "context_size", "signal_count", "unread_count",
    "traceparent",
)  # fmt: skip
STAGE = (
    "signal", "in_sequence", "run_if_failed", "continue_on_failure", "fingerprint", "in_workflow",
    "released_continuations", "created_at", "input_size", "failing", "follows_failure", "deadline",
    "ended_at", "is_workflow", "completions", "attempt_count", "retry_count", "retries_in_a_row",
    "max_retries", "poll_count", "poll_started_at", "signal_number", "loss_count", "output_size",
    "progress_size", "waits_for", "error", "approval_message", "decision", "waiting_since", "began_at",
)  # fmt: skip
LEASE = (
    "options", "nonce", "worker_id", "started_at", "expires_at", "progress_at", "timeout",
    "progress_timeout", "confirmed", "log_count", "backed_off_again", "ready_at",
)  # fmt: skip
WORKFLOW = (
    "seed", "started_at", "last_entry_at", "context_size", "entry_count", "consumed", "last_turn",
    "history_version", "patches", "cancel_entry", "cancel_entry_at", "failed_at", "stalls", "unstopped",
)  # fmt: skip
STEP = (
    "number", "kind", "target", "asked_at", "input_size", "input_replaced", "entry", "entry_at", "given_up_at",
)  # fmt: skip
LIMITER = ("held_routes", "leases", "starts", "start_count", "failures", "failed_at")

_OF_HANDLERS = (
    "retry_count",
    "retries_in_a_row",
    "max_retries",
    "loss_count",
    "poll_count",
    "poll_started_at",
)


def run_fields(state: list[Any]) -> Fields:
    return dict(zip(RUN, state, strict=False))


def limiter_fields(state: list[Any]) -> Fields:
    return dict(zip(LIMITER, state, strict=False))


def stage_fields(state: list[Any], handler: str, spec: bytes) -> Fields:
    own, lease, workflow, step = state
    fields = dict(
        zip(STAGE, own, strict=False),
        lease=lease and dict(zip(LEASE, lease, strict=False)),
        workflow=workflow and dict(zip(WORKFLOW, workflow, strict=False)),
        step=step and dict(zip(STEP, step, strict=False)),
    )
    fields["kind"] = _take_kind(fields, handler, spec)

    message, decision = fields.pop("approval_message"), fields.pop("decision")
    fields["approval"] = None if message is None else {"message": message, "decision": decision}

    # Format 1 stored an entry's state in its number. Null meant that there was no entry yet. 0 meant an omitted entry
    # for a step, and a requested but unwritten entry for a cancellation.
    if step := fields["step"]:
        step["entry_state"] = {None: "AWAITED", 0: "OMITTED"}.get(step["entry"], "WRITTEN")
        step["entry"] = step["entry"] or 0
    fields["stop_reason"] = fields["stop_error"] = None
    if workflow := fields["workflow"]:
        workflow["cancel_state"] = {None: "NONE", 0: "REQUESTED"}.get(workflow["cancel_entry"], "WRITTEN")
        workflow["cancel_entry"], workflow["restart"] = workflow["cancel_entry"] or 0, None
        # The first release stopped a workflow's code only to cancel it, and so stored no reason.
        fields["stop_reason"] = None if workflow["cancel_state"] == "NONE" else "CANCEL"
    return fields


def _take_kind(fields: Fields, handler: str, spec: bytes) -> tuple[str, Fields]:
    """Return the stage's kind and that kind's fields, and remove the fields of all kinds from `fields`.

    Format 1 stored no kind, so it is inferred from the other fields.
    """
    of_handler = {name: fields.pop(name) for name in _OF_HANDLERS}
    is_workflow, signal, taken = fields.pop("is_workflow"), fields.pop("signal"), fields.pop("signal_number")
    if handler:
        return "workflow" if is_workflow else "handler", of_handler
    if signal is not None:
        return "signal_wait", {"signal": signal, "taken": taken}
    if fields["step"] and fields["step"]["kind"] == STEP_KIND_START:
        return "run_start", {}
    return "approval" if pipeline_pb2.Stage.FromString(spec).HasField("approval") else "sleep", {}
