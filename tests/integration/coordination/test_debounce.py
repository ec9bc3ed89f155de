"""Every debounced start is in exactly one window, and gets that window's run."""

import asyncio
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from perdure import Context, Debounce, InvalidRequest, Pipeline, workflow
from perdure._shared import limits
from perdure_server.engine import engine
from perdure_server.engine.bounds import Bounds
from tests.support.timed import START


@pytest.fixture
def index(timed):
    @timed.app.workflow
    async def index(given):
        """Takes 100 s, and returns when it began and with which input."""
        began = (workflow.now() - START).total_seconds()
        await asyncio.sleep(100)
        return [began, given]

    return index


def start_each(timed, work, debounce, inputs, every=0):
    runs = []
    for each in inputs:
        runs.append(timed.start(work, each, key="k", debounce=debounce))
        timed.advance(every)
    return runs


def results(runs):
    return [run.result(10) for run in {run.id: run for run in runs}.values()]


def test_the_run_begins_after_a_quiet_spell_with_the_last_input(timed, index):
    runs = start_each(timed, index, Debounce(quiet=10), "abc", every=9)
    assert [run.existed for run in runs] == [False, True, True]
    assert runs[0].view().waiting_on.startswith("debouncing 3 starts; the run is due at 00:00:28 UTC")
    assert results(runs) == [[28, "c"]]


def test_longest_ends_a_window_and_the_next_queues_behind_it(timed, index):
    runs = start_each(timed, index, Debounce(quiet=10, longest=20, keep="all"), "abcde", every=9)
    assert results(runs) == [[20, ["a", "b", "c"]], [120, ["d", "e"]]]


def test_count_closes_a_window_at_once(timed, index):
    runs = start_each(timed, index, Debounce(quiet=1000, count=2, keep="all"), [1, None, 3, 4, 5])
    assert results(runs) == [[0, [1, None]], [100, [3, 4]], [1000, [5]]]


def test_a_window_that_waits_for_its_key_goes_on_collecting(timed, index):
    runs = start_each(timed, index, Debounce(quiet=1, keep="all"), "abcd", every=20)
    assert results(runs) == [[1, ["a"]], [101, ["b", "c", "d"]]]


def test_a_window_closes_early_rather_than_pass_the_payload_limit(timed):
    @timed.handler
    def sizes(texts: list[str]):
        return [len(text) for text in texts]

    third = limits.PAYLOAD_BYTES // 3
    runs = start_each(
        timed, sizes, Debounce(quiet=10, keep="all"), ["x" * (third + each) for each in range(3)]
    )
    assert runs[0].view().is_terminal
    assert results(runs) == [[third, third + 1], [third + 2]]


def test_many_inputs_arrive_in_order_across_a_restart(timed, index):
    debounce, inputs = Debounce(quiet=10, keep="all"), [f"document {number} " * 20 for number in range(60)]
    start_each(timed, index, debounce, inputs[:30])
    timed.restart(after=1)
    assert results(start_each(timed, index, debounce, inputs[30:])) == [[11, inputs]]


class Reading(BaseModel):
    at: datetime
    value: Decimal | str


def test_each_input_keeps_its_types(timed, events):
    @timed.handler
    def collect(readings: list[Reading]):
        events.extend(readings)

    sent = [
        Reading(at=datetime(2030, 6, 1, tzinfo=ZoneInfo(zone)), value=value)
        for zone in ("Europe/Oslo", "Asia/Tokyo")
        for value in (Decimal("1.5"), "1.5", "1.5")
    ]
    results(start_each(timed, collect, Debounce(quiet=1, keep="all"), sent))
    assert [(each, each.at.tzinfo) for each in events] == [(each, each.at.tzinfo) for each in sent]


def test_a_repeated_request_is_counted_once(timed, index):
    options = {"key": "k", "debounce": Debounce(quiet=10, keep="all")}
    runs = [timed.start(index, each, idempotency_key=each, **options) for each in "abab"]
    assert results(runs) == [[10, ["a", "b"]]]
    assert timed.start(index, "b", idempotency_key="b", **options).id == runs[0].id


def test_later_labels_and_values_are_laid_over_earlier_ones(timed):
    @timed.handler
    def read(ctx: Context):
        return dict(ctx.values)

    timed.start(read, key="k", debounce=Debounce(10), values={"a": 1, "b": 1}, labels={"by": "ann"})
    run = timed.start(read, key="k", debounce=Debounce(10), values={"b": 2}, labels={"by": "bob"})
    assert run.result(10) == {"a": 1, "b": 2}
    assert [len(timed.client.runs(labels={"by": name})) for name in ("ann", "bob")] == [0, 1]


def test_a_start_with_other_stages_opens_the_next_window(timed, note, events):
    one = Pipeline("p").stage("first", note, "one")
    two = Pipeline("p").stage("first", note, "two").stage("second", note, "three")
    results([timed.start(each, key="k", debounce=Debounce(10)) for each in (one, two)])
    assert events == ["one", "two", "three"]


@pytest.mark.parametrize("size", [5_000, 20_000])
def test_a_window_begins_when_its_key_is_freed_whatever_its_begin_costs(timed, index, monkeypatch, size):
    monkeypatch.setattr(engine, "Bounds", lambda: Bounds(part=60_000))
    timed.restart(after=0)
    timed.start(index, "first", key="k")
    inputs = [f"{number}" * size for number in range(10)]
    runs = start_each(timed, index, Debounce(1, keep="all"), inputs)
    assert results(runs) == [[100, inputs]]


def test_an_item_that_does_not_fit_is_refused_and_spares_its_window(timed):
    @timed.handler
    def total(numbers: list[int]) -> int:
        return sum(numbers)

    debounce = Debounce(1, keep="all")
    run = timed.start(total, 1, key="k", debounce=debounce)
    with pytest.raises(InvalidRequest, match="input: Input should be a valid integer"):
        timed.start(total, "oops", key="k", debounce=debounce)
    timed.start(total, 2, key="k", debounce=debounce)
    assert run.result(10) == 3


def test_a_cancelled_window_shows_its_inputs_and_can_be_rerun(timed, index):
    debounce = Debounce(quiet=10, keep="all")
    cancelled, _ = start_each(timed, index, debounce, "ab")
    cancelled.cancel()
    (following,) = start_each(timed, index, debounce, "c")
    assert cancelled.view().stages["index"].input == ["a", "b"]
    cancelled.rerun()
    assert results([following, cancelled]) == [[10, ["c"]], [110, ["a", "b"]]]
