"""A caller that sends too much, or reads too little, neither fills the server's memory nor stops the others."""

import asyncio
import json
import re
import socket
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue

import grpc
import pytest
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from lib.processes import wait_until
from perdure import AsyncClient, Pipeline
from perdure.v1.batch_service_pb2 import ExchangeRequest
from perdure.v1.pipeline_pb2 import Pipeline as PipelineMessage
from perdure_server.rpc import reflection
from tests.support.calls import Caller, request_for
from tests.support.raw import refused, stage
from tests.support.web import get, post

LARGE = "x" * 2_000_000
EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]


@pytest.fixture
def own(own_cluster):
    """A server for this test alone, so that its peak memory is caused by this test."""
    cluster = own_cluster()
    yield cluster
    assert "Traceback" not in cluster.server.output


def peak_megabytes(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) // 1024


def message_of(method, requests, first_id=0):
    calls = [
        {"id": number, "method": method, "request": request.SerializeToString()}
        for number, request in enumerate(requests, first_id)
    ]
    return ExchangeRequest(calls=calls)


def answers_to(responses):
    return (answer for response in responses for answer in response.answers)


def waiting_run(cluster):
    return cluster.start(Pipeline("p").wait_for_signal("s"))


def connect(cluster):
    return cluster.enter_context(Caller(cluster.address))


@pytest.mark.parametrize("count", [10_001, 2_000_000])
@pytest.mark.parametrize("entry", [b"\x0a\x00", b"\x10\x01"], ids=["calls", "cancellations"])
def test_a_message_with_too_many_calls_ends_its_stream(cluster, entry, count):
    with refused("INVALID_ARGUMENT", "over 10000 calls or cancellations"):
        next(connect(cluster).exchange([entry * count]))


def test_more_calls_than_fit_at_once_queue_up_and_are_all_answered(cluster):
    run = waiting_run(cluster)
    message = message_of("WaitRun", [request_for("WaitRun", run_id=run.id)] * 5_000)

    answers = list(answers_to(connect(cluster).exchange([message])))
    assert sorted((answer.id, answer.code) for answer in answers) == [(n, 0) for n in range(5_000)]


@pytest.mark.parametrize("way", [Caller.unary, Caller.streamed], ids=["unary", "streamed"])
def test_a_request_that_would_expand_hugely_is_refused_before_it_is_parsed(own, way):
    # Protobuf merges concatenated messages, so repeating this part makes one pipeline of 10,000,000 stages.
    part = request_for("StartRun", pipeline=PipelineMessage(stages=[{}] * 10_000)).SerializeToString()
    answer = way(connect(own), "StartRun", part * 1_000)

    assert answer.code == "INVALID_ARGUMENT"
    assert "so many entries" in answer.message
    assert peak_megabytes(own.server) < 300


@pytest.mark.parametrize("on_stream", [False, True], ids=["unary", "streamed"])
def test_many_of_the_largest_requests_at_once_are_taken_one_by_one(own, on_stream):
    caller = connect(own)
    # The run does not exist. The request passes through the whole server before it is refused, and stores nothing.
    request = request_for("SignalRun", run_id="none", name="s", payload_json=json.dumps(LARGE * 16))

    if on_stream:
        responses = caller.exchange((message_of("SignalRun", [request], n) for n in range(20)), timeout=120)
        codes = [answer.code for answer in answers_to(responses)]
    else:
        call, data = (
            caller.channel.unary_unary("/perdure.v1.RunService/SignalRun"),
            request.SerializeToString(),
        )
        codes = [each.code().value[0] for each in [call.future(data, timeout=120) for _ in range(20)]]

    assert codes == [grpc.StatusCode.NOT_FOUND.value[0]] * 20
    assert peak_megabytes(own.server) < 500


