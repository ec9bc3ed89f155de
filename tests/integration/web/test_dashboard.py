"""What the pages hold, on both databases. How they look and behave is in tests/integration/browser."""

import html
import json
import re
import uuid
from datetime import timedelta
from uuid import uuid4

import pytest

from perdure import InvalidRequest, Pipeline, Policy, Retry, Stage, workflow
from tests.support.cluster import stage_when
from tests.support.web import get, post


def nap(name="p", **options):
    return Pipeline(name, **options).sleep("z", 600)


def test_the_first_response_holds_the_filtered_list_and_leads_to_its_next_page(cluster):
    name, server = uuid.uuid4().hex, cluster.server
    runs = cluster.client.start_many([nap(name, labels={"odd": str(n % 2)}) for n in range(30)])
    runs[0].cancel()
    ids = sorted((run.id for run in runs), reverse=True)

    first = get(server, "/", name=name)
    assert first.run_ids + get(server, first.link('rel="next"')).run_ids == ids
    assert len(get(server, "/", name=name, label="odd=1", status="open", within="1h").run_ids) == 15
    assert get(server, "/", name=name, status="CANCELLED").run_ids == [runs[0].id]

    soon = runs[-1].view().created_at + timedelta(minutes=1)
    assert get(server, "/", name=name, **{"from": f"{soon:%Y-%m-%dT%H:%M}"}).run_ids == []
    assert get(server, "/", name=name, to=soon.isoformat()).run_ids == first.run_ids


def test_the_search_takes_a_key_a_part_of_one_or_the_start_of_an_id(cluster):
    word = uuid.uuid4().hex
    four, forty_two = (cluster.start(nap(), idempotency_key=f"Order%{word}-{n}").id for n in (4, 42))

    def found(text):
        return get(cluster.server, "/", q=text).run_ids

    assert found(f" Order%{word}-4 ") == [four]
    assert found(f"order%{word}") == [forty_two, four]
    assert found(f"order_{word}") == found(f"%r%{word}") == []
    assert found(forty_two[:20].upper()) == [forty_two]


@pytest.mark.slow
def test_the_front_page_tells_what_ended_and_what_needs_a_person(own_cluster):
    cluster = own_cluster()
    for code in ("BUSY", "BUSY", "is s3cret"):
        cluster.start(Pipeline("p", secrets={"s": "s3cret"}).stage("a", "h"))
        cluster.raw.report(cluster.raw.lease(), failure={"code": code})
    cluster.start(Pipeline("p").approval("ok")).reject("ok", "no")
    cluster.start(Pipeline("p").sleep("z", 0)).wait(60)
    cluster.start("nobody")
    cluster.start("w")
    cluster.raw.report(cluster.raw.lease("w", workflow=True), turn={"stalled": "changed"})
    approvals = cluster.start(
        Pipeline("approvals").add(*(Stage.approval(f"g{n}", depends_on=[]) for n in range(30)))
    )

    front = get(cluster.server, "/")
    for expected in (
        "No worker serves nobody : 1 stage waiting",
        "approvals awaits approval: g0",
        "All 30 approvals",
        "2 runs failed in h with BUSY",
        "1 run failed in h with is [REDACTED]",
        "Completed 1 Failed 4 Cancelled 0",
    ):
        assert expected in front.text
    assert "s3cret" not in front.html
    assert len(get(cluster.server, "/", code="BUSY").run_ids) == 2
    assert len(get(cluster.server, front.link(r">1 run\s+rejected")).run_ids) == 1

    first = get(cluster.server, "/waiting")
    pages = (
        first.html
        + get(cluster.server, re.search('rel="next" href="(.*?)"', html.unescape(first.html))[1]).html
    )
    assert re.findall(f'id="row-{approvals.id}-([0-9]+)"', pages) == [str(n) for n in range(30)]


def test_a_failure_leaves_its_group_when_it_is_rerun(cluster):
    handler = uuid.uuid4().hex
    run = cluster.start(handler)
    cluster.raw.report(cluster.raw.lease(handler), failure={"code": "BUSY"})
    assert get(cluster.server, "/", handler=handler).run_ids == [run.id]

    run.rerun()
    assert get(cluster.server, "/", handler=handler).run_ids == []


def test_the_timeline_tells_queueing_running_backoff_and_waiting_apart(cluster):
    run = cluster.start(Pipeline("p").stage("a", "h", retry=Retry(1, interval=0.01)).approval("ok"))
    cluster.raw.report(cluster.raw.lease(), failure={"message": "once"})
    stage_when(run, "a", "READY")
    cluster.raw.succeed(cluster.raw.lease())

    rows = re.findall(
        'class="spans" role="img" aria-label="(.*?)"', get(cluster.server, f"/runs/{run.id}").html
    )
    assert [[span.split()[0] for span in row.split(", ")] for row in rows] == [
        ["queued", "failed", "backoff", "queued", "running"],
        ["waiting"],
    ]


