"""Simulates restores and failovers.

The database goes back to an earlier committed state, while the workers keep their tasks and cached workflow
instances.
"""

from tests.simulation.faults.injector import FAULT_PERIOD_SECONDS

# An idle server learns of a failover only at its next sweep, and then pauses briefly.
_UNNOTICED_SECONDS = 6


def plan(world):
    random = world.random
    # SQLite has no standby.
    ways = {"restores": _restore, "failovers": _fail_over if world.database.shared else None}
    ways = [way for feature, way in ways.items() if way and feature in world.features]
    if not ways:
        return

    # A seed may lose data twice. The second snapshot is then taken after the first loss.
    time = random.uniform(0, 1.5)
    for _ in range(random.choice([1, 1, 2])):
        time, behind = time + random.uniform(0.2, 2), random.choice([0.1, 0.5, 1, 2, 4])
        if time + behind < FAULT_PERIOD_SECONDS:
            world.timeline.after(time, _take_snapshot, world, behind, random.choice(ways))
        time += behind


def _take_snapshot(world, behind, way):
    world.timeline.note("the database is copied")
    world.timeline.after(behind, way, world, world.database.snapshot(), world.checks.snapshot())


def _restore(world, *snapshots):
    world.faults.count("restore")
    for server in world.servers:
        server.crash()
    _lose_data(world, *snapshots)


def _fail_over(world, *snapshots):
    world.faults.count("failover")
    world.faults.choose_duration(_UNNOTICED_SECONDS)
    # Behind a pooler, a server may get a new connection and see no error.
    world.database.fail_over([server.name for server in world.servers if world.random.random() < 0.7])
    _lose_data(world, *snapshots)


def _lose_data(world, rows, checks):
    world.checks.after_data_loss(world.pieces.after_data_loss(list(world.database.set_to(rows))), checks)
