"""A message that was sent with a start is read once in the chain of successors, or is listed as unread."""

from collections import defaultdict

from perdure_server.core.kinds.signal_wait import taken_by
from perdure_server.core.payloads import Payload
from perdure_server.engine.commands.run_commands import Start
from tests.simulation.timeline import require


class Messages:
    def __init__(self):
        # The id of the run that has each message, by the message's JSON.
        self._places = {}
        self._sent = set()

    def check(self, change):
        stored = change.stored
        for command, reply in change.starts:
            if isinstance(command, Start) and command.request.pipeline.HasField("signal"):
                message = command.request.pipeline.signal.payload_json
                # An idempotency key is free again once its run is deleted, so a repeat can then send a second copy.
                if message in self._sent:
                    self._places.pop(message, None)
                else:
                    self._places[message] = reply.run_id
                self._sent.add(message)
        if not any(run.name == "reader" for run in change.commit.runs.values()):
            return

        found = defaultdict(list)
        for run in stored.runs.values():
            for number in _held_by(stored, run) if run.name == "reader" else ():
                found[stored.payload(run.id, number, Payload.SIGNAL)].append(run.id)
        for message in [*self._places]:
            self._follow(change, message, found[message])

        for run in change.commit.runs.values():
            if run.name == "reader" and run.status == "COMPLETED" and run.follow_up_at is None:
                _check_left_unread(change, run)
        for run, result in change.completed():
            if run.name == "reader" and run.id not in change.rewound:
                numbers = sorted(filter(None, map(taken_by, stored.present_stages(run.id).values())))
                taken = [change.value(run.id, number, Payload.SIGNAL) for number in numbers]
                require(
                    result == taken, "a run's code read other messages than it took:", run.id, result, taken
                )

    def _follow(self, change, message, holders):
        run = change.stored.runs.get(self._places[message])
        require(len(holders) <= 1, "a message is in two places:", message, holders)
        # A message goes with a deleted run, and a rerun of a wait discards the message that the wait had taken.
        if run is None or (not holders and run.id in change.rewound):
            del self._places[message]
        elif holders != [run.id]:
            require(holders == [run.admission.successor], "a message was lost:", message, run.id, holders)
            self._places[message] = holders[0]
            change.tally["messages passed to a successor"] += 1


def _held_by(stored, run):
    """Return the numbers of the run's messages that a wait has taken or that are unread."""
    taken = filter(None, map(taken_by, stored.present_stages(run.id).values()))
    return [*taken, *(number for number, signal in stored.signals[run.id].items() if signal.unread)]


def _check_left_unread(change, run):
    unread = sorted(number for number, signal in change.stored.signals[run.id].items() if signal.unread)
    inherited = [*range(1, run.admission.inherited_signals + 1)]
    require(unread in ([], inherited), "a completed run's messages got no successor:", run.id, unread)
    require(len(unread) == run.unread_count, "a run miscounts its unread messages:", run.id)
    change.tally["successors that read nothing"] += bool(unread)
