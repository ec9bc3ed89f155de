"""Runs seeds of the simulation, and says how to replay a seed that fails. This is the code of `tools/simulate`."""

# ruff: noqa: T201

import argparse
import gc
import hashlib
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

from tests.simulation import features
from tests.simulation.timeline import InvariantViolation
from tests.simulation.workflows.batch import Batch as WorkflowBatch
from tests.simulation.world import World


@dataclass
class Batch:
    tally: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    failed: list = field(default_factory=list)
    # If this is not None, every seed uses these features instead of choosing its own.
    features: list | None = None

    def play(self, seed, on_trace=None):
        world = World(seed, features.choose(seed) if self.features is None else self.features)
        try:
            world.play()
        except (InvariantViolation, Exception) as error:
            self.failed.append(seed)
            option = "" if self.features is None else " ".join([" --features", *self.features])
            raise AssertionError(
                f"seed {seed}, at {world.timeline.now:.3f} s: {error}\n"
                f"Replay it with: tools/simulate --first {seed} --count 1 --trace{option}"
            ) from error
        finally:
            if on_trace is not None:
                on_trace([" ".join(" ".join(map(str, each)).split()) for each in world.timeline.trace])

        self.tally.update(world.tally, seeds=1)
        self.faults.update(world.faults.counts)

    def counts(self):
        return [*sorted(self.tally.items()), *sorted(self.faults.items())]


def main():
    parser = argparse.ArgumentParser(description="Play seeds of the simulation, on one core.")
    parser.add_argument("--workflows", action="store_true", help="play generated workflow programs instead")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1_000, help="how many seeds")
    parser.add_argument("--keep-going", action="store_true", help="go on after a seed has failed")
    parser.add_argument(
        "--features", nargs="*", choices=features.FEATURES, help="use these in place of each seed's own"
    )
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--trace", action="store_true", help="print all that happens")
    shown.add_argument("--digests", action="store_true", help="print only a digest of each seed's trace")
    options = parser.parse_args()

    batch, began = (
        WorkflowBatch() if options.workflows else Batch(features=options.features),
        time.monotonic(),
    )
    gc.freeze()
    try:
        _play_all(batch, options)
    except KeyboardInterrupt:
        print("Interrupted. So far:")

    if not options.digests:
        for name, count in batch.counts():
            print(f"{count:>12,}  {name}")
        took = f"{time.monotonic() - began:.0f} s ({time.process_time():.0f} s of CPU)"
        print(f"{len(batch.failed)} failed, in {took}")
    sys.exit(bool(batch.failed))


def _play_all(batch, options):
    on_trace = _print_trace if options.trace else _print_digest if options.digests else None
    for seed in range(options.first, options.first + options.count):
        try:
            batch.play(seed, on_trace)
        except AssertionError as failure:
            if not isinstance(failure.__cause__, InvariantViolation):
                raise
            print(failure, file=sys.stderr, flush=True)
            if not options.keep_going:
                return


def _print_trace(lines):
    print("\n".join(lines), flush=True)


def _print_digest(lines):
    print(hashlib.sha256("\n".join(lines).encode()).hexdigest())


if __name__ == "__main__":
    main()
