"""What the database holds, built from the rows that each commit wrote."""

from collections import defaultdict
from dataclasses import dataclass, field

from perdure_server.core.model import Signal
from perdure_server.store import rows, tables


@dataclass
class Commit:
    """Rows by key. `former_stages` and `former_attempts` hold what they replaced, or None."""

    runs: dict = field(default_factory=dict)
    stages: dict = field(default_factory=dict)
    attempts: dict = field(default_factory=dict)
    payloads: dict = field(default_factory=dict)
    context: dict = field(default_factory=dict)
    signals: dict = field(default_factory=dict)
    former_stages: dict = field(default_factory=dict)
    former_attempts: dict = field(default_factory=dict)


class Stored:
    def __init__(self):
        self.runs = {}
        self.attempts = {}
        self.payloads = {}
        # By run, and then by position or number. Of a signal, whether it is unread.
        self.stages = defaultdict(dict)
        self.signals = defaultdict(dict)

    def take_in(self, written):
        commit = Commit()
        for table, *row in written:
            match table:
                case tables.runs.name:
                    commit.runs[row[0]] = rows.to_run(row)
                case tables.stages.name:
                    commit.stages[row[0], row[1]] = rows.to_stage(row)
                case tables.attempts.name:
                    commit.attempts[tuple(row[:3])] = rows.to_attempt(row)
                case tables.payloads.name:
                    commit.payloads[tuple(row[:3])] = row[3]
                case tables.context.name:
                    commit.context[row[0], row[1]] = row[3]
                case tables.signals.name:
                    commit.signals[row[0], row[1]] = Signal(*row[1:]).unread

        for (run_id, position), stage in commit.stages.items():
            commit.former_stages[run_id, position] = self.stages[run_id].get(position)
            self.stages[run_id][position] = stage
        for (run_id, number), is_unread in commit.signals.items():
            self.signals[run_id][number] = is_unread

        commit.former_attempts = {key: self.attempts.get(key) for key in commit.attempts}
        self.runs |= commit.runs
        self.attempts |= commit.attempts
        self.payloads |= commit.payloads
        return commit

    def payload(self, run_id, position, kind):
        return self.payloads.get((run_id, position, kind.value))

    def open_runs(self):
        return [run for run in self.runs.values() if not run.status.is_terminal]
