"""What is stored and read grows no faster than the job, and what lives for ever stays bounded."""

import asyncio
from contextlib import closing

import pytest

import perdure
from lib.processes import Server, wait_until
from perdure import App, Context, Pipeline, Stage, workflow
from perdure.v1.worker_service_pb2 import LeaseRequest
from perdure_server.core.attempts import failures
from perdure_server.store import row_format
from perdure_server.store.queries import purging, run_reads, work_reads
from tests.support.cluster import Cluster, execute
from tests.support.raw import Raw
from tests.support.timed import at


def total(db, expression, table):
    return execute(db, f"SELECT coalesce(sum({expression}), 0) FROM perdure_{table}")[0][0]


@pytest.mark.slow
def test_a_workflow_that_continues_as_new_lets_go_of_old_signals_and_log_lines(timed, db):
    @timed.handler
    def note(number: int, ctx: Context):
        ctx.log.info("step %d", number)

    @timed.app.workflow
    async def entity(seen: int):
        await workflow.wait_for_signal("event", str)
        workflow.log.info("turn %d", seen)
        await note(seen)
        workflow.continue_as_new(seen + 1)

    run = timed.start(entity, 0)
    for number in range(60):
        run.signal("event", "x" * 10_000, id=f"event-{number}")
    timed.advance()

    assert total(db, "length(json)", "payloads") < 1_000
    assert [line.message for line in run.logs()] == [
        f"{kind} {number}" for number in range(50, 60) for kind in ("turn", "step")
    ]
    assert run.signal("event", "again", id="event-0") == "DUPLICATE"


def test_the_rows_of_spent_signals_go_unless_they_have_ids(timed, db):
    @timed.app.workflow
    async def entity():
        await workflow.wait_for_signal("event")
        workflow.continue_as_new(None)

    run = timed.start(entity)
    for signal_id in ("kept", *[None] * 19):
        run.signal("event", id=signal_id)
    timed.advance()
    assert execute(db, "SELECT id FROM perdure_signals") == [("kept",)]


def test_a_run_remembers_the_ids_of_its_latest_signals_however_old_they_are(timed, db, monkeypatch):
    monkeypatch.setattr(purging, "_SIGNAL_IDS_KEPT", 3)

    @timed.app.workflow
    async def entity():
        await workflow.wait_for_signal("event")
        workflow.continue_as_new(None)

    run = timed.start(entity)
    for signal_id in "abcde":
        run.signal("event", id=signal_id)
    timed.advance()
    for day in (8, 30):
        timed.restart(after=(at(day * 86400) - timed.env.now).total_seconds())
        old = f"SELECT id FROM perdure_signals WHERE spent_at < {at((day - 1) * 86400).timestamp()}"
        wait_until(lambda old=old: not execute(db, old))
        assert execute(db, "SELECT id FROM perdure_signals ORDER BY number") == [("c",), ("d",), ("e",)]
    assert timed.client.get_run(run.id).signal("event", id="c") == "DUPLICATE"


def test_a_workflow_that_continues_often_leaves_the_log_lines_of_another_alone(timed):
    @timed.handler
    def note(text: str, ctx: Context):
        ctx.log.info(text)

    @timed.app.workflow
    async def entity(name: str):
        await workflow.wait_for_signal(name)
        await note(name)
        workflow.continue_as_new(name)

    pipeline = Pipeline("p").add(*(Stage(name, entity, name, depends_on=[]) for name in ("slow", "fast")))
    run = timed.start(pipeline)
    for name in ("slow", *["fast"] * 30):
        run.signal(name)
        timed.advance()
    assert [line.message for line in run.logs()] == ["slow", *["fast"] * 10]


@pytest.mark.slow
def test_workflows_share_a_large_context_and_each_replays_the_one_that_it_began_with(timed, db):
    @timed.handler
    def change(number: int, ctx: Context):
        ctx.values["number"] = number
        ctx.values.pop(f"gone-{number}", None)

    @timed.app.workflow
    async def child():
        await workflow.wait_for_signal("go")
        return [workflow.values["number"], len(workflow.values["document"]), "gone-3" in workflow.values]

    pipeline = Pipeline("p", values={"document": "я" * 100_000, "gone-3": True})
    for number in range(20):
        after = [f"pause-{number - 1}"] if number else []
        pipeline.stage(f"change-{number}", change, number, depends_on=after)
        pipeline.stage(f"child-{number}", child, depends_on=[f"change-{number}"])
        pipeline.add(Stage(f"pause-{number}", change, number, depends_on=[f"sleep-{number}"]))
        pipeline.sleep(f"sleep-{number}", 1, depends_on=[f"change-{number}"])
    run_id = timed.start(pipeline).id
    timed.advance(30)
    assert total(db, "length(json)", "payloads") < 150_000

    timed.restart(after=1)
    run = timed.client.get_run(run_id)
    for _ in range(20):
        run.signal("go")
    outputs = [run.wait(30).stages[f"child-{number}"].output for number in range(20)]
    assert outputs == [[number, 100_000, number < 3] for number in range(20)]


def test_an_endless_workflow_keeps_few_snapshots_of_its_changing_context(timed, db):
    @timed.app.workflow
    async def entity(round_number: int):
        workflow.values["document"] = str(round_number % 10) * 50_000
        await workflow.wait_for_signal("next")
        workflow.continue_as_new(round_number + 1)

    run = timed.start(entity, 0)
    for _ in range(30):
        run.signal("next")
    timed.advance()
    assert total(db, "length(json)", "payloads") < 200_000


