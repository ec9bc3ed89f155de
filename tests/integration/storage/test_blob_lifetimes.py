"""A blob is kept while something refers to it, and no longer."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

import pytest
from pydantic import BaseModel

from lib.processes import wait_until
from perdure import App, Blob, Conflict, Context, Debounce, NotFound, Pipeline, Retry, Stage, workflow
from perdure.testing import Environment
from tests.support.blobs import MIB, content, stored_blobs, wait_for_blobs
from tests.support.cluster import execute, on_sqlite, perdure
from tests.support.timed import DAY

app = App()


@app.handler
def make(text: str) -> Blob:
    return Blob.of(text.encode())


@app.handler
def read(blob: Blob) -> str:
    return blob.read().decode()


@app.handler(retry=Retry(1, 0.01))
def fail_once(ctx: Context) -> Blob:
    blob = Blob.of(f"attempt {ctx.attempt}".encode())
    if ctx.attempt == 1:
        raise RuntimeError
    return blob


@app.entity
class Profile(BaseModel):
    photo: Blob | None = None

    async def set_photo(self, photo: Blob) -> None:
        self.photo = photo


@app.workflow
async def carry(given: tuple[int, Blob, Blob | None]) -> str:
    left, kept, _ = given
    if left:
        workflow.continue_as_new((left - 1, kept, await workflow.wait_for_signal("next", Blob)))
    await workflow.wait_for_signal("end")
    return await read(kept)


@app.workflow
async def hand_over(blob: Blob) -> str:
    return (await workflow.start(read, blob, delay=DAY)).id


def sweep(cluster, store):
    """Return once the server has dealt with every reference that has ended so far."""
    before = set(stored_blobs(store))
    run = cluster.client.start(Pipeline("marker").stage("read", read, Blob.of(b"marker")))
    run.wait(60)
    [marker] = set(stored_blobs(store)) - before
    run.delete()
    wait_until(lambda: not marker.exists(), "the marker to be deleted")


@pytest.fixture
def cluster(with_blobs):
    with_blobs.serve(app)
    return with_blobs


@pytest.mark.slow
def test_a_blob_is_deleted_with_the_last_run_that_refers_to_it(cluster, store, db):
    first = cluster.client.start(make, "shared")
    blob = first.result(60)
    second = cluster.client.start(read, blob)
    assert second.result(60) == "shared"

    first.delete()
    sweep(cluster, store)
    assert blob.read() == b"shared"

    second.delete()
    wait_for_blobs(store, 0)
    for use in (blob.read, partial(cluster.client.start, read, blob)):
        with pytest.raises(NotFound, match="there is no blob"):
            use()
    wait_until(
        lambda: (
            not execute(db, "SELECT id FROM perdure_blobs UNION SELECT digest FROM perdure_blob_references")
        )
    )


def test_the_blob_of_a_failed_attempt_goes_with_its_run(cluster, store):
    run = cluster.client.start(fail_once)
    assert run.result(60).read() == b"attempt 2"
    run.delete()
    wait_for_blobs(store, 0)


def test_a_refused_start_leaves_no_blob(cluster, store):
    cluster.client.start("unserved", key="taken")
    with pytest.raises(Conflict):
        cluster.client.start("unserved", Blob.of(b"refused"), key="taken")
    wait_for_blobs(store, 0)


@pytest.mark.slow
def test_an_entity_keeps_only_the_blobs_of_its_present_state(cluster, store):
    profile = cluster.client.entity(Profile, "ann")
    for photo in (b"old", b"new"):
        call = profile.send(Profile.set_photo, Blob.of(photo))
        call.wait(60)
        call.delete()
    wait_for_blobs(store, 1)
    sweep(cluster, store)
    assert profile.state().photo.read() == b"new"

    profile.delete()
    wait_for_blobs(store, 0)


@pytest.mark.slow
def test_a_workflow_that_continues_as_new_keeps_only_what_it_carries_on(cluster, store):
    run = cluster.client.start(carry, (6, Blob.of(b"kept"), None))
    for number in range(6):
        run.signal("next", Blob.of(bytes([number])))
    wait_for_blobs(store, 2)
    sweep(cluster, store)
    run.signal("end")
    assert run.result(60) == "kept"


def test_a_started_run_outlives_the_run_that_gave_it_a_blob(cluster, store):
    parent = cluster.client.start(hand_over, Blob.of(b"handed"))
    parent.wait(60)
    parent.delete()
    sweep(cluster, store)
    assert len(stored_blobs(store)) == 1


def test_a_run_keeps_the_blobs_with_which_its_successor_would_start(cluster, store):
    options = {"key": "k", "debounce": Debounce(3600)}
    cluster.client.start("unserved", Blob.of(b"first"), **options)
    cluster.client.start("unserved", Blob.of(b"for the successor"), key="k", signal=("go", None))
    cluster.client.start("unserved", Blob.of(b"last"), **options)
    sweep(cluster, store)
    assert cluster.client.blobs.get(Blob.of(b"for the successor").digest).read() == b"for the successor"


@pytest.mark.slow
def test_a_schedule_keeps_the_blobs_of_its_present_pipeline(cluster, store):
    schedules = cluster.client.schedules
    for text in (b"old", b"new"):
        schedules.put("yearly", Pipeline("p").stage("read", read, Blob.of(text)), cron="@yearly")
    wait_for_blobs(store, 1)
    schedules.trigger("yearly")
    [run] = map(cluster.client.get_run, [each.id for each in cluster.client.runs(name="p")])
    assert run.result(60) == "new"
    run.delete()
    schedules.delete("yearly")
    wait_for_blobs(store, 0)


@pytest.mark.slow
def test_a_very_large_start_keeps_its_blob(cluster, store):
    blob = Blob.of(b"for all")
    stages = [Stage(str(each), "unserved", blob, depends_on=[]) for each in range(6_000)]
    run = cluster.client.start(Pipeline("large").add(*stages))
    sweep(cluster, store)
    assert cluster.client.blobs.get(blob.digest).read() == b"for all"
    run.cancel()
    run.delete()
    wait_for_blobs(store, 0)


@pytest.mark.slow
def test_retention_deletes_blobs(serve, store):
    cluster = serve("--blobs", store, "--retention", "1s")
    cluster.serve(app)
    cluster.client.start(read, Blob.of(b"brief"))
    assert stored_blobs(store)
    wait_for_blobs(store, 0)


def test_a_blob_that_nothing_refers_to_is_kept_for_as_long_as_was_asked(tmp_path):
    with Environment(app, db=f"sqlite:///{tmp_path}/perdure.db") as env:
        env.client.blobs.put(Blob.of(b"a day"))
        longer = env.client.blobs.put(Blob.of(b"a week"), keep=7 * DAY)
        env.advance(2 * DAY)
        wait_for_blobs(tmp_path / "perdure.db.blobs", 1)
        assert longer.read() == b"a week"


@pytest.mark.slow
def test_a_deletion_never_takes_a_blob_from_a_run_that_another_server_is_starting(serve, store):
    clusters = [serve("--blobs", store)]
    clusters.append(
        serve("--blobs", store) if clusters[0].server.db.startswith("postgresql") else clusters[0]
    )
    clusters[0].serve(app)
    is_over = threading.Event()

    def churn(client, random):
        while not is_over.is_set():
            run = client.start(read, Blob.of((text := str(random.randrange(20))).encode()))
            assert run.result(60) == text
            run.delete()

    with ThreadPoolExecutor() as threads:
        churning = [threads.submit(churn, each.client, Random(seed)) for seed, each in enumerate(clusters)]
        seen = set()
        try:
            wait_until(
                lambda: (
                    seen.update(stored_blobs(store))
                    or len(seen) >= 50
                    or any(each.done() for each in churning)
                )
            )
        finally:
            is_over.set()
        for each in churning:
            each.result()
    wait_for_blobs(store, 0)


@on_sqlite
@pytest.mark.slow
def test_a_backup_covers_blobs(serve, db, tmp_path):
    cluster = serve()
    blob = Blob.of(data := content(3 * MIB))
    cluster.client.start("unserved", blob)
    assert perdure("db", "backup", tmp_path / "backup", "--db", db).returncode == 0

    elsewhere = perdure("db", "backup", tmp_path / "other", "--db", db, "--blobs", tmp_path / "wrong")
    assert "give the server's --blobs" in elsewhere.stderr
    assert not (tmp_path / "other").exists()

    cluster.server.kill()
    cluster.server.db = f"sqlite:///{tmp_path}/restored.db"
    in_use = f"{db.removeprefix('sqlite:///')}.blobs"
    shared = perdure("db", "restore", tmp_path / "backup", "--db", cluster.server.db, "--blobs", in_use)
    assert "has the blobs of another database" in shared.stderr
    assert perdure("db", "restore", tmp_path / "backup", "--db", cluster.server.db).returncode == 0
    assert (tmp_path / "restored.db").stat().st_size < MIB
    cluster.server.start()
    assert cluster.client.blobs.get(blob.digest).read() == data
