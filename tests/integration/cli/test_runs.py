import json
import os
import re
import socket

import pytest

from perdure import Context, Failure, Pipeline, Policy
from tests.support.cluster import perdure

HOSTILE = "[bold red]x[/] \x1b[2J\x07\nforged line"


@pytest.mark.slow
def test_runs_lists_and_filters(cluster):
    label = f"test={cluster.folder}"
    labels = dict([label.split("=")])
    waiting = cluster.start("never-offered", labels=labels)
    cancelled = cluster.start("other", labels=labels)
    cancelled.cancel()

    heading, newest, oldest = cluster.cli("runs", "--label", label).stdout.splitlines()
    assert heading.split()[:3] == ["ID", "NAME", "STATUS"]
    assert newest.split()[:4] == [cancelled.id, "other", "CANCELLED", "1"]
    assert oldest.endswith("no worker serves handler 'never-offered'")

    running = json.loads(cluster.cli("runs", "--label", label, "--status", "running", "--json").stdout)
    assert [run["id"] for run in running] == [waiting.id]
    assert "raise --limit" in cluster.cli("runs", "--label", label, "--limit", 1).stderr
    assert "status must be one of RUNNING" in cluster.cli("runs", "--status", "busy").stderr


def test_runs_are_filtered_by_when_they_started(cluster, invoke, key):
    def listed(*flags):
        return [run["id"] for run in json.loads(invoke("runs", "--name", key, "--json", *flags).stdout)]

    older, newer = cluster.start(key), cluster.start(key)
    first, second = older.view().created_at, newer.view().created_at
    between = (first + (second - first) / 2).isoformat()

    assert (listed("--since", "1h"), listed("--until", "1h")) == ([newer.id, older.id], [])
    assert (listed("--since", between), listed("--until", between)) == ([newer.id], [older.id])
    assert (listed("--since", "29990102"), listed("--until", "29990102")) == ([], [newer.id, older.id])
    assert "--since takes how long ago" in invoke("runs", "--since", "yesterday", code=1).stderr


def test_a_run_that_waits_for_its_turn_is_listed_as_queued_but_keeps_its_status(cluster, invoke, key):
    cluster.client.policies.put(Policy(key, pipeline=key, open_runs=1))
    cluster.callback(cluster.client.policies.delete, key)
    for options in ({"key": "a"}, {"key": "a", "if_open": "queue"}, {"key": "b", "delay": 600}, {}):
        cluster.start(key, **options)

    words = ["runs", "--name", key, "--status", "running"]
    assert [line.split()[2] for line in invoke(*words).stdout.splitlines()[1:]] == [
        *["QUEUED"] * 3,
        "RUNNING",
    ]
    assert [run["status"] for run in json.loads(invoke(*words, "--json").stdout)] == ["RUNNING"] * 4


def test_no_command_lets_users_text_drive_the_terminal(cluster, invoke, key):
    cluster.start("other")
    backwards = f"{key}\u202e[/]"
    pipeline = Pipeline(backwards, labels={"a": backwards}, values={"v": HOSTILE + "\x9b"})
    run = cluster.start(pipeline.approval(backwards, message=HOSTILE), idempotency_key=backwards)
    cluster.client.log(HOSTILE, labels={"of": backwards})

    printed = [
        invoke("runs", "--name", backwards),
        invoke("show", backwards),
        invoke("logs", "--label", f"of={backwards}"),
        invoke("reject", run.id, backwards, "--reason", HOSTILE),
        invoke("approve", run.id, backwards, code=1),
        invoke("show", run.id, "--all"),
        invoke("show", run.id, "--json"),
        invoke("watch", run.id, code=1),
        invoke("rerun", run.id, "--dry-run"),
        invoke("show", run.id[0], code=1),
    ]
    for result in printed:
        assert "\\u202e[/]" in result.output
        assert not re.search("[\x1b\x07\x9b\u202e]|\nforged", result.output)


@pytest.mark.slow
def test_show_and_logs_print_users_text_as_text(cluster):
    @cluster.handler
    def shout(ctx: Context):
        ctx.log.warning(HOSTILE)
        raise Failure(HOSTILE, code="LOUD")

    run = cluster.start(Pipeline("[link=x]p").stage("[red]a", shout).stage("b", shout))
    run.wait(10)

    in_colour = {**os.environ, "FORCE_COLOR": "1"}
    shown, logged = (
        perdure(word, run.id, "--address", cluster.address, env=in_colour) for word in ("show", "logs")
    )
    for printed in (shown.stdout, logged.stdout):
        assert "[bold red]x[/] \\x1b[2J\\x07" in printed
        assert "\x1b[2J" not in printed
        assert "\nforged" not in printed
    assert "[link=x]p" in shown.stdout
    assert "UPSTREAM_FAILED" in shown.stdout

    assert "\x1b" not in cluster.cli("show", run.id).stdout
    assert (
        json.loads(cluster.cli("show", run.id, "--json").stdout)["stages"]["[red]a"]["error"]["message"]
        == HOSTILE
    )
    assert [line["message"] for line in json.loads(cluster.cli("logs", run.id, "--json").stdout)] == [HOSTILE]


def test_cancel_cancels_and_says_when_it_cannot(cluster):
    run = cluster.start("h")
    assert cluster.cli("cancel", run.id).returncode == 0
    assert run.view().status == "CANCELLED"

    unknown = cluster.cli("cancel", "nope")
    assert (unknown.returncode, unknown.stderr) == (1, "perdure: there is no run 'nope'\n")


def test_a_server_that_is_down_is_a_short_error():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        finished = perdure("runs", "--timeout", 0.3, env={**os.environ, "PERDURE_ADDRESS": address})

    assert finished.returncode == 1
    (line,) = finished.stderr.splitlines()
    assert line.startswith(f"perdure: cannot reach a Perdure server at {address} (Connection refused")


@pytest.mark.parametrize(
    ("words", "code", "hint"),
    [
        ("runs --status stalled", 1, "give --stalled"),
        ("runs --status queued", 1, "has the status RUNNING"),
        ("runs --name Cart.add", 0, "takes the entity alone"),
        ("start transfer", 1, "handler: transfer"),
    ],
)
def test_a_likely_mistake_gets_a_hint(invoke, words, code, hint):
    assert hint in invoke(*words.split(), code=code).output