@pytest.mark.slow
def test_started_runs_share_their_starters_secrets_which_outlast_it(timed, db):
    @timed.handler
    def log_in(number: int, ctx: Context):
        ctx.set_secret("token", token := f"token-{number:04}-of-the-shop")
        return token

    @timed.handler
    def job(token: str):
        return f"used {token}"

    @timed.app.workflow
    async def dispatcher():
        return [await workflow.start(job, await log_in(number)) for number in range(40)]

    starter = timed.start(dispatcher)
    started = [timed.client.get_run(run_id) for run_id in starter.result(30)]
    assert total(db, "1", "masks") < 3 * 40

    starter.delete()
    assert {run.wait(30).stages["job"].output for run in started} == {"used [REDACTED]"}
    for run in started:
        run.delete()
    wait_until(lambda: total(db, "1", "masks") == 0, "the secrets to be deleted")


def test_many_compensations_wait_for_many_cancelled_children_with_few_edges(timed, db):
    undone = []

    @timed.handler
    def undo(number: int):
        undone.append(number)

    @timed.app.workflow
    async def child(number: int):
        try:
            await workflow.wait_for_signal("never")
        finally:
            if number == 7:
                await workflow.wait_for_signal("may stop")

    @timed.app.workflow
    async def saga():
        children = [asyncio.ensure_future(child(number)) for number in range(50)]
        try:
            await workflow.wait_for_signal("abort")
            raise RuntimeError
        except RuntimeError:
            for each in children:
                each.cancel()
            await asyncio.gather(*map(undo, range(25)))

    run = timed.start(saga)
    run.signal("abort")
    timed.advance(5)
    stages = [row_format.to_stage(row) for row in execute(db, "SELECT * FROM perdure_stages")]
    assert (undone, sum(len(stage.waits_for) for stage in stages)) == ([], 50 + 24)

    run.signal("may stop")
    run.result(30)
    assert sorted(undone) == list(range(25))


def test_stages_show_summaries_of_their_errors_once_their_run_holds_many(timed, monkeypatch):
    monkeypatch.setattr(failures, "_FULL_ERRORS_BYTES", 10_000)
    pipeline = Pipeline("p").add(*(Stage(f"s{number}", "h", depends_on=[]) for number in range(4)))
    run = timed.start(pipeline)
    for task in timed.raw.lease_all():
        timed.raw.fail(task, message="m" * 4_000, traceback="t" * 4_000)

    stages = run.view().stages.values()
    kept = [(len(stage.error.message) > 200, bool(stage.error.traceback)) for stage in stages]
    assert kept == [(True, True), (True, True), (False, False), (False, False)]
    assert {len(stage.attempts[0].error.traceback) for stage in stages} == {4_000}


def test_code_and_callers_get_the_whole_error_of_a_stage_that_keeps_a_summary(timed, monkeypatch):
    monkeypatch.setattr(failures, "_FULL_ERRORS_BYTES", 0)
    message, seen = "é\0" * 1_000, []

    @timed.handler
    def refuse():
        raise perdure.Failure(message, code="NO_STOCK", retryable=False, details={"left": 0})

    @timed.app.workflow
    async def order():
        try:
            await refuse()
        except perdure.Failure as failed:
            seen.append((failed.code, failed.message, failed.details))
        await refuse()

    run = timed.start(order)
    with pytest.raises(perdure.RunFailed) as raised:
        run.result(30)
    assert set(map(repr, seen)) == {repr(("NO_STOCK", message, {"left": 0}))}
    assert (message in raised.value.message, raised.value.details) == (True, {"left": 0})


@pytest.mark.slow
def test_a_server_reads_only_the_rows_that_another_has_changed(postgres, tmp_path, monkeypatch):
    db, counts, catch_up = postgres.new_database(), [], run_reads.catch_up
    monkeypatch.setattr(run_reads, "catch_up", lambda *given: counts.append(catch_up(*given)) or counts[-1])
    pipeline = Pipeline("p").approval("go")
    for number in range(200):
        pipeline.wait_for_signal(f"w{number}", signal="s")

    with perdure.embedded(App(), db) as here, Server(db) as other, Cluster(other, tmp_path) as there:
        run = here.start(pipeline)
        elsewhere = there.client.get_run(run.id)
        for number in range(199):
            run.signal("s", number)
        elsewhere.signal("other")
        run.signal("other")
        assert counts == [1]

        elsewhere.approve("go")
        assert run.signal("s", "the last") == "DELIVERED"
        assert run.result(30) == "the last"


def test_an_idle_workers_many_handlers_take_no_query_each(db, monkeypatch):
    asked, queued = [], work_reads.queued
    monkeypatch.setattr(work_reads, "queued", lambda *given: asked.append(given[2]) or queued(*given))
    offers = [{"name": f"h{number}"} for number in range(300)]

    with perdure.embedded(App(), db) as client, closing(Raw(client.address)) as raw:
        for number in range(40):
            client.start(f"h{number}", priority=number)
        asked.clear()
        request = LeaseRequest(worker_id="w", handlers=offers, max_tasks=5)
        assert [task.handler for task in raw.work.Lease(request).tasks] == ["h39", "h38", "h37", "h36", "h35"]
        assert len(asked) <= 16
