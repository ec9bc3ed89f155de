"""Stored bytes that were altered or swapped are an error for their own run alone."""

import pytest

from lib.processes import wait_until
from perdure import App, Context, DataLoss, Pipeline, Policy, Retry, TickOutcome, Webhook
from tests.support import web
from tests.support.cluster import execute, on_sqlite, perdure

app = App()
KEY = "--encryption-key-file"

# Each is a table and a column, and what must be read before a worker gets the stage.
NEEDED_BY_A_TASK = [
    ("runs", "state"),
    ("stages", "state"),
    ("stages", "spec"),
    ("payloads", "json"),
    ("context", "json"),
]
ONLY_SHOWN = [("masks", "secret"), ("logs", "message"), ("chunks", "json"), ("stages", "output")]


@app.handler
def work(given: str, ctx: Context) -> str:
    ctx.log.info("working")
    ctx.emit("chunk")
    return given[:5]


def start(client, text):
    return client.start(
        work, text * 200, values={"a": text}, secrets={"b": f"secret {text}"}, labels={"of": "test"}
    )


def swap_in(db, table, column, victim, donor):
    key = "id" if table == "runs" else "run_id"
    value = f"SELECT {column} FROM perdure_{table} WHERE {key} = '{donor.id}' LIMIT 1"
    execute(db, f"UPDATE perdure_{table} SET {column} = ({value}) WHERE {key} = '{victim.id}'")


@pytest.mark.slow
def test_open_runs_with_swapped_rows_hold_up_no_other(serve, db, new_key_file):
    cluster = serve(KEY, new_key_file())
    victims, donor = [start(cluster.client, "v") for _ in NEEDED_BY_A_TASK], start(cluster.client, "d")
    cluster.server.kill()
    execute(db, f"CREATE TABLE backup AS SELECT json FROM perdure_payloads WHERE run_id = '{victims[3].id}'")
    for victim, (table, column) in zip(victims, NEEDED_BY_A_TASK, strict=True):
        swap_in(db, table, column, victim, donor)
    cluster.server.start()
    cluster.serve(app)

    assert [run.result(60) for run in [donor, *(start(cluster.client, "n") for _ in range(20))]][::20] == [
        "ddddd",
        "nnnnn",
    ]
    for victim, (table, column) in zip(victims, NEEDED_BY_A_TASK, strict=True):
        with pytest.raises(DataLoss, match=rf"altered or damaged: perdure_{table}\.{column} .*{victim.id}"):
            victim.view()
    with pytest.raises(DataLoss):
        victims[0].result(60)
    with pytest.raises(DataLoss):
        victims[1].signal("go")

    listed = {each.id: each for each in cluster.client.runs(labels={"of": "test"})}
    assert len(listed) == len(victims) + 21
    assert "altered or damaged" in listed[victims[0].id].waiting_on
    assert web.get(cluster.server, "/").status == 200
    assert "altered or damaged" in web.get(cluster.server, f"/runs/{victims[0].id}").text
    assert "Traceback" not in cluster.server.output

    execute(
        db, f"UPDATE perdure_payloads SET json = (SELECT json FROM backup) WHERE run_id = '{victims[3].id}'"
    )
    assert victims[3].result(60) == "vvvvv"


@pytest.mark.slow
def test_altered_rows_of_ended_runs_are_errors_and_can_be_deleted_or_rekeyed(serve, db, new_key_file):
    cluster = serve(KEY, key_file := new_key_file())
    cluster.serve(app)
    *victims, plain, donor = [start(cluster.client, "v") for _ in range(len(ONLY_SHOWN) + 2)]
    for run in [*victims, plain, donor]:
        run.wait(60)
    for victim, (table, column) in zip(victims, ONLY_SHOWN, strict=True):
        swap_in(db, table, column, victim, donor)
    execute(db, f"""UPDATE perdure_stages SET output = '"forged"' WHERE run_id = '{plain.id}'""")

    for read in (
        victims[0].view,
        victims[1].logs,
        lambda: list(victims[2].stream()),
        victims[3].result,
        plain.result,
    ):
        with pytest.raises(DataLoss):
            read()
    assert (donor.result(), len(cluster.client.runs())) == ("vvvvv", len(victims) + 2)

    for victim in victims:
        victim.delete()
    wait_until(lambda: not execute(db, "SELECT 1 FROM perdure_cleanups"))
    cluster.server.kill()
    key_file.write_text(new_key_file("newer").read_text() + key_file.read_text())
    rekeyed = perdure("db", "rekey", "--db", db, KEY, key_file)
    assert (rekeyed.returncode, "keep the old key" in rekeyed.stderr, plain.id in rekeyed.stderr) == (
        1,
        True,
        True,
    )

    execute(db, f"UPDATE perdure_runs SET state = 'garbage' WHERE id = '{plain.id}'")
    cluster.server.start()
    plain.delete()
    wait_until(lambda: not execute(db, "SELECT 1 FROM perdure_cleanups"))
    assert [each.id for each in cluster.client.runs(labels={"of": "test"})] == [donor.id]
    assert perdure("db", "rekey", "--db", db, KEY, key_file).returncode == 0
    assert donor.result() == "vvvvv"


