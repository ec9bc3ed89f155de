"""Runs a workflow's steps on its own worker, with the SDK's `LocalTurn`. Any event may fall within such a step."""

from dataclasses import dataclass

from perdure._worker.workflows.local_turn import LocalHandler, LocalTurn
from perdure.v1 import worker_service_pb2 as wire
from tests.simulation.timeline import require

# A handler that reads only its input can be local in more places, such as beside a sibling that is still running.
_HANDLERS = {"provide": LocalHandler(wire.HandlerOffer(name="provide", input_only=True))}


@dataclass
class _Running:
    turn: LocalTurn
    event_log: object
    task: wire.Task
    began_at: float


class LocalSteps:
    def __init__(self, world):
        self._world = world
        self.running = []

    def take_over(self, worker, attempt, result, event_log):
        """Go on with a local step instead of ending the turn with `result`, if that is allowed."""
        is_late = self._seconds_into(attempt) > 0
        if is_late or (turn := LocalTurn.of(attempt, result, worker, _HANDLERS)) is None:
            return False
        if (message := turn.preliminary_report()) is None:
            self._begin(turn, event_log)
        else:
            self._world.tally["turns stored before their first local step"] += 1
            self._report(turn, message, event_log)
        return True

    def end_one(self):
        world = self._world
        step = self.running.pop(world.event_random.randrange(len(self.running)))
        turn, seconds = step.turn, world.servers.now - step.began_at
        result = world.outcome_of(step.task) if world.event_random.random() < 0.85 else None
        if result is not None and turn.can_predict(result):
            message = turn.feed_output(result, seconds, self._seconds_into(turn.attempt))
        else:
            message = turn.report(result, seconds)
        self._report(turn, message, step.event_log, step.task)

    def _seconds_into(self, attempt):
        return (round(self._world.servers.now * 1e6) - attempt.task.turn.local_steps.time_micros) / 1e6

    def _begin(self, turn, event_log):
        # The SDK tells such a handler no key, but the provider needs it.
        turn._add_identity(task := turn.begin_step(), turn._next)
        self._world.note_attempt(task)
        self._world.tally["local steps"] += 1
        self.running.append(_Running(turn, event_log, task, self._world.servers.now))

    def _report(self, turn, message, event_log, task=None):
        world = self._world
        answer = world.report_turn(turn.attempt, message, event_log)
        if task is not None and answer.verdict == wire.VERDICT_ACCEPTED:
            require(
                task.idempotency_key in world.first_keys, "a local step was told another key:", task.stage
            )
        world.tally["predictions discarded"] += answer.discards_turn

        if answer.step_lease_token:
            task.lease_token = answer.step_lease_token
            world.attempts.append(task)
            world.tally["local steps promoted"] += 1
        elif answer.keeps_lease and turn.note_kept_lease(answer) and world.event_random.random() < 0.9:
            self._begin(turn, event_log)
        elif answer.keeps_lease:
            world.report_turn(turn.attempt, turn.ask_instead(), event_log)
