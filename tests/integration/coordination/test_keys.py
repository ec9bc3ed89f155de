"""At most one run of a key is under way, and `if_open` says what another start does."""

import asyncio
import re

import pytest

from perdure import Conflict, Debounce, InvalidRequest, Pipeline, RunStatus, Stage, workflow
from perdure._shared import limits
from tests.support.timed import HOUR


def finish(timed, *runs):
    for run in runs:
        run.signal("go")
        timed.advance()


def test_a_second_start_is_a_conflict_that_names_the_run_until_that_run_has_ended(timed, job):
    first = timed.start(job, "a", key="k")
    with pytest.raises(Conflict, match=f"key 'k' of 'job' has an open run, {first.id}"):
        timed.start(job, "b", key="k")
    assert [(each.id, each.key) for each in timed.client.runs()] == [(first.id, "k")]

    finish(timed, first)
    assert not timed.start(job, "b", key="k").existed


@pytest.mark.parametrize("end", ["fail", "cancel"])
def test_any_end_frees_the_key(timed, job, end):
    first = timed.start(job, "a", key="k")
    first.signal("go", "fail") if end == "fail" else first.cancel()
    first.wait(10)
    assert timed.client.current_run(job, "k") is None
    assert not timed.start(job, "b", key="k").existed


def test_a_key_belongs_to_one_name(timed, job, events):
    timed.start(job, "a", key="k")
    timed.start(job, "b", key="other")
    timed.start(Pipeline("another").stage("job", job, "c"), key="k")
    assert events == ["a begins", "b begins", "c begins"]
    assert len(timed.client.runs(key="k")) == 2
    assert len(timed.client.runs(key="k", name="job", status="RUNNING")) == 1


def test_use_returns_the_open_run(timed, job):
    first = timed.start(job, "a", key="k", if_open="use")
    second = timed.start(job, "b", key="k", if_open="use")
    assert (first.existed, second.existed, second.id) == (False, True, first.id)
    assert timed.client.current_run(job, "k").id == timed.client.current_run("job", "k").id == first.id
    finish(timed, first)
    assert second.result(10) == "a"


def test_queued_runs_go_first_in_first_out_and_say_what_they_wait_for(timed, job, events):
    a, b, c = (timed.start(job, name, key="k", if_open="queue") for name in "abc")
    assert b.view().waiting_on == f"waiting for its turn: run {a.id} has key 'k'"
    view = c.view()
    assert view.waiting_on.endswith("and 1 run is ahead of this one")
    assert (view.is_waiting_for_turn, view.waiting_behind, view.stages["job"].waiting_on) == (
        True,
        a.id,
        view.waiting_on,
    )

    finish(timed, c, b)
    assert events == ["a begins"]
    finish(timed, a)
    assert events == [f"{name} {what}" for name in "abc" for what in ("begins", "ends")]


def test_a_waiting_run_can_be_cancelled_and_never_begins(timed, job, events):
    a, b, c = (timed.start(job, name, key="k", if_open="queue") for name in "abc")
    b.cancel()
    assert b.view().status is RunStatus.CANCELLED
    b.delete()
    finish(timed, a)
    assert (events[-1], timed.client.current_run(job, "k").id) == ("c begins", c.id)


def test_the_timers_of_a_waiting_run_count_from_its_turn(timed, job):
    first = timed.start(Pipeline("p").sleep("nap", HOUR), key="k")
    second = timed.start(Pipeline("p").wait_for_signal("go", timeout=60), key="k", if_open="queue")
    timed.advance(HOUR + 59)
    assert (first.view().is_terminal, second.view().is_terminal) == (True, False)
    timed.advance(1)
    assert second.view().error.code == "TIMEOUT"


def test_replace_cancels_every_open_run_and_begins_once_they_have_compensated(timed, job, events):
    a = timed.start(job, "a", key="k")
    b = timed.start(job, "b", key="k", if_open="queue")
    c = timed.start(job, "c", key="k", if_open="replace")
    d = timed.start(job, "d", key="k", if_open="replace")
    assert [run.view().status for run in (a, b, c)] == ["CANCELLING", "CANCELLED", "CANCELLED"]
    assert "which is being cancelled" in d.view().waiting_on
    assert timed.client.current_run(job, "k").id == timed.start(job, "e", key="k", if_open="use").id == d.id

    timed.advance(10)
    assert events == ["a begins", "a compensated", "d begins"]


