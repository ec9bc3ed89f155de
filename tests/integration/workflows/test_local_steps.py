"""A step behaves the same whether its workflow's worker runs it at once, or the server dispatches it."""

import asyncio
import json
import threading

import pytest

from lib.processes import wait_until
from perdure import App, Conflict, Context, Failure, Pipeline, Policy, Retry, workflow
from perdure._worker.workflows import local_runner
from perdure.testing import replay
from perdure.v1 import worker_service_pb2 as wire
from tests.support.cluster import outcomes, stage_when, statuses


@pytest.fixture
def promoting(monkeypatch):
    """Keeps a slow machine from making a step dispatched. A step that takes long is still promoted."""
    for limit in ("_TERMS_SECONDS", "_TURN_SECONDS"):
        monkeypatch.setattr(local_runner, limit, 60)


@pytest.fixture
def unhurried(promoting, monkeypatch):
    """Keeps a step local for however long it takes, so that a test can act while the server does not know of it."""
    monkeypatch.setattr(local_runner, "_REPORT_SECONDS", 600)


@pytest.fixture
def gated(cluster):
    """A workflow of three steps that compensates if it is cancelled. Its second step waits for `gated.release`."""
    began, release, calls = threading.Event(), threading.Event(), []

    @cluster.handler
    def do(name: str, ctx: Context) -> str:
        calls.append(name)
        if name == "second":
            began.set()
            wait_until(lambda: release.is_set() or ctx.cancellation.cancelled)
        return name

    @cluster.app.workflow
    async def three() -> list[str]:
        try:
            return [await do(name) for name in ("first", "second", "third")]
        except asyncio.CancelledError:
            await do("undo")
            raise

    def start():
        run = cluster.start(three)
        assert began.wait(60)
        return run

    three.start, three.release, three.calls = start, release, calls
    yield three
    release.set()


def turns(view, name):
    return len(view.stages[name].attempts)


def test_steps_in_a_row_take_one_turn_and_show_as_they_were_told(cluster, unhurried):
    @cluster.handler
    async def tell(number: int, ctx: Context) -> list[str]:
        ctx.log.info("step %d", number)
        return [ctx.stage, ctx.execution_id, ctx.get("who")]

    @cluster.app.workflow
    async def several() -> list[list[str]]:
        return [await tell(number) for number in range(3)]

    run = cluster.start(several, values={"who": "me"})
    view = run.wait(60)

    steps = [view.stages[name] for name in ("tell", "tell#2", "tell#3")]
    assert turns(view, "several") == 1
    assert run.result() == [[step.name, step.attempts[0].execution_id, "me"] for step in steps]
    assert [(step.input, outcomes(step)) for step in steps] == [
        (number, ["SUCCEEDED"]) for number in range(3)
    ]
    assert [(line.stage, line.message) for line in run.logs()] == [
        (step.name, f"step {step.input}") for step in steps
    ]
    replay(cluster.app, run.history())


def test_what_the_code_did_before_a_step_is_stored_before_the_step_begins(cluster, unhurried):
    @cluster.handler
    def look(ctx: Context) -> list[str]:
        return [line.message for line in cluster.client.get_run(ctx.run_id).logs()]

    @cluster.app.workflow
    async def logging() -> list[list[str]]:
        seen = []
        for word in ("one", "two"):
            workflow.log.info(word)
            seen.append(await look())
        return seen

    run = cluster.start(logging)

    assert run.result(60) == [["one"], ["one", "two"]]
    assert turns(run.view(), "logging") == 1


def test_a_step_reads_the_context_that_the_step_before_it_wrote(cluster, unhurried):
    @cluster.handler
    def bump(ctx: Context) -> int:
        ctx.values["count"] = count = ctx.values.get("count", 0) + 1
        return count

    @cluster.app.workflow
    async def bumping() -> list[int]:
        return [await bump() for _ in range(3)]

    assert cluster.start(bumping).result(60) == [1, 2, 3]


