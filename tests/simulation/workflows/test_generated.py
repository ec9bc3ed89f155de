"""Generated workflows keep their effects, resources, signals and results right, whatever happens to their runs."""

import pytest

from tests.simulation.workflows.batch import Batch

# Each of these must happen at least once in a batch of seeds, or the checks on it would have proved nothing.
REQUIRED_EVENTS = [
    "runs completed",
    "runs failed",
    "runs cancelled",
    "server crashes",
    "turns lost",
    "histories read again",
    "histories taken back",
    "workflows started afresh",
    "steps that failed after their effect",
    "steps repeated under the same key",
    "steps repeated under a new key",
    "resources released",
    "signals read",
    "signals unread",
    "signals set aside",
    "carts closed with several signals",
    "runs started by workflows",
    "continuations of the top workflow from main",
    "cancels that meet clean-up",
    "pauses",
    "reruns from the failure, ended",
    "reruns of a workflow, open",
    "local steps",
    "local steps promoted",
    "turns stored before their first local step",
]
RARER_EVENTS = [
    "continuations of the top workflow from a task",
    "continuations of a child from main",
    "continuations of a child from a task",
    "cancels that meet a continuation",
    "cancels that meet a restart",
    "cancels that meet a shield",
    "predictions discarded",
    "forced cancels",
    "forced reruns",
    "skips",
    "reruns of a step, ended",
    "reruns of a step, open",
    "reruns of a workflow, ended",
]


@pytest.mark.parametrize(
    ("seeds", "events"),
    [
        pytest.param(range(40), REQUIRED_EVENTS, id="quick"),
        pytest.param(range(40, 500), REQUIRED_EVENTS + RARER_EVENTS, id="long", marks=pytest.mark.slow),
    ],
)
def test_generated_workflows_come_out_right(seeds, events):
    batch = Batch()
    for seed in seeds:
        batch.play(seed)

    assert [event for event in events if not batch.tally[event]] == []


@pytest.mark.parametrize("seed", [7344, 8750, 9829, 9852])
def test_an_outcome_that_was_delayed_on_one_server_enters_the_history_on_another(seed):
    batch = Batch()
    batch.play(seed, allows_local_steps=False)
    assert batch.tally["seeds"] == 1


def test_a_clean_up_child_that_is_stopping_for_a_rerun_still_finishes_after_a_cancel():
    batch = Batch()
    batch.play(308530)
    assert batch.tally["seeds"] == 1


def test_an_outcome_does_not_overtake_the_signals_of_waits_that_a_rerun_brings_back():
    batch = Batch()
    batch.play(515734)
    assert batch.tally["seeds"] == 1


def test_a_cancel_does_not_overtake_the_delayed_outcome_of_a_shielded_wait():
    batch = Batch()
    batch.play(68579)
    assert batch.tally["seeds"] == 1
