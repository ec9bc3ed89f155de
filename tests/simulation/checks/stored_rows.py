"""The checks' own copy of the database, built from the rows that each commit wrote."""

from collections import defaultdict
from dataclasses import dataclass, field

from perdure._shared.enums import TickOutcome
from perdure_server.core.model.admission import AdmissionQueue
from perdure_server.core.model.entity import Entity
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.payloads import Payload
from perdure_server.core.schedules.ticking import Schedule, Tick
from perdure_server.store import inline, row_format, tables
from tests.simulation.faults.database import DELETED
from tests.simulation.timeline import require


@dataclass
class Commit:
    """The rows that one commit wrote, by key.

    Each `former_` field holds the rows that were replaced, or None for a new row.
    """

    runs: dict = field(default_factory=dict)
    stages: dict = field(default_factory=dict)
    attempts: dict = field(default_factory=dict)
    payloads: dict = field(default_factory=dict)
    context: dict = field(default_factory=dict)
    signals: dict = field(default_factory=dict)
    schedules: dict = field(default_factory=dict)
    ticks: dict = field(default_factory=dict)
    former_runs: dict = field(default_factory=dict)
    former_stages: dict = field(default_factory=dict)
    former_attempts: dict = field(default_factory=dict)
    former_schedules: dict = field(default_factory=dict)
    former_ticks: dict = field(default_factory=dict)
    # The stored reply of each request that took effect, by the request's id.
    receipts: dict = field(default_factory=dict)
    # The last state of each run that the commit deleted. The other fields hold nothing of these runs.
    deleted_runs: dict = field(default_factory=dict)
    # The keys of the stages that were reset or removed.
    taken_back: set = field(default_factory=set)
    # The local steps that were added, as they were reported, by their stages' keys. See local_steps.py.
    local_steps: dict = field(default_factory=dict)

    def has_leased(self, key):
        """Return whether the server began an attempt at the stage. A local step's attempt had begun before."""
        stage = self.stages[key]
        if key in self.local_steps and stage.attempt_count == 1:
            return False
        is_only_loss = stage.attempt_count == 1 and stage.lease is None and self.former_stages[key] is None
        return stage.attempt_count > getattr(self.former_stages[key], "attempt_count", 0) and not is_only_loss


