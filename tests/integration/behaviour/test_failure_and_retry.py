import asyncio
import sys
import time
from datetime import timedelta

import pytest
from pydantic import BaseModel

from perdure import Context, ErrorCode, Failure, InvalidRequest, Pipeline, Retry, Stage
from tests.support.cluster import outcomes, stage_when

AT_ONCE = Retry(max_retries=2, interval=0)


class Line(BaseModel):
    price: int


class Order(BaseModel):
    lines: list[Line]


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError


def delay_of(stage):
    return (stage.next_retry_at - stage.attempts[-1].ended_at).total_seconds()


@pytest.mark.parametrize(
    ("error", "code", "attempts"),
    [
        *[(Failure("no", code=code), code, 1) for code in list(ErrorCode)[:5]],
        *[(Failure("no", code=code), code, 3) for code in list(ErrorCode)[5:]],
        (Failure("no", code="CARD_DECLINED"), "CARD_DECLINED", 3),
        (Failure("no", code="CARD_DECLINED", retryable=False), "CARD_DECLINED", 1),
        (Failure("no", code=ErrorCode.INVALID_STATE, retryable=True), "INVALID_STATE", 1),
        (ExceptionGroup("tasks", [KeyError(), Failure("no", code="INVALID_STATE")]), "INVALID_STATE", 1),
        (TimeoutError(), "TIMEOUT", 3),
        (ConnectionResetError(), "TRANSPORT_UNAVAILABLE", 3),
        (KeyError("x"), "UNHANDLED_EXCEPTION", 3),
        (SystemExit(1), "UNHANDLED_EXCEPTION", 3),
        (asyncio.CancelledError(), "UNHANDLED_EXCEPTION", 3),
        (Unspeakable(), "UNHANDLED_EXCEPTION", 3),
        (ValueError("\0 \ud800 " * 1_000_000), "UNHANDLED_EXCEPTION", 3),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, BaseException) else None,
)
def test_a_failures_code_decides_whether_it_is_retried(cluster, error, code, attempts):
    @cluster.handler(retry=AT_ONCE)
    def on_a_thread():
        raise error

    @cluster.handler(retry=AT_ONCE)
    async def on_the_loop():
        raise error

    view = cluster.finish(Pipeline("p").stage("a", on_a_thread).stage("b", on_the_loop, depends_on=[]))
    for stage in view.stages.values():
        assert (stage.status, stage.error.code, len(stage.attempts)) == ("FAILED", code, attempts)
        assert stage.error.disposition == ("TERMINAL" if attempts == 1 else "RETRYABLE")
        assert stage.retry_count == attempts - 1


def test_a_failure_keeps_its_message_details_and_the_handlers_traceback(cluster):
    @cluster.handler
    def decline():
        raise Failure("The card was declined.", code="CARD", details={"bank": "05"})

    error = cluster.finish(decline).stages["decline"].error
    assert (error.message, error.details) == ("The card was declined.", {"bank": "05"})
    assert error.traceback.splitlines()[1].startswith(f'  File "{__file__}"')


def test_details_that_cannot_be_sent_do_not_lose_the_failure(cluster):
    @cluster.handler
    def decline():
        raise Failure("Declined.", code="CARD", details=object())

    error = cluster.finish(decline).error
    assert error.code == "CARD"
    assert error.message.startswith("Declined. (part of this failure was dropped: details: ")


def test_an_input_that_does_not_fit_fails_before_the_handler_runs(cluster):
    @cluster.handler(retry=AT_ONCE)
    def take(order: Order):
        sys.exit("must not run")

    stage = cluster.finish(take, {"lines": [{"price": 1}, {"price": "dear"}]}).stages["take"]
    assert (stage.error.code, len(stage.attempts)) == ("VALIDATION_ERROR", 1)
    assert stage.error.message.startswith("input.lines[1].price: Input should be a valid integer")


@pytest.mark.parametrize(
    ("output", "message"),
    [({"x": [float("nan")]}, "output.x[0]: JSON has no NaN"), ("text", "output cannot be encoded")],
)
def test_an_output_that_cannot_be_encoded_is_a_validation_error(cluster, output, message):
    @cluster.handler(retry=AT_ONCE)
    def give() -> dict[str, list[float]]:
        return output

    stage = cluster.finish(give).stages["give"]
    assert (stage.error.code, len(stage.attempts)) == ("VALIDATION_ERROR", 1)
    assert stage.error.message.startswith(message)


@pytest.mark.parametrize(
    ("retry", "executions"),
    [
        (None, 1),
        (Retry(max_retries=4, interval=0), 5),
        (Retry(interval=0, on=["BROKEN"]), 4),
        (Retry(interval=0, on=[ErrorCode.TIMEOUT]), 1),
        (Retry(interval=0, on=[]), 1),
    ],
)
def test_retry_bounds_the_executions(cluster, retry, executions):
    run = cluster.start(Pipeline("p").stage("a", "h", retry=retry))
    while tasks := cluster.raw.lease_all():
        cluster.raw.fail(tasks[0])

    assert outcomes(run.wait(10).stages["a"]) == ["FAILED"] * executions


