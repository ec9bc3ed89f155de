from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import Conflict, InvalidRequest, NotFound, Pipeline, Run, SignalResult, Stage
from tests.support.cluster import statuses
from tests.support.raw import outputs
from tests.support.timed import HOUR, at


def waits_for(signal, *names, **options):
    pipeline = Pipeline("p")
    for name in names:
        pipeline.wait_for_signal(name, signal=signal, **options)
    return pipeline


def test_a_signal_wakes_its_stage_in_the_same_transaction_with_its_payload_as_output(cluster):
    run = cluster.start(Pipeline("p").wait_for_signal("payment").stage("ship", "h"))
    assert run.view().waiting_on == "stage 'payment': waiting for signal 'payment'"

    assert run.signal("payment", {"cents": 2**70}) is SignalResult.DELIVERED
    assert outputs(cluster.raw.ready()["ship"]) == {"payment": {"cents": 2**70}}


def test_signals_are_buffered_by_name_first_in_first_out_and_each_goes_to_one_wait(timed):
    run = timed.start(
        Pipeline("p").sleep("nap", 60).add(*(Stage.wait_for_signal(name, signal="s") for name in "abc"))
    )
    sent = [run.signal("s", 1), run.signal("other", "x", id="o-1"), run.signal("s", 2)]
    assert sent == ["BUFFERED"] * 3

    timed.advance(60)
    assert [stage.output for stage in run.view().stages.values()] == [None, 1, 2, None]
    assert run.signal("s", 3) == "DELIVERED"

    view = run.wait(10)
    assert (view.stages["c"].output, view.unread_signal_count) == (3, 1)
    (unread,) = view.unread_signals
    assert (unread.name, unread.id, unread.payload, unread.sent_at) == ("other", "o-1", "x", at(0))


def test_parallel_waits_take_one_signal_each(cluster):
    run = cluster.start(waits_for("s", "a", "b", depends_on=[]))
    assert run.signal("s", 1) == "DELIVERED"
    assert statuses(run.view()) == {"a": "COMPLETED", "b": "WAITING_FOR_SIGNAL"}


def test_an_id_that_was_seen_is_a_duplicate_even_after_the_run_has_ended(cluster):
    run = cluster.start(waits_for("s", "a", "b"))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: run.signal("s", n, id="once"), range(16)))
    assert sorted(results) == ["DELIVERED"] + ["DUPLICATE"] * 15

    assert run.signal("another-name", id="once") == "BUFFERED"
    run.signal("s", "last")
    assert (run.result(10), run.signal("s", id="once")) == ("last", "DUPLICATE")


def test_a_signal_that_is_refused_changes_nothing(cluster):
    run = cluster.start(waits_for("s", "a"))
    before = run.view()
    with pytest.raises(InvalidRequest, match="payload is 3145730 bytes, over the limit"):
        run.signal("s", "x" * 3 * 2**20, id="kept-for-later")
    with pytest.raises(InvalidRequest, match="name must not be blank"):
        run.signal(" ")
    with pytest.raises(NotFound):
        Run(cluster.client, "nope").signal("s")
    assert run.view() == before

    assert run.signal("s", id="kept-for-later") == "DELIVERED"
    for _ in range(2):
        with pytest.raises(Conflict, match="already ended as COMPLETED"):
            run.signal("s", id="too-late")


def test_a_signal_against_its_timeout_in_both_orders(timed):
    pipeline = waits_for("s", "wait", timeout=HOUR).sleep("rest", HOUR, run_if_failed=True)
    early, late = timed.start(pipeline), timed.start(pipeline)
    assert late.view().stages["wait"].waiting_on == "waiting for signal 's', until 01:00:00 UTC"

    timed.advance(HOUR - 0.001)
    assert early.signal("s") == "DELIVERED"
    timed.advance(0.001)
    assert late.signal("s") == "BUFFERED"

    assert early.wait(10).status == "COMPLETED"
    assert (late.wait(10).error.code, late.view().unread_signal_count) == ("TIMEOUT", 1)


def test_a_signal_sent_just_as_its_stage_starts_waiting_is_delivered_once_and_at_once(cluster):
    pipeline = (
        Pipeline("p").stage("before", "h").wait_for_signal("a", signal="s").wait_for_signal("b", signal="s")
    )
    runs = {run.id: run for run in cluster.client.start_many([pipeline] * 30)}

    with ThreadPoolExecutor(8) as pool:
        for task in cluster.raw.lease_all():
            pool.submit(cluster.raw.succeed, task)
            pool.submit(runs[task.run_id].signal, "s", task.run_id)

    for run in runs.values():
        view = run.view()
        assert (view.stages["a"].output, view.stages["b"].status) == (run.id, "WAITING_FOR_SIGNAL")
        assert view.unread_signals == []


def test_an_unread_signal_is_masked(cluster):
    run = cluster.start("h", secrets={"token": "hunter2"})
    run.signal("s", {"auth": "Bearer hunter2"})
    assert run.view().unread_signals[0].payload == {"auth": "Bearer [REDACTED]"}
