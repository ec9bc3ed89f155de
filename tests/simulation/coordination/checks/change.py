"""One commit, as the checks of coordination see it."""

import json
from collections import Counter
from dataclasses import dataclass

from perdure_server.core.payloads import Payload
from tests.simulation.checks.stored_rows import Commit, Stored


@dataclass
class Change:
    stored: Stored
    commit: Commit
    # The commands that took effect, by the run that they name.
    applied: dict
    # The starts and the calls of entities that took effect, in order, each with its reply. A start that only repeats
    # an idempotency key is left out.
    starts: list
    # The ids of the runs that an operator has ever rerun or skipped in, so that their code may have acted twice.
    rewound: set
    # For each run that an operator has ever cancelled, whether any such cancel was forced.
    cancels: dict
    tally: Counter

    def new_runs(self):
        return [run for run in self.commit.runs.values() if self.commit.former_runs[run.id] is None]

    def before(self, run_id):
        """Return the run as it was before the commit, or None if it did not exist."""
        return self.commit.former_runs.get(run_id, self.stored.runs.get(run_id))

    def completed(self):
        """Yield each run whose first stage's code has just completed it, with its result."""
        for run in self.commit.runs.values():
            is_new = getattr(self.before(run.id), "status", None) != "COMPLETED"
            if is_new and run.status == "COMPLETED" and self.stored.stages[run.id][0].status == "COMPLETED":
                yield run, self.value(run.id, 0, Payload.OUTPUT)

    def value(self, run_id, position, kind):
        return json.loads(self.stored.payload(run_id, position, kind) or "null")


def is_under_way(run):
    return run is not None and not run.status.is_terminal and not run.is_waiting


def is_in_key_queue(run):
    """Return whether the run is open, and has its key or waits for it."""
    if run is None or run.key is None or run.status.is_terminal:
        return False
    return run.has_key_slot or run.queue == run.key_queue
