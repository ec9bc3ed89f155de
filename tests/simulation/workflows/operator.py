"""Simulates the people and systems outside a run, who signal, approve, pause, cancel, skip and rerun at any moment."""

import json

from perdure._shared.errors import Conflict, NotFound, PerdureError
from perdure.v1 import run_service_pb2 as wire
from perdure_server.core.kinds.signal_wait import SignalWaitKind
from perdure_server.engine.commands import control_commands as commands
from tests.simulation.timeline import require
from tests.simulation.workflows import programs
from tests.simulation.workload import APP


def name_of(stage):
    """Return a name for the stage in the trace.

    A step's real name can't be used, since its number may differ after the server has restarted.
    """
    return f"{stage.handler or getattr(stage.kind, 'signal', 'wait')}:{stage.position}"


class Operator:
    def __init__(self, world):
        self._world = world
        self._event_random = event_random = world.event_random
        self._names = programs.signal_names(world.program)
        self._signal_rate = event_random.choice([0.1, 0.3, 0.5]) if self._names else 0
        self._signals_left = event_random.choice([4, 8, 12])
        self._control_rate = event_random.choice([0.01, 0.05, 0.15])
        self._brief_state_rate = event_random.choice([0.05, 0.3])
        self._controls_left = event_random.choice([0, 1, 1, 2, 4])
        self._reruns_left = event_random.choice([0, 1, 2])
        self._may_cancel_continuation = event_random.random() < 0.3
        self._has_cancelled = self.has_forced = False

    def acts(self):
        """Perhaps act on the open run, and return whether anything was done."""
        event_random = self._event_random
        if self._may_cancel_continuation and "a continuation" in self._brief_states():
            self._may_cancel_continuation = False
            self._cancel()
        elif self._signals_left and event_random.random() < self._signal_rate:
            self._signals_left -= 1
            self._signal(event_random.choice(self._names), fits=event_random.random() < 0.9)
        elif self._controls_left and event_random.random() < (
            self._brief_state_rate if self._brief_states() else self._control_rate
        ):
            self._controls_left -= 1
            event_random.choices([self._cancel, self._pause, self._skip, self._rerun], [4, 2, 1, 4])[0]()
        elif self._world.run.paused and event_random.random() < 0.2:
            self._resume()
        else:
            return False
        return True

    def reopens(self):
        """Perhaps rerun the run that has ended. Return whether it is open again."""
        while self._reruns_left and self._world.run.status.is_terminal:
            self._reruns_left -= 1
            if self._world.run.status != "COMPLETED" or self._event_random.random() < 0.3:
                self._rerun()
        return not self._world.run.status.is_terminal

    def unblock(self):
        """Give the run the resume, signal or decision that it needs.

        Call this only when nothing else can happen, so that the run must be waiting for one of these.
        """
        world = self._world
        if world.run.paused:
            self._resume()
            return

        waits = world.stages("WAITING_FOR_SIGNAL", "WAITING_FOR_APPROVAL")
        require(
            waits,
            "the run waits for nothing:",
            *(f"{each.name}={each.status}" for each in world.run.stages.values()),
        )
        require(
            not self._has_cancelled or world.event_logs.has_been_cancelled(),
            "a cancel never reaches the code",
        )
        sentences = world.waiting_on()
        require(all(sentences.values()), "a view gives no reason for a wait:", sentences)

        stage = self._event_random.choice(waits)
        if isinstance(stage.kind, SignalWaitKind):
            require(stage.kind.signal not in world.run.unread, "a wait does not get its signal:", stage.name)
            self._signal(stage.kind.signal, fits=True)
        elif self._event_random.random() < 0.7:
            self._ask(commands.Approve, wire.ApproveStageRequest(stage=stage.name))
        else:
            self._ask(commands.Reject, wire.RejectStageRequest(stage=stage.name, reason="no"))

    def note_status(self, status):
        """A cancelled run can end on a timer just before a rerun reopens it, so `check_end` never sees that end."""
        self._has_cancelled &= status != "CANCELLED"

    def check_end(self, run):
        require(not self._has_cancelled or run.status == "CANCELLED", "a cancelled run ends as", run.status)
        self._has_cancelled = False

    def _ask(self, kind, request, on_accepted=lambda: None):
        world = self._world
        details = {field.name: value for field, value in request.ListFields()}
        if "stage" in details:
            details["stage"] = name_of(world.run.by_name[request.stage])
        request.run_id = world.run.id

        def on_answer(answer):
            is_refused = isinstance(answer, PerdureError)
            # A continuation can delete a step just before the request that names it.
            require(not is_refused or isinstance(answer, Conflict | NotFound), "a request fails:", answer)
            world.note(kind.__name__.upper(), details, "is refused" * is_refused)
            if not is_refused:
                on_accepted()

        world.ask(kind(APP, request), on_answer)

    def _signal(self, name, *, fits):
        signals = self._world.event_logs.signals
        number = len(signals) + 1
        request = wire.SignalRunRequest(name=name, payload_json=json.dumps(number if fits else [number]))
        self._ask(commands.Signal, request, lambda: signals.update({number: (name, fits)}))

    def _pause(self):
        self._ask(commands.Pause, wire.PauseRunRequest(), lambda: self._count("pauses"))

    def _resume(self):
        self._ask(commands.Resume, wire.ResumeRunRequest())

    def _skip(self):
        self._ask(commands.Skip, wire.SkipStageRequest(stage="top"), lambda: self._count("skips"))

    def _cancel(self):
        world, force = self._world, self._event_random.random() < 0.15
        brief_states = self._brief_states()

        def on_accepted():
            self._has_cancelled = True
            self._count("forced cancels" if force else "cancels")
            world.tally.update(f"cancels that meet {name}" for name in brief_states)
            if force:
                self.has_forced = True
                world.provider.exempt("")

        self._ask(commands.Cancel, wire.CancelRunRequest(force=force), on_accepted)

    def _rerun(self):
        world, event_random = self._world, self._event_random
        stages, is_open = world.run.stages.values(), not world.run.status.is_terminal
        targets = {
            "from the failure": [None],
            "of a workflow": [each for each in stages if each.handler in ("interpret", "relay")],
            "of a step": [each for each in stages if each.handler == "provide"],
        }
        (way,) = event_random.choices(list(targets), [0.3 if is_open else 4, 1, bool(targets["of a step"])])
        stage = event_random.choice(targets[way])
        force = event_random.random() < 0.25
        intent = world.input_of(stage) if way == "of a step" else None

        def on_accepted():
            self._count(f"reruns {way}, {'open' if is_open else 'ended'}")
            if force:
                self._count("forced reruns")
                world.provider.allow_repeats("")
                world.provider.exempt("")
            if intent is not None:
                world.provider.allow_repeats(intent)
                world.provider.exempt(intent)
            elif stage is not None:
                world.event_logs.rerun_positions.add(stage.position)

        self._ask(
            commands.Rerun,
            wire.RerunStageRequest(stage=stage.name if stage else "", force=force),
            on_accepted,
        )

    def _brief_states(self):
        """Return the short-lived states that the run is in.

        Most bugs hide there, so the operator acts more often then.
        """
        stages = self._world.run.stages.values()
        open_steps = [stage.step for stage in stages if stage.step and not stage.settled]
        states = {
            "a continuation": any(stage.is_workflow and stage.kind.is_continuing for stage in stages),
            "a restart": any(stage.workflow and stage.workflow.restart for stage in stages),
            "clean-up": any(step.is_cleanup for step in open_steps),
            "a shield": any(step.is_shielded for step in open_steps),
        }
        return [name for name, holds in states.items() if holds]

    def _count(self, what):
        self._world.tally[what] += 1
