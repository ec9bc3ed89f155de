"""Decides which ledger entries describe data that a restore or a failover lost.

The checks then use the remaining entries.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from lib.chaos.deployment import LEASE_SECONDS, Loss
from lib.chaos.evidence import Evidence, lease_tag, stored_result, stored_signals
from lib.chaos.ledger import AttemptKey, Entry, Event
from perdure import AttemptView, RunView

# A server follows the database's clock, and may be off by this much.
CLOCK_SECONDS = 0.05


def separate_lost_entries(evidence: Evidence) -> Evidence:
    """Move an entry from `ledger` to `lost` if a restore or failover explains why the database lacks its data."""
    lost_call_ids = _lost_call_ids(evidence)
    lost_runs = {
        started.run
        for started in evidence.entries(Event.STARTED)
        if started.run not in evidence.runs and losses_around(started, evidence)
    }

    def is_lost(entry: Entry) -> bool:
        if entry.call_id:
            return entry.call_id in lost_call_ids
        if entry.run in lost_runs:
            return entry.event != Event.REFUSED or entry.detail.startswith("NotFound")
        return _is_lost_answer(entry, evidence)

    kept: list[Entry] = []
    lost: list[Entry] = []
    for entry in evidence.ledger:
        (lost if is_lost(entry) else kept).append(entry)
    return replace(evidence, ledger=kept, lost=lost)


def losses_around(entry: Entry, evidence: Evidence) -> list[Loss]:
    """Return the losses during which a server may have committed what the entry describes."""
    return [
        loss
        for loss in evidence.losses
        if entry.asked_at < loss.until and loss.since < entry.at < _last_arrival(loss, evidence.delays)
    ]


def _last_arrival(loss: Loss, delays: Sequence[tuple[float, float]]) -> float:
    """Return the latest time at which a reply that was sent before the loss ended can arrive.

    A fault that was delaying messages at that time extends the limit to that fault's end. One lease period is added
    as a margin.
    """
    latest = loss.until
    for start, end in sorted(delays):
        if start < latest + CLOCK_SECONDS:
            latest = max(latest, end)
    return latest + LEASE_SECONDS


def _is_lost_answer(entry: Entry, evidence: Evidence) -> bool:
    """Return whether the entry is a lost signal or a lost result of a run that is still in the database."""
    run, losses = evidence.runs.get(entry.run), losses_around(entry, evidence)
    if run is None or not losses:
        return False
    if entry.event == Event.SIGNALLED:
        return entry.detail not in stored_signals(run)
    if entry.event == Event.ANSWERED and entry.detail != stored_result(run):
        return run.ended_at is None or run.ended_at.timestamp() > losses[0].until
    return False


def _lost_call_ids(evidence: Evidence) -> set[str]:
    """Return the ids of the handler calls whose attempts the database lost.

    After a loss, new attempts reuse the numbers of lost ones, so several calls can have the same attempt number.
    """
    beginnings: dict[AttemptKey, list[Entry]] = defaultdict(list)
    for began in evidence.entries(Event.BEGAN):
        beginnings[began.key].append(began)

    return {
        began.call_id
        for same_number in beginnings.values()
        for began in same_number
        if _was_granted_in_a_loss(began, evidence) and began is not _on_record(same_number, evidence)
    }


def _was_granted_in_a_loss(began: Entry, evidence: Evidence) -> bool:
    """Return whether the attempt may have been leased in a span of time whose commits the database lost.

    If the database has an attempt with this number that started before that span ended, the attempt was not lost. A
    second handler call with its number is then a real violation.
    """
    attempt = evidence.attempt(began)
    return any(
        attempt is None or attempt.started_at.timestamp() > loss.until - CLOCK_SECONDS
        for loss in losses_around(began, evidence)
    )


def _on_record(same_number: list[Entry], evidence: Evidence) -> Entry | None:
    """Of the handler calls with one attempt number, return the call that the stored attempt describes."""
    first = same_number[0]
    stage, attempt = evidence.stage(first.run, first.stage), evidence.attempt(first)
    if stage is None or attempt is None:
        return None

    leased_at = _leased_at(evidence.runs[first.run], attempt) - CLOCK_SECONDS
    fitting = [
        began for began in same_number if attempt.worker.endswith(f":{began.pid}") and began.at > leased_at
    ]
    author = stage.output["call_id"] if stage.output else None
    return max(fitting, key=lambda began: (began.call_id == author, began.at), default=None)


def _leased_at(run: RunView, attempt: AttemptView) -> float:
    """Return when the server granted the lease under which the attempt's handler began.

    For a local step that is the lease of its workflow's turn. The step's own `started_at` is counted back from the
    arrival of its report, so it is too late if a fault delayed that report.
    """
    attempts = (each for stage in run.stages.values() for each in stage.attempts)
    return min(each.started_at for each in attempts if lease_tag(each) == lease_tag(attempt)).timestamp()
