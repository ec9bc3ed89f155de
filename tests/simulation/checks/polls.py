"""A poll counts each fetch once, keeps its interval, and ends when its condition is met or its time is up."""

import json

from perdure_server.core.graph import specs
from perdure_server.core.payloads import Payload
from tests.simulation.timeline import require


def poll_of(stage):
    return specs.read(stage.spec).options.get("poll")


def is_met(stage, fetches, output_json):
    """Return whether the stage's poll is over, or the stage has no poll.

    The workload's polls wait for any output but null.
    """
    poll = poll_of(stage)
    return poll is None or (fetches >= poll.min_attempts and json.loads(output_json or "null") is not None)


def check(stored, commit, clock, tally):
    for key, stage in commit.stages.items():
        former, poll = commit.former_stages[key], poll_of(stage)
        if poll is None or former is None or key in commit.taken_back:
            continue

        attempt = commit.attempts.get((*key, former.attempt_count))
        has_fetched = attempt is not None and attempt.outcome == "SUCCEEDED"
        require(
            stage.kind.poll_count == former.kind.poll_count + has_fetched,
            "a poll miscounts its fetches:",
            key,
        )
        if former.deadline is not None and not stage.status.is_terminal:
            require(stage.deadline == former.deadline, "a poll's timeout moved:", key)

        if has_fetched and not stage.status.is_terminal:
            output = stored.payload(*key, Payload.OUTPUT)
            require(not is_met(stage, stage.kind.poll_count, output), "a poll goes on though it is met:", key)
            due_at = min(clock + poll.interval_seconds, stage.deadline)
            require(stage.due_at == due_at, "a poll does not keep its interval:", key, stage.due_at - clock)
            tally["polls that went on"] += 1

        # The stages of a run that waits for its turn are SLEEPING too, with no timer.
        was_waiting = commit.former_runs[key[0]].is_waiting
        if former.status == "SLEEPING" and not was_waiting and stage.status in ("READY", "RUNNING", "FAILED"):
            require(former.due_at <= clock, "a poll woke early:", key)
            if stage.status == "FAILED":
                require(former.deadline <= clock, "a poll failed before its timeout:", key)
                tally["polls timed out"] += 1
