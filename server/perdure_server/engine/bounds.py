"""How much the engine does at a time, so that nobody waits long and its memory stays bounded."""

from dataclasses import dataclass

from perdure._shared.limits import MIB


@dataclass(frozen=True)
class Bounds:
    """Costs are counted as `Changes.cost` counts them: a mebibyte is about 500 stages, and takes about 20 ms."""

    # A transaction takes on no more commands once it has cost this much. Loading, timers, dispatch and
    # cleaning up each get as much again.
    transaction: int = 2 * MIB
    # A part of a command that is expected to cost more is a large operation. So is the loading of a larger run.
    part: int = 3 * MIB
    # A large operation's writes are applied in pieces of this cost.
    piece: int = 2 * MIB

    @property
    def overrun(self) -> int:
        """A part that turns out to cost more is broken off, and made again as a large operation."""
        return self.part * 3 // 2