def test_a_failed_step_is_retried_under_the_same_key(cluster, unhurried):
    keys = []

    @cluster.handler(retry=Retry(max_retries=1, interval=0.01))
    def flaky(ctx: Context) -> int:
        keys.append(ctx.idempotency_key)
        if ctx.attempt == 1:
            raise Failure("not yet")
        return ctx.attempt

    @cluster.app.workflow
    async def retrying() -> int:
        return await flaky()

    view = cluster.finish(retrying)

    assert outcomes(view.stages["flaky"]) == ["FAILED", "SUCCEEDED"]
    assert keys == [keys[0]] * 2


def test_a_slow_step_shows_as_running_and_can_be_cancelled(gated, promoting):
    run = gated.start()
    stage_when(run, "do#2", "RUNNING")
    run.cancel()

    assert statuses(run.wait(60))["do#2"] == "CANCELLED"
    assert gated.calls == ["first", "second", "undo"]


def test_a_step_that_saves_progress_is_promoted_at_once(cluster, unhurried):
    @cluster.handler
    async def importing(ctx: Context) -> None:
        ctx.save_progress(7)
        await asyncio.Event().wait()

    @cluster.app.workflow
    async def waiting() -> None:
        await importing()

    stage = stage_when(cluster.start(waiting), "importing", lambda stage: stage.progress == 7)
    assert stage.status == "RUNNING"


def test_a_finished_step_is_stored_while_the_code_after_it_is_still_running(cluster, promoting):
    seen = threading.Event()

    @cluster.handler
    async def charge() -> None:
        pass

    @cluster.app.workflow
    async def computing() -> None:
        await charge()
        while not seen.is_set():
            pass

    run = cluster.start(computing)
    stage_when(run, "charge", "COMPLETED")
    seen.set()
    assert outcomes(run.wait(60).stages["charge"]) == ["SUCCEEDED"]


def test_a_name_with_a_suffix_makes_no_other_step_run_twice(cluster, unhurried):
    @cluster.handler
    def item(ctx: Context) -> tuple[str, int]:
        return ctx.stage, ctx.attempt

    @cluster.handler
    def blind() -> None:
        pass

    @cluster.app.workflow
    async def naming() -> tuple[str, int]:
        await item()
        await blind.options(name="item#2")()
        return await item()

    assert cluster.start(naming).result(60) == ("item#3", 1)


def test_a_slow_step_times_out(cluster, promoting):
    @cluster.handler(timeout=1)
    async def hangs() -> None:
        await asyncio.Event().wait()

    @cluster.app.workflow
    async def waiting() -> None:
        await hangs()

    assert cluster.finish(waiting).stages["hangs"].error.code == "TIMEOUT"


def test_no_step_begins_after_a_cancel_that_came_during_a_local_step(gated, unhurried):
    run = gated.start()
    run.cancel()
    gated.release.set()

    assert run.wait(60).status == "CANCELLED"
    assert gated.calls == ["first", "second", "undo"]


def test_no_step_begins_after_a_pause_that_came_during_a_local_step(gated, unhurried):
    run = gated.start()
    run.pause()
    gated.release.set()

    stage_when(run, "do#3", "READY")
    assert gated.calls == ["first", "second"]
    run.resume()
    assert run.result(60) == ["first", "second", "third"]


def test_a_policy_that_was_set_during_a_local_step_applies_to_the_next(cluster, gated, unhurried):
    run = gated.start()
    cluster.client.policies.put(Policy("local", handler="do", concurrency=1))
    try:
        gated.release.set()
        assert run.result(60) == ["first", "second", "third"]
    finally:
        cluster.client.policies.delete("local")

    assert turns(run.view(), "three") == 2


def test_a_rerun_of_an_earlier_step_is_refused_while_a_later_one_may_be_unreported(gated, unhurried):
    run = gated.start()
    with pytest.raises(Conflict, match="force"):
        run.rerun("do")

    gated.release.set()
    assert run.result(60) == gated.calls == ["first", "second", "third"]


