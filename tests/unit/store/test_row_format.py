"""`golden_rows.json` holds rows of every format with the objects that they stand for.

Never change a row in that file once its format has been released. A new kind or format adds rows.
"""

import json
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

import pytest

from perdure import Unavailable
from perdure_server.core.changes import EndedAttempt
from perdure_server.core.kinds.registry import BY_TAG
from perdure_server.core.model.admission import Admission, AdmissionQueue, Window
from perdure_server.core.model.entity import Entity, EntityCall
from perdure_server.core.model.lease import Lease
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Approval, Stage
from perdure_server.core.model.workflow import Step, Workflow
from perdure_server.core.policies.limiter import Limiter
from perdure_server.store import inline, row_format, tables
from perdure_server.store.formats import format_2

GOLDEN = json.loads(Path(__file__).with_name("golden_rows.json").read_text())
DECODERS = {"runs": row_format.to_run, "stages": row_format.to_stage, "limiters": row_format.to_limiter}

STAGE_CACHES = {"size", "dependents", "children", "settled_prerequisites", "settled_children", "sources"}
WORKFLOW_CACHES = {"entries", "entry_times", "stopping_steps", "held_outcomes", "is_idle"}
RUN_INDEXES = {each.name for each in fields(Run) if each.default_factory is not MISSING} - set(format_2.RUN)
NOT_STORED = {
    Stage: STAGE_CACHES,
    Workflow: WORKFLOW_CACHES,
    Run: {*RUN_INDEXES, "stored_status", "stored_labels", "suffixes_known_to", "damage"},
}


def stored_names(record):
    return [each.name for each in fields(record) if each.name not in NOT_STORED.get(record, ())]


def plain(value):
    if is_dataclass(value):
        named = {name: plain(getattr(value, name)) for name in stored_names(type(value))}
        return {"tag": value.tag, **named} if type(value) in BY_TAG.values() else named
    if isinstance(value, bytes | bytearray):
        return value.hex()
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def row_of(golden):
    return [bytes.fromhex(value) if name == "spec" else value for name, value in golden["row"].items()]


def golden_rows(*formats):
    chosen = [each for each in GOLDEN if each["row"]["format"] in formats]
    return pytest.mark.parametrize("golden", chosen, ids=[each["name"] for each in chosen])


@golden_rows(1, 2)
def test_a_golden_row_decodes_to_the_same_fields(golden):
    assert list(golden["row"]) == getattr(tables, golden["table"]).columns.keys()
    assert plain(DECODERS[golden["table"]](row_of(golden))) == golden["decoded"]


@golden_rows(2)
def test_a_golden_row_of_the_current_format_is_written_as_it_was_read(golden):
    row = row_of(golden)
    decoded = DECODERS[golden["table"]](row)
    if isinstance(decoded, Stage):
        run = Run(row[0], row[2], "", {}, 0, None, None, 0, 0, 0, version=row[3])
        written = row_format.stage_row(run, decoded, is_new=True, inline=row[-3:])
    elif isinstance(decoded, Run):
        written = row_format.run_row(decoded, is_new=True)
    else:
        written = row_format.limiter_row(decoded)
    assert list(written) == row


def test_an_inline_attempt_decodes_to_the_same_fields():
    text = '["worker",1.5,2.5,3.5,"SUCCEEDED","digest","tag"]'
    expected = EndedAttempt(
        "run", 4, 1, "worker", 1.5, 2.5, 3.5, "SUCCEEDED", result_digest="digest", tag="tag"
    )
    assert inline.to_attempt("run", 4, text) == expected


def test_the_golden_rows_cover_every_kind():
    stages = [each for each in GOLDEN if each["table"] == "stages" and each["row"]["format"] == 2]
    assert {each["decoded"]["kind"]["tag"] for each in stages} == set(BY_TAG)


@pytest.mark.parametrize(
    ("record", "stored"),
    [
        (Run, {*format_2.RUN, *tables.runs.columns.keys(), "admission", "window", "entity_call"}),
        (Admission, format_2.ADMISSION),
        (Window, format_2.WINDOW),
        (EntityCall, format_2.ENTITY_CALL),
        (AdmissionQueue, tables.admission_queues.columns.keys()),
        (
            Stage,
            {*format_2.STAGE, *tables.stages.columns.keys(), "kind", "lease", "workflow", "step", "approval"},
        ),
        (Lease, format_2.LEASE),
        (Workflow, format_2.WORKFLOW),
        (Step, format_2.STEP),
        (Approval, format_2.APPROVAL),
        (Limiter, {*format_2.LIMITER, *tables.limiters.columns.keys()}),
        *((kind, kind.stored_fields) for kind in BY_TAG.values()),
    ],
)
def test_every_field_that_is_not_a_cache_is_stored(record, stored):
    assert set(stored_names(record)) - set(stored) == set()


def test_an_entity_is_its_row():
    assert list(Entity._fields) == tables.entities.columns.keys()


def test_a_row_of_a_later_format_is_refused():
    golden = GOLDEN[0]
    with pytest.raises(Unavailable, match="format 3, which a later release wrote; upgrade this server"):
        DECODERS[golden["table"]](row_of({"row": golden["row"] | {"format": 3}}))
