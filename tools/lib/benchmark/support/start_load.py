"""Sends batches of starts through the raw gRPC stubs, with no retries, and counts the answers.

Every load here is bounded in time and in outstanding calls.
"""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import grpc

from lib.benchmark import handlers
from perdure.v1 import pipeline_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure.v1.run_service_pb2_grpc import RunServiceStub

BATCH = 100
MOST_OUTSTANDING = 1_000

_STEADY_CALLERS = 10
_CALL_SECONDS = 120

_STATUS_NAMES = {status.value[0]: status.name for status in grpc.StatusCode}
_PIPELINE = pipeline_pb2.Pipeline(
    name="offered", stages=[pipeline_pb2.Stage(name="count", handler=handlers.count.name)]
)


@dataclass
class Tally:
    """What became of the starts. It counts starts, of which each call carries `BATCH`.

    `withheld` counts the starts that were not sent because too many calls were unanswered. `seconds` is the time from
    the first call to the last answer.
    """

    offered: int = 0
    withheld: int = 0
    accepted: list[str] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    slowest_seconds: float = 0
    seconds: float = 0


async def steadily(address: str, seconds: float) -> Tally:
    """Send starts from a few callers, each of which waits for an answer before its next call."""
    async with _tallying(address) as (stub, tally):
        end = time.perf_counter() + seconds

        async def call_until_the_end() -> None:
            while time.perf_counter() < end:
                await _call(stub, tally)

        await asyncio.gather(*(call_until_the_end() for _ in range(_STEADY_CALLERS)))
    return tally


async def at_rate(address: str, seconds: float, starts_per_second: float) -> Tally:
    """Send starts at a fixed rate, without waiting for answers.

    While `MOST_OUTSTANDING` calls are unanswered, the starts that fall due are not sent, and count as withheld.
    """
    outstanding: set[asyncio.Task[None]] = set()

    async with _tallying(address) as (stub, tally), asyncio.TaskGroup() as calls:
        due = time.perf_counter()
        end = due + seconds
        while max(due, time.perf_counter()) < end:
            if len(outstanding) < MOST_OUTSTANDING:
                call = calls.create_task(_call(stub, tally))
                outstanding.add(call)
                call.add_done_callback(outstanding.discard)
            else:
                tally.withheld += BATCH

            due += BATCH / starts_per_second
            await asyncio.sleep(min(due, end) - time.perf_counter())
    return tally


@asynccontextmanager
async def _tallying(address: str) -> AsyncIterator[tuple[RunServiceStub, Tally]]:
    options = [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(address, options) as channel:
        await asyncio.wait_for(channel.channel_ready(), _CALL_SECONDS)

        tally, start = Tally(), time.perf_counter()
        yield RunServiceStub(channel), tally  # type: ignore[no-untyped-call]
        tally.seconds = time.perf_counter() - start


async def _call(stub: RunServiceStub, tally: Tally) -> None:
    # These request ids sort by time, as the SDK's do.
    batch_id = f"{time.time_ns() // 1000:014x}{uuid.uuid4().hex[:14]}"
    starts = [
        wire.StartRunRequest(pipeline=_PIPELINE, request_id=f"{batch_id}{number:04x}")
        for number in range(BATCH)
    ]
    tally.offered += BATCH

    sent = time.perf_counter()
    try:
        reply = await stub.StartRuns(wire.StartRunsRequest(requests=starts), timeout=_CALL_SECONDS)
    except grpc.aio.AioRpcError as error:
        tally.errors[error.code().name] += BATCH
    else:
        for answer in reply.answers:
            if answer.HasField("refused"):
                tally.errors[_STATUS_NAMES[answer.refused.code]] += 1
            else:
                tally.accepted.append(answer.started.run_id)
    tally.slowest_seconds = max(tally.slowest_seconds, time.perf_counter() - sent)