@pytest.mark.slow
def test_a_step_whose_task_is_cancelled_from_outside_frees_its_slot(own_cluster, promoting):
    cluster = own_cluster(lease_seconds=1)

    @cluster.handler
    async def interrupted(ctx: Context) -> int:
        if ctx.attempt == 1:
            asyncio.current_task().cancel()
            await asyncio.Event().wait()
        return ctx.attempt

    @cluster.app.workflow
    async def calling() -> int:
        return await interrupted()

    cluster.serve(slots=1)
    assert cluster.start(calling).result(60) == 2


def test_a_step_is_reported_apart_from_a_large_result_of_its_workflow(cluster, unhurried):
    @cluster.handler
    def small() -> str:
        return "x"

    @cluster.app.workflow
    async def large() -> str:
        return await small() * 900_000

    view = cluster.finish(large)
    assert (view.status, turns(view, "large")) == ("COMPLETED", 2)


def test_a_worker_that_drains_finishes_its_local_step_and_begins_no_other(cluster, gated, unhurried):
    worker = cluster.serve(drain_seconds=60)
    run = gated.start()
    worker.stop()
    stage_when(run, "do#2", "RUNNING")
    gated.release.set()

    stage_when(run, "do#2", "COMPLETED")
    assert gated.calls == ["first", "second"]


def test_a_gather_spreads_over_the_workers(cluster, unhurried):
    app, both = App(), threading.Barrier(2)

    @app.handler
    def meet() -> None:
        both.wait(60)

    @app.workflow
    async def spreading() -> None:
        await asyncio.gather(meet(), meet())

    for name in ("one", "other"):
        cluster.serve(app, slots=1, worker_id=name)
    view = cluster.finish(spreading)

    assert {view.stages[name].attempts[0].worker for name in ("meet", "meet#2")} == {"one", "other"}


@pytest.mark.slow
def test_a_crash_repeats_only_the_step_in_flight_under_the_same_key(own_cluster):
    cluster = own_cluster(lease_seconds=1)
    worker = cluster.worker_process()
    run = cluster.client.start(Pipeline("p").stage("flow", "crashes_midway"))
    worker.wait()
    worker.start()

    names = ["crashes_once", *(f"crashes_once#{number}" for number in (2, 3, 4))]
    assert run.result(60) == names
    assert [stage for _, _, stage, _ in cluster.ledger()] == [*names[:3], *names[2:]]
    assert len({key for key, *_ in cluster.ledger()}) == len(names)
    assert outcomes(run.view().stages[names[2]]) == ["LEASE_LOST", "SUCCEEDED"]


# The protocol, as a worker in another language would use it.


def lease_turn(raw, *, local_steps=True):
    return raw.lease("flow", workflow=True, workflow_rules=2, local_steps=local_steps)


def finished(task, nth, **changed):
    """Return the result that reports the turn's `nth` step as finished, and asks to go on."""
    local = {
        "step": {"stage": {"name": "h", "handler": "h"}, "entry": nth},
        "number": nth,
        "consumed": nth,
        "result": {"success": {"output_json": json.dumps(nth)}},
        "entry_micros": task.turn.local_steps.time_micros + 1000 * nth,
        "keeps_lease": True,
    }
    return wire.Result(
        lease_token=task.lease_token,
        turn={"consumed": nth + 1},
        local_step=local | changed,
        kept_results=nth - 1,
    )


def report(raw, *results):
    return raw.work.ReportResults(wire.ReportResultsRequest(results=results)).answers


def append(raw, task, nth, **changed):
    return report(raw, finished(task, nth, **changed))[0]


def start_flow(cluster):
    return cluster.client.get_run(cluster.raw.start({"name": "flow", "handler": "flow"}).run_id)


def test_a_step_that_is_sent_twice_is_stored_once(cluster):
    run, task = start_flow(cluster), lease_turn(cluster.raw)

    assert [append(cluster.raw, task, number).keeps_lease for number in (1, 1, 2)] == [True] * 3
    assert statuses(run.view()) == {"flow": "RUNNING", "h": "COMPLETED", "h#2": "COMPLETED"}