@pytest.mark.slow
def test_retention_deletes_a_run_whose_own_row_is_damaged(serve, db, new_key_file):
    cluster = serve(KEY, new_key_file())
    cluster.serve(app)
    start(cluster.client, "v").wait(60)
    cluster.server.kill()
    execute(db, "UPDATE perdure_runs SET state = 'garbage'")
    cluster.server._flags += ("--retention", "0.1")
    cluster.server.start()
    wait_until(lambda: not execute(db, "SELECT 1 FROM perdure_stages UNION SELECT 1 FROM perdure_labels"))


@pytest.mark.slow
def test_a_damaged_schedule_fails_only_its_own_ticks(serve, db, new_key_file):
    cluster = serve(KEY, new_key_file())
    schedules = cluster.client.schedules
    schedules.put("damaged", Pipeline("p").stage("s", "unserved"), every=1, overlap="allow")
    schedules.put("donor", Pipeline("q").stage("s", "unserved"), cron="@yearly")
    donated = "SELECT pipeline FROM perdure_schedule_pipelines WHERE name = 'donor'"
    execute(db, f"UPDATE perdure_schedule_pipelines SET pipeline = ({donated})")

    [failed, *_] = wait_until(
        lambda: [each for each in schedules.ticks("damaged") if each.outcome is TickOutcome.FAILED]
    )
    assert "altered or damaged" in failed.reason
    cluster.serve(app)
    assert start(cluster.client, "n").result(60) == "nnnnn"


def test_a_damaged_run_hides_no_other_from_a_group_of_failures_or_a_policys_count(serve, db, new_key_file):
    cluster = serve(KEY, new_key_file())
    client = cluster.client
    failed = [
        client.start(Pipeline("p").stage("s", "fails", retry=Retry(0)), secrets={"b": f"secret {number}"})
        for number in range(3)
    ]
    for _ in failed:
        cluster.raw.fail(cluster.raw.lease("fails"), code="BUSY")
    assert [run.wait(60).status for run in failed] == ["FAILED"] * 3
    client.policies.put(Policy("one", pipeline="held", concurrency=1))
    running = client.start(Pipeline("held").stage("s", "busy"))
    cluster.raw.lease("busy")
    held = [client.start(Pipeline("held").stage("s", "unserved")) for _ in range(3)]

    donor, _, newest = sorted(failed, key=lambda run: run.id)
    swap_in(db, "masks", "secret", newest, donor)
    swap_in(db, "stages", "state", held[0], running)
    assert "3 runs failed in fails with BUSY" in web.get(cluster.server, "/").text
    assert [policy.held for policy in client.policies.list()] == [2]


def test_a_damaged_log_line_hides_no_other_and_a_damaged_webhook_can_be_mended(serve, db, new_key_file):
    client = serve(KEY, new_key_file()).client
    client.log("first")
    for name in ("replaced", "deleted"):
        client.webhooks.put(Webhook(name, verify="hmac", secret="s3cret", start="work"))
    execute(db, "UPDATE perdure_logs SET message = (SELECT definition FROM perdure_webhooks LIMIT 1)")
    execute(db, "UPDATE perdure_webhooks SET definition = 'garbage'")
    client.log("second")

    damaged, intact = client.logs()
    assert ("altered or damaged" in damaged.message, intact.message) == (True, "second")
    with pytest.raises(DataLoss):
        client.webhooks.list()
    client.webhooks.put(Webhook("replaced", verify="hmac", secret="s3cret", start="work"))
    client.webhooks.delete("deleted")
    assert [each.name for each in client.webhooks.list()] == ["replaced"]


@pytest.mark.slow
@on_sqlite
def test_a_damaged_running_stage_stops_neither_a_limit_nor_a_change_of_policy(serve, db, new_key_file):
    cluster = serve(KEY, new_key_file())
    cluster.client.policies.put(Policy("one", concurrency=1))
    victim = cluster.client.start("slow")
    cluster.raw.lease("slow")
    cluster.server.kill()
    execute(db, f"UPDATE perdure_stages SET state = 'garbage' WHERE run_id = '{victim.id}'")
    cluster.server.start()
    cluster.serve(app)

    # The limit gives up the damaged attempt's slot when it is next audited.
    assert start(cluster.client, "n").result(90) == "nnnnn"
    cluster.client.policies.put(Policy("other", handler="slow", concurrency=2))


@pytest.mark.slow
@on_sqlite
def test_a_damaged_run_at_the_front_of_a_limits_queue_holds_up_no_other(serve, db, new_key_file):
    cluster = serve(KEY, new_key_file())
    cluster.client.policies.put(Policy("one", open_runs=1))
    holder, victim, behind = (start(cluster.client, text) for text in "hvb")
    cluster.server.kill()
    execute(db, f"CREATE TABLE backup AS SELECT state FROM perdure_runs WHERE id = '{victim.id}'")
    swap_in(db, "runs", "state", victim, holder)
    cluster.server.start()
    cluster.serve(app)
    assert (behind.result(30), start(cluster.client, "n").result(30)) == ("bbbbb", "nnnnn")

    execute(db, f"UPDATE perdure_runs SET state = (SELECT state FROM backup) WHERE id = '{victim.id}'")
    assert victim.result(60) == "vvvvv"
