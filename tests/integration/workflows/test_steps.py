import asyncio
import subprocess
from dataclasses import dataclass

import pytest

from perdure import (
    App,
    AsyncClient,
    Conflict,
    Context,
    Failure,
    PerdureError,
    Pipeline,
    Poll,
    Retry,
    RunFailed,
    Stage,
    workflow,
)
from perdure.testing import replay
from tests.support.cluster import statuses
from tests.support.timed import DAY, HOUR, at


@dataclass
class Order:
    cents: int


def test_awaited_calls_are_typed_stages_of_the_same_run(timed):
    @timed.handler
    def double(order: Order) -> Order:
        return Order(order.cents * 2)

    @timed.app.workflow
    async def quadruple(order: Order) -> Order:
        return await double(await double(order))

    @timed.app.workflow
    async def main(order: Order) -> list[int]:
        child = await quadruple(order)
        named = await double.options(name="again", labels={"k": "v"})(child)
        by_name = await workflow.call("double", {"cents": named.cents}, returns=Order)
        return [child.cents, named.cents, by_name.cents]

    run = timed.start(main, Order(1))
    assert run.result(10) == [4, 8, 16]
    assert [(name, stage.appended_by, stage.is_workflow) for name, stage in run.view().stages.items()] == [
        ("main", None, True),
        ("quadruple", "main", True),
        ("double", "quadruple", False),
        ("double#2", "quadruple", False),
        ("again", "main", False),
        ("double#3", "main", False),
    ]


def test_a_workflow_is_suspended_with_no_lease_while_its_steps_retry_poll_and_sleep(timed):
    @timed.handler
    def flaky(ctx: Context) -> int:
        if ctx.attempt == 1:
            raise ConnectionError
        return ctx.attempt

    @timed.app.workflow
    async def main():
        began = workflow.now()
        fetches = await flaky.options(retry=Retry(interval=60, jitter=False), poll=Poll(equals=3))()
        await asyncio.sleep(DAY)
        return fetches, (workflow.now() - began).total_seconds()

    run = timed.start(main)
    view = run.view()
    assert statuses(view) == {"main": "SUSPENDED", "flaky": "RETRY_SCHEDULED"}
    assert view.stages["main"].waiting_on == "waiting for its step 'flaky'"
    assert view.waiting_on == "stage 'flaky': retry 1 of 3 at 00:01:00 UTC"
    assert run.result(10) == [3, DAY + 70]


def test_a_steps_failure_is_raised_in_the_code_and_only_the_workflows_outcome_counts(timed):
    @timed.handler
    def decline():
        raise Failure("Declined.", code="CARD", details={"bank": "05"})

    @timed.handler
    def appends_a_failure(ctx: Context):
        ctx.append(Stage("appended", decline))

    @timed.app.workflow
    async def main(catch: bool):
        seen = await asyncio.gather(decline(), appends_a_failure(), return_exceptions=True)
        return [[each.code, each.message, each.details] for each in seen] if catch else await decline()

    run = timed.start(Pipeline("p").stage("main", main, True).stage("after", "echo"))
    assert run.result(10) == {"main": [["CARD", "Declined.", {"bank": "05"}]] * 2}
    with pytest.raises(RunFailed, match="at stage 'main' with CARD: Declined"):
        timed.start(main, False).result(10)


def test_an_uncaught_exception_fails_it_with_its_traceback_and_cancels_its_open_steps(timed):
    @timed.app.workflow
    async def main():
        waiting = asyncio.create_task(workflow.approval("review"))
        await asyncio.sleep(1)
        return waiting, 1 / 0

    view = timed.start(main).wait(10)
    assert statuses(view) == {"main": "FAILED", "sleep": "COMPLETED", "review": "CANCELLED"}
    assert (view.error.code, "return waiting, 1 / 0" in view.error.traceback) == ("UNHANDLED_EXCEPTION", True)


def test_racing_two_waits_and_returning_on_the_first_ends_the_run_and_the_losing_wait(timed):
    @timed.app.workflow
    async def main():
        waits = [asyncio.create_task(workflow.wait_for_signal(name, Order)) for name in ("yes", "no")]
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result().cents

    run = timed.start(main)
    run.signal("no", Order(5))
    assert (run.result(10), statuses(run.view())) == (
        5,
        {"main": "COMPLETED", "yes": "CANCELLED", "no": "COMPLETED"},
    )


def test_a_signal_that_went_to_a_wait_which_then_lost_a_race_goes_to_the_next_wait(timed):
    @timed.app.workflow
    async def main():
        try:
            async with asyncio.timeout(HOUR):
                return "first", await workflow.wait_for_signal("s")
        except TimeoutError:
            return "second", await workflow.wait_for_signal("s")

    run = timed.start(main)
    run.pause()
    timed.advance(HOUR)
    assert run.signal("s", 7) == "DELIVERED"
    run.resume()
    assert run.result(10) == ["second", 7]


