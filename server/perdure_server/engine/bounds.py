"""The limits on one transaction's work, which keep latency low and memory bounded."""

from dataclasses import dataclass

from perdure._shared.limits import MIB


@dataclass(frozen=True)
class Bounds:
    """Each limit is a cost, in the units of `Changes.cost`. A mebibyte is about 500 stages, and takes about 20 ms."""

    # A transaction decides no more commands once they have cost this much. Loading, timers, schedules, dispatch and
    # cleanup each have a separate budget of the same size.
    transaction: int = 2 * MIB
    # A part (one atomic change, such as a start or a result) that is expected to cost more than this becomes a large
    # operation. So does the loading of a run that is larger than this.
    part: int = 3 * MIB
    # The cost of one piece, which is the share of a large operation's writes that one transaction applies.
    piece: int = 2 * MIB

    @property
    def overrun(self) -> int:
        """The actual cost at which a part is interrupted, to be decided again as a large operation."""
        return self.part * 3 // 2
