"""Checks of a library's client: starts by key, calls, entities and streams. A worker without one skips them."""

from itertools import islice

from lib.conformance import emitting
from lib.conformance.assertions import WAIT_SECONDS, ended, eventually, expect, result
from lib.conformance.harness import HarnessPool
from lib.conformance.remote_client import RemoteClient

_HOUR = 3600
# This is longer than any library in this repository waits in the request that stores an entity's call.
_SLOW_SECONDS = 5.5
# This is one more than a page of the server's list holds by default.
_MANY_KEYS = 101


def client_keys(pool: HarnessPool) -> None:
    """A start by key fails, uses the open run, queues, replaces or signals, as it is told."""
    client, tally = RemoteClient(pool.shared), {"name": "tally", "key": "keys", "input": 0}
    expect(client.value("current_run", name="tally", key="keys"), None, "a new key's run")

    first, existed = client.run("start", **tally, signal={"name": "add", "payload": 2})
    expect((first.view().key, existed), ("keys", False), "the first start")
    expect(client.value("current_run", name="tally", key="keys"), first.id, "the key's run")
    expect(client.answer("start", **tally), {"error": "CONFLICT"}, "a second start")

    used = {"run_id": first.id, "existed": True}
    expect(client.value("start", **tally, if_open="use"), used, "a start that uses the run")
    expect(
        client.value("start", **tally, signal={"name": "add", "payload": 3}), used, "a start with a signal"
    )
    refused = client.answer("start", **tally, if_open="fail", signal={"name": "add", "payload": 100})
    expect(refused, {"error": "CONFLICT"}, "a start with a signal that is told to fail")

    queued, _ = client.run("start", **tally, if_open="queue")
    expect(queued.view().waiting_behind, first.id, "the run ahead of a queued start")
    first.signal("stop")
    expect(result(first), 5, "the sum of the signals")

    last, _ = client.run("start", **tally, if_open="replace", signal={"name": "stop"})
    expect((ended(queued).status, result(last)), ("CANCELLED", 0), "a replaced run and its replacement")


def client_debounce(pool: HarnessPool) -> None:
    """Debounced starts share a run, which gets the last input or all of them."""
    client = RemoteClient(pool.shared)

    for keep, wanted in (("last", 2), ("all", [1, None, 2])):
        echo = {"name": "echo", "key": keep, "debounce": {"quiet": _HOUR, "count": 3, "keep": keep}}
        runs = [client.run("start", **echo, input=input)[0] for input in (1, None, 2)]
        expect([result(run) for run in runs], [wanted] * 3, f"the results with keep={keep}")

    quiet = {"name": "echo", "key": "quiet", "input": 1}
    run, _ = client.run("start", **quiet, debounce={"quiet": 0.05, "longest": _HOUR})
    expect(result(run), 1, "the result of a window that has gone quiet")
    refused = client.answer("start", **quiet, debounce={"quiet": _HOUR, "longest": 1})
    expect(refused, {"error": "INVALID_REQUEST"}, "a start whose longest is shorter than its quiet")


def client_calls(pool: HarnessPool) -> None:
    """A call gets its reply, its refusal or an error. The same id gets the same answer."""
    client = RemoteClient(pool.shared)
    run = client.harness.client.start("tally", 2**64)
    add = {"run_id": run.id, "name": "add"}

    totals = [client.value("call", **add, input=1, **id) for id in ({}, {}, {"id": "a"}, {"id": "a"})]
    expect(totals, [2**64 + n for n in (1, 2, 3, 3)], "the replies")
    refusal = {"error": "REFUSED", "code": "NEGATIVE", "message": "too small", "details": {"least": 0}}
    expect(client.answer("call", **add, input=-1), refusal, "a refused call")
    expect(client.answer("call", **add, input="many"), {"error": "INVALID_REQUEST"}, "an unfit payload")

    run.pause()
    expect(client.answer("call", **add, input=1, timeout=0.5), {"error": "TIMEOUT"}, "a call that times out")
    run.resume()
    expect(client.value("call", **add, input=0), 2**64 + 4, "the total with the call that timed out")
    expect(client.answer("call", run_id=run.id, name="stop"), {"error": "CONFLICT"}, "an unanswered call")


