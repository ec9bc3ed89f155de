"""Turns the core's objects into rows, in the order of their tables' columns, and back.

A run, a stage or a limiter has a column only for what a query needs. The rest is JSON in its `state` column, and
its `format` column says which module of `formats/` can read that.
"""

import json
import sys
from base64 import urlsafe_b64decode
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any

from pydantic_core import from_json, to_json

from perdure._shared.enums import AttemptOutcome, RunStatus, StageStatus
from perdure._shared.errors import Unavailable
from perdure_server.core.changes import EndedAttempt, LogLine
from perdure_server.core.ids import Ids
from perdure_server.core.kinds.registry import BY_TAG
from perdure_server.core.model.admission import Admission, Window
from perdure_server.core.model.entity import EntityCall
from perdure_server.core.model.lease import Lease
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Approval, Stage, StopReason
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.model.workflow import CancelState, EntryState, LostTurn, Restart, Step, Workflow
from perdure_server.core.policies.limiter import Limiter
from perdure_server.store import tables
from perdure_server.store.formats import format_1
from perdure_server.store.formats import format_2 as current

Row = Sequence[Any]

_FORMATS = {module.NUMBER: module for module in (format_1, current)}

_RUN_COLUMNS = (
    "id", "app", "name", "idempotency_key", "schedule", "status", "version", "ended_at",
    "failed_handler", "failed_code", "operation", "busy_until",
)  # fmt: skip
_LAST_RUN_COLUMNS = ("key", "queue", "ticket", "follow_up_at", "failed_step", "failed_type", "failed_place")
_RUN_PARTS = {"admission": Admission, "window": Window, "entity_call": EntityCall}
_STAGE_COLUMNS = (
    "name",
    "parent",
    "handler",
    "priority",
    "status",
    "limiter",
    "ready_at",
    "queued_at",
    "due_at",
)
_STAGE_PARTS = ("kind", "lease", "workflow", "step", "approval")
# The enum fields that are never None. `_getter` reads their plain string values, which the database driver accepts and
# which encode quickly.
_ENUMS = ("status", "outcome", "cancel_state", "entry_state")


def _getter(names: Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
    """Return a function that reads these attributes of an object, as a tuple."""
    paths = [f"{name}._value_" if name in _ENUMS else name for name in names]
    if len(paths) > 1:
        return attrgetter(*paths)
    return lambda record: tuple([attrgetter(path)(record) for path in paths])


_run_columns, _run_state = _getter(_RUN_COLUMNS), _getter(current.RUN)
_last_run_columns, _admission_state = _getter(_LAST_RUN_COLUMNS), _getter(current.ADMISSION)
_window_state, _entity_call_state = _getter(current.WINDOW), _getter(current.ENTITY_CALL)
_stage_columns, _stage_state = _getter(_STAGE_COLUMNS), _getter(current.STAGE)
_lease_state, _workflow_state = _getter(current.LEASE), _getter(current.WORKFLOW)
_step_state, _approval_state = _getter(current.STEP), _getter(current.APPROVAL)
_kind_states = {tag: _getter(kind.stored_fields) for tag, kind in BY_TAG.items()}
_limiter_state = _getter(current.LIMITER)
_signal_columns = _getter(tables.signals.columns.keys()[1:])
attempt_row = _getter(tables.attempts.columns.keys())
queue_row = _getter(tables.admission_queues.columns.keys())


def run_row(run: Run, is_new: bool) -> Row:
    # An update ignores the columns that never change, so those that can be large are sent only for a new row.
    labels = to_json(run.labels).decode() if is_new else ""
    admission, window, call = run.admission, run.window, run.entity_call
    state = (
        _run_state(run),
        admission and _admission_state(admission),
        window and _window_state(window),
        call and _entity_call_state(call),
    )
    return (*_run_columns(run), to_json(state).decode(), labels, current.NUMBER, *_last_run_columns(run))


def stage_row(run: Run, stage: Stage, is_new: bool, inline: Row = (None, None, None)) -> Row:
    kind, lease, workflow, step, approval = (
        stage.kind,
        stage.lease,
        stage.workflow,
        stage.step,
        stage.approval,
    )
    state = (
        _stage_state(stage),
        kind.tag,
        _kind_states[kind.tag](kind),
        lease and _lease_state(lease),
        workflow and _workflow_state(workflow),
        step and _step_state(step),
        approval and _approval_state(approval),
    )

    # SQLite's driver binds an int or a bytearray ten times as fast as a bool or bytes.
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
        stage.route,
        workflow.version if workflow and not stage.status.is_terminal else None,
        current.NUMBER,
        *inline,
    )


def limiter_row(limiter: Limiter) -> Row:
    return (
        limiter.app,
        limiter.name,
        limiter.due_at,
        to_json(_limiter_state(limiter)).decode(),
        current.NUMBER,
    )


def signal_row(run: Run, signal: Signal) -> Row:
    signal.version = run.version
    return (run.id, *_signal_columns(signal))


def log_row(line: LogLine) -> Row:
    place = (line.app, line.run_id, line.id, line.position, line.attempt)
    return (*place, line.time, line.level, json.dumps(line.labels), line.message.encode(), line.lineage)


