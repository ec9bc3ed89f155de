"""The possible outcomes of an action for one run."""

from enum import StrEnum


class Outcome(StrEnum):
    DONE = "done"
    # The cancel was accepted, and the run ends once its workflow has had the chance to compensate.
    CANCELLING = "cancelling"
    # The run changed after the count, so that the action has nothing left to do.
    UNNEEDED = "unneeded"
    REFUSED = "refused"
    # The request got no answer, so it may have been applied.
    UNKNOWN = "unknown"
