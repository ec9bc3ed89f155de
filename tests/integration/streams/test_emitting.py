"""Chunks are stored in order and once, and those of work that is done again are withdrawn."""

import asyncio
import signal
import threading
import time
from dataclasses import dataclass

import pytest

from lib.processes import wait_until
from perdure import (
    AsyncClient,
    Conflict,
    Context,
    Failure,
    InvalidRequest,
    NotFound,
    Pipeline,
    Poll,
    Retry,
    RunFailed,
    Stage,
    workflow,
)
from perdure._shared import limits
from perdure.testing import make_context, replay
from tests.support.cluster import outcomes, stage_when
from tests.support.raw import stage
from tests.support.streams import standing


def values(run, *name, **options):
    return [each.value for each in run.stream(*name, **options)]


def stored(run, name="output"):
    """The chunks that an open run has now."""
    found = []
    with pytest.raises(TimeoutError, match=f"stream '{name}' of run {run.id} has not ended after 0 s"):
        found.extend(run.stream(name, timeout=0))
    return found


def texts(*given):
    return [{"value_json": f'"{each}"'} for each in given]


def test_a_reader_gets_each_stream_in_order_and_resumes_from_any_offset(timed):
    @timed.handler
    def count(to: int, ctx: Context):
        for number in range(to):
            ctx.emit(number)
            ctx.emit({"half": number / 2}, stream="halves")

    run = timed.start(count, 2_500)
    chunks = list(run.stream())
    assert [(each.value, each.stage, each.is_reset) for each in chunks] == [
        (n, "count", False) for n in range(2_500)
    ]
    assert values(run, after=chunks[1_200].offset) == list(range(1_201, 2_500))
    assert values(run, after=chunks[-1].offset) == values(run, "other") == []
    assert values(run, "halves")[:2] == [{"half": 0}, {"half": 0.5}]
    assert run.streams() == ["halves", "output"]

    run.delete()
    with pytest.raises(NotFound):
        values(run)


def test_a_reader_gets_each_chunk_while_the_handler_is_at_work(cluster):
    seen = threading.Semaphore(0)

    @cluster.handler
    def talk(ctx: Context):
        for word in ["one", "two", "three"]:
            ctx.emit(word)
            assert seen.acquire(timeout=60)

    @cluster.app.workflow
    async def chat():
        await talk()

    for work in (talk, chat):
        words = []
        for chunk in cluster.start(work).stream(timeout=60):
            words.append(chunk.value)
            seen.release()
        assert words == ["one", "two", "three"]


async def test_an_async_client_follows_an_async_handler(cluster):
    @cluster.handler
    async def talk(ctx: Context):
        for number in range(50):
            ctx.emit(number)
            await asyncio.sleep(0)

    cluster.serve()
    async with AsyncClient(cluster.address) as client:
        run = await client.start(talk)
        assert [each.value async for each in run.stream(timeout=60)] == list(range(50))


def test_a_retry_withdraws_the_chunks_since_the_last_progress(cluster):
    has_read = threading.Event()

    @cluster.handler(retry=Retry(1, interval=0))
    def write(ctx: Context):
        if ctx.progress is None:
            ctx.emit("kept")
            ctx.save_progress(1)
        ctx.emit(f"try {ctx.attempt}")
        if ctx.attempt == 1:
            assert has_read.wait(60)
            raise Failure("once")

    run, got = cluster.start(write), []
    for chunk in run.stream(timeout=60):
        got.append(chunk)
        if chunk.value == "try 1":
            has_read.set()
    kept, void, reset, again = got
    assert (reset.is_reset, reset.stage, reset.value) == (True, "write", void.offset)
    assert standing(got) == ["kept", "try 2"]

    assert list(run.stream()) == [kept, again]
    assert list(run.stream(after=kept.offset)) == [again]
    assert list(run.stream(after=void.offset)) == [reset, again]


