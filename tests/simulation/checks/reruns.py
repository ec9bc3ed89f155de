"""Checks that a rerun or a skip resets the right stages and no others.

The right stages are computed here, without the engine's code.
"""

from perdure_server.engine.commands.control_commands import Rerun, Skip
from tests.simulation.timeline import require
from tests.simulation.workload import WORKFLOWS


def check(stored, commit, applied, clock, tally):
    for run_id, run in commit.runs.items():
        former = commit.former_runs[run_id]
        if former is None:
            continue

        reruns = [each.request.stage for each in applied[run_id] if isinstance(each, Rerun)]
        skips = [each.request.stage for each in applied[run_id] if isinstance(each, Skip)]
        taken_back = {position for owner, position in commit.taken_back if owner == run_id}
        tally["reruns"] += len(reruns)
        tally["skips"] += len(skips)
        if former.pending_rerun is not None and run.pending_rerun is None:
            reruns.append(former.pending_rerun)

        if not reruns and not skips:
            require(not taken_back, "stages were taken back unasked:", run_id, sorted(taken_back))
            is_reopened = former.status.is_terminal and run.status is not former.status
            require(not is_reopened, "a run that had ended changed its status:", run_id, run.status)
            _check_skipped(stored, commit, run_id, skips)
            continue

        every = (stored.stage_before(commit, run_id, position) for position in stored.stages[run_id])
        before = {stage.position: stage for stage in every if stage is not None and not stage.removed}
        taken_back &= before.keys()
        is_alone = len(applied[run_id]) == 1 and former.pending_rerun is None
        is_alone &= _nothing_else_happened(commit, run_id, before, clock)

        _check_skipped(stored, commit, run_id, skips)
        if before[0].handler in WORKFLOWS:
            _check_workflow(run, before, taken_back, reruns, is_alone)
        elif not is_alone:
            _check_among_others(run, before, taken_back, [*reruns, *skips])
        elif reruns:
            _check_rerun(former, before, taken_back, reruns[0])
            tally["reruns that kept a finished stage"] += any(
                stage.status == "COMPLETED" and position not in taken_back
                for position, stage in before.items()
            )
        else:
            _check_skip(stored, run, before, taken_back, skips[0])
            tally["skips that brought stages back"] += bool(taken_back)


def _nothing_else_happened(commit, run_id, before, clock):
    """Return whether no attempt ended and no timer was due in the commit.

    If either happened, a stage may have ended and been reset within the commit, and no row would show its end.
    """
    ends = {attempt.outcome for key, attempt in commit.attempts.items() if key[0] == run_id}
    has_timer = any(stage.due_at is not None and stage.due_at <= clock for stage in before.values())
    return ends <= {"RESET", "SKIPPED"} and not has_timer


def _check_rerun(former, before, taken_back, name):
    undone = {"CANCELLED"} if former.status == "CANCELLED" else set()
    if not name:
        undone.add("FAILED")
    roots = [
        stage
        for stage in before.values()
        if stage.name == name
        or (
            stage.status in undone
            and all(each.status not in ("FAILED", "CANCELLED") for each in _ancestors(stage, before))
        )
    ]
    due = _dependents_of(roots, before)
    require(taken_back <= due, "a rerun repeats too much:", former.id, name, sorted(taken_back - due))
    require(due <= taken_back, "a rerun leaves out stages:", former.id, name, sorted(due - taken_back))


def _check_skip(stored, run, before, taken_back, name):
    (named,) = (stage for stage in before.values() if stage.name == name)
    status = stored.stages[run.id][named.position].status
    require(status == "SKIPPED", "an accepted skip is not stored:", run.id, name, status)

    doomed = [
        stage
        for stage in map(before.get, _dependents_of([named], before))
        if stage.status == "UPSTREAM_FAILED"
    ]
    extra = taken_back - _dependents_of(doomed, before)
    require(not extra, "a skip repeats stages that it had not doomed:", run.id, name, sorted(extra))


def _check_among_others(run, before, taken_back, names):
    roots = [stage for stage in before.values() if stage.name in names or stage.status != "COMPLETED"]
    extra = taken_back - _dependents_of(roots, before)
    require(not extra, "a rerun or a skip repeats too much:", run.id, names, sorted(extra))


def _check_workflow(run, before, taken_back, reruns, is_alone):
    """Check the basic rules of a rerun in a workflow. The simulation in workflows/ checks the finer rules."""
    named = next((stage for stage in before.values() if [stage.name] == reruns), None)
    if named is None or not is_alone or run.pending_rerun is not None:
        return

    require(named.position in taken_back, "a rerun leaves out the stage that it names:", run.id, named.name)
    for stage in map(before.get, taken_back):
        is_earlier = stage.parent == named.parent and stage.position < named.position
        has_finished = stage.handler == "h" and stage.status == "COMPLETED"
        require(not (is_earlier and has_finished), "a rerun repeats an earlier step:", run.id, stage.name)


def _check_skipped(stored, commit, run_id, names):
    stages = stored.stages[run_id]
    for (owner, position), former in commit.former_stages.items():
        stage = stages[position] if owner == run_id else None
        if stage and stage.status == "SKIPPED" and getattr(former, "status", None) != "SKIPPED":
            is_named = any(each.name in names for each in (stage, *_ancestors(stage, stages)))
            was_asked = is_named or getattr(former, "stop_reason", None) == "SKIP"
            require(was_asked, "a stage was skipped unasked:", run_id, stage.name)


def _dependents_of(roots, stages):
    """Return the positions of the roots, of the stages that they added, and of every stage that waits for any of
    these.
    """
    reached = {stage.position for stage in roots}
    while True:
        # A stage that waits for another also waits for all the stages which that other stage added.
        awaited = reached | {each.position for one in reached for each in _ancestors(stages[one], stages)}
        further = {
            position
            for position, stage in stages.items()
            if stage.parent in reached or not awaited.isdisjoint(stage.waits_for)
        }
        if further <= reached:
            return reached
        reached |= further


def _ancestors(stage, stages):
    while stage.parent is not None:
        yield (stage := stages[stage.parent])
