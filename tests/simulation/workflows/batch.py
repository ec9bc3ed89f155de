"""Runs seeds of the generated workflows, and says how to replay a seed that fails."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import zip_longest

from tests.simulation.timeline import InvariantViolation, require
from tests.simulation.workflows.world import World

# Running a seed again without interruptions nearly doubles its cost, so only every second seed is compared. The other
# seeds have local steps, since which steps are local depends on the workers' caches.
_COMPARED_EVERY = 2


@dataclass
class Batch:
    tally: Counter = field(default_factory=Counter)
    failed: list = field(default_factory=list)

    def play(self, seed, on_trace=None, *, allows_local_steps=True):
        is_compared = seed % _COMPARED_EVERY == 0
        world = World(seed, is_interrupted=True, has_local_steps=allows_local_steps and not is_compared)
        try:
            world.play()
            if is_compared:
                _compare(world, World(seed, is_interrupted=False))
        except (InvariantViolation, Exception) as error:
            self.failed.append(seed)
            raise AssertionError(
                f"seed {seed}: {error}\nReplay it with: tools/simulate --workflows --first {seed} --count 1 --trace"
            ) from error
        finally:
            if on_trace is not None:
                on_trace([*world.program.lines(), "", *world.trace])

        self.tally.update(world.tally, seeds=1)

    def counts(self):
        return sorted(self.tally.items())


def _compare(world, uninterrupted):
    uninterrupted.play()
    for line, expected in zip_longest(world.trace, uninterrupted.trace):
        require(line == expected, "interruptions change what happens:", line, "in place of", expected)
    world.tally["seeds compared with an uninterrupted run"] += 1
