from dataclasses import fields
from itertools import count

from perdure import StageStatus
from perdure_server.core.model import Lease, Run, Stage, Step, Workflow
from perdure_server.store import rows, tables

DERIVED = {
    "dependents",
    "children",
    "settled_prerequisites",
    "settled_children",
    "sources",
    "entries",
    "stopping_steps",
}


def test_every_field_of_a_stage_that_is_not_derived_comes_back_from_its_row():
    numbers = count(1)

    def filled(kind, **given):
        return kind(**{each.name: next(numbers) for each in fields(kind) if each.name not in DERIVED} | given)

    parts = {"lease": filled(Lease, started_at=0.1 + 0.2), "workflow": filled(Workflow), "step": filled(Step)}
    stage = filled(Stage, status=StageStatus.RUNNING, waits_for=(1, 2), **parts)
    row = rows.stage_row(Run("id", "app", "p", {}, 0, None, None, 0, 0.0, 0.0), stage, is_new=True)

    assert len(row) == len(tables.stages.columns)
    assert repr(rows.to_stage(row)) == repr(stage)
