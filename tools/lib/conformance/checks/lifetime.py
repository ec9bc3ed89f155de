"""The worker's process: its slots, its connection, and its end."""

import signal
import subprocess
import time

from lib.certificates import write_certificates
from lib.conformance.assertions import PATIENCE, Unmet, expect, outcomes, result, soon
from lib.conformance.cancelled_step import cancelled_at_work
from lib.conformance.harness import SHORT_LEASE, Rig, Rigs
from lib.processes import PERDURE, Process

# The protocol's five seconds, and as many again for a slow machine.
_EXIT_SECONDS = 10
# Long enough for gRPC's default backoff to show.
_OUTAGE_SECONDS = 3
# Long enough for a busy worker to notice a signal.
_SIGNAL_SECONDS = 1


def slots(rigs: Rigs) -> None:
    """It holds no more than its slots, and gets them back, also when an answer is lost."""
    rig = rigs.own(slots=2)
    (first, hold), _ = rig.holding(), rig.holding()
    third = rig.run("add", {"a": 1, "b": 2})
    # The server answers a waiting Lease in the step that stores the run, so there is nothing to wait for.
    expect(outcomes(third.view()), [], "the attempts of a third run")

    third.pause()
    rig.proxy.dropping_replies = True
    hold.release()
    expect(result(first), 1, "the result whose answer was lost")
    rig.proxy.cut()
    rig.proxy.dropping_replies = False

    third.resume()
    expect(result(third), 3, "the third run")


def server_restart(rigs: Rigs) -> None:
    """It outlives the server, holds a finished result until that is back, and goes on."""
    rig = rigs.own()
    (finished, first), (running, second) = rig.holding(), rig.holding()

    rig.server.kill()
    first.finish()
    time.sleep(_OUTAGE_SECONDS)
    rig.server.start()

    expect((result(finished), outcomes(finished.view())), (1, ["SUCCEEDED"]), "the result that was held")
    running.cancel()
    expect(second.await_reason(), "CANCELLED", "the reason")
    expect(result(rig.run("add", {"a": 1, "b": 2})), 3, "a new run")


def drain(rigs: Rigs) -> None:
    """On SIGTERM it takes nothing new, keeps renewing until its handlers finish, and exits with 0."""
    rig = rigs.own(SHORT_LEASE, drain_seconds=10 * PATIENCE)
    run, hold = rig.holding()
    worker = _terminated(rig)
    time.sleep(1.5 * SHORT_LEASE)

    later = rig.run("add", {"a": 1, "b": 2})
    hold.release()
    expect((result(run), outcomes(run.view())), (1, ["SUCCEEDED"]), "the run that it had")
    _expect_exit(worker)
    expect(outcomes(later.view()), [], "the attempts of a run that came during the drain")


def hand_back(rigs: Rigs) -> None:
    """When the drain's time is up it stops its handlers, and releases their stages, even if one goes on."""
    rig = rigs.own(drain_seconds=0.2)
    held = [rig.holding(), rig.holding(deaf=True)]
    _expect_exit(_terminated(rig))

    for run, hold in held:
        expect(
            (hold.reason(), outcomes(run.view())), ("SHUTDOWN", ["RELEASED"]), "the reason and the attempts"
        )


def crash_in_a_drain(rigs: Rigs) -> None:
    """A crash during the drain hands the stage back, and a deliberate failure still counts."""
    rig = rigs.own(drain_seconds=10 * PATIENCE)
    holds = rig.hold(), rig.hold()
    runs = rig.run("trip", holds[0].input()), rig.run("trip", holds[1].input(code="DECLINED"))
    for hold in holds:
        hold.await_start()

    worker = _terminated(rig)
    # Nothing outside a worker shows when its drain has begun.
    time.sleep(_SIGNAL_SECONDS)
    for hold in holds:
        hold.release()
    _expect_exit(worker)
    expect([outcomes(run.view()) for run in runs], [["RELEASED"], ["FAILED"]], "the attempts of the two")


def drain_with_cancelled_step(rigs: Rigs) -> None:
    """It does not release a cancelled step that is still at work, since that would let compensation begin."""
    rig = rigs.own(drain_seconds=0.2)
    with cancelled_at_work(rig) as (run, _):
        _expect_exit(_terminated(rig))
        expect("to stop" in (run.view().waiting_on or ""), True, "whether the run still waits for its step")


def drain_alone(rigs: Rigs) -> None:
    """It exits after SIGTERM even if the server is out of reach."""
    rig = rigs.own(drain_seconds=0.2)
    rig.holding()
    with rig.proxy.silence():
        _expect_exit(_terminated(rig))


def keys_and_tls(rigs: Rigs) -> None:
    """It works with a worker's key, over TLS with a private authority."""
    rig = rigs.empty()
    trusted, certificate = write_certificates(rig.folder, "127.0.0.1", "localhost")

    admin_key = subprocess.check_output(
        [*PERDURE, "key", "create", "--db", rig.db, "--role", "admin"], text=True, stderr=subprocess.DEVNULL
    )
    rig.serve("--tls-cert", certificate, "--tls-key", certificate, api_key=admin_key, tls=trusted)
    rig.start_worker(api_key=rig.client.keys.create("worker").key, tls=trusted)

    run, hold = rig.holding()
    run.cancel()
    expect(hold.await_reason(), "CANCELLED", "the reason")
    expect(result(rig.run("add", {"a": 1, "b": 2})), 3, "a run")


def _terminated(rig: Rig) -> Process:
    assert rig.worker is not None
    rig.worker.send(signal.SIGTERM)
    return rig.worker


def _expect_exit(worker: Process) -> None:
    soon(lambda: not worker.alive, "the worker to exit", _EXIT_SECONDS)
    if worker.wait():
        raise Unmet(f"the worker exited with {worker.wait()}, not 0")
