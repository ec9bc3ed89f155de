"""Format 2, which this release writes.

A `state` is JSON made of lists, which cost a quarter as much to write as named fields do. The lists of names here give
the meaning of each position, so they are the format. Once a format has been released, its lists never change: a change
needs a new module, a new number and a migration. The tests check this against saved example rows.

A run's state is a list of four: its `RUN` list, and its `ADMISSION`, `WINDOW` and `ENTITY_CALL` lists, each of which
may be null. A limiter's state is `LIMITER`. A stage's state is a list of seven: its `STAGE` list, its
kind's tag, its kind's `stored_fields`, and its `LEASE`, `WORKFLOW`, `STEP` and `APPROVAL` lists, each of which
may be null. Its inline first attempt is `FIRST_ATTEMPT`. Bytes are URL-safe base64.
"""

from typing import Any

from perdure_server.core.kinds.registry import BY_TAG

NUMBER = 2

Fields = dict[str, Any]

RUN = (
    "priority", "fingerprint", "result_position", "created_at", "starts_at", "scheduled_for",
    "graph_version", "released_continuations", "paused", "has_skipped", "failed_position",
    "next_position", "stage_count", "open_count", "context_size", "signal_count", "unread_count",
    "traceparent", "tracestate", "outcomes_changed_in", "restarted_in", "context_changed_in",
    "pending_rerun", "rerun_awaits", "stopping", "noted_workflows", "stage_bytes",
    "snapshots", "changed_keys", "change_bytes", "label_changes", "is_waiting", "is_watched", "unrelayed_calls",
    "open_call_count", "last_offset", "last_reset", "stream_checksum",
)  # fmt: skip

ADMISSION = (
    "slots",
    "is_replaced",
    "has_definition",
    "inherited_signals",
    "needs_successor",
    "successor",
    "webhooks",
)
WINDOW = ("keeps_all", "start_count", "is_full", "segment_count", "segment_size", "json_size", "hints_size")
ENTITY_CALL = (
    "method",
    "deletes",
    "has_begun",
    "state_size",
    "claim",
    "new_state_size",
    "new_idle_ttl",
    "method_exists",
    "caller",
)
STAGE = (
    "created_at", "input_size", "waits_for", "in_sequence", "run_if_failed", "continue_on_failure",
    "in_workflow", "fingerprint", "failing", "follows_failure", "began_at", "ended_at", "outcome_changed_in",
    "output_size", "progress_size", "error", "error_size", "deadline", "waiting_since", "attempt_count",
    "key", "completions", "resets", "released_continuations", "stop_reason", "stop_error", "restarted_from",
    "first_chunk", "first_unsaved_chunk", "queue", "earlier_decisions",
)  # fmt: skip
LEASE = (
    "options", "nonce", "worker_id", "started_at", "expires_at", "progress_at", "timeout",
    "progress_timeout", "confirmed", "log_count", "backed_off_again", "ready_at", "tag", "local_steps_from",
    "kept_results", "chunk_count", "chunk_bytes",
)  # fmt: skip
WORKFLOW = (
    "seed", "started_at", "last_entry_at", "context_size", "entry_count", "consumed", "last_turn",
    "history_version", "rules", "patches", "snapshot", "cancel_state", "cancel_entry", "cancel_entry_at",
    "asked_to_stop_at", "spared", "unstopped", "held_compensation", "failed_at", "uncompensated", "stalls",
    "background_error", "restart", "restart_at", "next_input_size", "published", "published_at",
    "unmatched_names", "lost_turn", "label_changes", "first_chunk_on_cancel", "version", "code_id",
    "code_since", "misfits", "worker_tag", "stalled_at",
)  # fmt: skip
STEP = (
    "number", "kind", "target", "asked_at", "input_size", "input_replaced", "entry_state", "entry",
    "entry_at", "given_up_at", "arrival", "place", "input_digest", "continuation", "is_cleanup",
    "is_shielded", "undoes_nothing", "begins_with", "may_compensate", "first_chunk_on_entry",
)  # fmt: skip
FIRST_ATTEMPT = ("worker_id", "ready_at", "started_at", "ended_at", "outcome", "result_digest", "tag")
APPROVAL = ("message", "decision")
LIMITER = (
    "held_routes",
    "leases",
    "starts",
    "start_count",
    "failures",
    "failed_at",
    "stopping",
    "audited_at",
)


def run_fields(state: list[Any]) -> Fields:
    own, admission, window, entity_call = state
    return dict(
        zip(RUN, own, strict=True),
        admission=admission and dict(zip(ADMISSION, admission, strict=True)),
        window=window and dict(zip(WINDOW, window, strict=True)),
        entity_call=entity_call and dict(zip(ENTITY_CALL, entity_call, strict=True)),
    )


def limiter_fields(state: list[Any]) -> Fields:
    return dict(zip(LIMITER, state, strict=True))


def stage_fields(state: list[Any], handler: str, spec: bytes) -> Fields:
    """Return a stage's fields by name. `kind` is its tag and its fields, and each other part is a dict or None."""
    own, tag, of_kind, lease, workflow, step, approval = state
    return dict(
        zip(STAGE, own, strict=True),
        kind=(tag, dict(zip(BY_TAG[tag].stored_fields, of_kind, strict=True))),
        lease=lease and dict(zip(LEASE, lease, strict=True)),
        workflow=workflow and dict(zip(WORKFLOW, workflow, strict=True)),
        step=step and dict(zip(STEP, step, strict=True)),
        approval=approval and dict(zip(APPROVAL, approval, strict=True)),
    )
