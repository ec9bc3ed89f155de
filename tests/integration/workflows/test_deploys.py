import asyncio
import json

import pytest
from pydantic import BaseModel

from lib.processes import Worker, wait_until
from perdure import App, HistoryMismatch, InvalidRequest, Retry, workflow
from perdure.testing import replay
from tests.support.cluster import outcomes, perdure, stage_when


class Order(BaseModel):
    cents: int


class OrderWithNote(Order):
    note: str = ""


def version(body, order_type=Order):
    """An app whose workflow `main` is this body, given two handlers."""
    app = App()

    def charge(order):
        return order.cents

    charge.__annotations__ = {"order": order_type}
    handlers = app.handler(charge), app.handler(name="audit")(lambda: "audited")

    @app.workflow
    async def main():
        return await body(*handlers)

    return app


async def original(charge, audit):
    charged = await charge(Order(cents=5))
    await workflow.approval("review")
    return charged


async def harmless(charge, audit):
    charged = await charge.options(retry=Retry(), name="renamed")(OrderWithNote(cents=5))
    await workflow.approval("review", "A new message", timeout=60)
    return [charged, await audit()]


async def another_step(charge, audit):
    await audit()
    return await original(charge, audit)


async def another_input(charge, audit):
    await charge(Order(cents=6))


async def ends_early(charge, audit):
    await charge(Order(cents=5))


async def raises(charge, audit):
    return await charge(Order(cents=5)) / 0


async def patched(charge, audit):
    before = workflow.patched("audit") and await audit()
    await original(charge, audit)
    return [before, workflow.patched("audit") and await audit()]


def deploy(timed, app, run):
    timed.app = app
    timed.restart(after=1)
    return timed.client.get_run(run.id)


def test_a_harmless_edit_resumes_a_workflow_that_awaits_approval(timed):
    timed.app = version(original)
    run = deploy(timed, version(harmless, OrderWithNote), timed.start("main"))

    run.approve("review")
    assert run.result(10) == [5, "audited"]


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (another_step, "at step 1, 'charge' (a call of 'charge'): the code now asks for a call of 'audit'"),
        (another_input, "at step 1, 'charge' (a call of 'charge'): its input.cents was 5 and is now 6"),
        (ends_early, "at step 2, 'review' (approval 'review'): the code now ends before it"),
        (raises, "raised in replay, after step 1: ZeroDivisionError"),
    ],
)
def test_a_breaking_edit_stalls_naming_the_step_and_matching_code_recovers_it(timed, body, why):
    timed.app = version(original)
    run = deploy(timed, version(body), timed.start("main"))
    with pytest.raises(HistoryMismatch) as caught:
        replay(timed.app, run.history())

    run.approve("review")
    timed.advance(600)
    view = run.view()
    assert (view.status, view.stages["main"].status, list(view.stages)) == (
        "RUNNING",
        "STALLED",
        ["main", "charge", "review"],
    )
    assert why in view.waiting_on
    assert why in str(caught.value)
    assert 12 < view.stages["main"].attempts[-1].number < 22

    run = deploy(timed, version(original), run)
    assert (run.result(10), len(run.view().stages["charge"].attempts)) == (5, 1)


def test_patched_is_false_where_replay_finds_no_marker_and_true_elsewhere(timed):
    timed.app = version(original)
    old = deploy(timed, version(patched), timed.start("main"))
    new = timed.start("main")
    old, new = deploy(timed, timed.app, old), timed.client.get_run(new.id)

    for run in (old, new):
        run.approve("review")
    assert [run.result(10) for run in (old, new)] == [[False, False], ["audited", "audited"]]
    for run in (old, new):
        replay(timed.app, run.history())


def test_a_stalled_workflow_is_tried_on_another_worker(cluster):
    with cluster.__class__(cluster.server, cluster.folder) as earlier:
        earlier.serve(version(original))
        run = cluster.start("main")
        stage_when(run, "review", "WAITING_FOR_APPROVAL")

    cluster.serve(version(another_step), worker_id="new")
    run.approve("review")
    stage_when(run, "main", "STALLED")
    cluster.serve(version(original), worker_id="old")
    assert run.result(30) == 5


def test_turns_go_to_the_worker_that_has_the_workflow_cached(cluster):
    @cluster.app.workflow
    async def main():
        # With a history this long, the server also waits briefly for a worker that is between two task requests.
        await asyncio.gather(*(asyncio.sleep(0.001) for _ in range(60)))
        for _ in range(12):
            await workflow.wait_for_signal("s")

    for name in "abc":
        cluster.serve(worker_id=name)
    run = cluster.start(main)
    for n in range(1, 13):
        wait_until(lambda n=n: run.view().stage_count == 61 + n)
        run.signal("s")

    turns = run.wait(10).stages["main"].attempts
    assert (len(turns), len({turn.worker for turn in turns})) == (12, 1)


def test_a_history_is_a_file_with_no_secret_that_replay_accepts(timed, tmp_path):
    @timed.handler
    def send(request: dict):
        return request["auth"]

    @timed.app.workflow
    async def main(given: str):
        secrets = workflow.values
        assert secrets["token"] != secrets["db"]["password"]
        echoed = await send(
            {"auth": f"Bearer {secrets['token']}", "pin": secrets["pin"], "literal": "hunter2-a"}
        )
        await send({"auth": echoed + given})

    secrets = {"token": "hunter2-a", "db": {"password": "hunter2-b"}, "pin": "987"}
    run = timed.start(main, "hunter2-b", secrets=secrets)
    assert run.wait(10).status == "COMPLETED"

    (tmp_path / "run.json").write_text(text := json.dumps(run.history()))
    assert "hunter2" not in text
    assert run.history() == json.loads(text)
    replay(timed.app, tmp_path / "run.json")

    with pytest.raises(HistoryMismatch, match="no workflow named 'main'"):
        replay(App(), run.history())
    with pytest.raises(InvalidRequest, match="not a history"):
        replay(timed.app, {"stages": []})


