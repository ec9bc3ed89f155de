from datetime import timedelta

import pytest

from perdure import Conflict, InvalidRequest, Pipeline
from tests.support.timed import DAY, at


def test_sleep_is_a_timer_that_holds_no_lease(timed):
    run = timed.start(
        Pipeline("p").sleep("cool-off", timedelta(days=30)).sleep("none", 0).stage("after", "echo")
    )
    stage = run.view().stages["cool-off"]
    assert (stage.status, stage.attempts, stage.waiting_on) == (
        "SLEEPING",
        [],
        "sleeping until 2030-01-31 00:00:00 UTC",
    )

    timed.advance(30 * DAY - 1)
    assert not run.view().is_terminal
    assert (run.result(10), run.view().ended_at) == ({"none": None}, at(30 * DAY))


def test_a_delayed_run_begins_nothing_until_its_time(timed):
    pipeline = (
        Pipeline("p")
        .stage("work", "echo")
        .sleep("nap", 10, depends_on=[])
        .wait_for_signal("s", depends_on=[])
    )
    run = timed.start(pipeline, delay=60, idempotency_key="k")
    assert run.view().waiting_on == "stage 'work': the run's start is delayed until 00:01:00 UTC"
    assert run.signal("s") == "BUFFERED"

    assert [stage.ended_at for stage in run.wait(10).stages.values()] == [at(60), at(70), at(60)]
    with pytest.raises(Conflict):
        timed.start(pipeline, delay=61, idempotency_key="k")
    with pytest.raises(InvalidRequest, match="delay must be at least 0"):
        timed.start(pipeline, delay=-1)
