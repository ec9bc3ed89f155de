import json
import re
from http.client import IncompleteRead

import pytest

from lib.processes import Server
from perdure import Blob, Client, Pipeline
from tests.integration.web.test_metrics import scrape
from tests.integration.web.test_sign_in import signed_in
from tests.support.blobs import MIB, damage, reference_to
from tests.support.calls import Caller, Things, admin_key
from tests.support.web import get

WHY_NOT = "A viewer can't download a blob"
SCRIPT = b"<script>alert(1)</script>"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("db")
    with Server(db := f"sqlite:///{folder}/perdure.db", "--blobs", folder / "blobs") as server:
        with Client(server.address) as anyone:
            key = anyone.keys.create("admin").key
        with Client(server.address, api_key=key) as server.admin, Caller(server.address, key) as server.call:
            server.store = folder / "blobs"
            server.keys = {"own": key, "other": admin_key(db, "other")}
            server.operator = signed_in(server, server.admin.keys.create("operator").key)
            server.viewer = signed_in(server, server.admin.keys.create("viewer").key)
            yield server
        assert "Traceback" not in server.output


def downloads(page):
    return re.findall('href="/blobs/([^"]*)"', page.html)


def lease(site, handler, **fields):
    (task,) = site.call("Lease", **Things(site.call).offer(handler, **fields) | {"wait_seconds": 20}).tasks
    return task.lease_token


def test_each_payload_lists_its_blobs_and_a_viewer_is_told_why_there_is_no_link(site):
    places = ["input", "output", "progress", "context", "signal", "chunk", "state"]
    blobs = {place: site.admin.blobs.put(Blob.of(bytes(1024 * size))) for size, place in enumerate(places, 1)}
    text = {
        place: json.dumps({f"<i>{place}": {"size": blob.size, "$blob": blob.digest}})
        for place, blob in blobs.items()
    }
    pipeline = Pipeline("p", values={"scan": blobs["context"]}).stage("a", "h", blobs["input"])
    run = site.admin.start(pipeline.approval("ok"))
    run.signal("go", blobs["signal"])
    notes = {"progress_json": text["progress"], "chunks": [{"value_json": text["chunk"]}]}
    site.call("Heartbeat", leases=[{"lease_token": (token := lease(site, "h")), "notes": notes}])
    stage = f"/runs/{run.id}/stages/0"
    assert blobs["progress"].digest in downloads(get(site, stage, site.operator))
    site.call("ReportResults", results=[{"lease_token": token, "success": {"output_json": text["output"]}}])

    site.call("CallEntity", call={"entity": {"name": "Album", "key": "k"}, "method": "fill"})
    turn = {"consumed": 1, "output_json": "null", "entity": {"state_json": text["state"]}}
    token = lease(site, "entity:Album", workflow=True)
    site.call("ReportResults", results=[{"lease_token": token, "turn": turn}])

    for path, shown in {
        stage: ["input", "output"],
        f"/runs/{run.id}": ["context", "signal", "chunk"],
        f"/runs/{run.id}/context?key=scan&blobs=1": ["context"],
        "/entity?name=Album&key=k": ["state"],
        "/entity/state?name=Album&key=k&blobs=1": ["state"],
    }.items():
        page, viewed = get(site, path, site.operator), get(site, path, site.viewer)
        for place in shown:
            assert blobs[place].digest in downloads(page), place
            assert f"{blobs[place].size // 1024}.0 KiB" in viewed.text, place
        assert (WHY_NOT in page.text, WHY_NOT in viewed.text, downloads(viewed)) == (False, True, [])
        assert "<i>" not in page.html


def test_a_page_stays_small_however_many_blobs_a_payload_has_and_leads_to_all(site):
    references = [reference_to(str(number).encode()) for number in range(5_050)]
    run = site.admin.start("many")
    result = {"lease_token": lease(site, "many"), "success": {"output_json": json.dumps(references)}}
    site.call("ReportResults", results=[result])

    page = get(site, f"/runs/{run.id}/stages/0", site.operator)
    assert (len(downloads(page)), len(page.html) < 60_000) == (10, True)
    first = get(site, page.link(">List all its blobs"), site.operator)
    second = get(site, first.link('rel="next"'), site.operator)
    last = get(site, f"/runs/{run.id}/stages/0/output", site.operator, blobs=51)

    digests = [each["$blob"] for each in references]
    assert (downloads(first) + downloads(second), downloads(last)) == (digests[:200], digests[5_000:])
    assert 'rel="next"' not in last.html


def test_a_download_cannot_run_as_a_page_and_needs_the_role_and_the_application(site):
    path = f"/blobs/{site.admin.blobs.put(Blob.of(SCRIPT)).digest}"
    reply = get(site, path, site.operator)
    assert (reply.html.encode(), reply.headers["content-length"]) == (SCRIPT, str(len(SCRIPT)))
    assert reply.headers["content-type"] == "application/octet-stream"
    assert reply.headers["content-disposition"].startswith("attachment;")
    assert reply.headers["x-content-type-options"] == "nosniff"
    assert reply.headers["content-security-policy"].startswith("sandbox;")

    others = [None, site.viewer, signed_in(site, site.keys["other"])]
    assert [get(site, path, headers).status for headers in others] == [303, 403, 404]
    # A refusal must give back its turn, of which one caller has fewer than this.
    assert {get(site, "/blobs/nonsense", site.operator).status for _ in range(10)} == {400}


def test_a_damaged_blob_never_ends_as_a_whole_download(site):
    path = f"/blobs/{site.admin.blobs.put(Blob.of(b'x' * (MIB + 1))).digest}"
    damage(site.store, 1)
    with pytest.raises((IncompleteRead, ConnectionResetError)):
        get(site, path, site.operator)

    damage(site.store, 0)
    refusal = get(site, path, site.operator)
    assert (refusal.status, "Stored data is damaged Part 0 of blob" in refusal.text) == (500, True)


def test_the_gauges_count_each_application_s_finished_blobs_once(site):
    def gauges(owner):
        found = scrape(site, Authorization=f"Bearer {site.keys[owner]}")
        return found["perdure_blobs",], found["perdure_blob_bytes",]

    number, size = gauges("own")
    for data in (b"one", b"one", b"other"):
        site.admin.blobs.put(Blob.of(data))
    assert Things(site.call).written_upload

    assert (gauges("own"), gauges("other")) == ((number + 2, size + 8), (0, 0))
