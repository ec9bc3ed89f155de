"""Collects and checks the events that each workflow's code logged in its accepted turns.

A retry or a rerun rewinds a history. The events that the code logged on reading the removed entries are then
removed too.
"""

from dataclasses import dataclass, field

from tests.simulation.timeline import require

_FORBIDDEN_EVENTS = (
    "gets the output of another step",
    "is cut off in its clean-up",
    "is cut off under a shield",
)


@dataclass
class EventLog:
    """The events of one history of one workflow.

    An event is a history entry's number, a verb, and the verb's details.
    """

    # The position of the workflow's stage and of each of its ancestors, each with its count of continuations.
    lineage: list
    path: str | None = None
    events: list = field(default_factory=list)
    checked: int = 0
    consumed: int = 0
    was_stopped: bool = False

    def details_of(self, verb):
        return [event[2:] for event in self.events if event[1] == verb]

    @property
    def has_compensated(self):
        """Whether the code has compensated.

        Compensation for an error that the code then recovered from does not count.
        """
        labels = []
        for _, verb, *details in self.events:
            if verb == "compensates":
                labels += details
            elif verb == "recovers":
                labels = [label for label in labels if not details[0] <= label <= details[1]]
        return bool(labels)


class EventLogs:
    def __init__(self, provider, tally):
        # Each accepted signal's name, and whether its payload has the right type. The key is the signal's number,
        # which is also its payload.
        self.signals = {}
        # The positions of the workflows that an operator has asked to start afresh.
        self.rerun_positions = set()
        self._provider = provider
        self._tally = tally
        self._present = {}
        # The logs of the histories that `continue_as_new` has ended. No retry or rerun can rewind those histories.
        self._past = []

    def begin(self, run, task):
        """Return the log that the events of this newly leased turn belong to."""
        stage, lineage = run.by_name[task.stage], []
        while stage is not None:
            lineage.append((stage.position, stage.kind.continuations))
            stage = run.parent_of(stage)
        return self._present.setdefault(task.turn.execution.partition(".")[0], EventLog(lineage))

    def review(self, run):
        """Bring the logs up to date with a change of the run, and check their new events."""
        for seed, event_log in list(self._present.items()):
            stage = run.stages.get(event_log.lineage[0][0])
            if stage is not None and stage.workflow is not None and stage.workflow.seed == seed:
                event_log.was_stopped |= stage.stop_reason is not None
                self._take_back(event_log, stage.workflow.consumed)
                self._check_new_events(event_log)
            elif any(
                at in run.stages and run.stages[at].kind.continuations > then
                for at, then in event_log.lineage
            ):
                self._check_new_events(event_log)
                self._provider.note_deleted(event_log.path or " ")
                self._past.append(self._present.pop(seed))
            else:
                self._check_new_events(event_log)
                self._discard(self._present.pop(seed))

    def has_been_cancelled(self):
        return any(
            event_log.details_of("is cancelled") or event_log.details_of("main is cancelled")
            for event_log in self._all()
        )

    def check_signals(self, unread, *, was_forced):
        """Check, at the end of a run, that no signal was lost or read twice.

        `unread` maps each signal that the run lists as unread to the reason why it was set aside, if it was.
        """
        reads = self._reads()
        seen = {number for event_log in self._all() for (number,) in event_log.details_of("sees")}
        # A task can hold a signal that the code has not looked at. Only the code can give that signal back, and a
        # forced cancel does not run the code.
        left_behind = {
            name
            for event_log in self._all()
            for (names,) in event_log.details_of("leaves waits behind")
            for name in names
        }
        for number, (name, fits) in self.signals.items():
            if was_forced and name in left_behind and number not in (*reads, *unread, *seen):
                self._tally["signals that a forced cancel left in a task"] += 1
                continue

            times = reads.count(number)
            require(times <= 1, "a signal is read twice:", name, number)
            require(
                not times or number not in unread, "a signal is read, yet listed as unread:", name, number
            )
            require(times or number in unread or number in seen, "a signal is lost:", name, number)
            require(not (fits and unread.get(number)), "a signal that fits is set aside:", name, number)
            self._tally[
                "signals " + ("set aside" if unread.get(number) else "read" if times else "unread")
            ] += 1

    def _all(self):
        return [*self._past, *self._present.values()]

    def _reads(self):
        return [number for event_log in self._all() for number, _ in event_log.details_of("reads")]

    def _take_back(self, event_log, consumed):
        if event_log.events and event_log.events[-1][0] > consumed:
            event_log.events = [event for event in event_log.events if event[0] <= consumed]
        # The entries that are taken back may have had no events.
        was_rewound, event_log.consumed = consumed < event_log.consumed, consumed
        if event_log.checked > len(event_log.events) or (was_rewound and event_log.path):
            event_log.checked = min(event_log.checked, len(event_log.events))
            self._tally["histories taken back"] += 1
            self._provider.note_taken_back(event_log.path)

    def _discard(self, event_log):
        if event_log.path is None:
            return

        self._provider.note_taken_back(event_log.path)
        was_named = any(position in self.rerun_positions for position, _ in event_log.lineage)
        if was_named or event_log.has_compensated:
            self._tally["workflows started afresh"] += 1
            # A child starts again from its first input, so its earlier continuations are repeated too.
            self._provider.allow_repeats(event_log.path.rpartition("@")[0] + "@")

    def _check_new_events(self, event_log):
        new, event_log.checked = event_log.events[event_log.checked :], len(event_log.events)
        for _, verb, *details in new:
            require(verb not in _FORBIDDEN_EVENTS, f"the code {verb}:", event_log.path, *details)
            match verb:
                case "begins":
                    (event_log.path,) = details
                case "releases":
                    self._provider.expect_release(*details)
                case "keeps":
                    self._provider.keep(*details)
                case "closes":
                    self._check_cart(event_log, *details)
                case "continues":
                    where = "the top workflow" if len(event_log.lineage) == 1 else "a child"
                    self._tally[f"continuations of {where} from {details[0]}"] += 1
                case "main is cancelled":
                    require(
                        len(event_log.details_of(verb)) == 1, "the code is cancelled twice:", event_log.path
                    )

    def _check_cart(self, event_log, label, last):
        """Check that a cart read, in order, all its signals that came before it closed.

        No other code waits for them.
        """
        mine = [number for number, reader in event_log.details_of("reads") if reader == label]
        require(mine == sorted(mine), "signals are read out of order:", event_log.path, mine)

        names, reads = (f"add{label}", f"remove{label}"), self._reads()
        due = [number for number, (name, fits) in self.signals.items() if fits and name in names]
        missed = [number for number in due if number <= last and number not in reads]
        # A stopped workflow may miss signals, since its waits are cancelled at once while a step of clean-up may
        # finish.
        require(
            event_log.was_stopped or not missed,
            "a later event overtakes signals:",
            event_log.path,
            label,
            missed,
        )
        self._tally["carts closed with several signals"] += len(mine) > 2
