"""A mistake in workflow code is reported where it was made, and the run can go on once it is mended."""

import asyncio
import inspect
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import anyio
import pytest
from pydantic import BaseModel, Field

from perdure import App, Failure, HistoryMismatch, PerdureError, Pipeline, Retry, Worker, workflow
from perdure._worker.attempt import Attempt
from perdure._worker.workflows.turns import Turns
from perdure._workflow import self_check
from perdure._workflow.event_loop import as_completed
from perdure.testing import replay
from perdure.v1 import workflow_pb2 as wire
from perdure.v1.worker_service_pb2 import Task
from tests.support.cluster import check_while_stalled, stage_when
from tests.support.timed import HOUR


def deploy(timed, app, run):
    timed.app = app
    timed.restart(after=61)
    return timed.client.get_run(run.id)


def serving(body, *handlers, **options):
    """An app whose workflow `main` is this body."""
    app = App()
    app.workflow(name="main", **options)(body)
    for handler in handlers:
        app.handler(handler)
    return app


async def helper():
    await workflow.call("echo")


async def step_dropped():
    workflow.call("echo")  # here
    await workflow.call("echo", name="later")


async def approval_tested():
    if workflow.approval("review"):  # here
        await workflow.call("echo", name="later")


async def approval_tested_and_the_error_caught():
    approval = workflow.approval("review")  # here
    try:
        bool(approval)
    finally:
        await workflow.call("echo", name="later")


async def steps_dropped_in_a_list():
    [workflow.call("echo") for _ in range(2)]  # here
    await workflow.call("echo", name="later")


async def compensation_dropped():
    try:
        raise Failure("out of stock")
    except Failure:
        workflow.call("echo")  # here
        raise


async def step_returned_instead_of_its_result():
    receipt = workflow.call("echo")  # here
    return receipt is not None


async def step_kept_until_it_continues():
    receipt = workflow.call("echo")  # here  # noqa: F841
    workflow.continue_as_new()


async def approval_kept_and_never_read():
    decision = workflow.approval("review")  # here  # noqa: F841
    await workflow.call("echo", name="later")


async def step_compared():
    status = workflow.call("echo")  # here
    if status != "fraud":
        await workflow.call("echo", name="later")


async def gather_dropped():
    asyncio.gather(workflow.call("echo"))  # here


async def sleep_dropped():
    asyncio.sleep(60)  # here
    await workflow.call("echo", name="later")


async def helper_dropped():
    helper()  # here
    await workflow.call("echo", name="later")


def test_a_step_that_is_never_awaited_fails_the_workflow_and_names_its_line(timed):
    bodies = [
        step_dropped,
        approval_tested,
        approval_tested_and_the_error_caught,
        steps_dropped_in_a_list,
        compensation_dropped,
        step_returned_instead_of_its_result,
        step_kept_until_it_continues,
        approval_kept_and_never_read,
        step_compared,
        gather_dropped,
        sleep_dropped,
        helper_dropped,
    ]
    handlers = [timed.app.workflow(retry=Retry())(body) for body in bodies]
    for handler in handlers:
        lines, first = inspect.getsourcelines(handler.fn)
        line = first + next(index for index, text in enumerate(lines) if "# here" in text)

        view = timed.start(handler).wait(10)
        assert (view.status, list(view.stages)) == ("FAILED", [handler.name])
        assert f"is never awaited ({__file__}, line {line})" in view.error.message, handler.name


def test_once_the_await_is_there_a_rerun_runs_that_step_and_repeats_no_other(timed, work):
    def version(*, is_mended):
        async def main():
            await workflow.call("do", "reserve")
            charged = workflow.call("do", "charge")
            if is_mended:
                await charged
            await workflow.call("do", "ship")

        return serving(main, work.fn)

    timed.app = version(is_mended=False)
    run = timed.start("main")
    assert run.wait(10).status == "FAILED"
    run = deploy(timed, version(is_mended=True), run)
    run.rerun()
    run.result(10)
    assert work.calls == ["reserve", "ship", "charge"]


def test_steps_may_be_collected_first_and_dropped_on_purpose_or_by_a_failure(timed, work):
    async def in_order(names):
        for step in [work(name) for name in names]:
            await step

    @timed.app.workflow
    async def main():
        collected, unwanted = work("collected"), work("unwanted")
        unwanted.close()
        await in_order("ab")
        with pytest.raises(Failure):
            await in_order(["broken", "never"])
        await collected

    work.broken.add("broken")
    run = timed.start(main)
    run.result(10)
    assert work.calls == ["a", "b", "broken", "collected"]
    assert "step 'do' is never awaited" in run.logs(level="WARNING")[0].message