def test_a_signal_that_comes_as_the_workflow_completes_is_listed_as_unread(timed):
    @timed.app.workflow
    async def main():
        listening = asyncio.create_task(workflow.wait_for_signal("s"))
        await workflow.wait_for_signal("stop")
        return listening.done()

    run = timed.start(main)
    run.pause()
    assert [run.signal("stop"), run.signal("s", "late")] == ["DELIVERED"] * 2
    run.resume()
    assert (run.result(10), [each.payload for each in run.view().unread_signals]) == (False, ["late"])


def test_approvals_give_a_decision_or_raise_and_a_repeated_approval_is_named(timed):
    @timed.app.workflow
    async def main():
        seen = []
        for _ in range(3):
            try:
                seen.append((await workflow.approval("review", message="Well?", timeout=HOUR)).by)
            except Failure as failure:
                seen.append(failure.code)
        return seen

    run = timed.start(main)
    assert run.view().waiting_on == "stage 'review': waiting for approval, until 01:00:00 UTC: Well?"
    run.approve("review", by="manager")
    timed.advance()
    with pytest.raises(Conflict, match="now waiting at 'review#2'"):
        run.approve("review")

    run.reject("review#2", reason="No.")
    assert run.result(10) == ["manager", "BUSINESS_REJECTED", "TIMEOUT"]


def test_values_are_the_starting_context_and_its_own_writes_and_nothing_repeats_on_replay(timed):
    seen = []

    @timed.handler
    def meddle(ctx: Context):
        ctx.values.update(given="changed", mine=f"{ctx.values['mine']} and the handler's")

    @timed.app.workflow
    async def main():
        seen.append((workflow.random(), workflow.uuid(), workflow.now(), workflow.run_id))
        workflow.values["mine"] = "the workflow's"
        workflow.values["list"].append(1)
        workflow.log.info("token is %s", workflow.values["token"])
        await meddle()
        await workflow.wait_for_signal("go")
        workflow.values["list"].append(2)
        return workflow.values["given"]

    run_id = timed.start(main, values={"given": "at the start", "list": []}, secrets={"token": "hunter2"}).id
    timed.restart(after=60)
    run = timed.client.get_run(run_id)
    assert run.view().values["list"] == [1]

    run.signal("go")
    assert run.result(10) == "at the start"
    assert (run.view().values["mine"], run.view().values["list"]) == (
        "the workflow's and the handler's",
        [1, 2],
    )
    assert [line.message for line in run.logs()] == ["token is [REDACTED]"]
    assert (len(seen), seen[0], seen[0][2:]) == (2, seen[1], (at(0), run_id))

    timed.start(main, values={"given": 1, "list": [], "token": ""})
    assert seen[2][0] != seen[0][0]
    assert seen[2][1] != seen[0][1]


def test_start_makes_one_separate_run_that_outlives_the_workflow(timed):
    @timed.app.workflow
    async def later(n: int):
        await asyncio.sleep(DAY)
        return n

    @timed.app.workflow
    async def main():
        started = await workflow.start(later, 7, labels={"from": "main"})
        with pytest.raises(Failure, match="at least one"):
            await workflow.start(Pipeline("empty"))
        await workflow.wait_for_signal("go")
        return started

    run_id = timed.start(main).id
    timed.restart(after=1)
    run = timed.client.get_run(run_id)
    run.signal("go")

    (other,) = timed.client.runs(labels={"from": "main"})
    assert (run.result(10), other.status) == (other.id, "RUNNING")
    assert timed.client.get_run(other.id).result(10) == 7


def test_a_schedule_starts_a_workflow_that_knows_its_tick(timed):
    @timed.app.workflow
    async def nightly(name: str):
        return f"{name} {workflow.scheduled_for:%d %H:%M}"

    timed.schedules.put("s", nightly, "report", cron="30 2 * * *")
    timed.advance(DAY)
    assert timed.client.get_run(timed.client.runs()[0].id).result(10) == "report 01 02:30"


def test_a_workflows_timeout_limits_all_of_it(timed):
    @timed.app.workflow(timeout=HOUR)
    async def endless():
        await asyncio.Event().wait()

    run = timed.start(endless)
    assert "only a cancel can end it" in run.view().waiting_on
    assert (run.wait(10).error.code, run.view().ended_at) == ("TIMEOUT", at(HOUR))


@pytest.mark.slow
def test_a_wide_gather_whose_inputs_outgrow_a_request_completes(cluster):
    @cluster.handler
    def weigh(text: str) -> int:
        return len(text)

    @cluster.app.workflow
    async def main():
        return sum(
            await asyncio.gather(*(weigh("x" * 2**20) for _ in range(34)), *(weigh("x") for _ in range(500)))
        )

    cluster.serve(cached_workflows=0)
    assert cluster.start(main).result(150) == 34 * 2**20 + 500


