import pytest

from perdure import Context, Failure, InvalidRequest, Pipeline, Poll, Retry, Stage
from tests.support.cluster import outcomes, statuses
from tests.support.timed import at

CONDITIONS = [
    (Poll("parcel.state", "delivered"), {"parcel": {"state": "DELIVERED"}}, True),
    (Poll("parcel.state", "delivered"), {"parcel": {"state": "sent"}}, False),
    (Poll("items.1.ok", True), {"items": [{}, {"ok": "TRUE"}]}, True),
    (Poll("ok", "TRUE"), {"ok": True}, True),
    (Poll("ok", False), {"ok": False}, True),
    (Poll("code", 200), {"code": "200"}, True),
    (Poll("code", "200"), {"code": 200}, True),
    (Poll(equals=100), 100.0, True),
    (Poll("job.steps.0.done", 100.0), {"job": {"steps": [{"done": 100}]}}, True),
    (Poll(equals=10**22), 1e22, True),
    (Poll(equals=2**53), 2**53 + 1, False),
    (Poll(equals=1), True, False),
    (Poll(equals=True), 1, False),
    (Poll(equals="1.1"), "1.10", False),
    (Poll("0", "x"), {"0": "x"}, True),
    (Poll(equals="done"), "Done", True),
    (Poll(equals="done"), {"state": "done"}, False),
    (Poll("items.2"), {"items": [1, 2]}, False),
    (Poll("items.-1"), {"items": [1, 2]}, False),
    (Poll("a.b"), {"a": "text"}, False),
    (Poll("absent", "null"), {}, False),
    *[(Poll("v"), {"v": nothing}, False) for nothing in (None, False, "", " \t", [], {})],
    *[(Poll("v"), {"v": something}, True) for something in (0, "false", True, [None], {"a": None})],
]


def polled(handler, poll, **options):
    return Pipeline("p").stage("fetch", handler, poll=poll, **options)


def test_the_server_judges_the_condition_for_a_worker_in_any_language(cluster):
    stages = [Stage(str(n), "h", depends_on=[], poll=poll) for n, (poll, _, _) in enumerate(CONDITIONS)]
    run = cluster.start(Pipeline("p").add(*stages))
    for task in cluster.raw.lease_all():
        cluster.raw.succeed(task, CONDITIONS[int(task.stage)][1])

    views = run.view().stages.values()
    assert [view.status for view in views] == ["COMPLETED" if met else "SLEEPING" for *_, met in CONDITIONS]
    assert [view.output for view in views] == [output for _, output, _ in CONDITIONS]


def test_it_fetches_every_interval_with_its_patches_and_only_the_last_fetchs_appends(timed):
    @timed.handler
    def track(ctx: Context):
        ctx.values["fetches"] = ctx.values.get("fetches", 0) + 1
        ctx.append(Stage("notify", "echo"))
        return {"state": "delivered" if ctx.values["fetches"] == 4 else "sent", "n": ctx.values["fetches"]}

    run = timed.start(polled(track, Poll("state", "delivered", interval=600, timeout=7200)))
    timed.advance(700)
    stage = run.view().stages["fetch"]
    assert (stage.status, stage.poll_count, stage.poll_started_at) == ("SLEEPING", 2, at(0))
    assert stage.waiting_on == "poll 3 at 00:20:00 UTC, timing out at 02:00:00 UTC"

    assert run.result(10) == {"state": "delivered", "n": 4}
    view = run.view()
    assert [attempt.started_at for attempt in view.stages["fetch"].attempts] == [
        at(n * 600) for n in range(4)
    ]
    assert (view.stages["fetch"].retry_count, list(view.stages)) == (0, ["fetch", "notify"])


def test_min_attempts_delays_the_condition_and_a_short_interval_is_raised(timed):
    timed.handler(name="ready", poll=Poll(interval=0.01, min_attempts=3))(lambda: True)

    view = timed.start("ready").wait(10)
    assert (view.stages["ready"].poll_count, view.ended_at) == (3, at(2))


def test_with_no_poll_a_handler_runs_once(timed):
    timed.handler(name="nothing")(lambda: None)
    stage = timed.start("nothing").wait(10).stages["nothing"]
    assert (stage.status, len(stage.attempts), stage.poll_count) == ("COMPLETED", 1, 0)


def test_the_timeout_counts_from_the_first_attempt_and_keeps_the_last_output(timed):
    timed.handler(name="never", retry=Retry())(lambda ctx: {"attempt": ctx.attempt})
    pipeline = (
        Pipeline("p").sleep("nap", 1000).stage("fetch", "never", poll=Poll("done", interval=10, timeout=25))
    )

    stage = timed.start(pipeline).wait(10).stages["fetch"]
    assert (stage.error.code, stage.output, stage.ended_at) == ("TIMEOUT", {"attempt": 3}, at(1025))


def test_the_timeout_also_comes_while_no_worker_fetches_or_a_retry_waits(timed):
    poll = Poll("done", interval=10, timeout=100)
    run = timed.start(
        polled("h", poll).stage("retrying", "h", depends_on=[], poll=poll, retry=Retry(interval=500))
    )
    tasks = timed.raw.ready()
    timed.raw.succeed(tasks["fetch"])
    timed.raw.fail(tasks["retrying"])
    assert run.view().stages["retrying"].waiting_on == "its poll times out at 00:01:40 UTC"

    view = run.wait(10)
    assert [(stage.error.code, stage.ended_at) for stage in view.stages.values()] == [
        ("TIMEOUT", at(100))
    ] * 2


def test_the_timeout_cuts_a_fetch_that_is_running(cluster):
    run = cluster.start(polled("h", Poll("done", interval=1, timeout=1), retry=Retry()))
    task = cluster.raw.lease()
    assert not cluster.raw.heartbeat(task, wait=20)[0].held

    stage = run.wait(10).stages["fetch"]
    assert (outcomes(stage), stage.retry_count) == (["TIMED_OUT"], 0)
    assert "poll's condition was not met" in stage.error.message


def test_a_failed_fetch_goes_by_retry_and_does_not_count_as_a_poll(timed):
    @timed.handler
    def patchy(ctx: Context):
        if ctx.attempt in (2, 4, 6, 7):
            raise Failure("The carrier is down.")

    with_retry = timed.start(polled(patchy, Poll(), retry=Retry(max_retries=1))).wait(10).stages["fetch"]
    assert (with_retry.poll_count, with_retry.retry_count, len(with_retry.attempts)) == (3, 3, 7)
    assert statuses(timed.start(polled(patchy, Poll())).wait(10)) == {"fetch": "FAILED"}


@pytest.mark.parametrize(
    ("poll", "message"),
    [
        (Poll(interval=60, timeout=30), r"poll.timeout \(30\) is below poll.interval \(60\)"),
        (Poll(interval=-1), "poll.interval must be"),
        (Poll(min_attempts=0), "poll.min_attempts must be at least 1"),
        *[(Poll(path), "poll.path must be dotted") for path in ("", "a..b", "a.", "$.a", "items[0]")],
        (Poll(equals={"a": 1}), "poll.equals must be"),
    ],
)
def test_a_bad_poll_is_refused_naming_the_field(cluster, poll, message):
    with pytest.raises(InvalidRequest, match=f"stage 'fetch': {message}"):
        cluster.start(polled("h", poll))
