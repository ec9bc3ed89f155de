"""Turns the core's objects into rows, in the order of their tables' columns, and back."""

import json
import sys
from base64 import urlsafe_b64decode
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from pydantic_core import from_json, to_json

from perdure._shared.enums import AttemptOutcome, RunStatus, StageStatus
from perdure_server.core.changes import EndedAttempt, LogLine
from perdure_server.core.model.lease import Lease
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.model.workflow import Step, Workflow
from perdure_server.store import tables

Row = Sequence[Any]

# A `state` is a JSON list of these. A stage's is followed by its lease, workflow and step, each a list of
# its class's fields. That order is the stored format: add only at the end of a list, and with a default.
_RUN_STATE = [
    "priority",
    "fingerprint",
    "result_position",
    "created_at",
    "starts_at",
    "scheduled_for",
    "graph_version",
    "released_continuations",
    "paused",
    "has_skipped",
    "failed_position",
    "next_position",
    "stage_count",
    "open_count",
    "context_size",
    "signal_count",
    "unread_count",
    "traceparent",
    "outcomes_changed_in",
    "restarted_in",
    "pending_rerun",
    "rerun_awaits",
    "stopping",
    "noted_workflows",
    "tracestate",
    "stage_bytes",
    "context_changed_in",
    "snapshots",
    "changed_keys",
    "change_bytes",
]
_STAGE_STATE = [
    "signal",
    "in_sequence",
    "run_if_failed",
    "continue_on_failure",
    "fingerprint",
    "in_workflow",
    "released_continuations",
    "created_at",
    "input_size",
    "failing",
    "follows_failure",
    "deadline",
    "ended_at",
    "is_workflow",
    "completions",
    "attempt_count",
    "retry_count",
    "retries_in_a_row",
    "max_retries",
    "poll_count",
    "poll_started_at",
    "signal_number",
    "loss_count",
    "output_size",
    "progress_size",
    "waits_for",
    "error",
    "approval_message",
    "decision",
    "waiting_since",
    "began_at",
    "outcome_changed_in",
    "key",
    "resets",
    "continuations",
    "is_continuing",
    "stop_reason",
    "stop_error",
    "checkpoint",
    "trimmed_to",
    "error_size",
]
_STAGE_BYTES = ["error", "approval_message", "decision", "stop_error"]

_RUN_COLUMNS = [
    "id",
    "app",
    "name",
    "idempotency_key",
    "schedule",
    "status",
    "version",
    "ended_at",
    "failed_handler",
    "failed_code",
    "operation",
    "busy_until",
]
_STAGE_COLUMNS = [
    "name",
    "parent",
    "handler",
    "priority",
    "status",
    "limiter",
    "ready_at",
    "queued_at",
    "due_at",
]


def _getter(names: Sequence[str]) -> Any:
    """Reads these attributes, and of an enum its plain string, which is all that a driver takes."""
    return attrgetter(*(f"{name}._value_" if name in ("status", "outcome") else name for name in names))


_run_columns, _run_state = _getter(_RUN_COLUMNS), _getter(_RUN_STATE)
_stage_columns, _stage_state = _getter(_STAGE_COLUMNS), _getter(_STAGE_STATE)
_lease_state, _workflow_state, _step_state = (
    _getter([field.name for field in fields(kind)]) for kind in (Lease, Workflow, Step)
)
_signal_columns = _getter(tables.signals.columns.keys()[1:])
attempt_row = _getter(tables.attempts.columns.keys())


def run_row(run: Run, is_new: bool) -> Row:
    # An update ignores fixed columns, so one that can be large is not sent again.
    labels = to_json(run.labels).decode() if is_new else ""
    return (*_run_columns(run), to_json(_run_state(run)).decode(), labels)


def stage_row(run: Run, stage: Stage, is_new: bool) -> Row:
    lease, workflow, step = stage.lease, stage.workflow, stage.step
    state = (
        _stage_state(stage),
        lease and _lease_state(lease),
        workflow and _workflow_state(workflow),
        step and _step_state(step),
    )

    # SQLite's driver is ten times as quick to bind an int or a bytearray as a bool or bytes.
    return (
        run.id,
        stage.position,
        run.app,
        run.version,
        *_stage_columns(stage),
        int(stage.settled),
        int(stage.removed),
        to_json(state, bytes_mode="base64").decode(),
        bytearray(stage.spec if is_new else b""),
    )


def signal_row(run: Run, signal: Signal) -> Row:
    signal.version = run.version
    return (run.id, *_signal_columns(signal))


def log_row(line: LogLine) -> Row:
    place = (line.app, line.run_id, line.id, line.position, line.attempt)
    return (*place, line.time, line.level, json.dumps(line.labels), line.message.encode(), line.lineage)


def to_run(row: Row) -> Run:
    """The run alone, without its stages or context."""
    *columns, state_json, labels_json = row
    values = dict(zip(_RUN_COLUMNS, columns, strict=True))
    values.update(zip(_RUN_STATE, from_json(state_json), strict=False), status=RunStatus(values["status"]))
    return Run(labels=from_json(labels_json), stored_status=values["status"], **values)


def to_stage(row: Row) -> Stage:
    _, position, _, _, *columns, settled, removed, state_json, spec = row
    state, lease, workflow, step = from_json(state_json)
    values = dict(zip(_STAGE_COLUMNS, columns, strict=True))
    values.update(zip(_STAGE_STATE, state, strict=False), status=StageStatus(values["status"]))
    # A large run's stages share these, which saves a tenth of its memory.
    values["handler"], values["waits_for"] = sys.intern(values["handler"]), values["waits_for"] or ()
    for name in _STAGE_BYTES:
        if values.get(name) is not None:
            values[name] = urlsafe_b64decode(values[name])

    stage = Stage(
        position=position,
        settled=bool(settled),
        removed=bool(removed),
        spec=spec,
        lease=lease and Lease(urlsafe_b64decode(lease[0]), *lease[1:]),
        workflow=workflow and Workflow(*workflow),
        step=step and Step(*step),
        **values,
    )
    # The first release had one reason to cancel a workflow's code, and so stored none.
    if "stop_reason" not in values and stage.workflow and stage.workflow.cancel_entry is not None:
        stage.stop_reason = StopReason.CANCEL
    stage.size = stage.measure()
    return stage


def to_attempt(row: Row) -> EndedAttempt:
    attempt = EndedAttempt(*row)
    attempt.outcome = AttemptOutcome(attempt.outcome)
    return attempt


def refresh_run(run: Run, fresh: Run) -> None:
    for name in (*_RUN_COLUMNS, *_RUN_STATE, "stored_status"):
        setattr(run, name, getattr(fresh, name))


def refresh_stage(stage: Stage, fresh: Stage) -> None:
    for name in (*_STAGE_COLUMNS, *_STAGE_STATE, "settled", "removed", "lease", "workflow", "step", "size"):
        setattr(stage, name, getattr(fresh, name))
    stage.forget_derived()