def test_a_delayed_run_has_its_key_unless_it_queues(timed, job, events):
    timed.start(job, "a", key="k", delay=60)
    with pytest.raises(Conflict):
        timed.start(job, "b", key="k")

    late = timed.start(job, "late", key="q", if_open="queue", delay=60)
    early = timed.start(job, "early", key="q", if_open="queue")
    assert "delayed until" in late.view().waiting_on
    timed.advance(60)
    assert (events, late.view().waiting_behind) == (["early begins", "a begins"], early.id)


def test_a_delayed_run_that_is_to_queue_counts_as_open_and_can_be_replaced(timed, job, events):
    late = timed.start(job, "late", key="k", if_open="queue", delay=60)
    assert (
        timed.client.current_run(job, "k").id == timed.start(job, "b", key="k", if_open="use").id == late.id
    )
    with pytest.raises(Conflict, match=late.id):
        timed.start(job, "c", key="k")

    early = timed.start(job, "early", key="k", if_open="queue")
    assert timed.client.current_run(job, "k").id == early.id
    new = timed.start(job, "new", key="k", if_open="replace")
    later = timed.start(job, "later", key="k", if_open="queue", delay=60)
    timed.advance(60)
    finish(timed, new, later)
    assert late.view().status is RunStatus.CANCELLED
    assert [each for each in events if "begins" in each] == ["early begins", "new begins", "later begins"]


@pytest.mark.parametrize("if_open", ["use", "queue", "replace"])
def test_a_repeated_request_gets_the_same_run_and_does_nothing_again(timed, job, if_open):
    timed.start(job, "a", key="k", idempotency_key="first")
    options = {"key": "k", "if_open": if_open, "idempotency_key": "second", "signal": ("hello", 1)}
    run = timed.start(job, "b", **options)
    again = timed.start(job, "b", **options)
    assert (again.id, again.existed, run.view().unread_signal_count) == (run.id, True, 1)
    assert run.view().status is RunStatus.RUNNING
    assert timed.client.find_run("second").id == run.id
    with pytest.raises(Conflict, match="different request"):
        timed.start(job, "b", **options | {"signal": ("hello", 2)})

    run.cancel(force=True)
    assert timed.start(job, "b", **options).id == run.id
    run.delete()
    assert timed.start(job, "b", **options).id != run.id


def test_a_rerun_waits_for_its_turn_again(timed, note, events):
    broken = {"a"}

    @timed.handler
    def work(name: str):
        assert name not in broken

    @timed.app.workflow
    async def sync(name: str):
        await work(name)
        await note(name)
        await asyncio.sleep(60)

    a = timed.start(sync, "a", key="k")
    b = timed.start(sync, "b", key="k")
    broken.clear()
    a.rerun()
    timed.advance(59)
    assert (events, a.view().waiting_behind) == (["b"], b.id)
    timed.advance(1)
    assert events == ["b", "a"]


def test_a_skip_that_reopens_a_run_waits_for_its_turn_too(timed, note, events):
    pipeline = Pipeline("p").wait_for_signal("go", timeout=1).stage("after", note, "after")
    first = timed.start(pipeline, key="k")
    timed.advance(1)
    second = timed.start(Pipeline("p").sleep("nap", 60), key="k")
    first.skip("go")
    timed.advance()
    assert (events, first.view().waiting_behind) == ([], second.id)
    first.result(10)
    assert events == ["after"]


def test_a_paused_run_keeps_its_place(timed, job, events):
    a, b, c = (timed.start(job, name, key="k", if_open="queue") for name in "abc")
    b.pause()
    finish(timed, a)
    assert (events[-1], "which is paused" in c.view().waiting_on) == ("a ends", True)
    b.resume()
    timed.advance()
    assert events[-1] == "b begins"


