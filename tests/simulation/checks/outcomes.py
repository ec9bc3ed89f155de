"""A stage has one outcome, a superseded attempt changes nothing, and a result applies whole or not at all."""

import json

from perdure_server.core.moment import Payload
from perdure_server.engine.worker_commands import Report
from tests.simulation.timeline import require
from tests.simulation.workload import mark


class Outcomes:
    def __init__(self, stored):
        self._stored = stored
        # By attempt and digest.
        self._results = {}
        self._finished_steps = set()

    def note_command(self, command):
        if isinstance(command, Report):
            self._results |= {(token.key, digest): result for token, result, digest in command._results}

    def check(self, commit):
        self._ends_are_final(commit)
        successes = {
            key: result
            for key, attempt in commit.attempts.items()
            if (result := self._result_of(commit, key, attempt)) and result.HasField("success")
        }
        self._successes_are_whole(commit, successes)
        self._notes_are_fenced(commit)

    def _ends_are_final(self, commit):
        for key, stage in commit.stages.items():
            former = commit.former_stages[key]
            if former is not None and former.status.is_terminal:
                require(
                    stage.status is former.status,
                    "a stage has two outcomes:",
                    key,
                    former.status,
                    stage.status,
                )
            elif stage.status == "COMPLETED" and stage.step is not None and stage.handler == "h":
                step = (key[0], self._stored.payload(*key, Payload.INPUT))
                require(step not in self._finished_steps, "a workflow repeated a finished step:", step)
                self._finished_steps.add(step)

        for run_id, position, kind in commit.payloads:
            former = self._before(commit, run_id, position)
            has_ended = kind == Payload.OUTPUT and former is not None and former.status.is_terminal
            require(not has_ended, "the output of an ended stage was written:", run_id, position)

        for key, former in commit.former_attempts.items():
            require(former is None or former.outcome == "LEASE_LOST", "an attempt has two outcomes:", key)

    def _result_of(self, commit, key, attempt):
        if attempt.result_digest is None:
            return None

        result = self._results.get((key, attempt.result_digest))
        require(result is not None, "an attempt was ended by a result that is not its own:", key)
        require(self._was_current(commit, *key), "a superseded attempt's result was applied:", key)
        return result

    def _successes_are_whole(self, commit, successes):
        outputs, patched, appended = {}, set(), set()
        for (run_id, position, _), result in successes.items():
            outputs[run_id, position] = result.success.output_json
            patched |= {(run_id, key) for key in result.patch.values_json}
            appended |= {(run_id, stage.name) for stage in result.success.append}

        completed = {
            key: commit.payloads.get((*key, Payload.OUTPUT))
            for key, stage in commit.stages.items()
            if stage.status == "COMPLETED" and stage.handler and not stage.is_workflow
            if getattr(commit.former_stages[key], "status", None) != "COMPLETED"
        }
        require(completed == outputs, "the outputs are not those of the results:", completed, outputs)

        written = {(run_id, key) for run_id, key in commit.context if "@" in key}
        require(written == patched, "the patches are not those of the results:", sorted(written ^ patched))

        added = {(key[0], stage.name) for key, stage in _children(commit) if not stage.spawned}
        require(added == appended, "the appends are not those of the results:", sorted(added ^ appended))

    def _notes_are_fenced(self, commit):
        for (run_id, position, kind), text in commit.payloads.items():
            if kind == Payload.PROGRESS:
                is_current = self._was_current(commit, run_id, position, json.loads(text))
                require(is_current, "a superseded attempt saved progress:", run_id, position)

        for (run_id, _), stage in _children(commit):
            if stage.spawned:
                parent = self._before(commit, run_id, stage.parent)
                is_current = stage.name == f"{mark(parent.name, parent.attempt_count)}/spawned"
                is_current &= self._was_current(commit, run_id, parent.position, parent.attempt_count)
                require(is_current, "a superseded attempt spawned a stage:", run_id, stage.name)

    def _was_current(self, commit, run_id, position, number):
        stage, key = self._before(commit, run_id, position), (run_id, position, number)
        ended = commit.former_attempts.get(key, self._stored.attempts.get(key))
        is_open = ended is None or ended.outcome == "LEASE_LOST"
        return is_open and stage.attempt_count == number and not stage.status.is_terminal

    def _before(self, commit, run_id, position):
        return commit.former_stages.get((run_id, position), self._stored.stages[run_id].get(position))


def _children(commit):
    """The stages that handlers added in this commit."""
    for key, stage in commit.stages.items():
        if commit.former_stages[key] is None and stage.parent is not None and stage.step is None:
            yield key, stage
