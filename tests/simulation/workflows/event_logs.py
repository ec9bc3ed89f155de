"""What the code of each workflow has told in turns that count, and the checks on that.

A retry or a rerun takes part of a history back, and with it what the code told on seeing that part.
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
    """Of one history of one workflow. Each event is the number of an entry, a verb, and the verb's details."""

    # The positions of its stage and of the workflows above, each with how often it had continued as new.
    lineage: list
    path: str | None = None
    events: list = field(default_factory=list)
    checked: int = 0
    was_stopped: bool = False

    def details_of(self, verb):
        return [event[2:] for event in self.events if event[1] == verb]

    @property
    def has_compensated(self):
        """Compensation for an error that the code went on to recover from does not count."""
        labels = []
        for _, verb, *details in self.events:
            if verb == "compensates":
                labels += details
            elif verb == "recovers":
                labels = [label for label in labels if not details[0] <= label <= details[1]]
        return bool(labels)


class EventLogs:
    def __init__(self, provider, tally):
        # By number, which is also the payload: each accepted signal's name, and whether its payload fits.
        self.signals = {}
        # The positions of the workflows that an operator has asked to start afresh.
        self.rerun_positions = set()
        self._provider = provider
        self._tally = tally
        self._present = {}
        # Those that `continue_as_new` has ended. Nothing can take them back.
        self._past = []

    def begin(self, run, task):
        """A turn has been leased. Return the story that it adds to."""
        stage, lineage = run.by_name[task.stage], []
        while stage is not None:
            lineage.append((stage.position, stage.continuations))
            stage = run.parent_of(stage)
        return self._present.setdefault(task.turn.execution.partition(".")[0], EventLog(lineage))

    def review(self, run):
        """The run has changed."""
        for seed, event_log in list(self._present.items()):
            stage = run.stages.get(event_log.lineage[0][0])
            if stage is not None and stage.workflow is not None and stage.workflow.seed == seed:
                event_log.was_stopped |= stage.stop_reason is not None
                self._take_back(event_log, stage.workflow.consumed)
                self._check_new_events(event_log)
            elif any(
                at in run.stages and run.stages[at].continuations > then for at, then in event_log.lineage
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
        """The run has ended. `unread` has the reason, if any, for each signal that the run lists."""
        reads = self._reads()
        seen = {number for event_log in self._all() for (number,) in event_log.details_of("sees")}
        # Only the code knows of a signal in a task that it has not looked at, and force does not run the code.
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
        if event_log.checked > len(event_log.events):
            event_log.checked = len(event_log.events)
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
        """No other code waits for a cart's signals, so it has read all that came before it closed, in order."""
        mine = [number for number, reader in event_log.details_of("reads") if reader == label]
        require(mine == sorted(mine), "signals are read out of order:", event_log.path, mine)

        names, reads = (f"add{label}", f"remove{label}"), self._reads()
        due = [number for number, (name, fits) in self.signals.items() if fits and name in names]
        missed = [number for number in due if number <= last and number not in reads]
        # A stop cancels the waits at once, though it lets a step of clean-up finish.
        require(
            event_log.was_stopped or not missed,
            "a later event overtakes signals:",
            event_log.path,
            label,
            missed,
        )
        self._tally["carts closed with several signals"] += len(mine) > 2
