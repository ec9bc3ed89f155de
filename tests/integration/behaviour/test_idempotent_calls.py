import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from lib.processes import wait_until
from lib.proxy import Proxy
from perdure import Client, Conflict, Pipeline
from perdure.v1.log_service_pb2 import WriteLogRequest
from tests.support.raw import refused, stage


@pytest.fixture
def key():
    return str(uuid.uuid4())


def test_the_same_key_and_request_return_the_existing_run_in_whatever_state(cluster, key):
    assert cluster.client.find_run(key) is None
    first = cluster.start("h", 1, idempotency_key=key)
    cluster.raw.fail(cluster.raw.lease())
    again = cluster.start("h", 1, idempotency_key=key)

    assert (first.existed, again.existed, again.id) == (False, True, first.id)
    assert cluster.client.find_run(key).id == first.id
    assert cluster.raw.ready() == {}


def test_concurrent_starts_with_one_key_make_one_run(cluster, key):
    with ThreadPoolExecutor(24) as pool:
        runs = list(pool.map(lambda _: cluster.client.start("h", idempotency_key=key), range(96)))

    assert len({run.id for run in runs}) == 1
    assert [run.existed for run in runs].count(False) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"input": 2},
        {"input": "1"},
        {"input": True},
        {"labels": {"a": "b"}},
        {"secrets": {"s": "x"}},
        {"priority": 1},
    ],
)
def test_a_changed_request_is_a_conflict(cluster, key, change):
    first = cluster.start("h", input=1, idempotency_key=key)
    with pytest.raises(Conflict, match=f"belongs to run {first.id}"):
        cluster.start("h", **{"input": 1, **change}, idempotency_key=key)


def test_the_order_of_json_keys_and_labels_is_no_change(cluster, key):
    def start(input_json, labels):
        staged = stage("a", input_json=input_json, labels=labels)
        return cluster.raw.start(staged, labels=labels, values_json={"v": input_json}, idempotency_key=key)

    first = start('{"a":[{"x":1,"y":"é"}],"b":2}', {"k": "1", "l": "2"})
    again = start('{ "b": 2, "a": [{"y": "\\u00e9", "x": 1}] }', {"l": "2", "k": "1"})
    assert (again.run_id, again.existed) == (first.run_id, True)


@pytest.mark.slow
def test_a_repeated_request_id_gets_the_first_answer_even_after_a_restart(own_cluster):
    cluster = own_cluster()
    line = WriteLogRequest(message="once", request_id="r2")
    first = cluster.raw.start(stage("a"), request_id="r1", idempotency_key="k")
    cluster.raw.logs.WriteLog(line)

    cluster.server.kill()
    cluster.server.start()
    assert cluster.raw.start(stage("a"), request_id="r1", idempotency_key="k") == first
    cluster.raw.logs.WriteLog(line)
    with refused("ALREADY_EXISTS", "request_id 'r1' was already used"):
        cluster.raw.start(stage("b"), request_id="r1")

    assert (len(cluster.client.runs()), len(cluster.client.logs())) == (1, 1)


def test_a_start_whose_reply_is_lost_is_repeated_and_makes_one_run(cluster, key):
    with Proxy(cluster.address) as proxy, Client(proxy.address) as client, ThreadPoolExecutor() as pool:
        client.workers()
        proxy.dropping_replies = True
        starting = pool.submit(client.start, Pipeline(key).stage("a", "h"))

        (stored,) = wait_until(lambda: cluster.client.runs(name=key))
        proxy.cut()
        proxy.dropping_replies = False
        run = starting.result(30)

    assert (run.id, run.existed) == (stored.id, False)
    assert len(cluster.client.runs(name=key)) == 1
