"""`rerun` and `cancel` with filters. Each test's runs have its `key` as their name and as their handler."""

import asyncio
import json
import signal
from contextlib import contextmanager

import pytest
from typer.main import get_command

from lib.processes import wait_until
from perdure import Client, Pipeline, Retry
from perdure_server.cli.command_tree import cli
from tests.integration.cli.terminal import Terminal

HOSTILE = "[bold red]x[/] \x1b[2J\x07\nforged line"


@pytest.fixture
def failed(cluster, key):
    """Gives a function that starts a run and fails it."""

    def start(handler=key, code="BROKEN", message="", **options):
        run = cluster.start(Pipeline(key).stage("s", handler, retry=Retry(max_retries=0)), **options)
        cluster.raw.fail(cluster.raw.lease(handler), code, message=message)
        return run

    return start


def start_open(cluster, name, count):
    return cluster.client.start_many([Pipeline(name).stage("s", name)] * count)


def statuses(*runs):
    return [run.view().status for run in runs]


@contextmanager
def asking(cluster, *words):
    with Terminal(*words, "--address", cluster.address, columns=200) as terminal:
        terminal.wait_for("[y/N]")
        yield terminal


@contextmanager
def frozen(server):
    server.send(signal.SIGSTOP)
    try:
        yield
    finally:
        server.send(signal.SIGCONT)


def test_the_three_commands_have_the_same_filters():
    def filters(name):
        flags = get_command(cli).commands[name].params
        return [each.opts for each in flags if each.rich_help_panel == "Filters"]

    assert ["--label"] in filters("runs")
    assert filters("runs") == filters("rerun") == filters("cancel")


def test_runs_are_selected_by_how_they_failed(cluster, invoke, key, failed):
    def listed(*flags):
        return [run["id"] for run in json.loads(invoke("runs", "--name", key, "--json", *flags).stdout)]

    broken, late, elsewhere = failed(), failed(code="LATE"), failed(f"{key}-other")
    rejected = cluster.start(Pipeline(key).approval("review"))
    rejected.reject("review", reason="No.")

    assert listed("--failed-handler", key) == [late.id, broken.id]
    assert listed("--failed-code", "BROKEN") == [elsewhere.id, broken.id]
    assert listed("--failed-wait") == [rejected.id]
    assert listed("--failed-type", "(rejection)") == [rejected.id]
    assert listed("--failed-step", key, "--failed-place", "") == [late.id, broken.id]
    assert listed("--stalled") == []

    invoke("rerun", "--failed-handler", key, "--failed-code", "LATE", "--yes")
    assert listed("--status", "open") == [late.id]


def test_the_runs_of_one_key_are_rerun_oldest_first(cluster, invoke, key, failed):
    runs = [failed(key="account") for _ in range(12)]
    invoke("rerun", "--name", key, "--yes")

    turns = []
    for _ in runs:
        turns.append((task := cluster.raw.lease(key)).run_id)
        cluster.raw.succeed(task)
    assert turns == [run.id for run in runs]


