"""A turn in which the worker runs the workflow's steps itself, one after another. Those are local steps.

This module decides which steps may be local, and builds their tasks and the messages that report them. It has no
threads and no clock: see `local_runner.py`. `LocalStepTerms` in workflow.proto gives the reason for each condition.
"""

from collections.abc import Mapping

from perdure._shared import limits, step_identity
from perdure._util import tracing
from perdure._worker.attempt import Attempt
from perdure._worker.workflows.turns import Turns
from perdure._workflow.instance import WorkflowInstance
from perdure.v1 import worker_service_pb2 as wire
from perdure.v1.pipeline_pb2 import Stage
from perdure.v1.workflow_pb2 import STEP_KIND_HANDLER, HistoryRecord, NewStep

# The input goes with the step's result, and both must pass a proxy's limit together.
_MOST_INPUT_BYTES = limits.BATCH_BYTES // 4
_SHORTEST_TIMEOUT_SECONDS = 1
_MOST_OPEN_STEPS = 32
_TIMEOUTS = ("timeout_seconds", "progress_timeout_seconds")
_DEFAULTS = (*_TIMEOUTS, "retry")
# The only fields of a turn's result that does nothing but ask for steps.
_ASKING_FIELDS = {"consumed", "steps", "published", "unmatched_names"}
_FIELDS = Stage.DESCRIPTOR.fields_by_name
_BASIC_FIELDS = {_FIELDS[name] for name in ("name", "handler", "input_json", "input_hints", "origin")}
# The fields that a step's definition may have. Any other option needs the server.
_PLAIN_FIELDS = _BASIC_FIELDS | {_FIELDS[name] for name in _DEFAULTS}


class LocalHandler:
    """A handler whose steps can be local."""

    def __init__(self, offer: wire.HandlerOffer) -> None:
        self.offer = offer
        self.has_defaults = any(map(offer.HasField, _DEFAULTS))
        self._reads_only_input = offer.input_only
        # What the tasks of all its local steps have in common.
        timeouts = {name: getattr(offer, name) for name in _TIMEOUTS if offer.HasField(name)}
        self.task = wire.Task(handler=offer.name, attempt=1, **timeouts)

    @property
    def needs_naming(self) -> bool:
        """Whether the handler, its middleware or its span would show the stage's name, key or context."""
        return not self._reads_only_input or tracing.is_loaded()

    @staticmethod
    def may_be_local(offer: wire.HandlerOffer) -> bool:
        return not offer.workflow and not offer.HasField("poll") and not _has_short_timeout(offer)


