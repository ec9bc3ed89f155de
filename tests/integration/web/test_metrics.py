from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lib.postgres import throwaway_postgres
from lib.processes import Server, wait_until
from perdure import AttemptOutcome, Client, Pipeline, Retry, Stage, Webhook
from tests.integration.web.test_webhooks import SECRET, deliver
from tests.support.cluster import Cluster, stage_when
from tests.support.web import get


def scrape(server, **headers):
    families = text_string_to_metric_families(get(server, "/metrics", headers).html)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@pytest.mark.slow
def test_metrics_tell_of_queues_attempts_losses_timers_and_waits(own_cluster):
    cluster = own_cluster(lease_seconds=0.5)
    odd = 'un"served\\'
    cluster.start(Pipeline("p").add(*(Stage(f"s{n}", odd, depends_on=[]) for n in range(3))))
    run = cluster.start(Pipeline("p").stage("a", "h").wait_for_signal("go").approval("ok").approval("open"))
    cluster.raw.lease()
    cluster.raw.succeed(cluster.raw.lease())
    run.signal("go")
    run.approve("ok")

    stalling = cluster.start("w")
    cluster.raw.report(cluster.raw.lease("w", workflow=True), turn={"stalled": "changed"})
    stalling.pause()

    found = scrape(cluster.server)
    assert (found["perdure_queue_depth", odd], found["perdure_queue_depth", "h"]) == (3, 0)
    assert found["perdure_queue_oldest_seconds", odd] >= 0.5
    assert found["perdure_attempts_total", "h", "SUCCEEDED"] == found["perdure_lease_losses_total", "h"] == 1
    assert found["perdure_attempt_seconds_count", "h"] == 2
    assert (
        found["perdure_wait_seconds_count", "signal"] == found["perdure_wait_seconds_count", "approval"] == 1
    )
    assert found["perdure_timer_lateness_seconds_count",] >= 1
    assert found["perdure_pending_approvals",] == 1


@pytest.mark.slow
def test_a_stalled_workflow_is_counted(own_cluster):
    cluster = own_cluster()
    run = cluster.start("w")

    def is_counted():
        for task in cluster.raw.lease_all("w", workflow=True):
            cluster.raw.report(task, turn={"stalled": "changed"})
        return scrape(cluster.server)["perdure_stalled_workflows",] == 1

    wait_until(is_counted)
    run.cancel(force=True)
    stage_when(run, "w", "CANCELLED")
    assert scrape(cluster.server)["perdure_stalled_workflows",] == 0


@pytest.mark.slow
def test_however_many_handlers_are_named_the_labels_are_bounded(own_cluster):
    cluster = own_cluster()
    cluster.start(Pipeline("p").add(*(Stage(f"s{n}", f"h{n}", depends_on=[]) for n in range(300))))
    depths = {
        key[1]: value for key, value in scrape(cluster.server).items() if key[0] == "perdure_queue_depth"
    }
    assert (len(depths), sum(depths.values())) == (201, 300)

    for number in range(300):
        cluster.raw.succeed(cluster.raw.lease(f"h{number}"))
    counts = {
        key[1:]: value for key, value in scrape(cluster.server).items() if key[0] == "perdure_attempts_total"
    }
    assert (len(counts), sum(counts.values())) == (201 * len(AttemptOutcome), 300)


@pytest.mark.slow
def test_schedules_that_never_tick_are_bounded_and_take_no_label_from_one_that_does(own_cluster):
    cluster = own_cluster()

    def started():
        found = scrape(cluster.server).items()
        return {key[-1]: value for key, value in found if key[:2] == ("perdure_ticks_total", "STARTED")}

    for number in range(210):
        cluster.client.schedules.put(f"s{number:03}", "h", every=86400)
    assert len(started()) == 201

    cluster.client.schedules.trigger("s209")
    cluster.client.schedules.delete("s000")
    found = started()
    assert (len(found), found["s209"], "s000" in found) == (201, 1, False)