def test_rerun_selects_failed_runs_and_cancel_open_ones(cluster, invoke, key, failed):
    broken = failed()
    runs = running, paused, cancelled = start_open(cluster, key, 3)
    paused.pause()
    cancelled.cancel()

    done = invoke("rerun", "--name", key, "--yes")
    assert (done.stderr, done.stdout) == ("1 run to rerun.\n", "Reran 1 of 1 run.\n")
    assert statuses(broken, *runs) == ["RUNNING", "RUNNING", "PAUSED", "CANCELLED"]
    assert "No runs to rerun match" in invoke("rerun", "--name", key, "--yes").stderr

    assert invoke("cancel", "--name", key, "-y").stdout == "Cancelled 3 of 3 runs.\n"
    assert statuses(broken, running, paused) == ["CANCELLED"] * 3
    assert invoke("rerun", "--name", key, "--status", "cancelled", "-y").stdout == "Reran 4 of 4 runs.\n"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("rerun", "give a RUN, or filters"),
        ("cancel --yes", "give a RUN, or filters"),
        ("rerun KEY --name KEY", "give a RUN or filters (--name), not both"),
        ("cancel KEY --name KEY --yes", "give a RUN or filters (--name), not both"),
        ("rerun --name KEY", "no terminal to ask on, so give --yes"),
        ("cancel --name KEY --json", "no terminal to ask on, so give --yes"),
        ("cancel --name= --yes", "--name is empty"),
        ("cancel --status failed --yes", "not FAILED"),
        ("rerun --status completed --yes", "not COMPLETED"),
        ("cancel --failed-code BROKEN --yes", "the --failed filters match no run"),
        ("rerun --failed-wait --failed-handler h --yes", "a wait has no handler"),
        ("rerun --name KEY --seen-version 1 --yes", "--seen-version goes with a RUN"),
        ("cancel KEY --dry-run", "go with filters"),
    ],
)
def test_wrong_usage_is_refused_with_its_reason(cluster, invoke, key, line, reason):
    run = cluster.start(key, idempotency_key=key)
    refusal = invoke(*line.replace("KEY", key).split(), code=2, input="y\n").stderr
    assert reason in " ".join(refusal.replace("│", " ").split())
    assert statuses(run) == ["RUNNING"]


def test_of_two_values_for_one_label_neither_is_dropped(cluster, invoke, key):
    run = cluster.start(key, labels={key: "b"})
    refusal = invoke("cancel", "--label", f"{key}=a", "--label", f"{key}=b", "--yes", code=1).stderr
    assert f"nothing has both {key}=a and {key}=b" in refusal
    assert statuses(run) == ["RUNNING"]


def test_the_forms_for_one_run_do_not_ask(invoke, failed):
    run = failed()
    assert invoke("rerun", run.id, "s").stdout == f"Rerunning {run.id}.\n"
    assert invoke("cancel", run.id).stdout == f"Cancelled {run.id}.\n"


def test_a_dry_run_only_counts(cluster, invoke, key):
    runs = start_open(cluster, key, 7)
    lines = invoke("cancel", "--name", key, "--dry-run").stdout.splitlines()
    assert lines[-2:] == ["and 2 more", "Would cancel 7 runs. Nothing was changed."]
    assert json.loads(invoke("cancel", "--name", key, "--dry-run", "--json").stdout)["matched"] == 7
    assert statuses(*runs) == ["RUNNING"] * 7


@pytest.mark.parametrize(("answer", "code"), [("\n", 1), ("\x03", 130)])
def test_nothing_changes_without_a_yes_and_users_text_stays_text(cluster, key, failed, answer, code):
    run = failed(message=HOSTILE)
    with asking(cluster, "rerun", "--name", key) as terminal:
        terminal.type(answer)
        assert terminal.wait() == code
        assert terminal.lines[1].endswith(r"[bold red]x[/] \x1b[2J\x07\nforged line")
        assert terminal.lines[2].startswith("Rerun 1 run? [y/N]")
        assert terminal.lines[-1] == "Nothing was changed."
    assert statuses(run) == ["FAILED"]


def test_only_the_counted_runs_are_cancelled_and_one_that_has_ended_is_no_failure(cluster, key):
    counted, ended, deleted = start_open(cluster, key, 3)
    with asking(cluster, "cancel", "--name", key) as terminal:
        later = cluster.start(key)
        ended.skip("s")
        deleted.cancel()
        deleted.delete()
        terminal.type("y\n")

        assert terminal.wait() == 0
        assert terminal.lines[-1] == "Cancelled 1 of 3 runs. 2 no longer needed it."
        assert f"{ended.id} no longer needed it: run {ended.id} has ended as COMPLETED" in terminal.raw
    assert statuses(counted, later) == ["CANCELLED", "RUNNING"]