class LocalTurn:
    def __init__(
        self, attempt: Attempt, instance: WorkflowInstance, turns: Turns, handlers: Mapping[str, LocalHandler]
    ) -> None:
        self.attempt = attempt
        self._instance = instance
        self._turns = turns
        self._handlers = handlers
        self._terms = terms = attempt.task.turn.local_steps
        self._limited = list(terms.limited_handlers)
        # None if only handlers that read nothing but their input may run.
        self._suffixes = dict(terms.naming.suffixes) if terms.HasField("naming") else None
        self._position = terms.naming.position
        # The step that is to begin next, and its handler's name.
        self._next, self.handler = NewStep(), ""
        # The result in which the code asked for that step.
        self._asked_in = wire.Result()
        # The step that has begun.
        self._step = wire.LocalStep()
        self._kept_results = 0

    @classmethod
    def of(
        cls, attempt: Attempt, result: wire.Result, turns: Turns, handlers: Mapping[str, LocalHandler]
    ) -> "LocalTurn | None":
        """Return a turn that goes on with a local step instead of ending with `result`, if it may."""
        if not attempt.task.turn.HasField("local_steps") or len(result.turn.steps) != 1:
            return None
        instance = turns.instance_of(attempt)
        if instance is None or instance.state.has_moved_steps:
            return None

        local = cls(attempt, instance, turns, handlers)
        return local if local._take_next(result) else None

    def preliminary_report(self) -> wire.Result | None:
        """Return the message that the server must accept before the first step begins, if one is needed.

        None is needed if a replay of the stored history would lead to the same step, with nothing else to report.
        """
        result, given = self._asked_in, self.attempt.task.turn
        turn = result.turn
        if (
            not self._instance.loop.was_clock_read
            and len(result.ListFields()) == 1
            and _ASKING_FIELDS.issuperset(field.name for field, _ in turn.ListFields())
            and turn.published == given.published
            and turn.unmatched_names == given.unmatched_names
        ):
            return None

        self._turns.note_partial_report(self.attempt)
        return self._keeping_lease(result)

    def ask_instead(self) -> wire.Result:
        """Return the ordinary result that asks the server for the next step, after the turn has kept its lease."""
        result, sent = wire.Result(kept_results=self._kept_results), self._asked_in.turn
        result.turn.consumed, result.turn.background_error = sent.consumed, sent.background_error
        result.turn.published.update(sent.published)
        result.turn.steps.append(self._next)
        return result

    def note_kept_lease(self, answer: wire.ResultAnswer) -> bool:
        """Take the terms from an answer that keeps the lease, and return whether the next step may be local."""
        self._kept_results += 1
        self._limited = list(answer.local_steps.limited_handlers)
        return answer.HasField("local_steps") and self.handler not in self._limited

    def begin_step(self) -> wire.Task:
        """Return the task for the next step, which the turn must report from now on."""
        new, given, state = self._next, self.attempt.task, self._instance.state
        stage, handler = new.stage, self._handlers[self.handler]
        self._step = step = wire.LocalStep(step=new, number=state.recorded_steps, consumed=state.entries)
        if handler.has_defaults:
            step.offer.CopyFrom(handler.offer)

        task = wire.Task()
        task.CopyFrom(handler.task)
        task.run_id, task.lease_seconds = given.run_id, given.lease_seconds
        task.stage, task.input_json, task.input_hints = stage.name, stage.input_json, stage.input_hints
        if seconds := stage.timeout_seconds:
            task.timeout_seconds = seconds
        if seconds := stage.progress_timeout_seconds:
            task.progress_timeout_seconds = seconds

        if self._suffixes is not None:
            stem = step_identity.stem_of(stage.name)
            self._suffixes[stem] = suffix = self._suffixes.get(stem, 0) + 1
            if handler.needs_naming:
                task.stage = step.name = step_identity.name_of(stem, suffix)
                self._add_identity(task, new)
            self._position += 1
        return task

    def report(self, result: wire.Result | None, seconds: float) -> wire.Result:
        """Return the message that ends the turn with its step, which is still running if it has no result."""
        message = wire.Result(local_step=self._step, kept_results=self._kept_results)
        message.local_step.seconds = seconds
        if result is not None:
            message.local_step.result.CopyFrom(result)
        return message

    def can_predict(self, result: wire.Result) -> bool:
        """Return whether the step's output is likely to be the history's next entry.

        A wrong prediction costs a replay. So while a wait is open, which could end first, the history must have
        grown by a fixed share since a wait last ended. Replays then take a bounded share of the time.
        """
        success, open_steps, entries = result.success, self._instance.open_steps, self._instance.state.entries
        if not result.HasField("success") or success.append or success.HasField("await_approval"):
            return False
        return len(open_steps) == 1 or (entries - open_steps.last_wait_entry) * 4 >= entries

    def feed_output(self, result: wire.Result, seconds: float, turn_seconds: float) -> wire.Result:
        """Feed the step's output to the code, and return the message that reports the step and what the code did.

        If the next step may be local too, the message leaves it out, and asks to keep the lease.
        """
        step, success = self._step, result.success
        micros = max(self._terms.time_micros + int(turn_seconds * 1e6), self._instance.state.now_micros)
        record = HistoryRecord()
        entry = record.entry
        entry.number, ended, time = step.consumed + 1, entry.step_ended, entry.time
        time.seconds, time.nanos = divmod(micros * 1000, 10**9)
        ended.step, ended.output_json = step.number, success.output_json or "null"
        ended.output_hints = success.output_hints

        message = self._turns.feed(self.attempt, record)
        if message is None or message.turn.HasField("stalled"):
            return self.report(result, seconds)

        local = message.local_step
        local.CopyFrom(step)
        local.result.CopyFrom(result)
        local.seconds, local.entry_micros, message.kept_results = seconds, micros, self._kept_results
        # A proxy might refuse the two together, though it would pass each alone.
        if message.ByteSize() > limits.BATCH_BYTES:
            self.attempt.receipt.is_void = True
            return self.report(result, seconds)

        if result.HasField("patch"):
            self._suffixes = None
        return self._keeping_lease(message) if self._take_next(message) else message

    def _take_next(self, result: wire.Result) -> bool:
        """If the result asks for one step, which may be local, make that the next step and return True."""
        turn = result.turn
        if result.HasField("patch"):
            self._suffixes = None
        if len(asked := turn.steps) != 1 or turn.more or not self._may_run(new := asked[0]):
            return False

        # A cancel or a shield can name the new step, which must then be in the same result.
        number = self._instance.state.recorded_steps
        if turn.shielded or (turn.cancels and any(each.step == number for each in turn.cancels)):
            return False
        self._next, self.handler, self._asked_in = new, new.stage.handler, result
        return True

    def _keeping_lease(self, result: wire.Result) -> wire.Result:
        """Leave the next step out of the result, and ask to keep the lease."""
        result.turn.ClearField("steps")
        result.local_step.keeps_lease = True
        return result

    def _may_run(self, new: NewStep) -> bool:
        stage, open_steps = new.stage, self._instance.open_steps
        handler = self._handlers.get(name := stage.handler)
        if handler is None or name in self._limited or new.HasField("start_run"):
            return False
        # A name that already has a suffix, such as "charge#2", could clash with the name derived for a later step.
        if "#" in stage.name or (handler.needs_naming and self._suffixes is None):
            return False
        if len(open_steps) > 1 and (
            len(open_steps) > _MOST_OPEN_STEPS or list(open_steps.kinds()).count(STEP_KIND_HANDLER) > 1
        ):
            return False

        fields = {field for field, _ in stage.ListFields()}
        has_plain_options = fields <= _BASIC_FIELDS or (
            fields <= _PLAIN_FIELDS and not _has_short_timeout(stage)
        )
        return has_plain_options and stage.ByteSize() <= _MOST_INPUT_BYTES

    def _add_identity(self, task: wire.Task, new: NewStep) -> None:
        given, terms = self.attempt.task, self._terms
        key = step_identity.stage_key(terms.key_prefix, task.handler, step_identity.stored_place(new.place))
        task.idempotency_key = step_identity.idempotency_key(given.run_id, key, 0)
        task.execution_id = f"{given.run_id}.{self._position}.1.{terms.naming.tag}"
        task.traceparent, task.tracestate = given.traceparent, given.tracestate
        if given.HasField("scheduled_for"):
            task.scheduled_for.CopyFrom(given.scheduled_for)


def _has_short_timeout(options: Stage | wire.HandlerOffer) -> bool:
    return (
        0 < options.timeout_seconds < _SHORTEST_TIMEOUT_SECONDS
        or 0 < options.progress_timeout_seconds < _SHORTEST_TIMEOUT_SECONDS
    )
