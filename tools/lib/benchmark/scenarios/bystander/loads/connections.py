"""Loads in which one connection asks for much: many calls, many large replies, or many handlers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc

from lib.benchmark.scenarios.bystander import handlers
from lib.benchmark.scenarios.bystander.harness import Harness
from lib.benchmark.scenarios.bystander.loads.pipelines import waiting
from lib.benchmark.support import resource_usage
from lib.proxy import Proxy
from perdure.v1.batch_service_pb2 import ExchangeRequest
from perdure.v1.batch_service_pb2_grpc import BatchServiceStub
from perdure.v1.run_service_pb2 import GetResultRequest

_LARGE_RESULT = "x" * 2_000_000
_DATABASE_LATENCY_SECONDS = 0.002


async def keyless_stream(harness: Harness, calls: int) -> None:
    """Send one stream message with many empty calls, without an API key, to a server that requires a key."""
    await harness.require_keys()
    request = ExchangeRequest(calls=[ExchangeRequest.Call(id=number + 1) for number in range(calls)])

    async with harness.measuring(), _exchange(harness) as stream:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            await stream.write(request)
            await stream.done_writing()
            while await stream.read():
                pass


async def unread_stream(harness: Harness, calls: int) -> None:
    """One message that asks for a large result many times, on a stream whose replies are never read."""
    run = await harness.client.start(waiting())
    await run.signal("result", _LARGE_RESULT)
    asked = GetResultRequest(run_id=run.id).SerializeToString()
    request = ExchangeRequest(
        calls=[ExchangeRequest.Call(id=each + 1, method="GetResult", request=asked) for each in range(calls)]
    )

    async with harness.measuring(), _exchange(harness) as stream:
        await stream.write(request)
        await asyncio.sleep(harness.settings.seconds)


async def result_waiters(harness: Harness, waiters: int) -> None:
    run = await harness.client.start(waiting())

    async def wait() -> None:
        if await run.result() != _LARGE_RESULT:
            raise RuntimeError("a waiter was given a wrong result")

    waits = asyncio.gather(*(wait() for _ in range(waiters)))
    async with harness.measuring():
        await run.signal("result", _LARGE_RESULT)
        await waits


async def many_handlers(harness: Harness, count: int) -> None:
    """Connect an idle worker with about `count` handlers, while each round trip to the database takes 2 ms."""
    assert harness.settings.postgres
    near = harness.settings.postgres.address
    far = harness.stack.enter_context(Proxy(near))
    far.latency_seconds = _DATABASE_LATENCY_SECONDS
    harness.restart_server(harness.db.replace(near, far.address))

    async with harness.measuring():
        # Add 2% fewer than `count`, since the app's real handlers also count against a worker's limit of 1,000.
        harness.add_worker(spare_handlers=count * 98 // 100)
        await (await harness.client.start(handlers.nothing)).result()
        await asyncio.sleep(resource_usage.watch_seconds(harness.settings))


@asynccontextmanager
async def _exchange(harness: Harness) -> AsyncIterator[Any]:
    async with grpc.aio.insecure_channel(harness.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield BatchServiceStub(channel).Exchange()  # type: ignore[no-untyped-call]