@pytest.mark.parametrize("count", [3, 3_000])
def test_a_later_reader_sees_neither_withdrawn_chunks_nor_their_resets(timed, count):
    @timed.handler(retry=Retry(2, interval=1))
    def write(ctx: Context):
        for number in range(count):
            ctx.emit(number)
            if number == 0 and ctx.progress is None:
                ctx.save_progress("begun")
        if ctx.attempt < 3:
            raise Failure("again")

    run = timed.start(write)
    assert [each.value for each in stored(run)] == [0]
    run.result(60)
    assert values(run) == [0, *range(count)]


def test_a_reset_leaves_the_chunks_of_other_stages(timed):
    raw = timed.raw
    run = timed.client.get_run(raw.start(stage("a", depends_on=[]), stage("b", depends_on=[])).run_id)
    tasks = raw.ready()
    for name in "abab":
        raw.heartbeat(tasks[name], chunks=texts(name))
    got = stored(run)
    raw.report(tasks["a"], released={})
    raw.succeed(raw.lease(), notes={"chunks": texts("A")})
    raw.succeed(tasks["b"])
    assert standing([*got, *run.stream(after=got[-1].offset)]) == values(run) == ["b", "b", "A"]


@pytest.mark.slow
def test_an_expired_lease_keeps_its_chunks_until_another_attempt_begins(own_cluster):
    cluster = own_cluster(lease_seconds=0.5)
    raw = cluster.raw
    late, lost = (
        cluster.client.get_run(raw.start(stage("s", handler)).run_id) for handler in ("late", "lost")
    )
    tasks = [raw.lease("late"), raw.lease("lost")]
    raw.heartbeat(*tasks, chunks=texts("first"))
    stage_when(late, "s", lambda view: outcomes(view) == ["LEASE_LOST"])

    assert raw.succeed(tasks[0], notes={"chunks": texts("last")}) == "ACCEPTED"
    second = raw.lease("lost")
    raw.heartbeat(tasks[1], chunks=texts("fenced"))
    raw.succeed(second, notes={"chunks": texts("second")})
    assert (values(late), values(lost)) == (["first", "last"], ["second"])


def test_repeated_notes_are_stored_once_and_missing_ones_cost_the_lease(timed):
    raw = timed.raw
    run = timed.client.get_run(raw.start(stage("s")).run_id)
    task, first = raw.lease(), {"chunks": texts("a"), "chunks_before": 0, "progress_json": "1"}
    raw.heartbeat(task, **first)
    raw.heartbeat(task, chunks=texts("a", "b"), chunks_before=0)
    raw.heartbeat(task, **first)
    assert [each.value for each in stored(run)] == ["a", "b"]

    assert raw.succeed(task, notes={"chunks_before": 3}) == "FENCED"
    timed.advance(60)
    raw.succeed(raw.lease(), notes={"chunks": texts("c"), "chunks_before": 0})
    assert values(run) == ["a", "c"]


@pytest.mark.parametrize("end", ["fail", "cancel"])
def test_a_stage_that_will_not_run_again_keeps_its_chunks_until_a_rerun(timed, end):
    raw = timed.raw
    run = timed.client.get_run(raw.start(stage("s")).run_id)
    raw.heartbeat(task := raw.lease(), chunks=texts("saved"), progress_json="1")
    raw.heartbeat(task, chunks=texts("half"))
    raw.fail(task) if end == "fail" else run.cancel()
    got = list(run.stream())
    assert standing(got) == ["saved", "half"]

    run.rerun("s")
    raw.succeed(raw.lease(), notes={"chunks": texts("whole")})
    assert standing([*got, *run.stream(after=got[-1].offset)]) == values(run) == ["whole"]


def test_each_fetch_of_a_poll_keeps_its_chunks(timed):
    @timed.handler(poll=Poll(interval=1))
    def fetch(ctx: Context):
        ctx.emit(ctx.attempt)
        return ctx.attempt == 3

    assert values(timed.start(fetch), timeout=60) == [1, 2, 3]


