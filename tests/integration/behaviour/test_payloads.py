"""Values that JSON can't express reach a typed reader unchanged, on every path that a payload takes."""

import json
from datetime import datetime
from uuid import UUID, uuid4

import grpc
import pytest
from pydantic import BaseModel, Field

from perdure import Context, InvalidRequest, Pipeline, RunFailed, Stage, workflow
from perdure.testing import replay
from perdure.v1.run_service_pb2 import SignalRunRequest
from tests.support import payloads
from tests.support.payloads import MORNING, ROWS, Approved, Change, Declined, picture


def annotated(function, annotation):
    function.__annotations__ |= {"value": annotation, "return": annotation}
    return function


def add_journey(app, name, seen):
    """A workflow that sends the value of this row on each path, and notes what arrives."""
    annotation, sent = ROWS[name]

    def step(value):
        seen["step's input"] = value
        return value

    async def child(value):
        if "child's input" not in seen:
            seen["child's input"] = value
            workflow.continue_as_new(value)
        seen["input of continue_as_new"] = value
        return value

    async def journey(value):
        seen["workflow's input"] = value
        seen["step's output"] = await step(value)
        seen["call's output"] = await workflow.call(step.name, value, returns=annotation)
        seen["child's output"] = await child(value)
        for signal in ("early", "late", "stored"):
            seen[f"{signal} signal"] = await workflow.wait_for_signal(signal, annotation)
        return seen["step's output"]

    step = app.handler(name=f"step of {name}")(annotated(step, annotation))
    child = app.workflow(name=f"child of {name}")(annotated(child, annotation))
    return app.workflow(name=name)(annotated(journey, annotation)), sent


@pytest.mark.slow
def test_each_value_arrives_the_same_on_every_path_and_after_a_restart(timed):
    seen = {name: {} for name in ROWS}
    journeys = {name: add_journey(timed.app, name, seen[name]) for name in ROWS}

    def start(name):
        return timed.client.start(*journeys[name], idempotency_key=name)

    for name, (_, sent) in journeys.items():
        start(name).signal("early", sent)
        start(name).signal("stored", sent)
    timed.advance()

    timed.restart(after=1)
    for name, (_, sent) in journeys.items():
        start(name).signal("late", sent)

    for name, (_, sent) in journeys.items():
        seen[name]["result"] = start(name).result(60)
        assert len(seen[name]) == 11
        assert {path: picture(got) for path, got in seen[name].items()} == dict.fromkeys(
            seen[name], picture(sent)
        )


def test_appended_spawned_started_and_scheduled_stages_keep_their_inputs(timed):
    seen = []

    @timed.handler
    def note(decision: Approved | Declined):
        seen.append(decision)

    @timed.handler
    def add(ctx: Context):
        ctx.spawn(Stage("spawned", note, Declined("spawn")))
        ctx.append(Stage("appended", "note", Declined("append")))

    @timed.app.workflow
    async def starter():
        await workflow.start(note, Declined("start"))

    timed.start(add)
    timed.start(starter)
    timed.schedules.put("hourly", note, Declined("schedule"), every=3600)
    timed.advance(3600)
    assert set(seen) == {Declined(by) for by in ("spawn", "append", "start", "schedule")}


class Stamped(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    at: datetime | None = None

    def model_post_init(self, _context):
        self.at = datetime.now(payloads.BERLIN)


def test_a_class_that_reads_the_clock_when_it_is_read_passes_through_a_workflow_unchanged(cluster):
    @cluster.handler
    def relay(stamped: Stamped) -> Stamped:
        return stamped

    @cluster.app.workflow
    async def forward(stamped: Stamped) -> Stamped:
        return await relay(stamped)

    sent = Stamped()
    assert picture(cluster.start(forward, sent).result(60)) == picture(sent)


def test_an_exported_history_replays_with_the_member_that_was_sent(timed):
    @timed.handler
    def review() -> Approved | Declined:
        return Declined("risk")

    @timed.app.workflow
    async def claim():
        if isinstance(await review(), Declined):
            await workflow.call("echo")

    history = timed.start(claim).history()
    replay(timed.app, json.loads(json.dumps(history)))


def test_views_and_readers_with_no_annotation_get_plain_json(cluster):
    @cluster.handler
    def edit(change: Change) -> Change:
        return change

    @cluster.handler
    def show(ctx: Context):
        return ctx.outputs["edit"]

    plain = {"name": None, "email": None, "At": "2030-03-30T09:00:00+01:00"}
    run = cluster.start(Pipeline("p").stage("edit", edit, Change(At=MORNING)).stage("show", show))
    assert run.result(60) == plain
    assert (run.view().stages["edit"].input, run.view().stages["edit"].output) == (plain, plain)


def test_a_value_that_would_change_is_refused_before_a_handler_acts_on_it(cluster):
    ran = []

    @cluster.handler
    def resume(session: payloads.Session):
        ran.append(session)

    @cluster.handler
    def settle(decision: Approved | Declined):
        ran.append(decision)

    @cluster.handler
    def find() -> payloads.Account:
        return payloads.BankAccount(id=1, iban="DE")

    with pytest.raises(InvalidRequest, match=r"input\._token: a private attribute"):
        cluster.start(resume, payloads.session_with_token())
    for work, value, message in [
        ("resume", payloads.session_with_token(), "input._token: a private attribute"),
        (settle, {"by": "x"}, "input: it fits both Approved and Declined"),
        (find, None, "output: this BankAccount would arrive as"),
    ]:
        with pytest.raises(RunFailed, match=f"VALIDATION_ERROR: {message}"):
            cluster.start(work, value).result(60)
    assert ran == []


def test_a_start_that_was_stored_without_hints_is_still_the_same_start(cluster, tmp_path):
    key = f"hints {tmp_path}"
    plain = {"name": "Ada", "email": None, "At": None}
    stage = {"name": "edit", "handler": "edit", "input_json": json.dumps(plain)}
    stored = cluster.raw.start(stage, name="edit", idempotency_key=key)
    assert cluster.client.start("edit", Change(name="Ada"), idempotency_key=key).id == stored.run_id


@pytest.mark.parametrize(
    ("hints", "message"),
    [("\0", "must be printable ASCII"), ("h" * 3 * 1024 * 1024, "with its hints")],
    ids=["text", "size"],
)
def test_the_server_bounds_hints(cluster, hints, message):
    run = cluster.start(Pipeline("p").wait_for_signal("go"))
    stage = {"name": "a", "handler": "a", "input_json": "1", "input_hints": hints}
    with pytest.raises(grpc.RpcError, match=message):
        cluster.raw.start(stage)
    with pytest.raises(grpc.RpcError, match=message):
        cluster.raw.runs.SignalRun(
            SignalRunRequest(run_id=run.id, name="go", payload_json="1", payload_hints=hints)
        )
