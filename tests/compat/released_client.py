"""Makes every kind of call with the first release's client. `test_released_clients.py` runs it with that release."""

import asyncio
import sys
from datetime import UTC, datetime, timedelta

import pytest

from perdure import AsyncClient, Client, Conflict, Pipeline, Policy, RunFailed, Stage
from tests.compat import fleet_app as code


def until(run, condition):
    return next(view for view in run.watch() if condition(view))


def waits_for(name):
    return lambda view: name in view.stages and view.stages[name].status == "WAITING_FOR_APPROVAL"


def start_and_read(client):
    assert client.start(code.echo, "hello", labels={"by": "release"}).result(60) == "hello"
    several = client.start_many(Pipeline(name).stage("echo", code.echo, name) for name in "ab")
    assert [run.result(60) for run in several] == ["a", "b"]
    assert [run.name for run in client.runs(labels={"by": "release"})] == ["echo"]
    assert any("echo" in worker.handlers for worker in client.workers())

    # Today's worker adds hints to this output.
    order = client.start(code.reschedule, code.Order(datetime.now(UTC))).result(60)
    assert order.due == datetime(2030, 3, 30, 11, tzinfo=UTC)

    client.log("by the release", labels={"by": "release"})
    assert [line.message for line in client.logs(labels={"by": "release"})] == ["by the release"]


def read_a_run_of_many_pages(client):
    pipeline = Pipeline("wide")
    for number in range(2_500):
        pipeline.stage(f"stage {number}", "unserved", "x" * 2_000)
    run = client.start(pipeline)
    view = run.view()
    assert len(view.stages) == 2_500
    assert "no worker serves" in view.waiting_on
    run.cancel()
    run.delete()


def control(client):
    run = client.start(Pipeline("control").approval("gate").stage("charge", code.fail_once, "charged"))
    run.pause()
    assert run.view().status == "PAUSED"
    run.resume()
    run.append(Stage.wait_for_signal("paid"), Stage("unserved", "unserved"))
    run.reject("gate", "Too dear.", by="bob")
    assert run.wait(60).error.code == "BUSINESS_REJECTED"

    run.rerun()
    run.approve("gate", by="ada")
    with pytest.raises(RunFailed, match="the partner is down"):
        run.result(60)
    assert "charge" in run.preview_rerun().reset
    run.rerun()
    assert run.signal("paid", 1, id="once") != "DUPLICATE"
    run.skip("unserved")
    assert run.result(60) == "charged"
    assert len(list(run.follow_logs())) >= 2

    with pytest.raises(Conflict):
        run.cancel()


def cancel_a_workflow(client):
    run = client.start(code.compensating)
    until(run, waits_for("first"))
    run.cancel()
    assert until(run, waits_for("second")).status == "CANCELLING"
    run.approve("second")
    assert run.wait(60).status == "CANCELLED"


def administer(client):
    client.policies.put(Policy("released", handler="nothing", concurrency=1))
    assert "released" in [each.name for each in client.policies.list()]
    client.policies.delete("released")

    client.schedules.put("released", Pipeline("tick").stage("a", code.echo, "a"), every=timedelta(days=1))
    assert client.schedules.trigger("released").result(60) == "a"
    assert [tick.outcome for tick in client.schedules.ticks("released")] == ["STARTED"]
    client.schedules.delete("released")
    assert client.keys.list() == []


async def use_the_async_client(address):
    async with AsyncClient(address) as client:
        assert await (await client.start(code.echo, "async")).result(60) == "async"


if __name__ == "__main__":
    with Client(sys.argv[1]) as released:
        for part in (start_and_read, read_a_run_of_many_pages, control, cancel_a_workflow, administer):
            part(released)
    asyncio.run(use_the_async_client(sys.argv[1]))
