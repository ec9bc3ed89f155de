"""A local step counts only under its turn's current lease, and is allowed only where the server would lease it."""

from perdure.v1 import worker_service_pb2 as wire
from perdure_server.core.attempts.tokens import Token, tag_of
from perdure_server.engine.commands.worker_commands import Report
from tests.simulation.timeline import require


class LocalSteps:
    def __init__(self, stored, limits, tally):
        self._stored = stored
        self._limits = limits
        self._tally = tally
        # Every reported local step, by its turn's tag and its number.
        self._reported = {}

    def note_command(self, command):
        for each in command.results if isinstance(command, Report) else ():
            if (local := each.message.local_step).HasField("step"):
                self._reported[tag_of(each.token.nonce), local.number] = local

    def find_in(self, commit):
        """Return the local steps that the commit has added, as they were reported, by their stages' keys."""
        found = {}
        for key, stage in commit.stages.items():
            if stage.step is None or not stage.attempt_count or commit.former_stages[key] is not None:
                continue

            first = commit.attempts.get((*key, 1)) or stage.lease
            turn = self._stored.stage_before(commit, key[0], stage.parent).lease
            if first.tag is None:
                self._tally["lost turns counted as a step's attempt"] += 1
            elif turn is not None and first.tag == turn.tag:
                found[key] = local = self._reported.get((turn.tag, stage.step.number))
                require(local is not None, "a local step was taken from a superseded lease:", key)
                require(local.name == stage.name, "a local step was told another name:", key, local.name)
            else:
                is_leased_now = stage.status == "RUNNING" and stage.attempt_count == 1
                require(is_leased_now, "a new step has an attempt that is not its turn's:", key)
        self._tally["local steps"] += len(found)
        return found

    def check_answer(self, command, answer):
        """Check the terms in an answer, at the moment that the engine gives it."""
        for task in getattr(answer, "tasks", ()):
            if task.turn.HasField("local_steps"):
                self._check_terms(Token.parse(task.lease_token), task.turn.local_steps)
        if isinstance(command, Report) and not isinstance(answer, Exception):
            for result, each in zip(command.results, answer.answers, strict=True):
                if each.HasField("local_steps"):
                    self._check_terms(result.token, each.local_steps)

    def _check_terms(self, token, terms):
        run, stage = self._stored.runs[token.run_id], self._stored.stages[token.run_id][token.position]
        require(not run.paused and stage.stop_reason is None, "a stopped workflow may run steps:", token)
        is_exempt = self._limits.has_limit_for("h") and "h" not in terms.limited_handlers
        require(not is_exempt, "a step that a policy limits may be local:", token)


def check_is_stored(stored, result, answer):
    """Check that an acknowledged local step is stored."""
    token, local = result.token, result.message.local_step
    if answer.verdict == wire.VERDICT_ACCEPTED and local.HasField("step"):
        is_stored = any(
            stage.parent == token.position and stage.step.number == local.number
            for stage in stored.stages[token.run_id].values()
        )
        require(is_stored, "an acknowledged local step is not stored:", token, local.number)
