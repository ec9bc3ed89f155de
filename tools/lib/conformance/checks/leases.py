"""Checks that a worker renews its leases, and stops a handler whose lease is gone."""

import time

from lib.conformance.assertions import ended, error_of, eventually, expect, outcomes, result
from lib.conformance.cancelled_step import cancelled_step_still_running
from lib.conformance.harness import SHORT_LEASE, HarnessPool
from perdure import Policy

# The time within which a handler must be told to stop. A worker that learned of a cancellation only at its next
# renewal would miss it, since leases of 30 s are renewed every 10 s.
_PROMPT_SECONDS = 5


def renewal(pool: HarnessPool) -> None:
    """A handler that outlasts several lease periods runs once."""
    run, hold = pool.with_short_leases.holding()
    time.sleep(2.5 * SHORT_LEASE)

    expect(outcomes(run.view()), [None], "how its attempts have ended so far")
    hold.release()
    expect(result(run), 1, "the attempt that finished")


def timeout(pool: HarnessPool) -> None:
    """A handler's own timeout and retry are the defaults. A timeout stops the handler, and its result is ignored."""
    hold = pool.shared.hold()
    view = ended(pool.shared.run("hurried", hold.input()))

    expect((error_of(view).code, outcomes(view), view.values), ("TIMEOUT", ["TIMED_OUT"] * 2, {}), "the run")
    expect(hold.await_reason(2 if hold.has_started(2) else 1, _PROMPT_SECONDS), "TIMEOUT", "the reason")


def ignored_timeout(pool: HarnessPool) -> None:
    """A stage whose handler never stops times out all the same, long before its lease would expire."""
    harness = pool.shared
    for limit in ({"timeout": 0.02}, {"timeout": 1.2}, {"progress_timeout": 0.5}):
        hold = harness.hold()
        run = harness.run("hold", hold.input(deaf=True), values=None, **limit)
        view = ended(run, _PROMPT_SECONDS)
        expect((error_of(view).code, outcomes(view)), ("TIMEOUT", ["TIMED_OUT"]), "the run")
        hold.release()


def cancel(pool: HarnessPool) -> None:
    """A cancel or a skip reaches the handler at once, with its reason, and stops no other handler."""
    harness = pool.shared
    (cancelled, first), (skipped, second), (spared, third) = (harness.holding() for _ in range(3))

    cancelled.cancel()
    expect(first.await_reason(seconds=_PROMPT_SECONDS), "CANCELLED", "the reason")
    skipped.skip("hold")
    expect(second.await_reason(seconds=_PROMPT_SECONDS), "SKIPPED", "the reason")

    third.release()
    expect((result(spared), third.reason()), (1, ""), "the attempt that was left alone, and why it stopped")


def cancelled_step(pool: HarnessPool) -> None:
    """A workflow's cancelled step keeps its lease until it has stopped, so that compensation can't overtake it."""
    with cancelled_step_still_running(pool.with_short_leases) as (run, hold):
        time.sleep(1.5 * SHORT_LEASE)
        expect(run.view().status, "CANCELLING", "the run, while its step goes on")
        hold.finish()
        expect(ended(run).status, "CANCELLED", "the run")


def held_place(pool: HarnessPool) -> None:
    """A timed-out or cancelled attempt is renewed until it stops, and so keeps its place under a concurrency limit."""
    harness = pool.dedicated(SHORT_LEASE)
    harness.client.policies.put(Policy("two at a time", handler="hold", concurrency=2))
    (cancelled, first), second = harness.holding(deaf=True), harness.hold()
    harness.run("hold", second.input(deaf=True), timeout=1)
    cancelled.cancel()
    expect((first.await_reason(), second.await_reason()), ("CANCELLED", "TIMEOUT"), "the reasons")

    waiting = [harness.run("hold", harness.hold().input()) for _ in range(2)]
    time.sleep(1.5 * SHORT_LEASE)
    expect([outcomes(run.view()) for run in waiting], [[], []], "the attempts of the runs behind the limit")

    first.finish()
    second.finish()
    eventually(lambda: all(outcomes(run.view()) for run in waiting), "both places to be free")


def lease_loss(pool: HarnessPool) -> None:
    """With the server out of reach, the worker's own clock stops the handler, and its result is discarded."""
    harness = pool.with_short_leases
    run, hold = harness.holding()
    hold.release(2)

    # While the run is paused no second attempt supersedes the first, so the server would accept the first result.
    # The worker itself must discard that result.
    run.pause()
    with harness.proxy.silence():
        expect(hold.await_reason(), "LEASE_LOST", "the reason")
    expect(result(harness.run("add", {"a": 1, "b": 1})), 2, "a run after the outage")

    run.resume()
    expect((result(run), run.view().values), (2, {"held_by": 2}), "the attempt that counted, and the context")


def fencing(pool: HarnessPool) -> None:
    """The result of an attempt that was superseded changes nothing, and the worker goes on."""
    harness = pool.shared
    run, hold = harness.holding(deaf=True)
    with harness.proxy.silence():
        hold.finish()
        run.rerun("hold")

    hold.await_start(2)
    run.rerun("hold")
    expect(hold.await_reason(2, _PROMPT_SECONDS), "RERUN", "the reason")
    hold.await_start(3)
    hold.finish(2)
    hold.release(3)

    expect((result(run), run.view().values), (3, {"held_by": 3}), "the attempt that counted, and the context")
    eventually(harness.client.workers, "the worker to go on")
