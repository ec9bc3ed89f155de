"""Says what a run that waits for its turn is waiting for."""

from perdure._shared.enums import RunStatus
from perdure_server.core.model.admission import AdmissionQueue, is_of_delayed, limiter_of
from perdure_server.core.model.kind import Formatter
from perdure_server.core.model.run import Run
from perdure_server.core.policies.rules import split_limiter
from perdure_server.store.queries import coordination
from perdure_server.views.reader import ViewReader
from perdure_server.views.waiting import policy_deadlocks
from perdure_server.wording import counted

_AHEAD_COUNTED = 100
_DEADLOCK = (
    "; this is a deadlock, since each of those open runs waits for a run that the policy holds back, so raise its "
    "open_runs or narrow what it matches"
)


def why_waiting(reader: ViewReader, run: Run, formatter: Formatter) -> str:
    reasons = []
    if run.starts_at > max(reader.now, run.created_at):
        time = formatter.time(run.starts_at)
        if run.window is None:
            reasons.append(f"the run's start is delayed until {time}")
        else:
            starts = counted(run.window.start_count, "start")
            reasons.append(f"debouncing {starts}; the run is due at {time}, unless another start puts it off")
    if queue := _queue_of(reader, run):
        reasons.append(
            f"waiting for its turn: {_what_holds(reader, run, queue, formatter)}{_ahead(reader, run)}"
            + _DEADLOCK
            * (limiter_of(queue.name) is not None and policy_deadlocks.is_deadlocked(reader, queue))
        )
    return "; it is also ".join(reasons) or "it is the run's turn, and it is about to begin"


def waiting_behind(reader: ViewReader, run: Run) -> str | None:
    """Return the id of the run that has the key for which this run waits."""
    queue = _queue_of(reader, run)
    return queue.holder if queue else None


def _queue_of(reader: ViewReader, run: Run) -> AdmissionQueue | None:
    if run.queue is None or is_of_delayed(run.queue) or run.status.is_terminal:
        return None
    return next(iter(coordination.queues(reader.connection, [(run.app, run.queue)])), None)


def _what_holds(reader: ViewReader, run: Run, queue: AdmissionQueue, formatter: Formatter) -> str:
    if (limiter := limiter_of(queue.name)) is not None:
        name, value = split_limiter(limiter)
        which = f" for {formatter.user_text(value)!r}" if value else ""
        return f"policy {name!r} allows no more than the {counted(queue.held, 'open run')} that it has{which}"

    key = f"key {formatter.user_text(run.key or '')!r}"
    for holder in reader.runs([queue.holder or ""]):
        state = {RunStatus.CANCELLING: ", which is being cancelled,", RunStatus.PAUSED: ", which is paused,"}
        return f"run {holder.id}{state.get(holder.status, '')} has {key}"
    return f"{key} is being passed on"


def _ahead(reader: ViewReader, run: Run) -> str:
    first = coordination.waiting_after(reader.connection, (run.app, run.queue or ""), 0, _AHEAD_COUNTED + 1)
    count = sum(ticket < (run.ticket or 0) for ticket, _ in first)
    if count > _AHEAD_COUNTED:
        return f", and over {_AHEAD_COUNTED} runs are ahead of this one"
    return f", and {counted(count, 'run')} {'is' if count == 1 else 'are'} ahead of this one" if count else ""