def test_a_tasks_error_shows_at_once_and_fails_the_workflow_at_its_end(timed):
    @timed.app.workflow
    async def main():
        async def listen():
            (await workflow.wait_for_signal("add"))["sku"]

        asyncio.create_task(listen())
        await workflow.wait_for_signal("checkout")

    run = timed.start(main)
    run.signal("add", {})
    timed.advance()
    assert "no code has taken the error: KeyError: 'sku'" in run.view().waiting_on
    [line] = run.logs()
    assert (line.level, "KeyError: 'sku'" in line.message) == ("ERROR", True)

    run.signal("checkout")
    assert run.wait(10).error.message == "KeyError: 'sku'"


@pytest.mark.parametrize("where", ["a gather that nothing awaits", "a callback"])
def test_an_error_outside_any_task_fails_the_workflow_too(timed, where):
    async def divide():
        return 1 / 0

    @timed.app.workflow
    async def main():
        if where == "a callback":
            asyncio.get_running_loop().call_soon(divmod, 1, 0)
        else:
            asyncio.gather(divide())
        await asyncio.sleep(1)

    assert timed.start(main).wait(10).error.message.startswith("ZeroDivisionError")


def test_an_error_that_is_taken_later_and_a_steps_failure_fail_nothing(timed, work):
    async def divide():
        return 1 / 0

    @timed.app.workflow
    async def main():
        taken = asyncio.create_task(divide())
        asyncio.create_task(work("broken"))
        await asyncio.sleep(1)
        with pytest.raises(ZeroDivisionError):
            await taken
        return await workflow.wait_for_signal("go")

    work.broken.add("broken")
    run = timed.start(main)
    timed.advance(1)
    assert run.view().waiting_on.endswith("no code has taken the error: broken is broken")
    run.signal("go", "fine")
    assert run.result(10) == "fine"


def test_continue_as_new_works_from_any_task(timed):
    @timed.app.workflow
    async def main(count: int):
        async def roll_over():
            await asyncio.sleep(HOUR)
            workflow.continue_as_new(count + 1)

        asyncio.create_task(roll_over())
        return count if count == 2 else await workflow.wait_for_signal("never")

    assert timed.start(main, 0).result(10) == 2


def test_wait_over_gathered_steps_replays_in_the_same_order(timed, work):
    @timed.app.workflow
    async def main():
        done, _ = await asyncio.wait([asyncio.gather(work(name), work(name)) for name in "abcdef"])
        for each in done:
            await work("".join(each.result()))

    run = timed.start(main)
    run.result(10)
    history, ballast = run.history(), []
    for count in range(20):
        ballast.append([asyncio.tasks._GatheringFuture.__new__(asyncio.tasks._GatheringFuture)] * count)
        replay(timed.app, history)


async def test_a_worker_refuses_a_python_whose_order_it_cannot_keep(monkeypatch):
    monkeypatch.setattr(as_completed, "_ARGUMENT_IN", {})
    self_check.check_this_python.cache_clear()
    with pytest.raises(PerdureError, match=r"cannot follow the order of asyncio\.as_completed there"):
        await Worker(serving(helper), "127.0.0.1:1").run()


def test_an_anyio_scope_round_a_step_times_out(cluster):
    @cluster.app.workflow
    async def main():
        with anyio.move_on_after(0.05) as scope:
            await workflow.call("h")
        return scope.cancelled_caught

    assert cluster.start(main).result(30) is True


async def with_discount():
    cents = 80 if workflow.patched("discount") else 100
    await workflow.wait_for_signal("accept")
    return cents


async def without_discount():
    await workflow.wait_for_signal("accept")
    return 100


async def always_discounted():
    await workflow.wait_for_signal("accept")
    return 80


def test_a_marker_that_the_code_does_not_ask_for_stalls_it_unless_it_is_retired(timed):
    timed.app = serving(with_discount)
    run = deploy(timed, serving(without_discount), timed.start("main"))
    with pytest.raises(HistoryMismatch, match=r"retired_patches=\['discount'\]"):
        replay(timed.app, run.history())
    run.signal("accept")
    timed.advance()
    assert run.view().stages["main"].status == "STALLED"

    assert deploy(timed, serving(always_discounted, retired_patches=["discount"]), run).result(10) == 80


def test_a_replay_that_publishes_other_values_stalls(timed):
    def quoting(cents, **others):
        async def main():
            workflow.values.update(quoted=cents, **others)
            await workflow.wait_for_signal("accept")
            return cents

        return serving(main)

    timed.app = quoting(80)
    run = deploy(timed, quoting(100), timed.start("main"))
    with pytest.raises(HistoryMismatch, match=r"values\['quoted'\] another value"):
        replay(timed.app, run.history())
    run.signal("accept")
    timed.advance()
    assert "values['quoted'] another value" in run.view().waiting_on

    assert deploy(timed, quoting(80, new_key=1), run).result(10) == 80