@pytest.mark.parametrize(
    ("options", "fourth_delay"),
    [
        ({"backoff": "fixed"}, 100),
        ({"backoff": "linear"}, 400),
        ({}, 800),
        ({"max_interval": timedelta(minutes=5)}, 300),
    ],
)
def test_the_delay_follows_the_backoff(cluster, options, fourth_delay):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h", retry=Retry(9, interval=100, jitter=False, **options)))
    for _ in range(3):
        raw.fail(raw.lease(), retry_after_seconds=0)
    raw.fail(raw.lease())

    stage = run.view().stages["a"]
    assert delay_of(stage) == pytest.approx(fourth_delay, abs=0.001)
    assert stage.waiting_on.startswith("retry 4 of 9 at ")
    assert stage.waiting_on.endswith(f"{stage.next_retry_at:%H:%M:%S} UTC")
    assert raw.ready() == {}


@pytest.mark.parametrize(("interval", "cap"), [(1, 300), (20, 600)])
def test_the_default_cap_is_the_larger_of_300_seconds_and_30_intervals(cluster, interval, cap):
    raw = cluster.raw
    run = cluster.start(Pipeline("p").stage("a", "h", retry=Retry(99, interval=interval, jitter=False)))
    for _ in range(15):
        raw.fail(raw.lease(), retry_after_seconds=0)
    raw.fail(raw.lease())

    stage = run.view().stages["a"]
    assert delay_of(stage) == pytest.approx(cap, abs=0.001)
    assert [attempt.number for attempt in stage.attempts] == list(range(1, 17))


def test_jitter_varies_the_delay_by_a_fifth(cluster):
    stages = [Stage(f"s{n}", "h", depends_on=[], retry=Retry(interval=100)) for n in range(60)]
    run = cluster.start(Pipeline("p").add(*stages))
    for task in cluster.raw.lease_all():
        cluster.raw.fail(task)

    delays = [delay_of(stage) for stage in run.view().stages.values()]
    assert 80 <= min(delays) < 95
    assert 105 < max(delays) <= 120


def test_retry_after_replaces_the_delay_uncapped(cluster):
    @cluster.handler(retry=Retry(interval=1, max_interval=2))
    def limited():
        raise Failure("slow down", code=ErrorCode.RATE_LIMIT_EXCEEDED, retry_after=timedelta(hours=2))

    stage = stage_when(cluster.start(limited), "limited", "RETRY_SCHEDULED")
    assert delay_of(stage) == pytest.approx(7200, abs=0.001)


def test_a_retry_runs_when_its_time_comes_with_the_same_idempotency_key(cluster):
    seen = []

    @cluster.handler(retry=Retry(interval=0.3, jitter=False))
    def flaky(ctx: Context):
        seen.append((ctx.idempotency_key, ctx.execution_id))
        if ctx.attempt == 1:
            raise ConnectionError

    view = cluster.finish(Pipeline("p").stage("a", flaky).stage("b", flaky))
    first, second = view.stages["a"].attempts
    assert (second.started_at - first.ended_at).total_seconds() >= 0.299
    assert view.stages["a"].error is None

    keys, execution_ids = zip(*seen, strict=True)
    assert keys[0] == keys[1] != keys[2] == keys[3]
    assert list(execution_ids) == [
        each.execution_id for stage in view.stages.values() for each in stage.attempts
    ]
    assert len(set(execution_ids)) == 4


def test_a_cap_below_the_interval_is_refused(cluster):
    retry = Retry(interval=10, max_interval=5)
    with pytest.raises(InvalidRequest, match=r"stage 'a': retry.max_interval \(5\) is below retry.interval"):
        cluster.start(Pipeline("p").stage("a", "h", retry=retry))
    with pytest.raises(InvalidRequest, match=r"handler 'x': retry\.max_interval"):
        cluster.handler(name="x", retry=retry)(lambda: None)


def test_a_timeout_counts_from_the_lease_and_is_per_attempt(cluster):
    @cluster.handler(timeout=1, retry=AT_ONCE, slots=1)
    async def slow(ctx: Context):
        assert 0 < ctx.cancellation.remaining <= 1
        if ctx.stage == "first" and ctx.attempt < 3:
            await asyncio.sleep(60)

    view = cluster.finish(Pipeline("p").stage("first", slow).stage("queued", slow, depends_on=[]))
    assert outcomes(view.stages["first"]) == ["TIMED_OUT", "TIMED_OUT", "SUCCEEDED"]
    assert view.stages["first"].attempts[0].error.code == "TIMEOUT"
    assert outcomes(view.stages["queued"]) == ["SUCCEEDED"]


@pytest.mark.slow
def test_progress_keeps_an_attempt_alive_and_reaches_the_next(cluster):
    @cluster.handler(progress_timeout=1.5, retry=AT_ONCE)
    def crawl(ctx: Context):
        if ctx.progress:
            return ctx.progress
        for row in range(20):
            ctx.save_progress({"row": row})
            time.sleep(0.1)
        return ctx.cancellation.wait(60)

    stage = cluster.finish(crawl).stages["crawl"]
    assert stage.output == stage.progress == {"row": 19}
    assert stage.attempts[0].error.message == "the attempt saved no progress for 1.5 s"


def test_a_handlers_options_are_defaults_that_a_stages_own_beat(cluster):
    @cluster.handler(name="Flaky", retry=AT_ONCE, timeout=600)
    def flaky(ctx: Context):
        raise Failure(str(round(ctx.cancellation.remaining, -2)))

    pipeline = Pipeline("p").stage("object", flaky).stage("name", "Flaky", depends_on=[])
    view = cluster.finish(pipeline.stage("own", "Flaky", depends_on=[], retry=Retry(0), timeout=300))

    assert [(len(stage.attempts), stage.error.message) for stage in view.stages.values()] == [
        (3, "600.0"),
        (3, "600.0"),
        (1, "300.0"),
    ]
