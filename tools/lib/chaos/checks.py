"""The guarantees that must hold despite the faults. Each check yields one sentence for each violation."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate

from lib.chaos.bank import checks as bank_checks
from lib.chaos.deployment import LEASE_SECONDS
from lib.chaos.evidence import Evidence, stored_result, stored_signals
from lib.chaos.handlers import quick, scarce
from lib.chaos.ledger import Entry, Event
from lib.chaos.wake_ups import PROMPT_SECONDS
from lib.chaos.workload import CONCURRENCY, job
from perdure import AttemptOutcome, RunStatus, RunView, StageStatus, StageView


def violations(evidence: Evidence) -> dict[str, list[str]]:
    return {promise: list(check(evidence)) for promise, check in _CHECKS.items()}


def late_starts(evidence: Evidence) -> Iterator[Entry]:
    """Yield the ledger entries of handlers that began after another attempt had ended their stage."""
    for began in evidence.entries(Event.BEGAN):
        stage, attempt = evidence.stage(began.run, began.stage), evidence.attempt(began)
        is_winner = attempt is not None and attempt.outcome is AttemptOutcome.SUCCEEDED
        if stage and stage.ended_at and began.at > stage.ended_at.timestamp() and not is_winner:
            yield began


def peak_concurrency(evidence: Evidence) -> int:
    """Return the most calls of the handler `scarce` that ran at once.

    A call counts only for the first half of a lease period, during which its lease cannot have expired. Once a lease
    expires, the concurrency limit rightly lets another attempt begin.
    """
    ends = {entry.key: entry.at for entry in evidence.entries(Event.RETURNED, Event.RAISED)}
    changes = []
    for began in evidence.entries(Event.BEGAN):
        stage, attempt = evidence.stage(began.run, began.stage), evidence.attempt(began)
        if stage and attempt and stage.handler == scarce.name and began.key in ends:
            end = min(ends[began.key], attempt.started_at.timestamp() + LEASE_SECONDS / 2)
            if end > began.at:
                changes += [(began.at, 1), (end, -1)]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def _runs_are_kept(evidence: Evidence) -> Iterator[str]:
    for started in evidence.entries(Event.STARTED):
        if started.run not in evidence.runs:
            yield f"run {started.run} was acknowledged, and does not exist"

    stored = Counter(int(run.labels["number"]) for run in evidence.runs.values())
    yield from (f"start {number} made {count} runs" for number, count in stored.items() if count > 1)

    starts = [*evidence.entries(Event.STARTED), *evidence.lost_entries(Event.STARTED)]
    acknowledged = {started.detail for started in starts}
    for number in sorted(set(range(evidence.offered)) - acknowledged):
        yield f"start {number} was never acknowledged"


def _signals_are_kept(evidence: Evidence) -> Iterator[str]:
    sent: dict[str, list[object]] = {}
    for signalled in evidence.entries(Event.SIGNALLED):
        sent.setdefault(signalled.run, []).append(signalled.detail)

    for run_id, payloads in sent.items():
        if run := evidence.runs.get(run_id):
            taken = stored_signals(run)
            if taken != payloads or run.unread_signals:
                yield f"run {run_id} was sent {payloads}, took {taken}, and left {run.unread_signal_count} unread"


def _stages_have_one_outcome(evidence: Evidence) -> Iterator[str]:
    returned = {entry.call_id for entry in evidence.entries(Event.RETURNED)}
    for run, stage in evidence.stages():
        if not stage.handler or stage.status is not StageStatus.COMPLETED:
            continue

        where = _place(run.id, stage.name)
        winners = [each.number for each in stage.attempts if each.outcome is AttemptOutcome.SUCCEEDED]
        if len(winners) != 1 or winners[0] != stage.attempts[-1].number:
            yield f"{where} has the outcomes {[str(each.outcome) for each in stage.attempts]}"
        elif stage.is_workflow:
            continue
        elif (authors := _authors(run, stage)) != set(winners):
            yield f"{where} was completed by attempt {winners[0]}, with the output and context of {authors}"
        elif stage.output["call_id"] not in returned:
            yield f"{where} was completed by attempt {winners[0]}, whose handler never returned that output"

    for began in evidence.entries(Event.BEGAN):
        for seen in (output for output in began.detail if "stage" in output):
            source = evidence.stage(began.run, seen["stage"])
            if source is None or source.output != seen:
                yield f"{_place(began.run, began.stage)} was given {seen}, which is not on record"


def _authors(run: RunView, stage: StageView) -> set[int | None]:
    """Return the attempts that wrote the stage's output and, if its handler writes one, its context value."""
    attempt = stage.output["attempt"]
    return {attempt} if stage.handler == quick.name else {attempt, run.values.get(stage.name)}