class Receipt(BaseModel):
    id: str
    currency: str


@pytest.mark.parametrize("step", ["a handler's output", "a signal that had been read"])
def test_an_outcome_that_no_longer_fits_stalls_the_code_and_is_never_raised_in_it(timed, step):
    def version(returns):
        async def main():
            try:
                if step == "a handler's output":
                    await workflow.wait_for_signal("go")
                    await workflow.call("charge", returns=returns)
                else:
                    await workflow.wait_for_signal("paid", returns)
                    await workflow.wait_for_signal("go")
            except BaseException:
                return "told the customer that the payment failed"
            return "paid"

        def charge():
            return {"id": "r"}

        return serving(main, charge)

    timed.app = version(dict)
    run = timed.start("main")
    run.signal("paid", {"id": "r"})
    timed.advance()
    run = deploy(timed, version(Receipt), run)
    run.signal("go")
    timed.advance()
    assert run.view().stages["main"].status == "STALLED"
    assert "currency: Field required" in run.view().waiting_on
    assert deploy(timed, version(dict), run).result(10) == "paid"


# Field 99 with an empty message: to this release, that is how a new member of a oneof looks.
NEW_MEMBER = b"\x9a\x06\x00"
ENDED_IN_A_NEW_WAY = wire.HistoryEntry.StepEnded.FromString(b"\x08\x01" + NEW_MEMBER)
STARTED = wire.HistoryRecord(entry={"number": 1, "started": {"rules": 2}})
FIRST_STEP = wire.HistoryRecord(step={"number": 1, "kind": wire.STEP_KIND_SIGNAL, "target": "go"})


@pytest.mark.parametrize(
    ("records", "what"),
    [
        (
            [wire.HistoryRecord(entry={"number": 1, "started": {"rules": 99}})],
            "a version of the workflow rules",
        ),
        ([STARTED, wire.HistoryRecord.FromString(NEW_MEMBER)], "a record of a kind"),
        ([STARTED, wire.HistoryRecord(step={"number": 1, "kind": 99})], "a step of a kind"),
        ([STARTED, FIRST_STEP, wire.HistoryRecord(entry={"number": 2})], "an event of a kind"),
        (
            [STARTED, FIRST_STEP, wire.HistoryRecord(entry={"number": 2, "step_ended": ENDED_IN_A_NEW_WAY})],
            "a step with a kind of outcome",
        ),
    ],
)
def test_a_history_from_a_later_release_stalls_the_workflow_and_cancels_nothing(records, what):
    app = App()

    @app.workflow
    async def main():
        with suppress(asyncio.CancelledError):
            await workflow.wait_for_signal("go")
        return "taken for a cancellation"

    turn = {"entry_count": sum(each.HasField("entry") for each in records) + 1, "records": records}
    result = Turns(0).take(main, Attempt(Task(turn=turn), lambda _: None), read=None)
    assert result.turn.WhichOneof("end") == "stalled"
    assert f"has {what} that this release of Perdure does not know; upgrade the worker" in result.turn.stalled


def test_a_history_is_not_given_to_a_worker_that_would_misread_it(cluster):
    with cluster.__class__(cluster.server, cluster.folder) as newer:
        newer.serve(serving(without_discount))
        run = cluster.start("main")
        stage_when(run, "accept", "WAITING_FOR_SIGNAL")

    run.signal("accept")

    def ask_as_an_older_worker():
        assert cluster.raw.lease_all("main", workflow=True) == []

    def check():
        assert "upgrade every worker that serves 'main'" in run.view().stages["main"].waiting_on

    check_while_stalled(run, "main", check, ask_as_an_older_worker)
    cluster.serve(serving(without_discount))
    assert run.result(30) == 100


class Order(BaseModel):
    item: str
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


@dataclass
class Parcel:
    orders: list[Order]
    id: uuid.UUID = field(default_factory=uuid.uuid4)