def test_a_stage_shows_payloads_as_they_were_written_and_links_to_the_whole_of_a_large_one(cluster):
    run = cluster.start(Pipeline("p", secrets={"s": "s3cret"}).stage("a", "h", ["x" * 900_000, "s3cret"]))
    output = r'{"n": 1e999, "big": 12345678901234567890123, "text": "\u00e9 \ud800 \u0000, [a]", "none": {}}'
    cluster.raw.report(cluster.raw.lease(), success={"output_json": output})

    page = get(cluster.server, f"/runs/{run.id}/stages/0")
    assert (
        r'{ "n": 1e999, "big": 12345678901234567890123, "text": "é \ud800 \u0000, [a]", "none": {} }'
        in page.text
    )
    assert len(page.html) < 50_000

    whole = get(cluster.server, page.link(">Open all of it"))
    assert (whole.html, whole.headers.get_content_type()) == (
        f'["{"x" * 900_000}","[REDACTED]"]',
        "text/plain",
    )


def test_a_policy_shows_what_it_holds_back(cluster):
    handler = uuid.uuid4().hex
    cluster.client.policies.put(Policy(handler, handler=handler, concurrency=1))
    cluster.callback(cluster.client.policies.delete, handler)
    cluster.client.start_many([Pipeline("p").stage("a", handler)] * 3)
    assert len(cluster.raw.lease_all(handler)) == 1

    assert "2 stages held , with 1 running" in (text := get(cluster.server, "/policies").text)
    assert "1 running, and its concurrency is 1" in text


def test_a_form_that_is_sent_twice_acts_once(cluster):
    run = cluster.start(nap())
    for _ in range(2):
        assert post(cluster.server, f"/runs/{run.id}/signal", name="s", request_id=run.id).status == 303
    assert run.view().unread_signal_count == 1


def test_acting_on_a_list_names_the_runs_that_refused(cluster):
    ended, sleeping = cluster.start(Pipeline("p").sleep("z", 0)), cluster.start(nap())
    ended.wait(60)

    text = post(cluster.server, "/all/cancel", ids=f"{ended.id} {sleeping.id}").text
    assert ("Cancelled 1 run" in text, f"Run {ended.id} has already ended" in text) == (True, True)


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/nowhere", 404, "no such page"),
        ("/runs/%00", 404, "no run"),
        ("/runs/RUN/stages/9", 404, "no stage at position 9"),
        ("/runs/RUN/stages/99999999999", 400, "nine digits"),
        ("/runs/RUN?status=odd", 400, "must be one of"),
        ("/runs/RUN?find=%00", 400, "control character"),
        ("/runs/RUN?page=999999999", 200, "No stage matches"),
        ("/runs/RUN/skip", 400, "needs a stage"),
        ("/runs/RUN/rerun", 200, "Nothing has failed"),
        ("/?label=shop", 400, "key=value"),
        ("/?from=yesterday", 400, "must be a time"),
        ("/?from=0001-01-01T00:00%2B10:00&to=9999-12-31", 200, "Clear filters"),
        ("/?q=%00", 400, "control character"),
        ("/?after=x", 400, "previous page"),
        ("/schedule", 400, "Name"),
        ("/logs?level=loud", 400, "must be one of"),
    ],
)
def test_a_bad_url_is_told_what_is_wrong(cluster, path, status, cause):
    reply = get(cluster.server, path.replace("RUN", cluster.start(nap()).id))
    assert (reply.status, cause in reply.text) == (status, True), reply.text


def hidden_fields(reply):
    form = reply.html.partition("<main")[2]
    return dict(re.findall('<input type="hidden" name="(.*?)" value="(.*?)"', form))


def rejected_run(cluster, name="p"):
    run = cluster.start(Pipeline(name).approval("signoff"))
    run.reject("signoff", "no")
    return run


def test_a_rerun_is_refused_if_the_stage_has_succeeded_since_its_page_was_made(cluster):
    run = rejected_run(cluster)
    path = f"/runs/{run.id}/rerun?stage=0"
    page = get(cluster.server, path)
    assert "repeats work" not in page.text
    run.rerun()
    run.approve("signoff")

    refusal = post(cluster.server, path, **hidden_fields(page))
    assert (refusal.status, run.view().status) == (409, "COMPLETED")
    assert "has ended as COMPLETED since you looked" in refusal.text
    assert "1 completed stage may be repeated signoff" in refusal.text
    assert post(cluster.server, path, **hidden_fields(refusal)).status == 303