def test_a_step_from_a_superseded_lease_is_fenced(cluster):
    run, old = start_flow(cluster), lease_turn(cluster.raw)
    cluster.raw.report(old, released={})
    lease_turn(cluster.raw)

    assert append(cluster.raw, old, 1).verdict == wire.VERDICT_FENCED
    assert list(run.view().stages) == ["flow"]


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"number": 2}, "must have the number 1"),
        ({"consumed": 9}, "consumed must be from"),
        ({"name": "other#2"}, "must be the name in its definition"),
        ({"step": {"stage": {"name": "nap", "sleep_seconds": 1}}}, "only a call of a handler"),
    ],
)
def test_an_invalid_step_is_refused_with_its_cause(cluster, changed, cause):
    run, task = start_flow(cluster), lease_turn(cluster.raw)
    answer = append(cluster.raw, task, 1, **changed)

    assert (answer.verdict, list(run.view().stages)) == (wire.VERDICT_INVALID, ["flow"])
    assert cause in answer.message


def test_an_invalid_output_fails_only_its_step(cluster):
    run, task = start_flow(cluster), lease_turn(cluster.raw)

    assert append(cluster.raw, task, 1, result={"success": {"output_json": "{"}}).discards_turn
    assert statuses(run.view()) == {"flow": "READY", "h": "FAILED"}


def test_a_lease_without_terms_allows_no_step(cluster):
    start_flow(cluster)
    task = lease_turn(cluster.raw, local_steps=False)

    assert "allows no local step" in append(cluster.raw, task, 1).message


def test_a_turn_whose_steps_a_restore_has_lost_is_taken_again(cluster):
    run, task = start_flow(cluster), lease_turn(cluster.raw)

    assert append(cluster.raw, task, 3).verdict == wire.VERDICT_FENCED
    assert outcomes(run.view().stages["flow"]) == ["LEASE_LOST"]
    assert lease_turn(cluster.raw).attempt == 2


def test_a_report_that_takes_several_commits_keeps_its_leases(cluster):
    raw, turns = cluster.raw, []
    for _ in range(2):
        start_flow(cluster)
        turns.append(lease_turn(raw))
    running = finished(turns[1], 1, result=None, keeps_lease=False)
    running.ClearField("turn")
    raw.start({"name": "large", "handler": "large"})
    appended = [{"name": f"s{number}", "handler": "unserved"} for number in range(2_000)]
    large = wire.Result(lease_token=raw.lease("large").lease_token, success={"append": appended})

    kept, promoted, _ = report(raw, finished(turns[0], 1), running, large)
    assert kept.keeps_lease
    assert (
        report(raw, {"lease_token": promoted.step_lease_token, "success": {}})[0].verdict
        == wire.VERDICT_ACCEPTED
    )


@pytest.mark.parametrize("force", [False, True])
def test_a_secret_is_masked_though_its_step_was_cancelled_before_it_was_reported(cluster, force):
    started = cluster.raw.start({"name": "flow", "handler": "flow", "input_json": '"hunter2-hunter2"'})
    run, task = cluster.client.get_run(started.run_id), lease_turn(cluster.raw)
    run.cancel(force=force)
    notes = {"secrets_json": ['"hunter2-hunter2"'], "logs": [{"message": "logged in"}]}
    append(cluster.raw, task, 1, result={"success": {}, "notes": notes})

    assert run.view().stages["flow"].input == "[REDACTED]"
    [line] = run.logs()
    assert ("one more step may have run" if force else "logged in") in line.message


def test_a_secret_is_masked_though_its_dispatched_attempt_was_cancelled(cluster):
    started = cluster.raw.start({"name": "login", "handler": "login", "input_json": '"hunter2-hunter2"'})
    run, task = cluster.client.get_run(started.run_id), cluster.raw.lease("login")
    run.cancel()
    cluster.raw.heartbeat(task, secrets_json=['"hunter2-hunter2"'])

    assert run.view().stages["login"].input == "[REDACTED]"
