"""Turns the core's objects into rows, in the order of their tables' columns, and back."""

import hashlib
import json
import struct
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from pydantic_core import from_json, to_json

from perdure._enums import AttemptOutcome, RunStatus, StageStatus
from perdure_server.core.model import Lease, Run, Signal, Stage, Step, Workflow
from perdure_server.core.moment import EndedAttempt, LogLine
from perdure_server.store import tables

Row = Sequence[Any]

# A stage's `state` is a JSON list of these, and then of its lease, workflow and step, each a list of its
# class's fields. That order is the stored format: add only at the end of a list, and with a default.
_STAGE_STATE = [
    "signal",
    "in_sequence",
    "run_if_failed",
    "continue_on_failure",
    "fingerprint",
    "in_workflow",
    "era",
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
]


def _between(table: Any, first: str, last: str) -> list[str]:
    names: list[str] = table.columns.keys()
    return names[names.index(first) : names.index(last) + 1]


def _getter(names: Sequence[str]) -> Any:
    """Reads these attributes, and of an enum its plain string, which is all that a driver takes."""
    return attrgetter(*(f"{name}._value_" if name in ("status", "outcome") else name for name in names))


_RUN_COLUMNS = tables.runs.columns.keys()
_STAGE_COLUMNS = _between(tables.stages, "name", "decision")

_run_columns = _getter(_between(tables.runs, "priority", _RUN_COLUMNS[-1]))
_stage_columns = _getter(_STAGE_COLUMNS)
_stage_state = _getter(_STAGE_STATE)
_lease_state = _getter([field.name for field in fields(Lease)][1:])
_workflow_state = _getter([field.name for field in fields(Workflow)])
_step_state = _getter([field.name for field in fields(Step)])
attempt_row = _getter(tables.attempts.columns.keys())


def run_row(run: Run, is_new: bool) -> Row:
    labels = json.dumps(run.labels) if is_new else ""
    return (run.id, run.app, run.name, labels, *_run_columns(run))


def stage_row(run: Run, stage: Stage, is_new: bool) -> Row:
    lease, workflow, step = stage.lease, stage.workflow, stage.step
    state = (
        _stage_state(stage),
        lease and _lease_state(lease),
        workflow and _workflow_state(workflow),
        step and _step_state(step),
    )
    waits_for = struct.pack(f"<{len(stage.waits_for)}i", *stage.waits_for)
    # An update ignores fixed columns, so one that can be large is not sent again.
    spec = stage.spec if is_new else b""

    key = (run.id, stage.position, run.app, run.version)
    return (*key, *_stage_columns(stage), lease and lease.options, to_json(state).decode(), waits_for, spec)


def signal_row(run_id: str, signal: Signal) -> Row:
    return (run_id, signal.number, signal.name, signal.size, signal.id, signal.sent_at, signal.unread)


def log_row(line: LogLine) -> Row:
    place = (line.app, line.run_id, line.id, line.position, line.attempt)
    return (*place, line.time, line.level, json.dumps(line.labels), line.message.encode())


def mask_row(run_id: str, secret_json: str) -> Row:
    secret = secret_json.encode()
    return (run_id, hashlib.sha256(secret).hexdigest(), secret)


def to_run(row: Row) -> Run:
    """The run alone, without its stages or context."""
    values = dict(zip(_RUN_COLUMNS, row, strict=True))
    values["labels"] = json.loads(values["labels"])
    values["status"] = RunStatus(values["status"])
    return Run(**values)


def to_stage(row: Row) -> Stage:
    _, position, _, _, *columns, lease_options, state_json, waits_for, spec = row
    state, lease, workflow, step = from_json(state_json)
    values = dict(zip(_STAGE_COLUMNS, columns, strict=True))
    values.update(zip(_STAGE_STATE, state, strict=False), status=StageStatus(values["status"]))

    return Stage(
        position=position,
        waits_for=struct.unpack(f"<{len(waits_for) // 4}i", waits_for),
        spec=spec,
        lease=lease and Lease(lease_options, *lease),
        workflow=workflow and Workflow(*workflow),
        step=step and Step(*step),
        **values,
    )


def to_attempt(row: Row) -> EndedAttempt:
    attempt = EndedAttempt(*row)
    attempt.outcome = AttemptOutcome(attempt.outcome)
    return attempt


def refresh_run(run: Run, fresh: Run) -> None:
    for name in _RUN_COLUMNS:
        setattr(run, name, getattr(fresh, name))


def refresh_stage(stage: Stage, fresh: Stage) -> None:
    for name in (*_STAGE_COLUMNS, *_STAGE_STATE, "lease", "workflow", "step"):
        setattr(stage, name, getattr(fresh, name))
    stage.forget_derived()