@pytest.mark.parametrize(
    ("page", "action"), [("/cancel", "/cancel"), ("/skip?stage=0", "/skip?stage=0"), ("", "/resume")]
)
def test_other_actions_carry_the_version_that_their_page_showed(cluster, page, action):
    run = cluster.start(Pipeline("p").approval("signoff"))
    run.pause()
    fields = hidden_fields(get(cluster.server, f"/runs/{run.id}{page}"))
    run.reject("signoff", "no")
    run.rerun()

    refusal = post(cluster.server, f"/runs/{run.id}{action}", **fields)
    assert (refusal.status, "since you looked" in refusal.text) == (409, True)


def test_a_bulk_rerun_leaves_and_lists_the_runs_that_changed_since_the_count(cluster):
    name = uuid.uuid4().hex
    same, cancelled, failed_anew = (rejected_run(cluster, name) for _ in range(3))
    fields = hidden_fields(get(cluster.server, "/all/rerun", name=name, type="(rejection)"))
    cancelled.rerun()
    cancelled.cancel()
    failed_anew.rerun()
    failed_anew.reject("signoff", "still no")

    text = post(cluster.server, "/all/rerun", **fields).text
    assert [run.view().status for run in (same, cancelled, failed_anew)] == ["RUNNING", "CANCELLED", "FAILED"]
    assert "Reran 1 run 2 runs left alone" in text
    assert f"Run {cancelled.id} has been cancelled since you looked" in text


def test_a_decision_is_refused_if_a_rerun_has_asked_anew_since_the_page_was_read(cluster):
    def shown():
        return re.search('name="began_at" value="(.*?)"', get(cluster.server, f"/runs/{run.id}").html)[1]

    run = cluster.start(Pipeline("p").approval("signoff"))
    stale = shown()
    run.rerun("signoff")

    for action in ("approve", "reject"):
        reply = post(cluster.server, f"/runs/{run.id}/{action}?stage=0", began_at=stale, note="so")
        assert (reply.status, "rerun since you looked" in reply.text) == (409, True)
    assert post(cluster.server, f"/runs/{run.id}/approve?stage=0", began_at=shown()).status == 303


def test_what_holds_a_run_up_leads_its_page_however_many_stages_have_failed(cluster):
    failing = [Stage(f"f{n}", "h", depends_on=[], continue_on_failure=True) for n in range(6)]
    backing_off = Stage("later", "h", depends_on=[], retry=Retry(interval=900))
    run = cluster.start(Pipeline("p").add(*failing).approval("review").add(backing_off))
    for task in cluster.raw.lease_all():
        cluster.raw.report(task, failure={})

    lead = get(cluster.server, f"/runs/{run.id}").text.partition("Graph")[0]
    assert re.search("Approve Reject .*later .*Rerun it now… Skip this stage… .*Rerun what failed", lead)


def test_a_failed_workflow_leads_to_its_step_and_is_not_offered_for_skipping(cluster):
    @cluster.app.workflow
    async def flow():
        await workflow.approval("signoff")

    run = cluster.start(flow)
    stage_when(run, "signoff", "WAITING_FOR_APPROVAL")
    run.reject("signoff", "no")
    run.wait(60)

    lead = get(cluster.server, f"/runs/{run.id}").text.partition("Graph")[0]
    assert ("signoff Failed" in lead, "Skip" in lead) == (True, False)


def test_a_large_context_or_signal_leaves_the_page_small_and_can_be_read_whole(cluster):
    deep = json.loads("[" * 90 + "0," * 4000 + "0" + "]" * 90)
    run = cluster.start(nap(values={f"k{n}": deep for n in range(100)}))
    run.signal("s", "x" * 2000)

    page = get(cluster.server, f"/runs/{run.id}")
    assert len(page.html) < 200_000
    assert json.loads(get(cluster.server, page.link(">Open all of it")).html) == deep
    assert json.loads(get(cluster.server, page.link(">Open its payload")).html) == "x" * 2000


def test_a_call_that_was_refused_is_not_shown_as_taken(cluster):
    @cluster.app.workflow(name=f"plans-{uuid4().hex}")
    async def plans():
        while True:
            (await workflow.receive({"plan": int})).reply()

    run = cluster.start(plans)
    run.call("plan", 1)
    with pytest.raises(InvalidRequest):
        run.call("plan", "gold")

    assert re.findall(r"plan call (\w+)", get(cluster.server, f"/runs/{run.id}").text) == ["refused", "taken"]
