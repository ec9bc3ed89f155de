"""Checks of the worker's process: its slots, its connection, and its shutdown."""

import signal
import subprocess
import time

from lib.certificates import write_certificates
from lib.conformance.assertions import WAIT_SECONDS, CheckFailed, eventually, expect, outcomes, result
from lib.conformance.cancelled_step import cancelled_step_still_running
from lib.conformance.harness import SHORT_LEASE, Harness, HarnessPool
from lib.processes import PERDURE, Process

# The protocol gives a worker five seconds to exit. Five more are allowed for a slow machine.
_EXIT_SECONDS = 10
# How long the server stays down. In this time, gRPC's default backoff grows enough to delay a reconnection.
_OUTAGE_SECONDS = 3
# Long enough for a busy worker to notice a signal.
_SIGNAL_SECONDS = 1


def slots(pool: HarnessPool) -> None:
    """The worker takes no more tasks than it has slots, and frees a slot even when the server's reply is lost."""
    harness = pool.dedicated(slots=2)
    (first, hold), _ = harness.holding(), harness.holding()
    third = harness.run("add", {"a": 1, "b": 2})
    # The server answers a waiting task request in the transaction that stores the run. A worker that had asked for
    # a third task would have it by now.
    expect(outcomes(third.view()), [], "the attempts of a third run")

    third.pause()
    harness.proxy.dropping_replies = True
    hold.release()
    expect(result(first), 1, "the result whose answer was lost")
    harness.proxy.cut()
    harness.proxy.dropping_replies = False

    third.resume()
    expect(result(third), 3, "the third run")


def server_restart(pool: HarnessPool) -> None:
    """The worker outlives the server, keeps a finished result until the server is back, and goes on."""
    harness = pool.dedicated()
    (finished, first), (running, second) = harness.holding(), harness.holding()

    harness.server.kill()
    first.finish()
    time.sleep(_OUTAGE_SECONDS)
    harness.server.start()

    expect((result(finished), outcomes(finished.view())), (1, ["SUCCEEDED"]), "the result that was held")
    running.cancel()
    expect(second.await_reason(), "CANCELLED", "the reason")
    expect(result(harness.run("add", {"a": 1, "b": 2})), 3, "a new run")


def drain(pool: HarnessPool) -> None:
    """On SIGTERM the worker takes no new task, renews its leases until its handlers finish, and exits with 0."""
    harness = pool.dedicated(SHORT_LEASE, drain_seconds=10 * WAIT_SECONDS)
    run, hold = harness.holding()
    worker = _terminated(harness)
    time.sleep(1.5 * SHORT_LEASE)

    later = harness.run("add", {"a": 1, "b": 2})
    hold.release()
    expect((result(run), outcomes(run.view())), (1, ["SUCCEEDED"]), "the run that it had")
    _expect_exit(worker)
    expect(outcomes(later.view()), [], "the attempts of a run that came during the drain")


def hand_back(pool: HarnessPool) -> None:
    """When the drain's time is up, the worker stops its handlers and releases their stages, even if one goes on."""
    harness = pool.dedicated(drain_seconds=0.2)
    held = [harness.holding(), harness.holding(deaf=True)]
    _expect_exit(_terminated(harness))

    for run, hold in held:
        expect(
            (hold.reason(), outcomes(run.view())), ("SHUTDOWN", ["RELEASED"]), "the reason and the attempts"
        )


def crash_in_a_drain(pool: HarnessPool) -> None:
    """A crash during the drain hands the stage back, and a deliberate failure still counts."""
    harness = pool.dedicated(drain_seconds=10 * WAIT_SECONDS)
    holds = harness.hold(), harness.hold()
    runs = harness.run("trip", holds[0].input()), harness.run("trip", holds[1].input(code="DECLINED"))
    for hold in holds:
        hold.await_start()

    worker = _terminated(harness)
    # Sleep, because the start of the drain can't be observed from outside the worker.
    time.sleep(_SIGNAL_SECONDS)
    for hold in holds:
        hold.release()
    _expect_exit(worker)
    expect([outcomes(run.view()) for run in runs], [["RELEASED"], ["FAILED"]], "the attempts of the two")


def drain_with_cancelled_step(pool: HarnessPool) -> None:
    """The worker does not release a cancelled step that still runs, since that would let compensation begin."""
    harness = pool.dedicated(drain_seconds=0.2)
    with cancelled_step_still_running(harness) as (run, _):
        _expect_exit(_terminated(harness))
        expect("to stop" in (run.view().waiting_on or ""), True, "whether the run still waits for its step")


def drain_alone(pool: HarnessPool) -> None:
    """The worker exits after SIGTERM even if the server is out of reach."""
    harness = pool.dedicated(drain_seconds=0.2)
    harness.holding()
    with harness.proxy.silence():
        _expect_exit(_terminated(harness))


def keys_and_tls(pool: HarnessPool) -> None:
    """The worker connects with a worker's key, over TLS with a private authority."""
    harness = pool.empty()
    trusted, certificate = write_certificates(harness.folder, "127.0.0.1", "localhost")

    admin_key = subprocess.check_output(
        [*PERDURE, "key", "create", "--db", harness.db, "--role", "admin"],
        text=True,
        stderr=subprocess.DEVNULL,
    )
    harness.serve("--tls-cert", certificate, "--tls-key", certificate, api_key=admin_key, tls=trusted)
    harness.start_worker(api_key=harness.client.keys.create("worker").key, tls=trusted)

    run, hold = harness.holding()
    run.cancel()
    expect(hold.await_reason(), "CANCELLED", "the reason")
    expect(result(harness.run("add", {"a": 1, "b": 2})), 3, "a run")


def _terminated(harness: Harness) -> Process:
    assert harness.worker is not None
    harness.worker.send(signal.SIGTERM)
    return harness.worker


def _expect_exit(worker: Process) -> None:
    eventually(lambda: not worker.alive, "the worker to exit", _EXIT_SECONDS)
    if worker.wait():
        raise CheckFailed(f"the worker exited with {worker.wait()}, not 0")
