"""Checks approvals: a decision is stored once, before the timeout, and as it was sent, and only a decision lets the
stage complete.
"""

from perdure.v1.run_pb2 import Decision, Error
from perdure_server.engine.commands.control_commands import Approve, Reject, Rerun
from tests.simulation.stored import decision_of
from tests.simulation.timeline import require


def check(commit, applied, clock, tally):
    for key, stage in commit.stages.items():
        former = commit.former_stages[key]
        if former is None or key in commit.taken_back:
            continue

        if decision_of(former) is not None:
            require(decision_of(stage) == decision_of(former), "a stage has two decisions:", key)
        elif decision_of(stage) is not None:
            _check_decision(former, stage, _decisions(applied[key[0]], stage.name), clock)
            tally["approvals granted" if stage.status == "COMPLETED" else "approvals rejected"] += 1
        elif former.status == "WAITING_FOR_APPROVAL" and stage.status is not former.status:
            require(
                stage.status in ("FAILED", "CANCELLED", "SKIPPED"), "a stage went on with no decision:", key
            )
            if stage.status == "FAILED":
                is_due = former.deadline is not None and former.deadline <= clock
                require(is_due and _code(stage) == "TIMEOUT", "an approval failed before its timeout:", key)
                tally["approvals timed out"] += 1


def check_accepted(stored, applied):
    """A second decision is accepted only if it says the same as the first."""
    for run_id, commands in applied.items():
        if run_id not in stored.runs or any(isinstance(each, Rerun) for each in commands):
            continue

        for stage in stored.present_stages(run_id).values():
            for command in _decisions(commands, stage.name):
                recorded = decision_of(stage) and Decision.FromString(decision_of(stage))
                agrees = recorded and recorded.approved == isinstance(command, Approve)
                require(agrees, "an accepted decision is not the one that is stored:", run_id, stage.name)


def _check_decision(former, stage, commands, clock):
    decision = Decision.FromString(decision_of(stage))
    is_first = commands and (commands[0].request.by, isinstance(commands[0], Approve)) == (
        decision.by,
        decision.approved,
    )
    require(is_first, "the stored decision is not the first that was accepted:", stage.name, decision.by)

    if former.status == "WAITING_FOR_APPROVAL" and former.deadline is not None:
        require(clock < former.deadline, "a decision was accepted after the timeout:", stage.name)
    if decision.approved:
        require(stage.status == "COMPLETED", "an approved stage did not complete:", stage.name)
    else:
        is_rejected = stage.status == "SKIPPED" or _code(stage) == "BUSINESS_REJECTED"
        require(is_rejected, "a rejected stage did not fail:", stage.name)


def _decisions(commands, name):
    return [each for each in commands if isinstance(each, Approve | Reject) and each.request.stage == name]


def _code(stage):
    return Error.FromString(stage.error or b"").code