def test_defaults_that_a_model_makes_up_are_the_same_on_every_replay(timed):
    @timed.handler
    def pack():
        return {"orders": [{"item": "lamp"}]}

    @timed.app.workflow
    async def child(order: Order):
        parcel, signalled = (
            await workflow.call("pack", returns=Parcel),
            await workflow.wait_for_signal("s", Order),
        )
        workflow.values["ids"] = ids = [str(each.id) for each in (order, parcel, parcel.orders[0], signalled)]
        await workflow.wait_for_signal("go")
        return [ids, sorted(order.model_fields_set)]

    @timed.app.workflow
    async def main():
        return await workflow.call("child", {"item": "lamp", "unknown": 1})

    run = timed.start(main)
    run.signal("s", {"item": "bulb"})
    timed.advance()
    published = run.view().values["ids"]
    run = deploy(timed, timed.app, run)
    run.signal("go")
    assert run.result(10) == [published, ["item"]]
    assert run.view().stages["child"].input == {"item": "lamp", "id": published[0], "unknown": 1}
    replay(timed.app, run.history())


class Declined(Failure):
    def __init__(self, bank):
        super().__init__(f"{bank} said no", code="DECLINED")


class Stolen(Declined):
    pass


def test_a_workflow_catches_a_handlers_own_class_of_failure_also_through_a_child(timed):
    @timed.handler
    def pay():
        raise Stolen("the bank")

    @timed.app.workflow
    async def child():
        await pay()

    @timed.app.workflow
    async def main():
        try:
            await child()
        except Declined as declined:
            return [type(declined).__name__, declined.code, str(declined)]

    assert timed.start(main).result(10) == ["Stolen", "DECLINED", "the bank said no"]


def test_a_timed_wait_raises_a_failure_that_is_also_a_timeout_error(timed):
    @timed.app.workflow
    async def main():
        try:
            await workflow.wait_for_signal("never", timeout=5)
        except TimeoutError as error:
            return [isinstance(error, Failure), error.code]

    assert timed.start(main).result(10) == [True, "TIMEOUT"]


def test_retry_on_takes_exception_classes_and_their_names(timed):
    @timed.handler
    def fail():
        raise ConnectionResetError

    matches = [["ConnectionError"], [ConnectionError], OSError, ["TRANSPORT_UNAVAILABLE"]]
    for on in [*matches, [ValueError, "KeyError", Declined]]:
        view = timed.start(Pipeline("p").stage("s", fail, retry=Retry(max_retries=1, on=on))).wait(10)
        assert len(view.stages["s"].attempts) == (2 if on in matches else 1), on


def test_a_started_run_has_the_labels_that_limits_go_by(timed):
    @timed.app.workflow
    async def main():
        return await workflow.start("unserved", labels={"kind": "child"})

    run = timed.start(main, labels={"tenant": "t", "kind": "parent"})
    assert timed.client.get_run(run.result(10)).view().labels == {"tenant": "t", "kind": "child"}


@dataclass
class Capture:
    order: str


@dataclass
class Refund:
    order: str


def test_an_input_that_becomes_another_member_of_its_union_does_not_fit_the_history(timed):
    def version(command):
        app = App()

        @app.handler
        def settle(command: Capture | Refund): ...

        @app.workflow
        async def main():
            await settle(command("o1"))

        return app

    timed.app = version(Capture)
    history = timed.start("main").history()
    with pytest.raises(HistoryMismatch, match="its input was a Capture and is now a Refund"):
        replay(version(Refund), history)


def test_work_that_the_end_of_the_code_drops_is_in_the_log(timed):
    @timed.app.workflow
    async def main():
        asyncio.create_task(workflow.call("unserved"))

    run = timed.start(main)
    run.result(10)
    [line] = run.logs(level="WARNING")
    assert "awaited 1 of its steps" in line.message


@pytest.mark.parametrize("later", ["raises", "continues"])
@pytest.mark.parametrize("return_exceptions", [False, True])
def test_gather_hides_no_continuation_and_no_error_that_comes_after_it_has_raised(
    timed, work, later, return_exceptions
):
    async def slow():
        await asyncio.sleep(60)
        return {}["sku"] if later == "raises" else workflow.continue_as_new(False)

    @timed.app.workflow
    async def main(is_first: bool):
        if not is_first:
            return "continued"
        with suppress(Failure):
            await asyncio.gather(work("broken"), slow(), return_exceptions=return_exceptions)
        await asyncio.sleep(120)
        return "given to the code"

    work.broken.add("broken")
    view = timed.start(main, True).wait(10)
    seen = view.error.message if view.error else view.stages["main"].output
    expected = "given to the code" if return_exceptions else "KeyError: 'sku'"
    assert seen == ("continued" if later == "continues" else expected)


def test_a_cache_does_not_let_a_stalled_workflow_through_at_its_next_try(timed):
    reference = cache(lambda: uuid.uuid4().hex)

    @timed.app.workflow
    async def main():
        return reference()

    run = timed.start(main)
    timed.advance(600)
    assert run.view().stages["main"].status == "STALLED"
