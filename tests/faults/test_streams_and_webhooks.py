"""Streams, signed addresses and webhooks with two servers, a server that is killed, and a database that goes back."""

import hmac
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from threading import Event

import httpx
import pytest

from lib.processes import Server, wait_until
from perdure import App, Webhook, workflow
from perdure_server.store.backends import backups
from tests.support.cluster import Cluster
from tests.support.raw import stage
from tests.support.streams import chunks_of, events, standing

SECRET = "s3cret"
app = App()


@app.workflow
async def repeat() -> None:
    while (word := await workflow.wait_for_signal("word", str)) != "stop":
        workflow.emit(word)


@pytest.fixture
def clusters(postgres, stack, tmp_path):
    """Two servers on one database, of which only the first has a worker."""
    db = postgres.new_database()
    made = [stack.enter_context(Cluster(stack.enter_context(Server(db)), tmp_path)) for _ in range(2)]
    made[0].serve(app)
    yield made
    assert not any("Traceback" in cluster.server.output for cluster in made)


@pytest.fixture
def http():
    with httpx.Client(timeout=30, trust_env=False) as client:
        yield client


def deliver(http, url, number):
    body = str(number).encode()
    signature = hmac.digest(SECRET.encode(), body, "sha256").hex()
    return http.post(url, content=body, headers={"X-Signature": signature, "X-Delivery-Id": str(number)})


def test_a_reader_and_a_signed_address_work_on_a_server_that_has_no_worker(clusters, http):
    first, second = clusters
    run = first.client.start(repeat)
    url = run.url(signal="word").replace(first.server.url, second.server.url)
    chunks = second.client.get_run(run.id).stream(timeout=30)

    for word in ("one", "two", "three"):
        assert http.post(url, json=word).status_code == 200
        assert next(chunks).value == word
    run.signal("word", "stop")
    assert list(chunks) == []


def test_a_delivery_that_reaches_two_servers_at_once_starts_one_run(clusters, http):
    clusters[0].client.webhooks.put(Webhook("hook", verify="hmac", secret=SECRET, start="unserved"))
    urls = [f"{cluster.server.url}/hooks/default/hook" for cluster in clusters]

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda each: deliver(http, urls[each % 2], each // 2).json(), range(60)))

    for one, other in zip(replies[::2], replies[1::2], strict=True):
        assert (one["run_id"], one["duplicate"]) == (other["run_id"], not other["duplicate"])
    assert len(clusters[1].client.runs(limit=100)) == 30


def test_every_delivery_that_was_answered_before_a_kill_has_its_run_and_none_has_two(own_cluster, http):
    cluster = own_cluster()
    url = cluster.client.webhooks.put(Webhook("hook", verify="hmac", secret=SECRET, start="unserved")).url
    numbers, answered, killed = count(), {}, Event()

    def send_until_killed():
        while not killed.is_set():
            number = next(numbers)
            try:
                answered[number] = deliver(http, url, number).json()["run_id"]
            except httpx.TransportError:
                return

    with ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(send_until_killed) for _ in range(4)]
        wait_until(lambda: len(answered) >= 20, "some deliveries to be answered")
        cluster.server.kill()
        killed.set()
        assert [each.result() for each in senders] == [None] * 4
    cluster.server.start()

    url = cluster.client.webhooks.get("hook").url
    again = {number: deliver(http, url, number).json() for number in range(next(numbers))}
    assert {number: (run_id, True) for number, run_id in answered.items()} == {
        number: (again[number]["run_id"], again[number]["duplicate"]) for number in answered
    }
    assert len(cluster.client.runs(limit=1000)) == len(again)


def test_a_reader_starts_again_if_the_database_goes_back_and_its_offsets_are_reused(own_cluster, tmp_path):
    cluster = own_cluster(db=(db := f"sqlite:///{tmp_path}/live.db"))
    cluster.serve(app)
    run = cluster.client.start(repeat)
    chunks = run.stream(timeout=60)
    run.signal("word", "kept")
    assert next(chunks).value == "kept"
    backups.back_up(db, tmp_path / "backup")
    run.signal("word", "lost")
    assert next(chunks).value == "lost"

    cluster.server.kill()
    for file in tmp_path.glob("live.db*"):
        file.unlink()
    backups.restore(tmp_path / "backup", db)
    cluster.server.start()
    run.signal("word", "new")
    assert [chunk.value for chunk in islice(run.stream(timeout=60), 2)] == ["kept", "new"]

    reset = next(chunks)
    assert (reset.is_reset, reset.stage) == (True, "")
    run.signal("word", "stop")
    assert [chunk.value for chunk in chunks] == ["kept", "new"]


def test_a_browser_that_resumes_from_any_event_learns_that_the_database_went_back(
    own_cluster, http, tmp_path
):
    cluster = own_cluster(db=(db := f"sqlite:///{tmp_path}/live.db"))
    run_id = cluster.raw.start(stage("s")).run_id
    task = cluster.raw.lease()

    def finish(*numbers):
        cluster.raw.succeed(task, notes={"chunks": [{"value_json": str(each)} for each in numbers]})

    def read(**request):
        return http.get(f"{cluster.server.url}/api/runs/{run_id}/streams/output", **request).text.splitlines()

    backups.back_up(db, tmp_path / "backup")
    finish(1, 2, 3)
    ids = [each["id"] for each in events(read()) if "id" in each]
    assert [standing(chunks_of(read(params={"after": each}))) for each in ids] == [[2, 3], [3], []]

    cluster.server.kill()
    for file in tmp_path.glob("live.db*"):
        file.unlink()
    backups.restore(tmp_path / "backup", db)
    cluster.server.start()
    wait_until(lambda: cluster.client.get_run(run_id).view(), "the server to answer")
    finish(4, 5, 6, 7)

    for each in ids:
        reset, *chunks = chunks_of(read(headers={"Last-Event-ID": each}))
        assert (reset.is_reset, reset.stage, standing(chunks)) == (True, "", [4, 5, 6, 7])
