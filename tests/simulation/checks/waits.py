"""Every open stage has a lease, a timer or something that it truly waits for, and `waiting_on` says which."""

import re

from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.kinds.signal_wait import SignalWaitKind, taken_by
from perdure_server.core.model.route import Abilities
from perdure_server.engine.commands.control_commands import Rerun
from perdure_server.masking.masker import Masker
from perdure_server.store.queries.live_workers import LiveWorker, LocalWorkers
from perdure_server.views.reader import ViewReader
from perdure_server.views.waiting.waiting_on import WaitExplainer
from tests.simulation.stored import decision_of
from tests.simulation.timeline import require
from tests.simulation.workload import APP, HANDLERS, WORKFLOWS

_ABILITIES = Abilities(dict.fromkeys([*HANDLERS, *WORKFLOWS], ""), ["*"], versions={"interpret": [1, 2]})
_WORKER_REGISTRY = LocalWorkers(
    "", [LiveWorker("worker", [*HANDLERS, *WORKFLOWS], 0, stated_abilities=_ABILITIES)]
)
_HANDLER = re.compile(r"\(handler '.+?'\)")
_PHRASES = {
    "PENDING": "waiting for",
    "SUSPENDED": "waiting for",
    "READY": "paused|held by policy|a free worker",
    "RUNNING": "running on worker",
    "RETRY_SCHEDULED": "retry|runs again|its poll times out",
    "SLEEPING": "sleeping until|delayed until|poll \\d+ at|its poll times out",
    "WAITING_FOR_SIGNAL": "waiting for signal",
    "WAITING_FOR_APPROVAL": "approval",
}
_OF_A_WAITING_RUN = "waiting for its turn|delayed until|debouncing|about to begin"
_OF_A_REQUEST = "about to send|waiting for (run|the result of run|call)"


def check(stored, run, discarded_signals):
    """Check that each open stage of the run has a reason to wait.

    This must hold after every commit, which proves that a wake-up is committed together with its cause.
    `discarded_signals` counts the reruns that named a wait, each of which may have discarded that wait's signal.
    """
    stages, signals = stored.present_stages(run.id), stored.signals[run.id]
    unended = [stage for stage in stages.values() if not stage.status.is_terminal]
    require(
        bool(unended) != run.status.is_terminal, "a run does not end with its stages:", run.id, run.status
    )

    for stage in unended:
        is_sound = _waits_for_something(run, stage, stages, signals)
        require(is_sound, "a stage waits for nothing:", run.id, stage.name, stage.status)
        if stage.status != "PENDING":
            is_due = _dependencies_have_ended(stage, stages)
            require(is_due, "a stage began before its dependencies ended:", run.id, stage.name)

    taken = sorted(filter(None, map(taken_by, stages.values())))
    read = sorted(number for number, signal in signals.items() if not signal.unread)
    is_right = taken == [number for number in read if number in taken]
    untaken = [number for number in read if number not in taken and not _needs_no_wait(run, signals[number])]
    is_right &= len(untaken) <= discarded_signals
    require(is_right, "a signal did not go to exactly one wait:", run.id, taken, read)


def _needs_no_wait(run, signal):
    """Return whether the signal was spent by `continue_as_new`, is an answered call, or may be with a successor."""
    is_passed_on = signal.came_with_start and run.admission.successor is not None
    return signal.spent_at is not None or signal.call not in (None, "OPEN") or is_passed_on


def count_reruns_of_waits(stored, run, commands):
    names = {stage.name for stage in stored.stages[run.id].values() if isinstance(stage.kind, SignalWaitKind)}
    return sum(isinstance(each, Rerun) and each.request.stage in names for each in commands)


def check_waiting_on(stored, run, connection, now):
    stages = stored.present_stages(run.id)
    by_name = {stage.name: stage for stage in stages.values()}
    unended = [stage for stage in stages.values() if not stage.status.is_terminal]
    waits = WaitExplainer(ViewReader(connection, APP, now, _WORKER_REGISTRY), run, unended, Masker([]))

    for stage in unended:
        sentence = waits.of(stage)
        is_true = re.search(_PHRASES[stage.status], sentence)
        if run.is_waiting and stage.status in ("READY", "SLEEPING"):
            is_true = re.search(_OF_A_WAITING_RUN, sentence)
        elif isinstance(stage.kind, RunRequestKind) and stage.status == "SUSPENDED":
            is_true = re.search(_OF_A_REQUEST, sentence) and (stage.kind.target_id or "") in sentence
        elif stage.status in ("PENDING", "SUSPENDED"):
            named = [by_name[name] for name in re.findall("'(.+?)'", _HANDLER.sub("", sentence))]
            is_true = is_true and named and not any(_is_over(each, stages) for each in named)
        require(is_true, "waiting_on is untrue:", run.id, stage.name, stage.status, sentence)


def _waits_for_something(run, stage, stages, signals):
    match stage.status:
        case "PENDING":
            return not _dependencies_have_ended(stage, stages)
        case "READY":
            line = [each for each in stages.values() if each.run_queue_key == stage.run_queue_key]
            return (run.paused or run.is_waiting) != any(each.queued_at is not None for each in line)
        case "RUNNING":
            return stage.lease is not None and stage.due_at is not None
        case "SLEEPING" if run.is_waiting:
            # The checks of coordination see to it that the run's turn comes.
            return True
        case "SLEEPING" | "RETRY_SCHEDULED":
            return stage.due_at is not None
        case "WAITING_FOR_SIGNAL":
            has_one = any(
                each.unread and not each.refusal and each.name in stage.kind.names
                for each in signals.values()
            )
            return not has_one and stage.due_at == stage.deadline
        case "WAITING_FOR_APPROVAL":
            return decision_of(stage) is None and stage.due_at == stage.deadline
        case "SUSPENDED" if isinstance(stage.kind, RunRequestKind):
            return stage.kind.target_id is not None if stage.kind.was_sent else run.follow_up_at is not None
        case "SUSPENDED":
            has_seen_all = stage.workflow.consumed == stage.workflow.entry_count
            return has_seen_all and not all(_is_over(each, stages) for each in _children(stage, stages))
        case _:
            return False


def _dependencies_have_ended(stage, stages):
    # A handler can append stages and then await approval. The appended stages wait until that stage has ended.
    if stage.parent is not None and not stage.spawned and not stages[stage.parent].status.is_terminal:
        return False

    def is_out_of_the_way(earlier):
        is_skipped = earlier.status == "SKIPPED" and not _children(earlier, stages)
        return _is_over(earlier, stages) or (is_skipped and not stage.in_sequence)

    return all(is_out_of_the_way(stages[each]) for each in stage.waits_for)


def _is_over(stage, stages):
    if not stage.status.is_terminal or stage.lease is not None:
        return False
    return all(
        _is_over(each, stages) for each in [*map(stages.get, stage.waits_for), *_children(stage, stages)]
    )


def _children(parent, stages):
    return [stage for stage in stages.values() if stage.parent == parent.position]