@pytest.mark.parametrize(
    ("value", "stream", "message"),
    [
        (object(), "output", "'object' objects have no JSON form"),
        ("x" * limits.CHUNK_BYTES, "output", "the chunk is 262146 bytes, over the limit"),
        ("fine", " ", "the stream's name must not be blank"),
        ("fine", 5, "the stream's name must be a string"),
    ],
    ids=range(4),
)
def test_a_bad_chunk_is_refused_where_it_is_emitted(value, stream, message):
    ctx = make_context()
    ctx.emit((1, 2))
    with pytest.raises(InvalidRequest, match=message):
        ctx.emit(value, stream)
    assert ctx.emitted == {"output": [[1, 2]]}


@pytest.mark.parametrize("as_step", [False, True])
def test_a_context_that_outlives_its_handler_refuses_what_it_could_not_send(timed, as_step):
    kept = []

    @timed.handler
    def leave(ctx: Context):
        kept.append(ctx)

    @timed.app.workflow
    async def flow():
        await leave()

    timed.start(flow if as_step else leave).result()
    for method in ("emit", "save_progress", "spawn", "append"):
        with pytest.raises(Conflict, match=f"ctx.{method} was called after the attempt .* had ended"):
            getattr(kept[0], method)(Stage("late", leave) if method in ("spawn", "append") else "late")


def test_a_negative_count_of_earlier_chunks_fails_the_attempt(timed):
    run = timed.client.get_run(timed.raw.start(stage("a")).run_id)
    timed.raw.heartbeat(timed.raw.lease(), chunks=[{"value_json": "1"}], chunks_before=-1)
    assert "chunks_before must be at least 0" in run.wait(60).error.message


def test_the_server_fails_an_attempt_for_a_bad_chunk_or_too_many(timed, monkeypatch):
    monkeypatch.setattr(limits, "CHUNKS", 3)
    for chunks, message in [
        ([{"value_json": "{"}], "a chunk is not valid JSON"),
        (texts(*"abcd"), "limit of 3 chunks"),
    ]:
        run = timed.client.get_run(timed.raw.start(stage("s")).run_id)
        assert not timed.raw.heartbeat(timed.raw.lease(), chunks=chunks)[0].held
        with pytest.raises(RunFailed, match=message):
            run.result()
        assert values(run) == []


@pytest.mark.parametrize(
    "options", [{"after": -1}, {"after": "3"}, {"name": ""}, {"timeout": "soon"}], ids=str
)
def test_bad_options_of_a_reader_are_refused_at_once(timed, options):
    with pytest.raises(InvalidRequest):
        timed.start(Pipeline("p").sleep("nap", 1)).stream(**options)


