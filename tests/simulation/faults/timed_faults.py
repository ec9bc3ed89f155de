"""The faults that are scheduled at random times: crashes, stalls, clock jumps and locked rows."""

from perdure_server.store import tables
from tests.simulation import features
from tests.simulation.faults.injector import FAULT_PERIOD_SECONDS, TIMED_FAULTS


def plan(world):
    for kind in world.faults.kinds:
        for _ in range(world.random.randint(1, 2) if kind in TIMED_FAULTS else 0):
            world.timeline.after(world.random.uniform(0.5, FAULT_PERIOD_SECONDS - 2), _inject, world, kind)

    # These seeds have many more runs, so they need more locks for one to be in the way.
    if "locked run" in world.faults.kinds and features.coordinates(world.features):
        for _ in range(6):
            world.timeline.after(
                world.random.uniform(0.5, FAULT_PERIOD_SECONDS - 2), _inject, world, "locked run"
            )


def _inject(world, kind):
    random, faults = world.random, world.faults
    match kind:
        case "server crash":
            random.choice(world.servers).crash()
        case "worker crash":
            world.replace(_busiest(world), faults.choose_duration(0.1, 2))
        case "worker stall":
            _busiest(world).stalled_until = world.timeline.now + faults.choose_duration(
                1, 2 * world.lease_seconds
            )
        case "clock forward" | "clock back":
            forward = [0.5, 3, 10, world.schedule_owner.longest_clock_jump]
            seconds = -random.uniform(0.2, 8) if kind == "clock back" else random.choice(forward)
            faults.choose_duration(max(-seconds, 0))
            # Each server follows the database's clock, and notices the jump after a delay of its own.
            for server in world.servers:
                world.timeline.after(faults.choose_duration(0, 0.5), server.move_clock, seconds)
        case "locked run":
            _lock(world, tables.runs, [(run.id,) for run in world.stored.open_runs()])
            _lock(world, tables.admission_queues, world.database.keys(tables.admission_queues))
        case "locked limiter":
            _lock(world, tables.limiters, world.database.keys(tables.limiters))

    # A lock is counted as a fault only when a transaction tries to take the locked row.
    if not kind.startswith("locked"):
        faults.count(kind)


def _busiest(world):
    return max(world.workers, key=lambda worker: len(worker.attempts))


def _lock(world, table, keys):
    if keys:
        world.database.lock(table, world.random.choice(keys), world.faults.choose_duration(0.1, 1))
