from dataclasses import MISSING, fields
from itertools import count

from perdure import RunStatus, StageStatus
from perdure_server.core.model.lease import Lease
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import Step, Workflow
from perdure_server.store import row_format, tables

DERIVED = {
    "dependents",
    "children",
    "settled_prerequisites",
    "settled_children",
    "sources",
    "entries",
    "entry_times",
    "size",
    "stopping_steps",
    "held_outcomes",
}
NUMBERS = count(1)


def filled(kind, leave=(), **given):
    return kind(**{each.name: next(NUMBERS) for each in fields(kind) if each.name not in leave} | given)


def a_run():
    derived = [each.name for each in fields(Run) if each.default_factory is not MISSING]
    return filled(
        Run,
        derived,
        status=RunStatus.PAUSED,
        stored_status=RunStatus.PAUSED,
        labels={"k": "é"},
        created_at=0.1 + 0.2,
        rerun_awaits=[3],
        stopping={"run.1.1": ["nonce", 2.5, ["limiter"]]},
    )


def test_every_field_of_a_run_that_is_not_derived_comes_back_from_its_row():
    run = a_run()
    row = row_format.run_row(run, is_new=True)

    assert len(row) == len(tables.runs.columns)
    assert repr(row_format.to_run(row)) == repr(run)


def test_every_field_of_a_stage_that_is_not_derived_comes_back_from_its_row():
    data = {
        name: name.encode() + b"\0\xfb\xff"
        for name in ("error", "approval_message", "decision", "stop_error", "spec")
    }
    parts = {"lease": filled(Lease, options=b"\xff"), "workflow": filled(Workflow), "step": filled(Step)}
    plain = {
        "status": StageStatus.RUNNING,
        "waits_for": [1, 2],
        "handler": "h",
        "settled": True,
        "removed": False,
    }
    stage = filled(Stage, DERIVED, **plain, **data, **parts)
    stage.size = stage.measure()
    *row, spec = row_format.stage_row(a_run(), stage, is_new=True)

    assert len(row) + 1 == len(tables.stages.columns)
    assert repr(row_format.to_stage([*row, bytes(spec)])) == repr(stage)