class TestWorkflows:
    def test_the_code_emits_once_through_replays_and_adding_an_emit_breaks_none(self, timed):
        emits = [False]

        @timed.app.workflow
        async def story():
            for part in ("begin", "middle", "end"):
                if emits[0] or part != "begin":
                    workflow.emit(part)
                await asyncio.sleep(10)

        run_id = timed.start(story).id
        emits[0] = True
        for _ in range(3):
            timed.restart(after=10)
        run = timed.client.get_run(run_id)
        assert values(run) == ["middle", "end"]
        replay(timed.app, run.history())

    def test_its_chunks_and_those_of_its_steps_are_in_the_order_of_the_code(self, timed):
        @timed.handler
        def say(number: int, ctx: Context):
            if number % 3:
                ctx.emit(f"step {number}")

        @timed.app.workflow
        async def story():
            for number in range(9):
                workflow.emit(f"before {number}")
                await say(number)

        expected = [text for n in range(9) for text in [f"before {n}", *[f"step {n}"] * (n % 3 > 0)]]
        assert values(timed.start(story)) == expected

    @pytest.mark.parametrize("how", ["retry", "rerun", "named step", "afresh"])
    def test_code_that_is_rewound_doubles_no_chunk(self, timed, how):
        tries = []

        @timed.handler
        def work(name: str, ctx: Context):
            ctx.emit(name)
            tries.append(name)
            if tries == ["first", "second"] and how != "named step":
                raise Failure("once")

        @timed.app.workflow(retry=Retry(1, interval=1) if how == "retry" else None)
        async def story():
            workflow.emit("begin")
            await work("first")
            workflow.emit("between")
            try:
                await work("second")
            except Failure:
                workflow.emit("sorry")
                raise
            workflow.emit("end")

        run = timed.start(story)
        got = stored(run) if how == "retry" else list(run.stream())
        if how != "retry":
            run.rerun({"rerun": None, "named step": "work#2", "afresh": "story"}[how])
        run.result(60)
        whole = ["begin", "first", "between", "second", "end"]
        assert standing([*got, *run.stream(after=got[-1].offset)]) == values(run) == whole

    @pytest.mark.parametrize("rerun", ["last", "story"])
    def test_a_step_whose_result_one_rerun_has_kept_loses_its_chunks_at_the_next(self, timed, rerun):
        tries = []

        @timed.handler
        def work(name: str, ctx: Context):
            ctx.emit(name)
            tries.append(name)
            if tries == ["first"]:
                raise Failure("once")

        @timed.app.workflow
        async def story():
            first = asyncio.ensure_future(work("first"))
            await asyncio.sleep(1)
            await work.options(name="last")("last")
            await first

        run = timed.start(story)
        run.wait(60)
        run.rerun()
        assert (values(run), tries) == (["last", "first"], ["first", "last", "first"])
        run.rerun(rerun, force=True)
        assert values(run) == ["first", "last"]

    def test_continuing_as_new_keeps_the_chunks_and_a_rerun_withdraws_only_the_last_round(self, timed):
        @timed.handler
        def say(number: int, ctx: Context):
            ctx.emit(f"step {number}")

        @timed.app.workflow
        async def count(number: int):
            workflow.emit(number)
            await say(number)
            if number < 24:
                workflow.continue_as_new(number + 1)

        run, expected = timed.start(count, 0), [each for n in range(25) for each in (n, f"step {n}")]
        assert values(run) == expected
        run.rerun("count")
        assert values(run) == expected

    def test_a_turn_that_catches_up_on_many_entries_sends_its_chunks_in_parts(self, timed):
        @timed.app.workflow
        async def loud():
            async def shout(number):
                await asyncio.sleep(1)
                workflow.emit([number, "x" * 200_000])

            await asyncio.gather(*map(shout, range(50)))

        assert [number for number, _ in values(timed.start(loud), timeout=60)] == list(range(50))

    def test_too_much_between_two_awaits_stalls_and_stores_nothing(self, timed):
        @timed.app.workflow
        async def loud():
            for _ in range(50):
                workflow.emit("x" * 200_000)

        run = timed.start(loud)
        assert "has emitted over 8 MiB without awaiting a step" in run.view().waiting_on
        assert stored(run) == []

    def test_an_entity_emits_to_the_run_of_its_call(self, timed):
        @timed.app.entity
        @dataclass
        class Echo:
            async def say(self, number: int) -> None:
                workflow.emit(number)

        runs = [timed.client.entity(Echo, "e").send(Echo.say, number) for number in range(20)]
        assert [values(run) for run in runs] == [[number] for number in range(20)]


@pytest.mark.slow
def test_a_producer_is_slowed_while_the_server_is_frozen_and_loses_nothing(own_cluster):
    cluster, go, emitted = own_cluster(), threading.Event(), []

    @cluster.handler
    def flood(ctx: Context):
        ctx.emit("begun")
        assert go.wait(60)
        for number in range(200):
            emitted.append(time.monotonic())
            ctx.emit([number, "x" * 100_000])

    reader = cluster.start(flood).stream(timeout=120)
    next(reader)
    cluster.server.send(signal.SIGSTOP)
    try:
        go.set()
        wait_until(lambda: emitted and time.monotonic() > emitted[-1] + 0.5, "the producer to wait")
        assert 40 <= len(emitted) <= 50
    finally:
        cluster.server.send(signal.SIGCONT)
    assert [each.value[0] for each in reader] == list(range(200))
