import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psycopg
import pytest

from lib.processes import PERDURE, Process, Server, wait_until
from perdure import AsyncClient, Client
from perdure.v1.log_service_pb2 import ListLogsRequest
from perdure_server.core.ids import Ids
from tests.support.raw import refused


def said(*messages):
    return [{"message": str(message)} for message in messages]


def last_words(text):
    return [line.split()[-1] for line in text.splitlines()]


def test_tail_gives_the_last_lines_oldest_first_across_pages(cluster, invoke, key):
    run = cluster.start(key)
    cluster.raw.succeed(cluster.raw.lease(key), notes={"logs": said(*range(1300))})

    assert last_words(invoke("logs", run.id, "--tail", 2).stdout) == ["1298", "1299"]
    assert last_words(invoke("logs", run.id, "-n", 1200, "-f").stdout) == [str(n) for n in range(100, 1300)]
    assert len(invoke("logs", run.id, "--follow", "--json").stdout.splitlines()) == 1300
    assert json.loads(invoke("logs", run.id, "--tail", 0, "--json").stdout) == []


def test_following_a_run_prints_each_line_once_and_ends_after_its_last(cluster, key):
    run = cluster.start(key)
    cluster.raw.heartbeat(task := cluster.raw.lease(key), logs=said("old", "recent"))

    with Process(*PERDURE, "logs", run.id, "-f", "-n", 1, "--address", cluster.address) as following:
        following.wait_for_output("recent")
        cluster.raw.heartbeat(task, logs=said("live"))
        following.wait_for_output("live")
        cluster.raw.succeed(task, notes={"logs": said(*range(1100))})

        assert following.wait() == 0
        assert last_words(following.output) == ["recent", "live", *map(str, range(1100))]


async def test_the_applications_lines_are_followed_by_label(cluster, key):
    cluster.client.log("first", labels={"of": key})

    async with AsyncClient(cluster.address) as client:
        lines = client.follow_logs(labels={"of": key})
        assert (await anext(lines)).message == "first"
        await client.log("another's")
        await client.log("second", labels={"of": key})
        assert (await anext(lines)).message == "second"


def test_a_mark_is_answered_with_only_what_is_new(cluster, key):
    def read(**fields):
        reply = cluster.raw.logs.ListLogs(ListLogsRequest(labels={"of": key}, **fields))
        return [entry.message for entry in reply.entries], reply.mark

    cluster.client.log("first", labels={"of": key})
    _, mark = read()
    cluster.client.log("second", labels={"of": key})

    assert (read(after_mark=mark)[0], read(until_mark=mark)[0]) == (["second"], ["first"])
    with refused("INVALID_ARGUMENT", "after_mark"):
        read(after_mark="nonsense")


def test_a_line_that_another_server_commits_late_is_not_missed(postgres):
    db = postgres.new_database()
    insert = """INSERT INTO perdure_logs (app, run_id, id, position, attempt, time, level, labels, message)
        VALUES ('default', '', %s, 0, 0, 0, 2, '{}', 'late')"""

    with Server(db) as server, Client(server.address) as client, psycopg.connect(db) as slow_server:
        slow_server.execute(insert, [Ids.first_at(time.time() - 5) + "0" * 12])
        client.log("prompt")
        lines = client.follow_logs()
        assert next(lines).message == "prompt"

        slow_server.commit()
        client.log("last")
        assert [line.message for line in islice(lines, 2)] == ["late", "last"]


@pytest.mark.slow
def test_lines_written_through_several_servers_at_once_are_each_followed_once(postgres):
    db = postgres.new_database()

    def write(address, name):
        with Client(address) as client:
            for number in range(400):
                client.log(f"{name}-{number}")

    with Server(db) as one, Server(db) as other, ThreadPoolExecutor(6) as pool:
        with Process(*PERDURE, "logs", "--follow", "--address", one.address) as following:
            list(pool.map(write, [one.address, other.address] * 3, "abcdef"))
            wait_until(lambda: len(following.output.splitlines()) >= 2400)
            following.send(signal.SIGINT)
            assert following.wait() == 130

        assert sorted(last_words(following.output)) == sorted(
            f"{a}-{n}" for a in "abcdef" for n in range(400)
        )
