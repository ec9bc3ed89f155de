import json
import os
import socket

from perdure import Context, Failure, Pipeline
from tests.support.cluster import perdure

HOSTILE = "[bold red]x[/] \x1b[2J\x07\nforged line"


def test_runs_lists_and_filters(cluster):
    label = f"test={cluster.folder}"
    labels = dict([label.split("=")])
    waiting = cluster.start("never-offered", labels=labels)
    cancelled = cluster.start("other", labels=labels)
    cancelled.cancel()

    heading, newest, oldest = cluster.cli("runs", "--label", label).stdout.splitlines()
    assert heading.split()[:3] == ["ID", "NAME", "STATUS"]
    assert newest.split()[:4] == [cancelled.id, "other", "CANCELLED", "1/1"]
    assert oldest.endswith("no worker serves handler 'never-offered'")

    running = json.loads(cluster.cli("runs", "--label", label, "--status", "running", "--json").stdout)
    assert [run["id"] for run in running] == [waiting.id]
    assert "raise --limit" in cluster.cli("runs", "--label", label, "--limit", 1).stderr
    assert "status must be one of RUNNING" in cluster.cli("runs", "--status", "busy").stderr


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
