"""A call shares the inbox with signals, and gets exactly one answer."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from pydantic import BaseModel

from perdure import Conflict, Failure, InvalidRequest, NotFound, Pipeline, workflow
from perdure._shared import limits
from perdure.testing import replay


class Item(BaseModel):
    name: str
    price: Decimal = Decimal(1)


class SoldOut(Failure):
    pass


@pytest.fixture
def cart(timed):
    @timed.app.workflow
    async def cart(items: list[Item] | None = None):
        items = items or []
        while True:
            message = await workflow.receive({"add": Item, "checkout": None, "renew": None, "ignore": None})
            if message.name == "checkout":
                message.reply(sum(item.price for item in items))
                return [item.name for item in items]
            if message.name == "renew":
                workflow.continue_as_new(items)
            if message.name == "add" and message.payload.name == "gold":
                message.refuse(SoldOut("no gold", code="SOLD_OUT", details={"left": 0}))
            elif message.name == "add":
                items.append(message.payload)
                message.reply(len(items))

    return cart


def leave(run, name, payload=None, **options):
    """Send a call that can't be answered yet."""
    with pytest.raises(TimeoutError, match=f"has not answered call '{name}'"):
        run.call(name, payload, timeout=0, **options)


def test_a_call_gets_the_reply_as_its_type(timed, cart):
    run = timed.start(cart)
    assert run.call("add", Item(name="tea", price=Decimal("2.50")), returns=int) == 1
    assert run.call("add", {"name": "jam"}) == 2
    assert run.call("checkout", returns=Decimal) == Decimal("3.50")
    assert run.result(10) == ["tea", "jam"]
    replay(timed.app, run.history())


def test_a_refusal_raises_the_failure_and_the_workflow_goes_on(timed, cart):
    run = timed.start(cart)
    with pytest.raises(SoldOut) as raised:
        run.call("add", Item(name="gold"))
    assert (raised.value.message, raised.value.code, raised.value.details) == (
        "no gold",
        "SOLD_OUT",
        {"left": 0},
    )
    assert run.call("add", Item(name="tea")) == 1


def test_a_payload_that_does_not_fit_is_refused_and_changes_nothing(timed, cart):
    run = timed.start(cart)
    for _ in range(2):
        with pytest.raises(InvalidRequest, match=r"call 'add' was refused: payload\.name: Field required"):
            run.call("add", {"title": "tea"}, id="bad")
    assert (run.call("add", Item(name="tea")), run.view().unread_signals) == (1, [])
    replay(timed.app, run.history())


def test_calls_are_stored_with_no_worker_and_read_in_order_with_signals(timed, cart):
    run = timed.start(cart)
    run.pause()
    run.signal("add", Item(name="a"))
    leave(run, "add", Item(name="b"), id="b")
    run.signal("add", Item(name="c"))
    leave(run, "checkout")
    run.signal("add", Item(name="late"))
    assert [each.is_call for each in run.view().unread_signals] == [True, False, True, False]

    timed.restart(after=1)
    run = timed.client.get_run(run.id)
    run.resume()
    assert (run.result(10), run.call("add", Item(name="b"), id="b")) == (["a", "b", "c"], 2)


def test_receive_takes_the_oldest_of_its_names_and_leaves_the_others(timed):
    @timed.app.workflow
    async def pick():
        await asyncio.sleep(1)
        return [(await workflow.receive({"b": int, "a": int})).payload for _ in range(2)]

    run = timed.start(pick)
    for number, name in enumerate("cbab"):
        run.signal(name, number)
    assert run.result(10) == [1, 2]


def test_receive_times_out_and_says_what_it_waits_for(timed):
    @timed.app.workflow
    async def wait():
        try:
            await workflow.receive({"a": int, "b": int}, timeout=60)
        except TimeoutError:
            return "nothing came"

    run = timed.start(wait)
    assert "waiting for signal 'a' or 'b', until 00:01:00" in run.view().waiting_on
    assert run.result(10) == "nothing came"


def test_the_same_id_gets_the_same_answer_after_continue_as_new_a_restart_and_a_rerun(timed, cart):
    run = timed.start(cart)
    assert run.call("add", Item(name="tea"), id="1") == 1
    run.signal("renew")
    assert run.call("add", Item(name="jam"), id="2") == 2
    timed.restart(after=1)
    run = timed.client.get_run(run.id)
    run.signal("checkout")
    assert run.result(10) == ["tea", "jam"]
    run.rerun("cart")
    assert run.result(10) == ["tea", "jam"]
    assert [run.call("add", Item(name="x"), id=each) for each in "12"] == [1, 2]


def test_calls_that_wait_through_continue_as_new_are_answered(timed, cart):
    run = timed.start(cart)
    run.pause()
    run.signal("renew")
    leave(run, "add", Item(name="tea"), id="1")
    run.resume()
    assert run.call("add", Item(name="tea"), id="1") == 1


def test_a_call_that_the_code_drops_when_it_continues_as_new_is_a_conflict(timed, cart):
    with pytest.raises(Conflict, match="continued as new without answering"):
        timed.start(cart).call("renew")


