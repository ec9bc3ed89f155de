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
    for limit in ("_TERMS_SECONDS", "_TURN_SECONDS", "_CODE_SECONDS"):
        monkeypatch.setattr(local_runner, limit, 60)


@pytest.fixture
def unhurried(promoting, monkeypatch):
    """Keeps a step local for however long it takes, so that a test can act while the server does not know of it."""
    monkeypatch.setattr(local_runner, "_PROMOTE_SECONDS", 60)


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


def append(raw, task, number, **changed):
    """Report the step with this number as finished, and ask to go on. Return the server's answer."""
    local = {
        "step": {"stage": {"name": "h", "handler": "h"}, "entry": number},
        "number": number,
        "consumed": number,
        "result": {"success": {"output_json": json.dumps(number)}},
        "entry_micros": task.turn.local_steps.time_micros + 1000 * number,
        "keeps_lease": True,
    }
    result = {
        "lease_token": task.lease_token,
        "turn": {"consumed": number + 1},
        "local_step": local | changed,
    }
    (answer,) = raw.work.ReportResults(wire.ReportResultsRequest(results=[result])).answers
    return answer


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
    answer = append(cluster.raw, task, **{"number": 1, **changed})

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