class Stored:
    def __init__(self):
        self.clear()

    def clear(self):
        self.runs = {}
        self.attempts = {}
        self.payloads = {}
        self._inline = {}
        self.schedules = {}
        self.receipts = set()
        # The admission queues by name, the entities by key, and the rows of the watches.
        self.queues, self.entities, self.watches = {}, {}, set()
        # By run id, and then by position or number. `stages` includes removed stages. Stages that
        # `continue_as_new` has deleted are gone from it.
        self.stages = defaultdict(dict)
        self.signals = defaultdict(dict)
        # By schedule, time and trigger id.
        self.ticks = {}
        # The status and the result of each version in which a run had ended, by run and version.
        self.ends = {}

    def apply_commit(self, written, *, is_whole_database=False):
        commit = Commit()
        for table, *row in written:
            if not self._is_overridden(table, row):
                self._read(commit, table, row)
            else:
                require(is_whole_database, "a row was written that an inline value overrides:", row)
        self._forget_deleted_runs(commit)

        for (run_id, position), stage in commit.stages.items():
            former = commit.former_stages[run_id, position] = self.stages[run_id].get(position)
            self.stages[run_id][position] = stage
            if former is not None and (stage.resets > former.resets or stage.removed > former.removed):
                commit.taken_back.add((run_id, position))
        for (run_id, number), signal in commit.signals.items():
            self.signals[run_id][number] = signal

        commit.former_runs = _replace(self.runs, commit.runs)
        commit.former_attempts = _replace(self.attempts, commit.attempts)
        commit.former_schedules = _replace(self.schedules, commit.schedules)
        commit.former_ticks = _replace(self.ticks, commit.ticks)
        self.payloads |= commit.payloads
        self.receipts.update(commit.receipts)

        for run in commit.runs.values():
            if run.status.is_terminal:
                result = self.payload(run.id, run.result_position, Payload.OUTPUT)
                self.ends[run.id, run.version] = (run.status, result)
        return commit

    def payload(self, run_id, position, kind):
        return self.payloads.get((run_id, position, kind.value))

    def open_runs(self):
        return [run for run in self.runs.values() if not run.status.is_terminal]

    def present_stages(self, run_id):
        """Return the run's stages by position, without the stages that a rerun has removed."""
        return {position: stage for position, stage in self.stages[run_id].items() if not stage.removed}

    def stage_before(self, commit, run_id, position):
        return commit.former_stages.get((run_id, position), self.stages[run_id].get(position))

    def _is_overridden(self, table, row):
        if table == tables.attempts.name:
            return row[2] == 1 and self._inline.get((*row[:2], "attempt"))
        return table == tables.payloads.name and self._inline.get(tuple(row[:3]))

    def _read(self, commit, table, row):
        match table:
            case tables.runs.name:
                commit.runs[row[0]] = row_format.to_run(row)
            case tables.stages.name:
                commit.stages[row[0], row[1]] = row_format.to_stage(row)
                self._read_inline(commit, *row[:2], row[-3:])
            case tables.attempts.name:
                commit.attempts[tuple(row[:3])] = row_format.to_attempt(row)
            case tables.payloads.name:
                commit.payloads[tuple(row[:3])] = row[3]
            case tables.context.name:
                commit.context[row[0], row[1]] = row[3]
            case tables.signals.name:
                commit.signals[row[0], row[1]] = Signal(*row[1:])
            case tables.receipts.name:
                commit.receipts[row[1]] = row[3]
            case tables.schedules.name:
                commit.schedules[row[1]] = Schedule(*row)
            case tables.ticks.name:
                commit.ticks[tuple(row[1:4])] = Tick(*row[2:4], TickOutcome(row[4]), *row[5:8])
            case _ if table == DELETED + tables.runs.name:
                commit.deleted_runs[row[0]] = row_format.to_run(row)
            case _ if table == DELETED + tables.schedules.name:
                for schedules in (commit.schedules, self.schedules):
                    schedules.pop(row[1], None)
                _drop(row[1], commit.ticks, self.ticks)
            case _ if table == DELETED + tables.stages.name:
                commit.stages.pop((row[0], row[1]), None)
                self.stages.get(row[0], {}).pop(row[1], None)
            case _:
                self._read_coordination(
                    table.removeprefix(DELETED), row, exists=not table.startswith(DELETED)
                )

    def _read_coordination(self, table, row, *, exists):
        match table:
            case tables.admission_queues.name if exists:
                self.queues[row[1]] = AdmissionQueue(*row)
            case tables.admission_queues.name:
                del self.queues[row[1]]
            case tables.entities.name if exists:
                self.entities[row[2]] = Entity(*row)
            case tables.entities.name:
                del self.entities[row[2]]
            case tables.watches.name:
                (self.watches.add if exists else self.watches.remove)(tuple(row))

    def _read_inline(self, commit, run_id, position, texts):
        """Note the inline values that have changed. A written row also shows those that have not."""
        for kind, text in zip((Payload.INPUT.value, Payload.OUTPUT.value, "attempt"), texts, strict=True):
            former, self._inline[run_id, position, kind] = self._inline.get((run_id, position, kind)), text
            if text and text != former and kind == "attempt":
                commit.attempts[run_id, position, 1] = inline.to_attempt(run_id, position, text)
            elif text and (text != former or (run_id, position, kind) not in self.payloads):
                commit.payloads[run_id, position, kind] = text

    def _forget_deleted_runs(self, commit):
        for run_id in commit.deleted_runs:
            for by_run in (commit.runs, self.runs, self.stages, self.signals):
                by_run.pop(run_id, None)
            _drop(run_id, commit.stages, commit.attempts, commit.payloads, commit.context, commit.signals)
            _drop(run_id, self.attempts, self.payloads, self._inline)


def _replace(held, written):
    former = {key: held.get(key) for key in written}
    held |= written
    return former


def _drop(owner, *by_key):
    for each in by_key:
        for key in [key for key in each if key[0] == owner]:
            del each[key]