@pytest.mark.parametrize(
    ("misdeed", "message"),
    [
        (lambda: asyncio.open_connection("127.0.0.1", 9), "cannot use the network"),
        (lambda: asyncio.to_thread(print), "cannot use threads"),
        (lambda: asyncio.create_subprocess_exec("true", stdout=subprocess.PIPE), "cannot use subprocesses"),
        (lambda: AsyncClient("127.0.0.1:9").workers(), "cannot use a client"),
        (lambda: workflow.call("h", {"x": float("nan")}), "stage 'h': input.x: JSON has no NaN"),
        (lambda: workflow.call("h", "x" * 2**21), "step 'h': input is 2097154 bytes"),
        (lambda: workflow.call("h", timeout=-1), "step 'h': timeout must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_workflow_code_gives_an_error_that_says_what_to_do(cluster, misdeed, message):
    @cluster.app.workflow
    async def main():
        await misdeed()

    error = cluster.finish(main).error
    assert message in error.message
    assert "cannot use" not in message or "do that in an @app.handler" in error.message


def test_mistakes_outside_a_workflow_are_refused_at_once():
    app = App()
    handler = app.handler(name="h")(lambda: None)

    with pytest.raises(
        PerdureError, match=r"calling handler 'h' works only inside an @app.workflow; start it with"
    ):
        handler()
    with pytest.raises(PerdureError, match=r"workflow.now\(\) works only inside"):
        workflow.now()
    with pytest.raises(TypeError, match="must be an async def"):
        app.workflow(lambda: None)
    with pytest.raises(TypeError, match="takes no Context"):

        @app.workflow
        async def main(ctx: Context): ...


def test_sys_exit_fails_the_workflow_and_not_the_worker(timed):
    @timed.app.workflow
    async def main():
        raise SystemExit(2)

    assert timed.start(main).wait(10).error.message == "SystemExit: 2"
    assert timed.start("echo").result(10) == {}


def test_after_a_delay_now_is_the_present_so_a_sleep_until_a_time_ends_then(timed):
    @timed.app.workflow
    async def main():
        await workflow.wait_for_signal("go")
        await asyncio.sleep((at(DAY) - workflow.now()).total_seconds())

    run = timed.start(main)
    run.pause()
    run.signal("go")
    timed.advance(8 * HOUR)
    run.resume()
    assert run.wait(10).ended_at == at(DAY)
    replay(timed.app, run.history())


@pytest.mark.parametrize("container", [list, dict.fromkeys, set, iter])
def test_as_completed_starts_coroutines_in_the_same_order_on_every_replay(timed, container):
    @timed.app.workflow
    async def main():
        calls = container([asyncio.wait_for(workflow.call("echo", n), 60) for n in range(8)])
        return [await each for each in asyncio.as_completed(calls)]

    run = timed.start(main)
    assert [stage.input for stage in run.wait(10).stages.values() if stage.handler == "echo"] == list(
        range(8)
    )
    for _ in range(5):
        replay(timed.app, run.history())


def test_a_run_that_a_workflow_starts_masks_its_secrets_too(timed):
    @timed.app.workflow
    async def main():
        await workflow.call("echo", name=f"use {workflow.values['token']}")
        return await workflow.start("echo", workflow.values["token"])

    run = timed.start(main, secrets={"token": "hunter2"})
    assert timed.client.get_run(run.result(10)).view().stages["echo"].input == "[REDACTED]"
    assert "hunter2" not in str(run.history())


def test_a_step_reads_the_outputs_of_earlier_steps_that_the_code_had_seen(cluster):
    @cluster.handler
    def note(number: int) -> int:
        if number == 2:
            raise Failure("not this one")
        return number

    @cluster.handler
    def gather_notes(ctx: Context) -> dict[str, int]:
        return dict(ctx.outputs)

    @cluster.app.workflow
    async def keep_notes() -> list[dict[str, int]]:
        for number in (1, 2, 3):
            await asyncio.gather(note(number), gather_notes(), return_exceptions=True)
        _, read = await asyncio.gather(note(4), gather_notes.options(reads=note)())
        return [read, await gather_notes()]

    assert cluster.start(keep_notes).result(60) == [{"note": 1, "note#3": 3}, {}]


def test_an_object_in_the_values_that_is_changed_in_a_later_turn_is_stored_again(timed):
    @dataclass
    class Cart:
        items: list[int]

    @timed.app.workflow
    async def main():
        workflow.values.update(cart=Cart([]), seen=set())
        await asyncio.sleep(1)
        workflow.values["cart"].items.append(1)
        workflow.values["seen"].add(2)
        await workflow.wait_for_signal("go")

    run = timed.start(main)
    timed.advance(1)
    assert run.view().values == {"cart": {"items": [1]}, "seen": [2]}
    replay(timed.app, run.history())