def test_a_run_that_was_rerun_since_the_count_is_not_rerun_again(cluster, key, failed):
    counted, failed_again, mended = failed(), failed(), failed()
    with asking(cluster, "rerun", "--name", key) as terminal:
        later = failed()
        failed_again.rerun()
        cluster.raw.fail(cluster.raw.lease(key))
        mended.rerun()
        terminal.type("yes\n")

        assert terminal.wait() == 1
        assert terminal.lines[-1] == "Reran 1 of 3 runs. 1 no longer needed it. 1 refused."
    assert statuses(counted, failed_again, later) == ["RUNNING", "FAILED", "FAILED"]


def test_a_run_that_needs_force_is_listed_and_does_not_stop_the_rest(cluster, invoke, key):
    @cluster.app.workflow(name=key)
    async def waits() -> None:
        await asyncio.sleep(600)

    plain, begun = cluster.start(Pipeline(key).approval("review")), cluster.start(waits)
    wait_until(lambda: len(begun.view().stages) > 1, "the workflow to begin")
    assert "1 may compensate first" in invoke("cancel", "--name", key, "--yes").stdout
    begun.wait(60)

    flags = ("rerun", "--name", key, "--status", "cancelled", "--yes")
    done = invoke(*flags, code=1)
    assert done.stdout == "Reran 1 of 2 runs. 1 refused.\n"
    assert f"{begun.id} refused: workflow {key!r} was cancelled" in done.stderr
    assert statuses(plain, begun) == ["RUNNING", "CANCELLED"]

    result = json.loads(invoke(*flags, "--json", code=1).stdout)
    assert "use force" in result["refused"][0].pop("reason")
    assert result == {
        "matched": 1,
        "done": 0,
        "not_tried": 0,
        "unneeded": [],
        "refused": [{"id": begun.id}],
        "unknown": [],
    }
    assert invoke(*flags, "--force").stdout == "Reran 1 of 1 run.\n"


def test_ctrl_c_stops_and_says_how_many_were_done(cluster, key):
    start_open(cluster, key, 50)
    with asking(cluster, "cancel", "--name", key) as terminal:
        with frozen(cluster.server):
            terminal.type("y\n")
            # Progress is drawn a second time only after the first requests have been sent.
            wait_until(lambda: terminal.raw.count("0 of 50 runs so far") > 1, "progress")
            terminal.type("\x03")
            terminal.wait_for("Stopping")

        assert terminal.wait() == 130
        # No more than 32 requests are under way at a time.
        assert terminal.lines[-1] == "Cancelled 32 of 50 runs. 18 were not tried."
    assert len(cluster.client.runs(name=key, status="cancelled")) == 32


def test_more_runs_than_a_page_are_all_done_with_progress_in_a_pipe(cluster, invoke, key, monkeypatch):
    monkeypatch.setattr("perdure_server.cli.bulk.report._SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr("perdure_server.cli.bulk.selection._BYTES_IN_MEMORY", 1_000)
    start_open(cluster, key, 1_050)

    done = invoke("cancel", "--name", key, "--yes", "--json")
    assert json.loads(done.stdout)["done"] == 1_050
    assert "of 1,050 runs so far\n" in done.stderr
    assert "\x1b" not in done.stderr
    assert cluster.client.runs(name=key, status="running") == []


@pytest.mark.slow
def test_a_key_that_may_not_act_stops_the_command(own_cluster, invoke, key, monkeypatch):
    cluster = own_cluster()
    start_open(cluster, key, 50)
    with Client(cluster.address, api_key=cluster.client.keys.create("admin").key) as admin:
        monkeypatch.setenv("PERDURE_API_KEY", admin.keys.create("viewer").key)

    done = invoke("cancel", "--name", key, "--yes", "--address", cluster.address, code=1)
    assert done.stdout == "Cancelled 0 of 50 runs. 32 refused. 18 were not tried.\n"
    assert done.stderr.splitlines()[-1].startswith("perdure: ")
