import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import AsyncClient, Conflict, Context, InvalidRequest, NotFound, Pipeline, Retry, Stage
from perdure_server.store import tables
from tests.support.cluster import execute, stage_when, statuses
from tests.support.raw import outputs


def test_pause_stops_new_leases_while_results_signals_and_decisions_apply(cluster):
    raw = cluster.raw
    run = cluster.start(
        Pipeline("p")
        .stage("running", "h")
        .stage("queued", "other", depends_on=[])
        .wait_for_signal("s", depends_on=[])
        .approval("review", depends_on=[])
        .stage("next", "h", depends_on=["running", "s", "review"])
    )
    task = raw.lease()
    run.pause()
    run.pause()

    assert raw.heartbeat(task)[0].held
    assert (raw.succeed(task), run.signal("s"), run.approve("review")) == ("ACCEPTED", "DELIVERED", None)
    assert raw.ready() == raw.ready("other") == {}

    view = run.view()
    assert (view.status, view.is_terminal, statuses(view)["next"]) == ("PAUSED", False, "READY")
    assert view.waiting_on == view.stages["next"].waiting_on == "the run is paused; resume it to go on"

    run.resume()
    run.resume()
    raw.succeed(raw.ready()["next"])
    raw.succeed(raw.ready("other")["queued"])
    assert run.wait(10).status == "COMPLETED"
    for action in (run.pause, run.resume):
        with pytest.raises(Conflict, match="already ended"):
            action()


def test_a_retry_that_comes_due_during_a_pause_waits_for_the_resume(timed):
    timed.handler(name="flaky", retry=Retry(interval=60, jitter=False))(lambda ctx: 1 / (ctx.attempt - 1))
    run = timed.start("flaky")
    run.pause()
    assert (
        run.view().stages["flaky"].waiting_on == "retry 1 of 3 at 00:01:00 UTC, if the run has been resumed"
    )

    timed.advance(600)
    assert len(run.view().stages["flaky"].attempts) == 1
    run.resume()
    assert run.result(10) == 1


def test_cancel_lifts_a_pause_and_ends_every_kind_of_wait(timed):
    waits = [
        Stage.sleep("a", 60, depends_on=[]),
        Stage.approval("b", depends_on=[]),
        Stage.wait_for_signal("c", depends_on=[]),
    ]
    run = timed.start(Pipeline("p").add(*waits))
    run.pause()
    run.cancel()

    timed.advance(600)
    assert (run.view().status, set(statuses(run.view()).values())) == ("CANCELLED", {"CANCELLED"})
    run.rerun()
    assert run.view().status == "RUNNING"


@pytest.mark.parametrize(("action", "reason"), [("skip", "SKIPPED"), ("rerun", "RERUN")])
def test_skip_and_rerun_fire_the_token_of_a_running_attempt(cluster, action, reason):
    reasons = queue.Queue()

    @cluster.handler
    def patient(ctx: Context):
        reasons.put("began")
        if ctx.attempt == 1:
            ctx.cancellation.wait(25)
            reasons.put(ctx.cancellation.reason)

    run = cluster.start(patient)
    assert reasons.get(timeout=30) == "began"
    getattr(run, action)("patient")

    assert run.wait(30).status == "COMPLETED"
    assert reason in {reasons.get(timeout=30) for _ in range(1 + (action == "rerun"))}


def test_stages_appended_from_outside_go_at_the_end(cluster):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h"))
    run.append(Stage("last", "h"), Stage("beside", "h", depends_on=[]))
    with pytest.raises(InvalidRequest, match="'a': the name is already taken"):
        run.append(Stage("fine", "h"), Stage("a", "h"))

    tasks = raw.ready()
    assert tasks.keys() == {"a", "beside"}
    raw.succeed(tasks["a"], "A")
    raw.succeed(tasks["beside"])
    last = raw.lease()
    assert outputs(last) == {"a": "A"}
    raw.succeed(last, "not the result")

    assert (run.result(10), list(run.view().stages)) == ("A", ["a", "last", "beside"])
    with pytest.raises(Conflict, match="nothing can be appended"):
        run.append(Stage("late", "h"))


def test_delete_removes_all_of_an_ended_run_and_frees_its_key(timed, db):
    @timed.handler
    def busy(n: int, ctx: Context):
        ctx.log.info("hello")
        ctx.save_progress(1)

    def start():
        pipeline = Pipeline("p", labels={"k": "v"}, values={"v": 1}, secrets={"s": "hunter2"})
        return timed.start(pipeline.stage("a", busy, 1).wait_for_signal("s"), idempotency_key="key")

    run = start()
    with pytest.raises(Conflict, match="cancel it before deleting"):
        run.delete()
    run.signal("s", 1, id="x")
    run.delete()

    for call in (run.view, run.result, run.logs, run.delete):
        with pytest.raises(NotFound):
            call()

    with_rows = {name for name in tables.metadata.tables if execute(db, f"SELECT 1 FROM {name}")}
    assert with_rows - {
        "perdure_rosters",
        "perdure_offered_handlers",
        "perdure_signing_key",
        "perdure_encryption",
    } == {"perdure_receipts"}
    assert not start().existed


@pytest.mark.slow
def test_watch_gives_each_state_and_survives_a_restart_of_the_server(own_cluster):
    cluster = own_cluster()
    run = cluster.start(Pipeline("p").wait_for_signal("a").approval("b"))
    watching = run.watch()
    assert statuses(next(watching)) == {"a": "WAITING_FOR_SIGNAL", "b": "PENDING"}

    with ThreadPoolExecutor() as pool:
        following = pool.submit(next, watching)
        cluster.server.kill()
        cluster.server.start()
        run.signal("a")
        assert statuses(following.result(30)) == {"a": "COMPLETED", "b": "WAITING_FOR_APPROVAL"}

    run.approve("b")
    assert [view.status for view in watching] == ["COMPLETED"]


async def test_the_async_client_watches_and_controls_too(cluster):
    async with AsyncClient(cluster.address) as client:
        run = await client.start(Pipeline("p").wait_for_signal("a").approval("b").sleep("c", 600))
        seen = []
        async for view in run.watch():
            seen.append(view.waiting_on and view.waiting_on[:9])
            actions = {"stage 'a'": run.signal, "stage 'b'": run.approve, "stage 'c'": run.skip}
            if not view.is_terminal:
                await actions[seen[-1]](seen[-1][7])

    assert seen == ["stage 'a'", "stage 'b'", "stage 'c'", None]


@pytest.mark.slow
def test_runs_are_filtered_and_paged(cluster):
    name = str(cluster.folder)
    runs = cluster.client.start_many(
        [Pipeline(name, labels={"odd": str(n % 2)}).approval("a") for n in range(1_010)]
    )
    runs[1].pause()
    runs[2].cancel()
    runs[3].cancel()

    def ids(**filters):
        return [each.id for each in cluster.client.runs(name=name, **filters)]

    assert ids() == [run.id for run in reversed(runs)]
    assert ids(limit=2) == [runs[-1].id, runs[-2].id]
    assert ids(status=["PAUSED", "CANCELLED"], labels={"odd": "1"}) == [runs[3].id, runs[1].id]
    assert stage_when(runs[0], "a", "WAITING_FOR_APPROVAL").waiting_on == "waiting for approval"