def client_entities(pool: HarnessPool) -> None:
    """The client calls an entity, sends to it, reads it and deletes it."""
    client, counter = RemoteClient(pool.shared), {"name": "Counter", "key": "entities"}
    add = {**counter, "method": "add"}
    expect(client.value("entity_state", **counter), None, "a new key's state")

    totals = [client.value("call_entity", **add, input=1, **id) for id in ({}, {}, {"id": "a"}, {"id": "a"})]
    expect(totals, [1, 2, 3, 3], "the results")
    failed = client.answer("call_entity", **add, input=-1)
    expect(failed, {"error": "RUN_FAILED", "code": "NEGATIVE"}, "a call that fails")

    delayed, _ = client.run("send_to_entity", **add, input=100, delay=_HOUR)
    (sent, existed), (again, existed_again) = (
        client.run("send_to_entity", **add, input=4, id="b") for _ in range(2)
    )
    expect((existed, existed_again, again.id), (False, True, sent.id), "a repeated send")
    expect(result(sent), 7, "the result of a call that passes a delayed one")
    expect(client.value("entity_state", **counter), {"total": 7}, "the state")
    delayed.cancel()

    client.value("delete_entity", **counter, id="c")
    expect(client.value("call_entity", **add, input=1), 1, "the result after a deletion")
    client.value("delete_entity", **counter, id="c")
    expect(client.value("entity_state", **counter), {"total": 1}, "the state after the deletion is repeated")


def client_entity_keys(pool: HarnessPool) -> None:
    """The client lists an entity's keys by prefix, beyond one page."""
    client, keys = RemoteClient(pool.shared), [f"listed-{n:03}" for n in range(_MANY_KEYS)]
    for run in [client.harness.client.entity("Counter", key).send("add", 1) for key in [*keys, "other"]]:
        ended(run)
    expect(client.value("entity_keys", name="Counter", prefix="listed-"), keys, "the keys")


def client_slow_entity(pool: HarnessPool) -> None:
    """The client waits for a slow call of an entity. A timeout cancels nothing."""
    client, counter = RemoteClient(pool.shared), {"name": "Counter", "key": "slow"}
    ahead = client.harness.client.entity("Counter", "slow").send("rest", _HOUR)
    hurried = client.answer("call_entity", **counter, method="add", input=1, timeout=0.5)
    expect(hurried, {"error": "TIMEOUT"}, "a call that times out")

    ahead.cancel()
    total = client.value("call_entity", **counter, method="rest", input=_SLOW_SECONDS)
    expect(total, 1, "the total with the call that timed out")


def client_retries(pool: HarnessPool) -> None:
    """A call that has no id takes effect once, though its replies are lost and the client repeats it."""
    client, amount = RemoteClient(pool.shared), 7_654_321
    reference = client.harness.client

    run = reference.start("tally", 0)
    with client.harness.losing_replies(str(amount)):
        calling = client.begin("call", run_id=run.id, name="add", input=amount)
        eventually(lambda: run.call("add", 0), "the call to reach the run")
    expect((result(calling), run.call("add", 0)), ({"value": amount}, amount), "the reply and the total")

    counter = reference.entity("Counter", "retries")
    with client.harness.losing_replies(str(amount)):
        calling = client.begin("call_entity", name="Counter", key="retries", method="add", input=amount)
        eventually(counter.state, "the call to reach the entity")
    expect((result(calling), counter.call("add", 0)), ({"value": amount}, amount), "the result and the total")


def client_streams(pool: HarnessPool) -> None:
    """The client follows a stream until its run ends, resumes by offset, passes on resets, and outlasts outages."""
    client, hold, name = RemoteClient(pool.shared), pool.shared.hold(), "followed-stream"
    kept, void, again = (emitting.emit(value, stream=name) for value in (2**64 + 1, "void", "again"))
    steps = [kept, emitting.save(1), void, hold.input(do="hold"), emitting.FAIL]
    run = emitting.start(client.harness, steps, [again, emitting.FAIL])
    stream = {"run_id": run.id, "name": name}

    def chunk(offset: int, value: object, is_reset: bool = False) -> dict[str, object]:
        return {"offset": offset, "stage": "emit", "value": value, "is_reset": is_reset}

    stored = [each.value for each in islice(run.stream(name, timeout=WAIT_SECONDS), 2)]
    expect(stored, [2**64 + 1, "void"], "the first attempt's chunks")
    expect(client.answer("read_stream", **stream, timeout=0.2), {"error": "TIMEOUT"}, "a read that times out")

    resumed = client.begin("read_stream", **stream, after=2)
    hold.release()
    expect(result(resumed), {"value": [chunk(3, 2, is_reset=True), chunk(4, "again")]}, "a resumed read")

    with client.harness.losing_replies(name):
        late = client.begin("read_stream", **stream)
    expect(result(late), {"value": [chunk(1, 2**64 + 1), chunk(4, "again")]}, "a read through an outage")
