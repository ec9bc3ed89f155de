"""Turns the core's objects into rows, in the order of their tables' columns, and back."""

import hashlib
import json
import struct
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from perdure._enums import AttemptOutcome, RunStatus, StageStatus
from perdure_server.core.model import Lease, Run, Signal, Stage, Step, Workflow
from perdure_server.core.moment import EndedAttempt, LogLine
from perdure_server.store import tables

Row = Sequence[Any]


def _between(table: Any, first: str, last: str) -> list[str]:
    names: list[str] = table.columns.keys()
    return names[names.index(first) : names.index(last) + 1]


_RUN_COLUMNS = tables.runs.columns.keys()
_STAGE_COLUMNS = _between(tables.stages, "name", "error")
_LEASE_FIELDS = [field.name for field in fields(Lease)]
assert _between(tables.stages, "lease_nonce", "lease_log_count") == [
    f"lease_{name}" for name in _LEASE_FIELDS
]


def _getter(names: Sequence[str]) -> Any:
    """Reads these attributes, and of an enum its plain string, which is all that a driver takes."""
    return attrgetter(*(f"{name}._value_" if name in ("status", "outcome") else name for name in names))


_run_fields = _getter(_between(tables.runs, "priority", _RUN_COLUMNS[-1]))
_stage_fields = _getter(_STAGE_COLUMNS)
_lease_fields = _getter(_LEASE_FIELDS)
_workflow_fields = _getter([field.name for field in fields(Workflow)])
_step_fields = _getter([field.name for field in fields(Step)])
_NO_LEASE = (None,) * len(_LEASE_FIELDS)
attempt_row = _getter(tables.attempts.columns.keys())


def run_row(run: Run, is_new: bool) -> Row:
    labels = json.dumps(run.labels) if is_new else ""
    return (run.id, run.app, run.name, labels, *_run_fields(run))


def stage_row(run: Run, stage: Stage, is_new: bool) -> Row:
    lease = _NO_LEASE if stage.lease is None else _lease_fields(stage.lease)
    roles = (
        stage.workflow and json.dumps(_workflow_fields(stage.workflow)),
        stage.step and json.dumps(_step_fields(stage.step)),
    )
    waits_for = struct.pack(f"<{len(stage.waits_for)}i", *stage.waits_for)
    # An update ignores fixed columns, so one that can be large is not sent again.
    spec = stage.spec if is_new else b""
    return (
        run.id,
        stage.position,
        run.app,
        run.version,
        *_stage_fields(stage),
        *lease,
        *roles,
        waits_for,
        spec,
    )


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
    _, position, _, _, *rest, workflow, step, waits_for, spec = row
    values = dict(zip(_STAGE_COLUMNS, rest, strict=False))
    values["status"] = StageStatus(values["status"])
    lease = rest[len(_STAGE_COLUMNS) :]

    return Stage(
        position=position,
        waits_for=struct.unpack(f"<{len(waits_for) // 4}i", waits_for),
        spec=spec,
        lease=None if lease[0] is None else Lease(*lease),
        workflow=workflow and Workflow(*json.loads(workflow)),
        step=step and Step(*json.loads(step)),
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
    for name in (*_STAGE_COLUMNS, "lease", "workflow", "step"):
        setattr(stage, name, getattr(fresh, name))
    stage.forget_derived()
