import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import pytest

import perdure
from perdure import App, Context, InvalidRequest, Pipeline, Retry, Stage
from perdure.testing import Environment

app, carriers = App(), App()
app.include(carriers)


@dataclass
class Parcel:
    id: str


@carriers.handler(retry=Retry(interval=3600, jitter=False, max_interval=3600))
def ship(parcel: Parcel, ctx: Context) -> str:
    raise ConnectionError("there is no carrier in tests")


def test_advance_passes_time_and_result_skips_it():
    with perdure.testing.Environment(app, start=datetime(2030, 1, 1)) as env:
        run = env.client.start(Pipeline("p").sleep("a", timedelta(days=10)).sleep("b", timedelta(days=20)))
        env.advance(timedelta(days=11))
        assert (env.now, run.view().stages["a"].status) == (datetime(2030, 1, 12, tzinfo=UTC), "COMPLETED")

        run.result(10)
        assert env.now == datetime(2030, 1, 31, tzinfo=UTC)


def test_result_times_out_in_real_seconds_and_moves_no_time_if_nothing_is_due():
    with Environment(app, overrides={ship: lambda: "shipped"}) as env:
        began = env.now
        run = env.client.start(Pipeline("p").stage("ship", ship).approval("review"))
        with pytest.raises(TimeoutError):
            run.result(0.5)
        assert env.now == began


def test_the_clock_stands_still_while_a_handler_runs():
    running, may_finish = threading.Event(), threading.Event()

    def slow():
        running.set()
        assert may_finish.wait(30)

    with Environment(app, overrides={ship: slow}) as env:
        began = env.now
        run = env.client.start(Pipeline("p").stage("ship", ship, timeout=60).sleep("nap", 600, depends_on=[]))
        assert running.wait(30)
        with pytest.raises(TimeoutError):
            run.result(0.3)
        assert env.now == began

        may_finish.set()
        assert run.wait(10).status == "COMPLETED"


def test_an_override_keeps_the_handlers_options_and_input_type_and_leaves_the_app_alone():
    def flaky(parcel, ctx):
        if ctx.attempt < 3:
            raise ConnectionError
        return parcel.id

    with Environment(app, overrides={ship: flaky, "written-in-go": lambda: 7}) as env:
        began = env.now
        assert env.client.start(ship, Parcel("p-1")).result(10) == "p-1"
        assert env.now - began == timedelta(hours=2)
        assert env.client.start("written-in-go").result(10) == 7

    assert app.handlers == {"ship": ship}


async def test_it_works_in_async_tests_with_a_mock():
    fake = AsyncMock(return_value="shipped")
    async with Environment(app, overrides={"ship": fake}) as env:
        run = await env.client.start(Pipeline("p").sleep("nap", 1800).stage("ship", ship, Parcel("p-1")))
        await env.advance(1799)
        fake.assert_not_awaited()

        await env.advance(1)
        assert (await run.view()).status == "COMPLETED"
        assert fake.await_args.args[0] == Parcel("p-1")


@pytest.mark.slow
def test_watching_a_large_run_moves_time_only_from_one_change_to_the_next():
    pipeline = Pipeline("p").sleep("nap", 60).approval("review", timeout=86400)
    pipeline.add(*(Stage.sleep(f"s{n}", 0, depends_on=[]) for n in range(2_000)))
    with Environment(app) as env:
        run = env.client.start(pipeline)
        for view in run.watch():
            if view.stages["review"].status == "WAITING_FOR_APPROVAL":
                run.approve("review")
        assert view.status == "COMPLETED"


def test_a_handlers_timeouts_count_real_seconds():
    with Environment(app, overrides={"silent": lambda ctx: ctx.cancellation.wait(60)}) as env:
        run = env.client.start(Pipeline("p").stage("a", "silent", progress_timeout=0.2))
        assert run.wait(30).error.message == "the attempt saved no progress for 0.2 s"


def test_a_clock_that_is_set_back_is_refused_at_once(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1_600_000_000.0)
    with pytest.raises(InvalidRequest, match=r"use Environment\(app, start="), Environment(App()):
        pass