@pytest.mark.parametrize("end", ["checkout", "cancel"])
def test_calls_that_are_open_when_the_run_ends_are_conflicts_for_good(timed, cart, end):
    run = timed.start(cart)
    leave(run, "ignore", id="taken")
    leave(run, "unknown", id="unread")
    timed.advance()
    run.signal("checkout") if end == "checkout" else run.cancel()
    run.wait(10)
    with pytest.raises(Conflict, match="has already ended"):
        run.call("add", Item(name="late"))

    run.rerun("cart", force=True)
    timed.advance()
    for name, id in (("ignore", "taken"), ("unknown", "unread")):
        with pytest.raises(Conflict, match="ended without answering"):
            run.call(name, id=id)
    assert run.view().unread_signals == []


def test_a_call_that_failed_its_workflow_is_not_delivered_to_the_rerun(timed, events):
    @timed.app.workflow
    async def fragile():
        message = await workflow.receive("divide", int)
        message.reply(12 // message.payload)
        return message.payload

    run = timed.start(fragile)
    with pytest.raises(Conflict):
        run.call("divide", 0)
    run.rerun()
    assert (run.call("divide", 4), run.result(10)) == (3, 4)


def test_a_reply_can_come_later_from_any_task_and_only_the_first_counts(timed, note):
    @timed.app.workflow
    async def barrier():
        waiting = [await workflow.receive("arrive", str) for _ in range(3)]
        await note("all here")
        for message in waiting:
            message.reply(message.payload * 100_000)
            message.reply("again")
        await asyncio.sleep(1)

    run = timed.start(barrier)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda name: run.call("arrive", name), "abc")) == [
            each * 100_000 for each in "abc"
        ]
    assert "answered twice" in run.logs()[0].message


def test_a_call_whose_wait_lost_a_race_goes_to_the_next_wait(timed):
    @timed.app.workflow
    async def race():
        tasks = [asyncio.create_task(workflow.receive(name)) for name in ("stop", "ask")]
        await asyncio.sleep(1)
        tasks[1].cancel()
        (await workflow.receive("ask")).reply("from the second wait")

    assert timed.start(race).call("ask") == "from the second wait"


def test_a_call_that_a_background_task_has_answered_is_not_read_again(timed):
    @timed.app.workflow
    async def serve():
        async def answer():
            (await workflow.receive("ask")).reply(1)
            return "nobody reads this"

        task = asyncio.create_task(answer())
        await asyncio.sleep(1)
        del task

    run = timed.client.start(serve, key="k", signal=("ask", None))
    assert (run.wait(10).unread_signals, run.view().successor) == ([], None)


def test_bad_calls_are_refused(timed, cart, monkeypatch):
    run = timed.start(Pipeline("p").wait_for_signal("never"))
    run.signal("hello", id="1")
    with pytest.raises(Conflict, match="already used for a signal"):
        run.call("hello", id="1")
    with pytest.raises(InvalidRequest, match="the call's name must not be blank"):
        run.call("")

    monkeypatch.setattr(limits, "UNANSWERED_CALLS", 1)
    leave(run, "first")
    with pytest.raises(Conflict, match="1 unanswered calls, which is the limit"):
        run.call("second")
    run.cancel()
    run.delete()
    with pytest.raises(NotFound):
        run.call("third")


def test_a_reply_that_a_deploy_has_moved_to_an_earlier_point_is_still_given(timed):
    replies_first = False

    @timed.app.workflow
    async def desk():
        while message := await workflow.receive("ask"):
            if replies_first:
                message.reply("early")
            await asyncio.sleep(10)
            if not replies_first:
                message.reply("late")

    run = timed.start(desk)
    leave(run, "ask", id="a")
    timed.advance()
    replies_first = True
    timed.restart(after=20)
    assert timed.client.get_run(run.id).call("ask", id="a", timeout=10) == "early"


def test_a_run_that_is_rerun_while_it_compensates_for_a_skip_keeps_its_unread_calls(timed, job):
    run = timed.start(job, "a")
    leave(run, "unknown", id="unread")
    timed.advance()
    run.skip("job")
    run.rerun("job")
    timed.advance(100)
    leave(run, "unknown", id="unread")


@pytest.mark.parametrize("then", ["returns", "raises", "continues", "waits"])
@pytest.mark.slow
def test_answers_that_are_too_large_for_one_turn_all_arrive(timed, then):
    @timed.app.workflow
    async def crowd(count: int):
        for message in [await workflow.receive("ask") for _ in range(count)]:
            message.reply("x" * 2_000_000)
        if then == "raises":
            raise Failure("enough")
        if then == "continues" and count:
            workflow.continue_as_new(0)
        if then == "waits":
            await asyncio.sleep(10)

    run, ids = timed.start(crowd, 17), [f"call-{number}" for number in range(17)]
    for id in ids:
        leave(run, "ask", id=id)
    assert run.wait(30).status == ("FAILED" if then == "raises" else "COMPLETED")
    assert {len(run.call("ask", id=id)) for id in ids} == {2_000_000}
