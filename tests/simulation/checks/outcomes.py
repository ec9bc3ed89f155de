"""A stage has one outcome, a superseded attempt changes nothing, and a result applies whole or not at all."""

import json

from perdure_server.core.attempts.tokens import Token
from perdure_server.core.kinds.signal_wait import taken_by
from perdure_server.core.payloads import Payload
from perdure_server.core.runs.fingerprints import digest
from perdure_server.engine.commands.worker_commands import Report
from tests.simulation.checks import polls
from tests.simulation.stored import decision_of
from tests.simulation.timeline import require
from tests.simulation.workload import mark


class Outcomes:
    def __init__(self, stored):
        self._stored = stored
        # Every reported result, by its attempt and its digest.
        self._results = {}

    def note_command(self, command):
        if isinstance(command, Report):
            self._results |= {(each.token.key, each.digest): each.message for each in command.results}
            for early in (early for each in command.results for early in each.message.early_results):
                self._results[(early.run_id, 0, 1), digest(early.result)] = early.result

    def check(self, commit):
        self._ends_are_final(commit)
        successes = {
            key: result
            for key, attempt in commit.attempts.items()
            if (result := self._result_of(commit, key, attempt)) and result.HasField("success")
        }
        successes |= {
            (*key, 1): local.result
            for key, local in commit.local_steps.items()
            if getattr(commit.attempts.get((*key, 1)), "outcome", None) == "SUCCEEDED"
        }
        self._successes_are_whole(commit, successes)
        self._progress_and_spawns_are_fenced(commit)

    def _ends_are_final(self, commit):
        """Check that nothing which has ended changes again. reruns.py checks what a rerun or a skip may undo."""
        for key, stage in commit.stages.items():
            former = commit.former_stages[key]
            if self._had_ended(commit, *key):
                is_same = (stage.status, stage.attempt_count) == (former.status, former.attempt_count)
                is_same |= self._took_unreadable_call(key[0], former) and stage.status == "FAILED"
                require(is_same, "a stage has two outcomes:", key, former.status, stage.status)
            elif _is_finished_step(stage):
                self._step_is_new(*key)

        for run_id, position, kind in commit.payloads:
            has_ended = kind == Payload.OUTPUT and self._had_ended(commit, run_id, position)
            require(not has_ended, "the output of an ended stage was written:", run_id, position)

        for key, former in commit.former_attempts.items():
            require(former is None or former.outcome == "LEASE_LOST", "an attempt has two outcomes:", key)

    def _took_unreadable_call(self, run_id, stage):
        """Return whether the stage is a wait that must fail, because the code could not read what it had taken."""
        number = taken_by(stage)
        return number is not None and self._stored.signals[run_id][number].call == "INVALID"

    def _had_ended(self, commit, run_id, position):
        """Return whether the stage had ended before the commit, and the commit neither reset nor skipped the stage."""
        former, stage = self._before(commit, run_id, position), self._stored.stages[run_id].get(position)
        if former is None or not former.status.is_terminal or (run_id, position) in commit.taken_back:
            return False
        return stage.status != "SKIPPED" or former.status in ("COMPLETED", "SKIPPED")

    def _step_is_new(self, run_id, position):
        steps = [each for each in self._stored.present_stages(run_id).values() if _is_finished_step(each)]
        inputs = [self._stored.payload(run_id, each.position, Payload.INPUT) for each in steps]
        own = self._stored.payload(run_id, position, Payload.INPUT)
        require(inputs.count(own) == 1, "a workflow repeated a finished step:", run_id, own)

    def _result_of(self, commit, key, attempt):
        if attempt.result_digest is None:
            return None

        result = self._results.get((key, attempt.result_digest))
        require(result is not None, "an attempt was ended by a result that is not its own:", key)
        if not result.lease_token:
            former = self._before(commit, *key[:2])
            require(former.attempt_count == 0, "an early result was applied to a call that had run:", key)
            return result
        require(self._was_current(commit, *key), "a superseded attempt's result was applied:", key)
        # After a data loss two attempts can have the same number, so the lease's nonce is compared too.
        is_own = Token.parse(result.lease_token).nonce == self._before(commit, *key[:2]).lease.nonce
        require(is_own, "the result of an attempt that the database has lost was applied:", key)
        return result

    def _successes_are_whole(self, commit, successes):
        outputs, patched, appended = {}, set(), set()
        for (run_id, position, _), result in successes.items():
            former, success = self._before(commit, run_id, position), result.success
            patched |= {(run_id, key) for key in result.patch.values_json}
            if former and not polls.is_met(former, former.kind.poll_count + 1, success.output_json):
                continue

            appended |= {(run_id, stage.name) for stage in success.append}
            if not success.HasField("await_approval") and (run_id, position) not in commit.taken_back:
                outputs[run_id, position] = success.output_json

        completed = {
            key: commit.payloads.get((*key, Payload.OUTPUT))
            for key, stage in commit.stages.items()
            if stage.status == "COMPLETED" and stage.handler and not stage.is_workflow
            if getattr(commit.former_stages[key], "status", None) != "COMPLETED"
            and decision_of(stage) is None
        }
        require(completed == outputs, "the outputs are not those of the results:", completed, outputs)

        written = {(run_id, key) for run_id, key in commit.context if "@" in key}
        require(written == patched, "the patches are not those of the results:", sorted(written ^ patched))

        added = {(key[0], stage.name) for key, stage in _children(commit) if not stage.spawned}
        require(added == appended, "the appends are not those of the results:", sorted(added ^ appended))

    def _progress_and_spawns_are_fenced(self, commit):
        for (run_id, position, kind), text in commit.payloads.items():
            if kind == Payload.PROGRESS:
                is_current = self._was_current(commit, run_id, position, json.loads(text)["attempt"])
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
        return self._stored.stage_before(commit, run_id, position)


def _is_finished_step(stage):
    return stage.status == "COMPLETED" and stage.step is not None and stage.handler == "h"


def _children(commit):
    """Yield the key and the row of each stage that a handler appended or spawned in this commit."""
    for key, stage in commit.stages.items():
        if commit.former_stages[key] is None and stage.parent is not None and stage.step is None:
            yield key, stage