@pytest.mark.slow
def test_counters_are_present_at_zero_before_their_first_event(own_cluster):
    cluster = own_cluster()
    cluster.handler(name="offered")(lambda: None)
    cluster.start("queued")
    cluster.client.schedules.put("nightly", "offered", every=86400)
    wait_until(lambda: scrape(cluster.server)["perdure_workers",])

    found = scrape(cluster.server)
    expected = [("perdure_ticks_total", outcome, "nightly") for outcome in ("STARTED", "SKIPPED", "FAILED")]
    expected += [("perdure_wait_seconds_count", kind) for kind in ("signal", "approval")]
    for handler in ("offered", "queued"):
        expected += [("perdure_attempts_total", handler, outcome) for outcome in AttemptOutcome]
        expected += [("perdure_lease_losses_total", handler), ("perdure_attempt_seconds_count", handler)]
    assert {key: found.get(key) for key in expected} == dict.fromkeys(expected, 0)


@pytest.mark.slow
def test_started_and_skipped_ticks_are_counted(own_cluster):
    cluster = own_cluster()
    schedules = cluster.client.schedules
    schedules.put("s", "unserved", every=1)
    wait_until(lambda: len(schedules.ticks("s")) >= 2)
    schedules.pause("s")

    found = scrape(cluster.server)
    assert found["perdure_ticks_total", "STARTED", "s"] == 1
    assert found["perdure_ticks_total", "SKIPPED", "s"] == len(schedules.ticks("s")) - 1


def test_chunks_resets_and_webhook_requests_are_counted_from_zero(own_cluster):
    cluster = own_cluster()
    webhook = cluster.client.webhooks.put(Webhook("pushes", verify="hmac", secret=SECRET, start="build"))

    def counts():
        found = scrape(cluster.server)
        requests = {
            key[1:]: value for key, value in found.items() if key[0] == "perdure_webhook_requests_total"
        }
        assert {name for _, name in requests} == {"pushes"}
        outcomes = [requests[each, "pushes"] for each in ("ACCEPTED", "DUPLICATE", "IGNORED", "REFUSED")]
        return found["perdure_chunks_total",], found["perdure_stream_resets_total",], outcomes

    assert counts() == (0, 0, [0, 0, 0, 0])

    cluster.start(Pipeline("p").stage("a", "h", retry=Retry(1, 0.001)))
    cluster.raw.heartbeat(task := cluster.raw.lease(), chunks=[{"value_json": "1"}] * 3)
    cluster.raw.fail(task, retryable=True)
    cluster.raw.succeed(cluster.raw.lease(), notes={"chunks": [{"stream": "other", "value_json": "2"}] * 2})
    for delivery_id, secret in (("1", SECRET), ("2", SECRET), ("2", SECRET), ("3", "wrong")):
        deliver(webhook, delivery_id, secret)
    assert deliver(replace(webhook, url=f"{webhook.url}-unknown"), "4")["code"].upper() == "NOT_FOUND"
    assert counts() == (5, 1, [2, 1, 0, 1])


@pytest.mark.slow
def test_metrics_follow_the_keys_and_health_needs_none(own_cluster):
    cluster = own_cluster()
    server = cluster.server
    cluster.start("of-default")
    assert get(server, "/metrics", {"Host": "evil.example"}).status == 403

    with Client(cluster.address, api_key=cluster.client.keys.create("admin", app="shop").key) as admin:
        admin.start("of-shop")
        viewer, worker = (f"Bearer {admin.keys.create(role).key}" for role in ("viewer", "worker"))

    assert [get(server, "/metrics", {"Authorization": each}).status for each in ("", worker, viewer)] == [
        401,
        403,
        200,
    ]
    assert [key[1] for key in scrape(server, Authorization=viewer) if key[0] == "perdure_queue_depth"] == [
        "of-shop"
    ]
    assert get(server, "/livez").html == get(server, "/readyz").html == "ok\n"


@pytest.mark.slow
def test_a_server_without_its_database_is_live_but_not_ready_and_recovers(needs_postgres, tmp_path):
    with throwaway_postgres() as postgres:
        db = postgres.url().replace("postgres@", "postgres:hunter22@")
        with Server(db) as server, Cluster(server, tmp_path) as cluster:
            postgres.kill()
            wait_until(lambda: get(server, "/readyz").status == 503)
            status, _, text = get(server, "/metrics")
            assert (get(server, "/livez").status, status) == (200, 503)

            postgres.start()
            wait_until(lambda: get(server, "/readyz").status == 200)
            assert cluster.start("h").view().status == "RUNNING"
            assert "hunter22" not in text + server.output
