import logging
import threading

import pytest

from lib.processes import wait_until
from perdure import Context, InvalidRequest, NotFound, Pipeline, Retry


def test_lines_are_stored_with_their_attempt_and_visible_while_it_runs(cluster):
    seen = threading.Event()

    @cluster.handler(retry=Retry(interval=0))
    def talk(ctx: Context):
        ctx.log.debug("attempt %d", ctx.attempt)
        assert seen.wait(30)
        if ctx.attempt == 1 and ctx.stage == "a":
            try:
                {}["missing"]
            except KeyError:
                ctx.log.exception("lookup failed")
                raise

    run = cluster.start(Pipeline("p").stage("a", talk).stage("b", talk))
    assert [line.message for line in wait_until(run.logs)] == ["attempt 1"]
    seen.set()
    run.result(30)

    lines = run.logs()
    assert [(line.stage, line.attempt, line.level) for line in lines] == [
        ("a", 1, "DEBUG"),
        ("a", 1, "ERROR"),
        ("a", 2, "DEBUG"),
        ("b", 1, "DEBUG"),
    ]
    assert lines[1].message.endswith("KeyError: 'missing'")
    assert run.logs(stage="b") == lines[3:]
    assert run.logs(level="warning") == lines[1:2]
    with pytest.raises(NotFound, match="has no stage 'ghost'"):
        run.logs(stage="ghost")


def test_lines_past_the_limits_are_cut_with_a_marker(cluster):
    @cluster.handler
    def flood(ctx: Context):
        ctx.log.info("é" * 20_000)
        for n in range(2, 10_100):
            ctx.log.info("%d %s", n, "x" * 600)

    run = cluster.start(flood)
    run.result(60)

    first, *middle, last = (line.message for line in run.logs())
    assert first.endswith("é [cut]")
    assert len(first.encode()) <= 16 * 1024
    assert [int(message.split()[0]) for message in middle] == list(range(2, 10_001))
    assert last == "more than 10000 lines were logged [cut]"


def test_no_line_can_break_a_report(cluster):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    @cluster.handler
    def odd(ctx: Context):
        ctx.log.info("nul \0 and lone \ud800")
        ctx.log.info("%d items", "not a number")
        ctx.log.info(Unprintable())
        return "fine"

    run = cluster.start(odd)
    assert run.result(10) == "fine"
    assert [line.message for line in run.logs()] == [
        "nul \0 and lone \\ud800",
        "%d items (could not be formatted: TypeError)",
        "Unprintable (could not be formatted: RuntimeError)",
    ]


def test_a_numbered_line_that_is_sent_twice_is_stored_once(cluster):
    run = cluster.start("h")
    task = cluster.raw.lease()
    one, two = {"message": "one", "number": 1}, {"message": "two", "number": 2}

    cluster.raw.heartbeat(task, logs=[one])
    cluster.raw.succeed(task, notes={"logs": [one, two]})
    assert [line.message for line in run.logs()] == ["one", "two"]


def test_an_application_logs_outside_any_run(cluster):
    client, tag = cluster.client, str(cluster.folder)
    client.log("deployed", labels={"test": tag, "service": "api"})
    client.log("disk \0 low", level=logging.WARNING, labels={"test": tag, "service": "db"})

    lines = client.logs(labels={"test": tag})
    assert [(line.message, line.level, line.run_id) for line in lines] == [
        ("deployed", "INFO", None),
        ("disk \0 low", "WARNING", None),
    ]
    assert (
        client.logs(labels={"test": tag, "service": "api"})
        == client.logs(labels={"test": tag}, limit=1)
        == lines[:1]
    )
    assert client.logs(labels={"test": tag}, level="WARNING") == lines[1:]
    with pytest.raises(InvalidRequest, match="level must be one of"):
        client.log("x", level="loud")
