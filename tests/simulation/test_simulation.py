"""Perdure's guarantees and the policies' limits hold under seeded faults, and every run ends once the faults stop."""

import os
import subprocess
import sys

import pytest

from tests.simulation import features
from tests.simulation.batch import Batch
from tests.simulation.faults.injector import KINDS
from tests.support.cluster import ROOT

# Each of these must happen at least once in a batch of seeds, or the checks on it would have proved nothing.
REQUIRED_EVENTS = [
    "runs completed",
    "runs failed",
    "runs cancelled",
    "workflows",
    "results fenced",
    "repeats answered",
    "concurrency limits reached",
    "rate limits reached",
    "breaker probes",
    "reruns that kept a finished stage",
    "skips that brought stages back",
    "resumes",
    "runs deleted",
    "approvals granted",
    "approvals rejected",
    "approvals timed out",
    "polls that went on",
    "polls timed out",
    "ticks queued",
    "ticks skipped",
    "ticks missed",
    "ticks caught up",
    "ticks backfilled",
    "ticks triggered",
    "ticks that overlapped",
    "results replayed",
    "operations in pieces",
    "crashes between pieces",
    "runs set back",
    "runs lost with the data",
    "local steps",
    "local steps promoted",
    "predictions discarded",
    "lost turns counted as a step's attempt",
]
# Few seeds have streams or routes, so only the longer batches are sure to have these.
RARER_EVENTS = [
    "stages leased from a queue",
    "later turns on version 1",
    "later turns on version 2",
    "chunks passed from their commit",
    "streams reset",
    "streams of retried stages",
    "streams of workflows",
]
# Few seeds have the features of coordination, so those seeds make a batch of their own.
COORDINATION_EVENTS = [
    "transfers that ended as paid",
    "transfers that ended as deadlock",
    "transfers that kept the total",
    "calls run early",
    "repeated ids of starts and calls",
    "runs that waited for their key",
    "starts refused for an open run",
    "starts that used a run",
    "runs replaced",
    "messages passed to a successor",
    "starts that joined a window",
    "open_runs limits reached",
    "calls answered as REPLIED",
    "calls answered as REFUSED",
    "calls answered as INVALID",
    "calls answered as CONTINUED",
    "calls answered as RUN_ENDED",
    "requests between runs",
    "runs deleted by retention",
]
# These seeds reach a wait that times out after a rollback, and a step that is cancelled during the grace period
# after an outage.
RARE = [3102, 3276, 3636, 6028]
SEEDS_OF_COORDINATION = range(3, 550, 16)


def plain_seeds(first, count):
    return [seed for seed in range(first, first + count) if seed not in SEEDS_OF_COORDINATION]


@pytest.mark.parametrize(
    ("seeds", "required"),
    [
        pytest.param(range(50), REQUIRED_EVENTS, id="quick"),
        *(
            pytest.param(plain_seeds(first, 125), RARER_EVENTS, id=f"from {first}", marks=pytest.mark.slow)
            for first in range(50, 300, 125)
        ),
        pytest.param(SEEDS_OF_COORDINATION, COORDINATION_EVENTS, id="coordination", marks=pytest.mark.slow),
    ],
)
def test_the_promises_hold_under_faults(seeds, required):
    batch = Batch()
    for seed in seeds:
        batch.play(seed)

    assert [kind for kind in [*KINDS, "restore", "failover"] if not batch.faults[kind]] == []
    assert [event for event in required if not batch.tally[event]] == []


def test_the_promises_hold_on_rare_paths():
    batch = Batch(features=[])
    for seed in RARE:
        batch.play(seed)


def play_without_local_steps(seed):
    Batch(features=[each for each in features.choose(seed) if each != "local_steps"]).play(seed)


def test_a_limiter_that_is_audited_in_the_transaction_that_ends_an_attempt_frees_its_place():
    play_without_local_steps(6697)


def test_an_operation_that_a_failover_loses_before_its_answer_is_not_acknowledged():
    play_without_local_steps(3648)


def test_the_pieces_of_an_operation_are_not_applied_after_a_failover_has_lost_its_commit():
    Batch().play(789)


def test_an_audit_keeps_the_end_of_an_attempt_that_a_half_applied_operation_has_ended():
    Batch().play(1870)


@pytest.mark.parametrize(
    ("seed", "chosen"),
    [
        pytest.param(91, "approvals pieces local_steps start_signals debounce", id="a costly window begins"),
        pytest.param(
            3091, "schedules restores pieces calls keys retention", id="a large run sends a costly request"
        ),
        pytest.param(
            715, "reruns deletes schedules local_steps start_signals open_runs", id="the clock goes back"
        ),
        pytest.param(
            1987,
            "approvals reruns skips pauses padding restores pieces debounce start_signals retention",
            id="a run that never had its key gets a successor",
        ),
        pytest.param(
            6073,
            "polls pauses schedules failovers pieces keys start_signals open_runs retention",
            id="a large operation has no pieces",
        ),
        pytest.param(
            612243,
            "skips pauses failovers pieces local_steps open_runs calls",
            id="a waiting run takes a slot before a new limit has counted the runs under way",
        ),
        pytest.param(259, "keys pieces open_runs", id="a limit is lowered while a waiting run has a slot"),
        pytest.param(
            500035, "approvals start_signals keys blobs", id="a run is replaced just as it gets a successor"
        ),
    ],
)
@pytest.mark.slow
def test_runs_get_their_turns_on_rare_paths(seed, chosen):
    Batch(features=chosen.split()).play(seed)


def test_a_reader_notices_that_the_database_went_back_though_as_many_chunks_were_stored_since():
    batch = Batch(features=["streams", "restores", "failovers"])
    batch.play(59)
    assert batch.tally["streams that went back"]


def digests(hash_seed, first, count):
    source = "from tests.simulation.batch import main; main()"
    return subprocess.run(
        [sys.executable, "-c", source, "--digests", f"--first={first}", f"--count={count}"],
        env={**os.environ, "PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(ROOT / "tools")},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout.split()


@pytest.mark.slow
def test_a_seed_gives_the_same_trace_whatever_the_hash_seed_and_the_seeds_before_it():
    traces = digests("1", first=0, count=20)
    assert len(set(traces)) == 20
    assert digests("4242", first=5, count=15) == traces[5:]


def test_a_result_that_was_fenced_for_lost_chunks_does_not_count_once_a_late_heartbeat_brings_them():
    Batch().play(201015)
