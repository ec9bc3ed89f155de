"""Checks of the chunks that a handler emits."""

import json

import grpc

from lib.conformance.assertions import WAIT_SECONDS, ended, error_of, eventually, expect, outcomes
from lib.conformance.emitting import FAIL, emit, flood, save, start, values
from lib.conformance.harness import HarnessPool
from perdure.v1.stream_service_pb2 import ReadStreamRequest, ReadStreamResponse

_CHUNK_BYTES = 256 * 1024


def chunks(pool: HarnessPool) -> None:
    """Chunks show while the handler runs, in order and in their streams. The last are stored with the result."""
    harness, hold = pool.shared, pool.shared.hold()
    early, late = ["é 🙂", None, {"n": [2**64 + 1]}], ["almost", "done"]
    steps = [*map(emit, early), emit(1, stream="aside"), hold.input(do="hold"), *map(emit, late)]
    run = start(harness, steps)

    eventually(lambda: run.streams() == ["aside", "output"], "the chunks of a handler that still runs")
    hold.release()
    expect((values(run), values(run, "aside")), ([*early, *late], [1]), "the two streams")
    expect(values(start(harness, [emit("sorry"), FAIL])), ["sorry"], "the stream of a final failure")


def chunk_retries(pool: HarnessPool) -> None:
    """A retry withdraws the chunks after the last progress, and no others."""
    run = start(
        pool.shared,
        [emit("a"), save(1), emit("b"), save(2), emit("void"), FAIL],
        [emit("void"), FAIL],
        [emit("c"), save(3), FAIL],
        [flood(3, 200_000), save(4), flood(3, 200_000), FAIL],
        [emit("d")],
    )
    found = [str(value)[-4:] for value in values(run)]
    expect(found, ["a", "b", "c", "0000", "0001", "0002", "d"], "the ends of the chunks that stand")


def chunk_repeats(pool: HarnessPool) -> None:
    """A chunk whose reply is lost is sent again, and stored once."""
    harness, hold, value = pool.shared, pool.shared.hold(), "said-only-once"
    with harness.losing_replies(value):
        run = start(harness, [emit(value), hold.input(do="hold"), emit("next")])
    hold.release()
    expect(values(run), [value, "next"], "the stream")


def chunk_secrets(pool: HarnessPool) -> None:
    """A secret reaches the server no later than a chunk that contains it."""
    harness, hold = pool.shared, pool.shared.hold()
    run = start(
        harness, [{"do": "secret", "value": "third-secret"}, emit("third-secret!"), hold.input(do="hold")]
    )

    # Unlike the Python client, the RPC can ask for a viewer's reading.
    request = ReadStreamRequest(run_id=run.id, masked=True, wait_seconds=WAIT_SECONDS)
    with grpc.insecure_channel(harness.server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        read = channel.unary_unary(
            "/perdure.v1.StreamService/ReadStream",
            ReadStreamRequest.SerializeToString,
            ReadStreamResponse.FromString,
        )
        shown = eventually(lambda: read(request).chunks, "the chunk")
    hold.release()
    expect([json.loads(chunk.value_json) for chunk in shown], ["[REDACTED]!"], "the masked stream")


def chunk_flood(pool: HarnessPool) -> None:
    """A flood of small and of large chunks arrives whole. A chunk over the limit fails the stage."""
    floods = [(10_000, 5), (24, _CHUNK_BYTES - len('""'))]
    run = start(pool.shared, [flood(*each) for each in floods])
    found, wanted = values(run), [str(n).zfill(width) for count, width in floods for n in range(count)]
    expect((len(found), outcomes(run.view())), (len(wanted), ["SUCCEEDED"]), "the count and the attempts")
    expect(found == wanted, True, "that the chunks are whole and in order")

    view = ended(start(pool.shared, [flood(1, _CHUNK_BYTES)]))
    expect(error_of(view).code, "PAYLOAD_TOO_LARGE", "the code for a chunk over the limit")
