"""The changes of status that a stage may make. `transitions.py` refuses any other, as a bug in the server."""

from perdure._shared.enums import StageStatus as Status

# An open stage can always end. A rerun can make any stage PENDING again.
_ALWAYS = {Status.COMPLETED, Status.FAILED, Status.SKIPPED, Status.CANCELLED, Status.PENDING}
# The first status of a stage whose dependencies have ended. Its kind decides which.
_BEGUN = {
    Status.READY,
    Status.SLEEPING,
    Status.WAITING_FOR_APPROVAL,
    Status.WAITING_FOR_SIGNAL,
    Status.SUSPENDED,
}
# The statuses that a worker's result can lead to without ending the stage. A result can also arrive after its lease has
# expired, so these statuses can follow READY and RETRY_SCHEDULED as well as RUNNING.
_AFTER_RESULT = {
    Status.READY,
    Status.RETRY_SCHEDULED,
    Status.SLEEPING,
    Status.WAITING_FOR_APPROVAL,
    Status.SUSPENDED,
    Status.STALLED,
}
# A rerun resets an ended stage, or makes an ended workflow READY to go on from a point in its history.
_RERUN = {Status.PENDING, Status.READY}

NEXT: dict[Status, set[Status]] = {
    # A local step is RUNNING as soon as it is added, since its worker has begun it already.
    Status.PENDING: _ALWAYS | _BEGUN | {Status.UPSTREAM_FAILED, Status.RUNNING},
    # SLEEPING is also the status of a stage whose run is delayed or waits for its turn. Afterwards the stage begins.
    Status.SLEEPING: _ALWAYS | _BEGUN,
    Status.WAITING_FOR_APPROVAL: _ALWAYS,
    Status.WAITING_FOR_SIGNAL: _ALWAYS,
    Status.READY: _ALWAYS | _AFTER_RESULT | {Status.RUNNING},
    # Renewing a lease moves its stage from RUNNING to RUNNING, with a later timer.
    Status.RUNNING: _ALWAYS | _AFTER_RESULT | {Status.RUNNING},
    Status.RETRY_SCHEDULED: _ALWAYS | _AFTER_RESULT,
    Status.SUSPENDED: _ALWAYS | {Status.READY, Status.RETRY_SCHEDULED, Status.SUSPENDED},
    Status.STALLED: _ALWAYS | {Status.READY},
    # A wait for a signal fails after all if the workflow's code cannot read the signal's payload.
    Status.COMPLETED: _RERUN | {Status.FAILED},
    Status.FAILED: _RERUN | {Status.SKIPPED},
    Status.CANCELLED: _RERUN | {Status.SKIPPED},
    Status.UPSTREAM_FAILED: {Status.PENDING, Status.SKIPPED},
    Status.SKIPPED: _RERUN,
}