def _finished_steps_stay_finished(evidence: Evidence) -> Iterator[str]:
    beginnings = evidence.entries(Event.BEGAN)
    for (run_id, stage, attempt), count in Counter(began.key for began in beginnings).items():
        if count > 1:
            yield f"{_place(run_id, stage)} began attempt {attempt} {count} times"

    for began in beginnings:
        if evidence.attempt(began) is None:
            yield f"{_place(began.run, began.stage)} began attempt {began.attempt}, which is not on record"

    for began in late_starts(evidence):
        if not _was_held_up(began, evidence):
            yield f"{_place(began.run, began.stage)} began attempt {began.attempt} after its end"


def _was_held_up(began: Entry, evidence: Evidence) -> bool:
    """Return whether a fault explains why a handler began after its stage had ended.

    A task that was leased in time can be delayed on its way by a frozen process or a silent connection, and no engine
    can call it back.
    """
    attempt = evidence.attempt(began)
    if attempt is None or attempt.outcome is not AttemptOutcome.LEASE_LOST:
        return False
    return any(start < began.at and attempt.started_at.timestamp() < end for start, end in evidence.delays)


def _steps_keep_their_keys(evidence: Evidence) -> Iterator[str]:
    """Check that all attempts of a stage had one idempotency key.

    Attempts that the database lost count too, because their effects on the outside world remain.
    """
    beginnings = [*evidence.entries(Event.BEGAN), *evidence.lost_entries(Event.BEGAN)]
    used = {(began.run, began.stage, began.idempotency_key) for began in beginnings}
    for (run_id, stage), count in Counter((run_id, stage) for run_id, stage, _ in used).items():
        if count > 1:
            yield f"{_place(run_id, stage)} had {count} idempotency keys"


def _results_are_right(evidence: Evidence) -> Iterator[str]:
    for refused in evidence.entries(Event.REFUSED):
        yield f"the caller of run {refused.run or '(not started)'} got {refused.detail}"

    for answered in evidence.entries(Event.ANSWERED):
        if (run := evidence.runs.get(answered.run)) and answered.detail != stored_result(run):
            yield f"run {run.id} answered {answered.detail}, and stores {stored_result(run)}"


def _results_follow_from_what_is_stored(evidence: Evidence) -> Iterator[str]:
    """Check each stored result against the run's stored steps and signals.

    This fails if, after a restore, a worker went on with a cached workflow instance that had seen lost steps or
    signals.
    """
    for run in evidence.runs.values():
        if run.status is not RunStatus.COMPLETED:
            continue

        result, signals = stored_result(run), stored_signals(run)
        right, source = job(int(run.labels["number"])).result(signals), run.stages.get(result["stage"])
        if result["value"] != right:
            yield f"run {run.id} took the signals {signals} and should give {right}, but stores {result}"
        elif source is None or source.output != result:
            yield f"run {run.id} stores the result {result}, which is not the output of that stage"


def _runs_end(evidence: Evidence) -> Iterator[str]:
    answered = {entry.run for entry in evidence.entries(Event.ANSWERED, Event.REFUSED)}
    answered |= {entry.run for entry in evidence.lost_entries(Event.ANSWERED)}
    for run in evidence.runs.values():
        if run.status is not RunStatus.COMPLETED:
            yield f"run {run.id} ({run.name}) is {run.status}: {run.error.message if run.error else run.waiting_on}"
        elif run.id not in answered:
            yield f"run {run.id} ({run.name}) completed, and its caller was not told in time"


def _the_limit_holds(evidence: Evidence) -> Iterator[str]:
    if (peak := peak_concurrency(evidence)) > CONCURRENCY:
        yield f"{peak} handlers ran at once, under a limit of {CONCURRENCY}"


def _wake_ups_are_prompt(evidence: Evidence) -> Iterator[str]:
    for name, seconds in evidence.lone_run_seconds.items():
        if seconds > PROMPT_SECONDS:
            yield f"with no faults and no load, every {name} run was slow; the last had {seconds:.1f} s"


def _place(run_id: str, stage: str) -> str:
    return f"stage {stage!r} of run {run_id}"


_CHECKS: dict[str, Callable[[Evidence], Iterator[str]]] = {
    "no acknowledged run lost or doubled": _runs_are_kept,
    "no acknowledged signal lost or doubled": _signals_are_kept,
    "no stage with two outcomes": _stages_have_one_outcome,
    "no finished step repeated": _finished_steps_stay_finished,
    "every step kept its idempotency key": _steps_keep_their_keys,
    "every result right": _results_are_right,
    "every result follows from what is stored": _results_follow_from_what_is_stored,
    "no run left open": _runs_end,
    "the concurrency limit held": _the_limit_holds,
    **bank_checks.CHECKS,
    "no wake-up dropped": _wake_ups_are_prompt,
    "no crash or traceback": lambda evidence: iter(evidence.crashes),
}
