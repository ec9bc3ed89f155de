"""Checks of how a worker copes with a proxy or a server that fails its calls."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import grpc

from lib.conformance.assertions import eventually, expect, outcomes, result
from lib.conformance.harness import HarnessPool
from lib.proxy import Proxy

# How many failed calls the check waits for. A worker that limited its retries would give up before this many.
_CALLS = 20


class _FakeServer(NamedTuple):
    address: str
    calls: list[str]


@contextmanager
def _failing_with(code: grpc.StatusCode, details: str) -> Iterator[_FakeServer]:
    """A gRPC server that ends every call with this status."""
    calls: list[str] = []

    class Refusals(grpc.GenericRpcHandler):
        def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
            calls.append(handler_call_details.method)
            return grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(code, details))

    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads, [Refusals()])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield _FakeServer(f"127.0.0.1:{port}", calls)
        finally:
            server.stop(0).wait()


def reset_calls(pool: HarnessPool) -> None:
    """The worker keeps retrying a result after an INTERNAL that is not the server's own, as from a proxy's reset."""
    harness = pool.dedicated()
    run, hold = harness.holding()

    with _failing_with(grpc.StatusCode.INTERNAL, "Received RST_STREAM with error code 2") as resetting:
        harness.proxy.switch_to(resetting.address)
        harness.proxy.cut()
        hold.finish()
        before = len(resetting.calls)
        eventually(lambda: len(resetting.calls) > before + _CALLS, "the worker to repeat its calls")
        harness.proxy.switch_to(harness.server.address)

    expect((result(run), outcomes(run.view())), (1, ["SUCCEEDED"]), "the result that was kept")


def next_server(pool: HarnessPool) -> None:
    """Given two addresses, the worker leaves a server that stays connected but answers UNAVAILABLE."""
    harness = pool.empty()
    harness.serve()
    proxies = [harness.proxy, harness.enter_context(Proxy(harness.server.address))]
    harness.start_worker(address=",".join(proxy.address for proxy in proxies))

    with _failing_with(grpc.StatusCode.UNAVAILABLE, "the server's database is unavailable") as failing:
        # Each address fails once, so the worker must change its server at least once, wherever it began.
        for proxy in proxies:
            run, hold = harness.holding()
            proxy.switch_to(failing.address)
            proxy.cut()
            hold.finish()
            expect((result(run), outcomes(run.view())), (1, ["SUCCEEDED"]), "the result")

            proxy.switch_to(harness.server.address)
            proxy.cut()