def run_fields(row: Row) -> current.Fields:
    """Return what a run's row stores, by field name and as plain JSON values."""
    *columns, state_json, labels_json, number = row[: -len(_LAST_RUN_COLUMNS)]
    fields = dict(zip(_RUN_COLUMNS, columns, strict=True), labels=from_json(labels_json))
    fields.update(zip(_LAST_RUN_COLUMNS, row[-len(_LAST_RUN_COLUMNS) :], strict=True))
    fields.update(_format(number).run_fields(from_json(state_json)))
    return fields


def stage_fields(row: Row) -> current.Fields:
    """Return what a stage's row stores, by field name. Only `spec` is not a plain JSON value.

    The inline columns are left out, since they are not part of a `Stage`.
    """
    _, position, _, _, *columns, settled, removed, state_json, spec, route, _, number, _, _, _ = row
    fields = dict(zip(_STAGE_COLUMNS, columns, strict=True), position=position, spec=spec, route=route)
    fields["settled"], fields["removed"] = bool(settled), bool(removed)
    fields.update(_format(number).stage_fields(from_json(state_json), fields["handler"], spec))
    return fields


def to_run(row: Row) -> Run:
    """Return the run without its stages, signals and context."""
    fields = run_fields(row)
    fields["status"] = fields["stored_status"] = RunStatus(fields["status"])
    for name, record in _RUN_PARTS.items():
        if part := fields.get(name):
            fields[name] = record(**part)
    return Run(**fields)


def to_damaged_run(row: Row, damage: str) -> Run:
    """Return what can be told of a run without its `state`."""
    fields = dict(zip(_RUN_COLUMNS, row, strict=False), labels=from_json(row[len(_RUN_COLUMNS) + 1]))
    fields.update(zip(_LAST_RUN_COLUMNS, row[-len(_LAST_RUN_COLUMNS) :], strict=True))
    fields["status"], created_at = RunStatus(fields["status"]), Ids.time_of(fields["id"])
    return Run(
        **fields,
        priority=0,
        fingerprint=None,
        result_position=0,
        created_at=created_at,
        starts_at=created_at,
        damage=damage,
    )


def to_stage(row: Row) -> Stage:
    fields = stage_fields(row)
    tag, of_kind = fields["kind"]
    fields["kind"], fields["status"] = BY_TAG[tag](**of_kind), StageStatus(fields["status"])
    fields["stop_reason"] = fields["stop_reason"] and StopReason(fields["stop_reason"])
    fields["error"], fields["stop_error"] = _bytes(fields["error"]), _bytes(fields["stop_error"])
    # Interning the handler's name and sharing the empty tuple saves a tenth of a large run's memory.
    fields["handler"], fields["waits_for"] = sys.intern(fields["handler"]), fields["waits_for"] or ()
    fields["route"] = sys.intern(fields["route"])
    fields["restarted_from"] = fields.get("restarted_from") or ()
    fields["earlier_decisions"] = tuple(map(urlsafe_b64decode, fields.get("earlier_decisions", ())))

    if lease := fields["lease"]:
        lease["options"] = _bytes(lease["options"])
        fields["lease"] = Lease(**lease)
    if workflow := fields["workflow"]:
        workflow["cancel_state"] = CancelState(workflow["cancel_state"])
        workflow["restart"] = workflow["restart"] and Restart(workflow["restart"])
        workflow["lost_turn"] = (lost := workflow.get("lost_turn")) and LostTurn(*lost)
        fields["workflow"] = Workflow(**workflow)
    if step := fields["step"]:
        step["entry_state"] = EntryState(step["entry_state"])
        fields["step"] = Step(**step)
    if approval := fields["approval"]:
        fields["approval"] = Approval(urlsafe_b64decode(approval["message"]), _bytes(approval["decision"]))

    stage = Stage(**fields)
    stage.size = stage.measure()
    return stage


def to_limiter(row: Row) -> Limiter:
    app, name, due_at, state_json, number = row
    return Limiter(app, name, due_at, **_format(number).limiter_fields(from_json(state_json)))


def to_attempt(row: Row) -> EndedAttempt:
    attempt = EndedAttempt(*row)
    attempt.outcome = AttemptOutcome(attempt.outcome)
    return attempt


def refresh_run(run: Run, fresh: Run) -> None:
    """Give a cached run the stored fields of a newer copy, and leave its stages and indexes as they are."""
    for name in (*_RUN_COLUMNS, *_LAST_RUN_COLUMNS, *current.RUN, *_RUN_PARTS, "stored_status"):
        setattr(run, name, getattr(fresh, name))


def refresh_stage(stage: Stage, fresh: Stage) -> None:
    """Give a cached stage the stored fields of a newer copy, and leave its edges as they are."""
    for name in (*_STAGE_COLUMNS, *current.STAGE, *_STAGE_PARTS, "settled", "removed", "route", "size"):
        setattr(stage, name, getattr(fresh, name))
    stage.clear_caches()


def _format(number: int) -> ModuleType:
    if number not in _FORMATS:
        raise Unavailable(f"a row has format {number}, which a later release wrote; upgrade this server")
    return _FORMATS[number]


def _bytes(base64: str | None) -> bytes | None:
    return None if base64 is None else urlsafe_b64decode(base64)
