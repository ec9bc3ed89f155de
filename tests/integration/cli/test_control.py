import json
import re
from datetime import datetime

import pytest

from lib.processes import PERDURE, Process
from perdure import Breaker, Pipeline, Policy
from tests.support.cluster import statuses
from tests.support.raw import stage

PIPELINE = {
    "name": "café",
    "stages": [
        {
            "name": "load",
            "handler": "h",
            "input": {"id": 42},
            "retry": {"max_retries": 0},
            "poll": {"path": "ok"},
        },
        {"name": "review", "approval": {"message": "Ship it?", "timeout": 86400}, "depends_on": []},
        {"name": "payment", "wait_for_signal": {"signal": "paid"}, "depends_on": []},
        {"name": "nap", "sleep": 600},
    ],
}


@pytest.fixture
def write(tmp_path):
    def to_file(document, encoding="utf-8"):
        path = tmp_path / "file.json"
        text = document if isinstance(document, str) else json.dumps(document, indent=1, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
        return path

    return to_file


def test_a_run_is_started_answered_repaired_and_deleted(cluster, invoke, write):
    def do(command, *words):
        return invoke(command, run.id, *words).stdout

    run = cluster.client.get_run(invoke("start", write(PIPELINE, "utf-8-sig")).stdout.strip())
    with Process(*PERDURE, "watch", run.id, "--address", cluster.address) as watching:
        watching.wait_for_output("Ship it?")
        assert (do("signal", "paid", '{"cents": 5}', "--id", "x"), do("signal", "other")) == (
            "DELIVERED\n",
            "BUFFERED\n",
        )
        do("pause")
        do("reject", "review", "--reason", "Too dear.")
        assert "Unread signals  1 (other)" in do("show")

        do("rerun")
        assert do("approve", "review", "--by", "manager") == "Approved 'review'.\n"
        assert "nothing more was recorded" in do("approve", "review", "--by", "clerk")
        do("resume")
        do("append", write([{"name": "told", "handler": "h", "event": True}]))
        do("skip", "load")
        do("skip", "nap")
        cluster.raw.succeed(cluster.raw.lease())
        assert watching.wait() == 0
        assert watching.output.splitlines()[-1] == f"Run {run.id} COMPLETED"

    view = run.view()
    assert list(statuses(view).values()) == ["SKIPPED", "COMPLETED", "COMPLETED", "SKIPPED", "COMPLETED"]
    assert (view.name, view.stages["review"].decision.by, view.stages["payment"].output) == (
        "café",
        "manager",
        {"cents": 5},
    )
    assert "not valid JSON" in invoke("signal", run.id, "paid", "text", code=1).stderr
    do("delete")


def test_a_dry_run_says_what_a_rerun_would_reset_and_changes_nothing(cluster, invoke, key):
    run = cluster.start(Pipeline("p").stage("fan", key).stage("sum", "nobody"))
    cluster.raw.succeed(cluster.raw.lease(key), append=[stage(f"item-{n}", "nobody") for n in range(25)])
    before = run.view().version

    lines = invoke("rerun", run.id, "fan", "--dry-run").stdout.splitlines()
    assert lines[:5] == ["Would run 2 stages again:", "  fan", "  sum", "Would remove 25 stages:", "  item-0"]
    assert lines[-5:] == [
        "  and 5 more",
        "Would repeat 1 completed stage, whose effects may happen again:",
        "  fan",
        f"To do this only if those stages stay as they are, give --seen-version {before}.",
        "Nothing was changed.",
    ]
    assert json.loads(invoke("rerun", run.id, "fan", "--dry-run", "--json").stdout)["removed_count"] == 25
    assert run.view().version == before

    invoke("rerun", run.id, "fan", "--seen-version", str(before))
    assert "has been rerun" in cluster.cli("rerun", run.id, "fan", "--seen-version", before).stderr


def test_a_file_is_checked_without_starting_it(cluster, invoke, write, key):
    assert "is a valid pipeline" in invoke("start", write(PIPELINE | {"name": key}), "--check").stdout
    assert cluster.client.runs(name=key) == []

    cycle = {"name": "p", "stages": [{"name": "a", "handler": "h", "depends_on": ["a"]}]}
    assert "file.json: " in invoke("start", write(cycle), "--check", code=1).stderr


def test_a_schedule_is_managed_from_a_pipeline_file(own_cluster, invoke, write):
    cluster = own_cluster()

    def do(*words):
        return invoke("schedule", *words, "--address", cluster.address).stdout

    assert "30 2 * * * (Asia/Tokyo)" in do(
        "put", "n", write(PIPELINE), "--cron", "30 2 * * *", "--timezone", "Asia/Tokyo"
    )
    assert [line[10:] for line in do("upcoming", "n", "--count", 2).splitlines()] == ["T02:30:00+09:00"] * 2
    [listed] = re.findall(r"\S+ \S+[+-]\d\d:\d\d", do("list"))
    assert datetime.fromisoformat(listed) == cluster.client.schedules.get("n").next_at

    do("pause", "n")
    run_id = do("trigger", "n").strip()
    assert do("backfill", "n", "2020-01-01T00:00Z", "2020-01-03T00:00Z") == "Ticks queued: 2\n"
    assert run_id in do("show", "n")
    assert [(each["paused"], each["queued_ticks"]) for each in json.loads(do("list", "--json"))] == [
        (True, 2)
    ]

    do("resume", "n")
    do("delete", "n")
    assert json.loads(do("list", "--json")) == []


def test_an_open_breaker_of_one_label_value_is_not_listed_as_everyones(cluster, invoke, key):
    cluster.client.policies.put(Policy(key, handler=key, breaker=Breaker(1, 600), per_label="customer"))
    cluster.callback(cluster.client.policies.delete, key)
    cluster.start(key, labels={"customer": "ada"})
    cluster.raw.fail(cluster.raw.lease(key))

    assert "OPEN for at least one customer; the dashboard" in invoke("policy", "list").stdout