def test_a_queue_outlasts_a_restart(timed, job, events):
    ids = [timed.start(job, name, key="k", if_open="queue").id for name in "abc"]
    timed.restart(after=HOUR)
    finish(timed, *map(timed.client.get_run, ids))
    assert events == [f"{name} {what}" for name in "abc" for what in ("begins", "ends")]


@pytest.mark.slow
def test_a_run_that_is_too_large_for_one_transaction_waits_for_its_turn(timed, job):
    wide = Pipeline("job").add(*(Stage.sleep(f"s{number}", 1, depends_on=[]) for number in range(2_000)))
    first = timed.start(job, "a", key="k")
    second = timed.start(wide, key="k", if_open="queue", idempotency_key="wide")
    timed.advance(5)
    assert second.view().waiting_behind == first.id

    third = timed.start(wide, key="k", if_open="replace")
    third.result(60)
    assert [run.view().status for run in (first, second)] == ["CANCELLED", "CANCELLED"]
    assert timed.start(wide, key="k", if_open="queue", idempotency_key="wide").id == second.id


def test_a_full_queue_refuses_more(timed, job, monkeypatch):
    monkeypatch.setattr(limits, "RUNS_BEHIND_KEY", 2)
    runs = [timed.start(job, name, key="k", if_open="queue") for name in "abc"]
    with pytest.raises(Conflict, match="key 'k' of 'job' already has 2 waiting runs, which is the limit"):
        timed.start(job, "d", key="k", if_open="queue")
    finish(timed, runs[0])
    timed.start(job, "d", key="k", if_open="queue")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"if_open": "use"}, "if_open needs a key"),
        ({"signal": ("go", 1)}, "signal needs a key"),
        ({"debounce": Debounce(1)}, "debounce needs a key"),
        ({"key": ""}, "key must not be blank"),
        ({"key": 7}, "key must be a string"),
        ({"key": "k" * 256}, "over the limit of 255"),
        ({"key": "k", "if_open": "wait"}, "if_open must be 'fail', 'use', 'queue' or 'replace', not 'wait'"),
        ({"key": "k", "signal": "go"}, "signal must be a pair"),
        ({"key": "k", "signal": ("go", "x" * 2**21)}, "the signal's payload is"),
        ({"key": "k", "debounce": 10}, "debounce must be a Debounce"),
        ({"key": "k", "debounce": Debounce(1), "if_open": "use"}, "if_open does not go with debounce"),
        ({"key": "k", "debounce": Debounce(1), "signal": ("go", 1)}, "signal does not go with debounce"),
        ({"key": "k", "debounce": Debounce(1), "delay": 1}, "delay does not go with debounce"),
        (
            {"key": "k", "debounce": Debounce(10, longest=5)},
            "debounce.longest (5) is below debounce.quiet (10)",
        ),
        ({"key": "k", "debounce": Debounce(1, count=0)}, "debounce.count must be at least 1"),
        ({"key": "k", "debounce": Debounce(1, keep="first")}, "debounce.keep must be"),
        ({"key": "k", "debounce": Debounce(1, keep="all")}, "keep='all' gives 'job' a list of inputs"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_options_are_refused_by_name(timed, job, options, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        timed.start(job, "a", **options)
    assert timed.client.runs() == []


class TestStartOrSignal:
    @pytest.fixture
    def session(self, timed):
        @timed.app.workflow
        async def session(user: str):
            """Reads two clicks, and then takes a second to end."""
            clicks = [await workflow.wait_for_signal("click", timeout=60) for _ in range(2)]
            await asyncio.sleep(1)
            return [user, workflow.values.get("token"), *clicks]

        return session

    def test_one_call_starts_the_run_or_signals_it(self, timed, session):
        first = timed.start(session, "ann", key="u", signal=("click", 1))
        second = timed.start(session, "ann", key="u", signal=("click", 2))
        assert (first.existed, second.existed, second.result(10)) == (False, True, ["ann", None, 1, 2])

    def test_successors_get_the_unread_messages_and_go_ahead_of_the_queue(self, timed, session):
        first = timed.start(session, "ann", key="u", signal=("click", 1), secrets={"token": "hush-hush"})
        for click in range(2, 7):
            timed.start(session, "other", key="u", signal=("click", click))
        first.signal("plain")
        queued = timed.start(session, "bob", key="u", if_open="queue")
        timed.advance(3)

        second = timed.client.get_run(first.view().successor)
        third = timed.client.get_run(second.view().successor)
        assert [run.result(10)[2:] for run in (first, second, third)] == [[1, 2], [3, 4], [5, 6]]
        assert third.result()[:2] == ["ann", "hush-hush"]
        assert third.view().stages["session"].output[1] == "[REDACTED]"
        assert [each.name for each in first.view().unread_signals] == ["plain"]
        assert (third.view().successor, timed.client.current_run(session, "u").id) == (None, queued.id)

    def test_the_secrets_of_a_start_are_masked_in_the_run_that_it_signals(self, timed, session):
        timed.start(session, "ann", key="u")
        run = timed.start(
            session, "ann", key="u", signal=("click", "hush-hush"), secrets={"token": "hush-hush"}
        )
        assert run.view().stages["click"].output == "[REDACTED]"

    def test_a_successor_that_reads_none_lists_them_and_gets_no_successor(self, timed, note, events):
        first = timed.start(note, "ran", key="u", signal=("click", 1))
        successor = timed.client.get_run(first.view().successor).view()
        assert (events, successor.successor, first.view().unread_signals) == (["ran", "ran"], None, [])
        assert [(each.name, each.payload) for each in successor.unread_signals] == [("click", 1)]

    def test_a_message_that_nobody_reads_does_not_cost_a_later_one_its_successor(self, timed):
        nap = Pipeline("p").sleep("nap", 1)
        timed.start(nap, key="u", signal=("old", 1))
        timed.advance(1)
        timed.start(nap, key="u", signal=("new", 2))
        timed.advance(HOUR)
        runs = [timed.client.get_run(each.id).view() for each in reversed(timed.client.runs())]
        assert [[each.name for each in run.unread_signals] for run in runs] == [[], ["old"], ["new"]]

    def test_a_successor_has_the_first_input_of_a_run_that_continued_as_new(self, timed):
        @timed.app.workflow
        async def count(number: int):
            await workflow.wait_for_signal("click")
            if number == 0:
                workflow.continue_as_new(1)
            await asyncio.sleep(1)
            return number

        first, *_ = [timed.start(count, 0, key="u", signal=("click", each)) for each in range(3)]
        timed.advance(1)
        successor = timed.client.get_run(first.view().successor)
        assert (first.result(), successor.view().waiting_on) == (
            1,
            "stage 'click': waiting for signal 'click'",
        )

    def test_a_message_goes_to_a_new_run_if_the_open_one_is_being_cancelled(self, timed, job):
        first = timed.start(job, "a", key="u")
        first.cancel()
        second = timed.start(job, "b", key="u", signal=("go", None))
        assert (second.existed, second.result(10)) == (False, "b")

    def test_a_failed_run_keeps_its_messages_for_a_rerun(self, timed):
        pipeline = Pipeline("p").wait_for_signal("gate", timeout=1).wait_for_signal("click")
        run = timed.start(pipeline, key="u", signal=("click", 7))
        timed.advance(1)
        assert (run.view().successor, run.view().unread_signal_count) == (None, 1)
        run.skip("gate")
        assert run.result(10) == 7


def test_a_start_passes_over_a_waiting_run_that_is_being_cancelled(timed, job):
    waiting = timed.start(job, "waiting", key="k", signal=("go", "fail"))
    waiting.wait(10)
    holder = timed.start(job, "holder", key="k")
    waiting.rerun()
    timed.advance()
    waiting.cancel()
    holder.cancel()
    assert waiting.view().status == "CANCELLING"

    new = timed.start(job, "new", key="k", signal=("go", None))
    assert (new.existed, timed.client.current_run(job, "k").id) == (False, new.id)
    assert new.result(10) == "new"


def test_a_run_that_completes_without_ever_having_its_key_still_gets_a_successor(timed, job):
    holder = timed.start(job, "holder", key="k")
    skipped = timed.start(job, "skipped", key="k", if_open="queue", signal=("go", None))
    skipped.skip("job")
    finish(timed, holder)
    assert timed.client.get_run(skipped.view().successor).result(10) == "skipped"
