"""Checks of how a worker copes with a proxy or a server that fails its calls."""

from lib.conformance.assertions import eventually, expect, outcomes, result
from lib.conformance.failing_servers import broken_proxy, server_without_database
from lib.conformance.harness import HarnessPool
from lib.proxy import Proxy

# How many failed calls the check waits for. A worker that limited its retries would give up before this many.
_CALLS = 20


def reset_calls(pool: HarnessPool) -> None:
    """The worker keeps retrying a result after an INTERNAL that is not the server's own, as from a proxy's reset."""
    harness = pool.dedicated()
    run, hold = harness.holding()

    with broken_proxy(harness.over_http) as resetting:
        harness.proxy.switch_to(resetting.address)
        harness.proxy.cut()
        hold.finish()
        before = len(resetting.calls)
        eventually(lambda: len(resetting.calls) > before + _CALLS, "the worker to repeat its calls")
        harness.proxy.switch_to(harness.worker_target)

    expect((result(run), outcomes(run.view())), (1, ["SUCCEEDED"]), "the result that was kept")


def next_server(pool: HarnessPool) -> None:
    """Given two addresses, the worker leaves a server that stays connected but answers UNAVAILABLE."""
    harness = pool.empty()
    harness.serve()
    proxies = [harness.proxy, harness.enter_context(Proxy(harness.worker_target))]
    harness.start_worker(address=",".join(proxy.address for proxy in proxies))

    with server_without_database(harness.over_http) as failing:
        # Each address fails once, so the worker must change its server at least once, wherever it began.
        for proxy in proxies:
            run, hold = harness.holding()
            proxy.switch_to(failing.address)
            proxy.cut()
            hold.finish()
            expect((result(run), outcomes(run.view())), (1, ["SUCCEEDED"]), "the result")

            proxy.switch_to(harness.worker_target)
            proxy.cut()
