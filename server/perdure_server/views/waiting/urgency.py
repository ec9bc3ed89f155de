"""The one ranking of what needs attention.

Every view that must choose among stages goes by this ranking: the stage that a run's `waiting_on` names, the
stages that an outline keeps, the order of the suggested actions, the status of a box in the graph, and the
list on the dashboard's front page.
"""

from enum import StrEnum

from perdure._shared.enums import StageStatus


class Obstacle(StrEnum):
    """Why a READY stage is not being leased. Its status alone does not show that it needs attention."""

    # No worker offers its handler.
    UNSERVED = "UNSERVED"
    # A policy's concurrency, rate or breaker holds it back.
    HELD = "HELD"


Condition = StageStatus | Obstacle

# The most urgent tier comes first, and so does the most urgent condition within a tier.
_TIERS: list[list[Condition]] = [
    # These conditions last until someone starts a worker or deploys code.
    [Obstacle.UNSERVED, StageStatus.STALLED],
    [StageStatus.WAITING_FOR_APPROVAL],
    [
        StageStatus.RETRY_SCHEDULED,
        StageStatus.WAITING_FOR_SIGNAL,
        Obstacle.HELD,
        # A failure comes after the waits, since a run with a failed stage stays open until its waits have ended.
        StageStatus.FAILED,
        StageStatus.RUNNING,
        StageStatus.READY,
    ],
    [StageStatus.SLEEPING],
    # A suspended workflow only waits for its steps, and they explain the wait better than the workflow does.
    [StageStatus.SUSPENDED],
    [
        StageStatus.CANCELLED,
        StageStatus.UPSTREAM_FAILED,
        StageStatus.PENDING,
        StageStatus.COMPLETED,
        StageStatus.SKIPPED,
    ],
]
# A status that is not listed above, such as that of a new kind of wait, ranks just after READY.
_TIERS[2] += [status for status in StageStatus if not any(status in tier for tier in _TIERS)]

MOST_URGENT_FIRST = [condition for tier in _TIERS for condition in tier]
STATUSES_MOST_URGENT_FIRST = [each for each in MOST_URGENT_FIRST if isinstance(each, StageStatus)]
# The conditions that a person can do something about.
NEEDS_ATTENTION = MOST_URGENT_FIRST[: MOST_URGENT_FIRST.index(StageStatus.FAILED) + 1]
# The number of each condition's tier, where 0 is the most urgent. A run's `waiting_on` names the oldest stage in
# the most urgent tier. It ignores the order within a tier, so that it does not jump between similar waits.
TIER = {condition: number for number, tier in enumerate(_TIERS) for condition in tier}
