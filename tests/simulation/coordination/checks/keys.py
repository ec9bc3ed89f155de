"""No two runs of a key overlap, they get the key in order of arrival, and each `if_open` does what it says."""

from collections import Counter

from perdure.v1.pipeline_pb2 import IF_OPEN_FAIL, IF_OPEN_QUEUE, IF_OPEN_REPLACE, IF_OPEN_USE
from perdure_server.core.model.admission import is_of_delayed
from perdure_server.engine.commands.control_commands import Cancel
from perdure_server.engine.commands.run_commands import Start
from tests.simulation.coordination.checks.change import is_in_key_queue, is_under_way
from tests.simulation.timeline import require

_STOPPED = ("CANCELLING", "CANCELLED")


def if_open_of(pipeline):
    return pipeline.if_open or (IF_OPEN_USE if pipeline.HasField("signal") else IF_OPEN_FAIL)


class Keys:
    def __init__(self):
        self._commits = 0
        # For each run in a key's queue: the number of the commit in which it joined, and its place among the starts
        # of that commit, if a client's start put it there.
        self._arrivals = {}
        # The runs that a start has replaced and that are yet to be cancelled, and all that a start may have replaced.
        self._doomed, self._replaced = set(), set()

    def check(self, change):
        under_way = Counter(
            run.key_queue for run in change.stored.runs.values() if run.key and is_under_way(run)
        )
        require(max(under_way.values(), default=0) <= 1, "two runs of a key overlap:", under_way)
        self._check_order(change)
        for command, reply in change.starts:
            pipeline = command.request.pipeline if isinstance(command, Start) else None
            if pipeline is not None and pipeline.key and not pipeline.HasField("debounce"):
                self._check_start(change, pipeline, reply)
        self._check_cancels(change)

    def _check_order(self, change):
        runs, arrivals = change.stored.runs, self._arrivals
        self._commits += 1
        created = [reply.run_id for _, reply in change.starts if not reply.existed]
        for run in change.commit.runs.values():
            is_prompt = run.id in created and (run.window is not None or run.starts_at <= run.created_at)
            if is_in_key_queue(run):
                arrivals.setdefault(run.id, (self._commits, created.index(run.id) if is_prompt else None))
            else:
                arrivals.pop(run.id, None)

        for run in change.commit.runs.values():
            former = change.before(run.id)
            if (
                run.id not in arrivals
                or not run.has_key_slot
                or (is_in_key_queue(former) and former.has_key_slot)
            ):
                continue
            # A successor goes ahead of the queue.
            if any(
                each.admission and each.admission.successor == run.id for each in change.commit.runs.values()
            ):
                continue
            for other in (
                runs[each] for each in arrivals if each in runs and runs[each].queue == run.key_queue
            ):
                is_earlier = _is_earlier(arrivals[other.id], arrivals[run.id])
                require(not is_earlier, "a run got its key out of order:", run.id, other.id)
            change.tally["runs that waited for their key"] += former is not None

    def _check_start(self, change, pipeline, reply):
        if_open, key = if_open_of(pipeline), (pipeline.name, pipeline.key)
        others = [
            run
            for run in change.stored.runs.values()
            if (run.name, run.key) == key and run.id != reply.run_id
        ]
        # These runs were in the key's queues all through the commit.
        present = [run for run in others if _is_present(run) and _is_present(change.before(run.id))]
        if reply.existed:
            require(if_open == IF_OPEN_USE, "a start used a run unasked:", reply.run_id)
            run, former = change.stored.runs[reply.run_id], change.before(reply.run_id)
            was_open = run.id in change.commit.runs and run.id in change.rewound
            was_open |= former is None or not former.status.is_terminal
            require(was_open and (run.name, run.key) == key, "a start used no open run of its key:", run.id)
            change.tally["starts that used a run"] += 1
        elif if_open == IF_OPEN_REPLACE:
            self._doomed.update(run.id for run in present)
            self._replaced.update(
                run.id for run in others if run in present or run.id in change.commit.runs or run.has_key_slot
            )
            change.tally["runs replaced"] += len(present)
        elif if_open != IF_OPEN_QUEUE:
            # A message goes to a new run if the holder is being cancelled.
            is_leaving = any(run.status in _STOPPED or run.id in self._replaced for run in others)
            is_allowed = not present or (pipeline.HasField("signal") and is_leaving)
            require(is_allowed, "a start passed over its key's open run:", reply.run_id)

    def _check_cancels(self, change):
        runs = change.stored.runs
        for run in change.commit.runs.values():
            if run.id in self._replaced and run.admission.successor is not None:
                self._replaced.add(run.admission.successor)

        for run in [runs[each] for each in sorted(self._doomed) if each in runs]:
            if run.status.is_terminal or run.status in _STOPPED or run.id in change.rewound:
                self._doomed.remove(run.id)
            else:
                queue = change.stored.queues[run.queue if _is_delayed(run) else run.key_queue]
                is_pending = run.admission.is_replaced or queue.is_due
                require(is_pending, "a replaced run is not being cancelled:", run.id)

        for run in change.commit.runs.values():
            was_stopped = getattr(change.before(run.id), "status", None) in _STOPPED
            if run.name in ("job", "reader") and run.status in _STOPPED and not was_stopped:
                was_asked = any(isinstance(each, Cancel) for each in change.applied[run.id])
                require(was_asked or run.id in self._replaced, "a run was cancelled unasked:", run.id)


def _is_delayed(run):
    return run is not None and not run.status.is_terminal and is_of_delayed(run.queue or "")


def _is_present(run):
    return is_in_key_queue(run) or _is_delayed(run)


def _is_earlier(one, other):
    return one[0] < other[0] if None in (one[1], other[1]) else one < other