@pytest.mark.parametrize("is_in_use", [False, True], ids=["new streams", "streams in use"])
def test_the_largest_messages_on_many_streams_at_once_are_refused(own, is_in_use):
    caller, outboxes = connect(own), [SimpleQueue() for _ in range(30)]
    request = request_for("SignalRun", run_id="none", name="s", payload_json=json.dumps(LARGE * 16))
    data = message_of("SignalRun", [request]).SerializeToString()
    streams = [caller.exchange(iter(outbox.get, None), timeout=120) for outbox in outboxes]
    if is_in_use:
        for outbox, stream in zip(outboxes, streams, strict=True):
            outbox.put(message_of("ListRuns", [request_for("ListRuns")]))
            next(stream)

    for outbox in outboxes:
        outbox.put(data)
        outbox.put(None)
    refusals = []
    for stream in streams:
        try:
            list(stream)
        except grpc.RpcError as error:
            refusals.append(error)

    # The server closes the connection instead, if the caller gets far ahead of the refusal.
    assert refusals
    for error in refusals:
        assert error.code().name == "UNAVAILABLE" or "MiB" in error.details(), error
    assert peak_megabytes(own.server) < 500
    wait_until(lambda: caller.unary("SignalRun", request).code == "NOT_FOUND")


def test_a_connection_that_carries_the_streams_of_many_workers_is_served(own):
    """Envoy uses a connection in this way. Far more passes through it than may be arriving at once."""
    caller, outboxes = connect(own), [SimpleQueue() for _ in range(200)]
    streams = [caller.exchange(iter(outbox.get, None), timeout=120) for outbox in outboxes]
    small, large = (
        request_for("SignalRun", run_id="none", name="s", payload_json=json.dumps(payload))
        for payload in ("x" * 128_000, LARGE * 16)
    )

    for _ in range(4):
        for outbox in outboxes:
            outbox.put(message_of("SignalRun", [small]))
        assert caller.unary("SignalRun", large).code == "NOT_FOUND"
        assert {next(stream).answers[0].code for stream in streams} == {grpc.StatusCode.NOT_FOUND.value[0]}
    for outbox in outboxes:
        outbox.put(None)


def test_a_caller_s_third_reflection_stream_is_refused(cluster, unending):
    reflect = connect(cluster).channel.stream_stream(f"/{reflection.SERVICE.full_name}/ServerReflectionInfo")
    request = ServerReflectionRequest(list_services="").SerializeToString()
    streams = []
    for _ in range(2):
        streams.append(reflect(unending(request)))
        next(streams[-1])

    with refused("RESOURCE_EXHAUSTED", "too many reflection streams"):
        next(reflect(unending(request)))


def test_requests_that_never_arrive_hold_up_neither_heartbeats_nor_another_caller(cluster, unending):
    caller = connect(cluster)
    call = caller.channel.stream_unary("/perdure.v1.RunService/StartRun")
    stuck = [call.future(unending()) for _ in range(20)]

    caller("Heartbeat")
    run = waiting_run(cluster)
    run.signal("s", LARGE)
    assert run.result(60) == LARGE
    assert not any(each.done() for each in stuck)


@pytest.mark.parametrize("size", [4_094, 4_095, 2_000_000])
def test_a_result_of_any_size_is_the_same_for_an_early_and_a_late_caller(cluster, size):
    run, caller = waiting_run(cluster), connect(cluster)
    asked = [request_for("GetResult", run_id=run.id, wait_seconds=wait) for wait in (60, 0)]
    answers = answers_to(caller.exchange([message_of("GetResult", asked)]))
    assert next(answers).id == 1

    run.signal("s", "x" * size)
    late = caller("GetResult", run_id=run.id)
    assert late.output_json == json.dumps("x" * size)
    assert next(answers).response == late.SerializeToString()


def test_a_stream_that_is_not_read_holds_up_no_other_caller_and_loses_no_answer(own, unending):
    run = waiting_run(own)
    run.signal("s", LARGE)
    message = message_of("GetResult", [request_for("GetResult", run_id=run.id)] * 300)
    answers = answers_to(connect(own).exchange(unending(message), timeout=120))
    next(answers)

    for _ in range(20):
        assert run.result(60) == LARGE
    assert all(len(next(answers).response) > len(LARGE) for _ in range(299))
    assert peak_megabytes(own.server) < 250


def test_replies_that_were_never_read_are_forgotten_when_their_callers_go(own, unending):
    run = waiting_run(own)
    run.signal("s", LARGE)
    request = request_for("GetResult", run_id=run.id)

    # Together, these callers leave far more replies unread than the server may hold in memory.
    for _ in range(15):
        with Caller(own.address) as caller:
            unary = caller.channel.stream_stream("/perdure.v1.RunService/GetResult")
            unread = [unary(iter([request.SerializeToString()])) for _ in range(5)]
            unread.append(caller.exchange(unending(message_of("GetResult", [request] * 20))))
            next(unread[-1])

    caller = connect(own)
    wait_until(lambda: caller.unary("GetResult", request).code == "OK")
    assert peak_megabytes(own.server) < 300