async def test_replay_knows_how_a_run_ended_and_works_inside_an_event_loop(timed):
    async def goes_on(charge, audit):
        await original(charge, audit)
        await audit()

    timed.app = version(original)
    completed, failed = timed.start("main"), timed.start("main")
    completed.approve("review")
    failed.reject("review", reason="No.")
    timed.advance()

    replay(timed.app, failed.history())
    with pytest.raises(
        HistoryMismatch, match="goes on where its history completed: it asks for a call of 'audit'"
    ):
        replay(version(goes_on), completed.history())


@pytest.mark.slow
def test_a_large_history_is_paged_for_replay_and_for_export(timed):
    timed.handler(name="inflate")(lambda n: "abcd" * 400_000)

    @timed.app.workflow
    async def main():
        sizes = [len(await workflow.call("inflate", n)) for n in range(3)]
        return sizes, await workflow.wait_for_signal("go")

    run = deploy(timed, timed.app, timed.start(main, secrets={"s": "abcd"}))
    run.signal("go")
    assert run.result(30) == [[1_600_000] * 3, None]
    replay(timed.app, run.history())


SHOP = """
import asyncio, time
from perdure import App, workflow
app = App()

@app.handler
async def slow():
    await asyncio.sleep(13)

@app.workflow
async def spins():
    while True:
        pass

@app.workflow
async def main():
    await workflow.wait_for_signal("NAME")
"""


@pytest.mark.slow
def test_the_replay_command_checks_open_runs_and_changes_nothing(own_cluster, tmp_path):
    cluster = own_cluster()
    (tmp_path / "old.py").write_text(SHOP)
    (tmp_path / "new.py").write_text(SHOP.replace("NAME", "RENAMED"))
    with Worker("old:app", cluster.address, cwd=tmp_path):
        run = cluster.start("main")
        stage_when(run, "NAME", "WAITING_FOR_SIGNAL")
    before = run.view()

    old, new = (
        perdure("replay", f"{name}:app", "--address", cluster.address, cwd=tmp_path)
        for name in ("old", "new")
    )
    assert (old.returncode, old.stdout) == (0, "Open runs checked: 1. Would stall: 0.\n")
    assert (new.returncode, new.stdout.partition(":")[0]) == (1, run.id)
    assert "now asks for a wait for signal 'RENAMED'" in new.stdout
    assert (run.view(), json.loads(cluster.cli("history", run.id).stdout)) == (before, run.history())


@pytest.mark.slow
def test_a_workflow_that_never_yields_is_named_and_other_leases_are_renewed(own_cluster, tmp_path):
    cluster = own_cluster(lease_seconds=3)
    (tmp_path / "shop.py").write_text(SHOP)
    with Worker("shop:app", cluster.address, cwd=tmp_path) as worker:
        other, spinning = cluster.start("slow"), cluster.start("spins")
        worker.wait_for_output("workflow 'spins' has run for 2 s without awaiting a step")

        assert (
            "'spins' has run for 10 s"
            in stage_when(spinning, "spins", lambda stage: stage.error).error.message
        )
        spinning.cancel(force=True)
        assert outcomes(other.wait(30).stages["slow"]) == ["SUCCEEDED"]


@pytest.mark.slow
def test_workflows_finish_through_sigkills_of_server_and_worker(own_cluster):
    cluster = own_cluster(lease_seconds=2)
    worker = cluster.worker_process("--slots", 10)
    runs = [cluster.start("counts_up", 8) for _ in range(20)]

    for victims in ([worker], [cluster.server], [cluster.server, worker]):
        target = len(cluster.ledger()) + 30
        wait_until(lambda target=target: len(cluster.ledger()) >= target)
        for victim in victims:
            victim.kill()
        for victim in victims:
            victim.start()

    assert [run.result(90) for run in runs] == [16] * 20
    steps = [stage for run in runs for name, stage in run.view().stages.items() if name != "counts_up"]
    assert len(steps) == 20 * 16
    assert all(outcomes(stage).index("SUCCEEDED") == len(stage.attempts) - 1 for stage in steps)
    assert len(cluster.ledger()) <= 20 * 16 + 3 * 10


@pytest.mark.slow
def test_the_replay_command_passes_code_that_computes_with_a_secret(own_cluster, tmp_path):
    cluster = own_cluster()
    (tmp_path / "shop.py").write_text(
        SHOP.replace('"NAME"', '"NAME", timeout=int(workflow.values["seconds"])')
    )
    with Worker("shop:app", cluster.address, cwd=tmp_path):
        stage_when(cluster.start("main", secrets={"seconds": "86400"}), "NAME", "WAITING_FOR_SIGNAL")

    checked = perdure("replay", "shop:app", "--address", cluster.address, cwd=tmp_path)
    assert (checked.returncode, checked.stdout) == (0, "Open runs checked: 1. Would stall: 0.\n")


@pytest.mark.parametrize("then", ["awaits its retry", "is cancelled", "is skipped"])
def test_the_history_of_code_that_failed_replays_whatever_became_of_its_stage(timed, work, then):
    @timed.app.workflow(retry=Retry(interval=3600))
    async def main():
        try:
            await work("ship")
        finally:
            await work("release")

    work.broken.add("ship")
    run = timed.start(main)
    if then == "is cancelled":
        run.cancel()
    elif then == "is skipped":
        run.skip("main")
    timed.advance()
    replay(timed.app, run.history())
