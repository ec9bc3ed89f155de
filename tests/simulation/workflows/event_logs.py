"""What the code of each workflow has told in turns that count, and the checks on that.

A retry or a rerun takes part of a history back, and with it what the code told on seeing that part.
"""

from dataclasses import dataclass, field

from tests.simulation.timeline import require

_NEVER_TOLD = ("gets the output of another step", "is cut off in its clean-up", "is cut off under a shield")


@dataclass
class Story:
    """Of one history of one workflow. Each event is the number of an entry, a verb, and the verb's details."""

    # The positions of its stage and of the workflows above, each with how often it had continued as new.
    lineage: list
    path: str | None = None
    events: list = field(default_factory=list)
    checked: int = 0
    was_stopped: bool = False

    def told(self, verb):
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


class Stories:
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
        return self._present.setdefault(task.turn.execution.partition(".")[0], Story(lineage))

    def review(self, run):
        """The run has changed."""
        for seed, story in list(self._present.items()):
            stage = run.stages.get(story.lineage[0][0])
            if stage is not None and stage.workflow is not None and stage.workflow.seed == seed:
                story.was_stopped |= stage.stop_reason is not None
                self._take_back(story, stage.workflow.consumed)
                self._check_new_events(story)
            elif any(at in run.stages and run.stages[at].continuations > then for at, then in story.lineage):
                self._check_new_events(story)
                self._provider.note_deleted(story.path or " ")
                self._past.append(self._present.pop(seed))
            else:
                self._check_new_events(story)
                self._discard(self._present.pop(seed))

    def has_been_cancelled(self):
        return any(story.told("is cancelled") or story.told("main is cancelled") for story in self._all())

    def check_signals(self, unread, *, was_forced):
        """The run has ended. `unread` has the reason, if any, for each signal that the run lists."""
        reads = self._reads()
        seen = {number for story in self._all() for (number,) in story.told("sees")}
        # Only the code knows of a signal in a task that it has not looked at, and force does not run the code.
        left_behind = {
            name for story in self._all() for (names,) in story.told("leaves waits behind") for name in names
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
        return [number for story in self._all() for number, _ in story.told("reads")]

    def _take_back(self, story, consumed):
        if story.events and story.events[-1][0] > consumed:
            story.events = [event for event in story.events if event[0] <= consumed]
        if story.checked > len(story.events):
            story.checked = len(story.events)
            self._tally["histories taken back"] += 1
            self._provider.note_taken_back(story.path)

    def _discard(self, story):
        if story.path is None:
            return

        self._provider.note_taken_back(story.path)
        was_named = any(position in self.rerun_positions for position, _ in story.lineage)
        if was_named or story.has_compensated:
            self._tally["workflows started afresh"] += 1
            # A child starts again from its first input, so its earlier continuations are repeated too.
            self._provider.allow_repeats(story.path.rpartition("@")[0] + "@")

    def _check_new_events(self, story):
        new, story.checked = story.events[story.checked :], len(story.events)
        for _, verb, *details in new:
            require(verb not in _NEVER_TOLD, f"the code {verb}:", story.path, *details)
            match verb:
                case "begins":
                    (story.path,) = details
                case "releases":
                    self._provider.expect_release(*details)
                case "keeps":
                    self._provider.keep(*details)
                case "closes":
                    self._check_cart(story, *details)
                case "continues":
                    where = "the top workflow" if len(story.lineage) == 1 else "a child"
                    self._tally[f"continuations of {where} from {details[0]}"] += 1
                case "main is cancelled":
                    require(len(story.told(verb)) == 1, "the code is cancelled twice:", story.path)

    def _check_cart(self, story, label, last):
        """No other code waits for a cart's signals, so it has read all that came before it closed, in order."""
        mine = [number for number, reader in story.told("reads") if reader == label]
        require(mine == sorted(mine), "signals are read out of order:", story.path, mine)

        names, reads = (f"add{label}", f"remove{label}"), self._reads()
        due = [number for number, (name, fits) in self.signals.items() if fits and name in names]
        missed = [number for number in due if number <= last and number not in reads]
        # A stop cancels the waits at once, though it lets a step of clean-up finish.
        require(
            story.was_stopped or not missed, "a later event overtakes signals:", story.path, label, missed
        )
        self._tally["carts closed with several signals"] += len(mine) > 2