def test_many_waiters_all_get_a_large_result(own):
    run = waiting_run(own)
    call = connect(own).channel.unary_unary("/perdure.v1.RunService/GetResult", response_deserializer=len)
    data = request_for("GetResult", run_id=run.id, wait_seconds=60).SerializeToString()
    unary = [call.future(data) for _ in range(200)]

    async def wait_on_a_stream():
        async with AsyncClient(own.address, timeout=120) as client:
            handle = await client.get_run(run.id)

            async def is_right():
                return await handle.result(120) == LARGE

            return await asyncio.gather(*(is_right() for _ in range(200)), handle.signal("s", LARGE))

    assert all(asyncio.run(wait_on_a_stream()))
    assert all(each.result() > len(LARGE) for each in unary)
    assert peak_megabytes(own.server) < 250


def test_waits_past_the_limit_are_refused_while_other_calls_go_on(own):
    run = waiting_run(own)
    waits = [request_for("GetResult", run_id=run.id, wait_seconds=60)] * 10_000
    messages = [
        message_of("GetResult", waits),
        message_of("GetResult", waits, 10_000),
        message_of("SignalRun", [request_for("SignalRun", run_id=run.id, name="s")], 20_000),
    ]
    answers = {answer.id: answer for answer in answers_to(connect(own).exchange(messages, timeout=120))}

    assert {answers[number].code for number in (*range(10_000), 20_000)} == {0}
    assert answers[19_999].code == EXHAUSTED
    assert "too many calls that are waiting" in answers[19_999].message


def test_tasks_go_to_another_worker_when_one_does_not_read_its_replies(own, unending):
    leases = [
        request_for("Lease", worker_id="deaf", session_id=str(n), handlers=[{"name": "h"}], wait_seconds=60)
        for n in range(40)
    ]
    unread = connect(own).exchange(unending(message_of("Lease", leases)), timeout=120)
    wait_until(own.client.workers)
    for _ in range(40):
        own.raw.start(stage("a", input_json=json.dumps(LARGE)))

    taken = []
    wait_until(lambda: taken.extend(own.raw.lease_all()) or len(taken) >= 20, seconds=25)
    assert not any(task.lost_leases for task in taken)
    unread.cancel()


def test_invented_sessions_are_served_but_not_all_remembered(own):
    handlers = [{"name": f"h{n}"} for n in range(1_000)]
    check_ins = (
        message_of("Lease", [request_for("Lease", worker_id=f"w{n}", handlers=handlers, max_tasks=0)], n)
        for n in range(100)
    )
    assert Counter(answer.code for answer in answers_to(connect(own).exchange(check_ins))) == {0: 100}

    own.raw.lease_all()
    listed = [worker.id for worker in own.client.workers()]
    assert "raw" in listed
    assert len(listed) < 20


def test_one_caller_s_slow_views_do_not_go_before_another_s(own):
    wide = own.raw.start(*(stage(f"s{n}") for n in range(2_000)))
    message = message_of("GetRun", [request_for("GetRun", run_id=wide.run_id)] * 1_000)
    responses, seen = connect(own).exchange([message], timeout=120), []

    def read():
        with suppress(grpc.RpcError):
            for answer in answers_to(responses):
                seen.append(answer.id)

    reader = threading.Thread(target=read)
    reader.start()
    wait_until(lambda: seen)
    own.client.runs()
    assert len(seen) < 500
    responses.cancel()
    reader.join()


def test_idle_http_connections_are_closed_to_make_room_for_new_ones(cluster):
    host, port = cluster.server.url.removeprefix("http://").split(":")
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection((host, port), timeout=60)) for _ in range(300)]
        assert get(cluster.server, "/readyz").status == 200
        assert idle[0].recv(1) == b""


def test_a_form_that_is_too_large_is_refused_before_it_is_sent(cluster):
    path = f"/runs/{waiting_run(cluster).id}/signal"
    headers = {"Origin": cluster.server.url, "Content-Length": "1000000000"}
    assert post(cluster.server, path, headers).status == 413

    reply = post(cluster.server, path, **{f"f{n}": "" for n in range(10_001)})
    assert (reply.status, "over the limit of 10000" in reply.text) == (400, True)
