"""A simulated client that creates a schedule, pauses, triggers and backfills it, and finally deletes it."""

from perdure.v1 import schedule_service_pb2 as wire
from perdure_server.engine.commands.schedule_commands import Backfill, Delete, Pause, Put, Resume, Trigger
from tests.simulation import workload
from tests.simulation.faults.injector import FAULT_PERIOD_SECONDS

_NAME = "regular"


class ScheduleOwner:
    def __init__(self, world):
        # The longest clock jump that a fault may make. `start` lowers it for a schedule that catches up on every
        # tick, since an hour of ticks would start thousands of runs.
        self.longest_clock_jump = 3600
        self._world = world
        self._random = world.random
        self._deletes_at = 0.0

    @property
    def is_done(self):
        return not self._world.stored.schedules

    def start(self):
        if "schedules" not in self._world.features:
            return

        random = self._random
        timing = workload.timing(random)
        if timing.catch_up == wire.CATCH_UP_ALL:
            self.longest_clock_jump = 10
        self._put = {"name": _NAME, "timing": timing, "pipeline": workload.scheduled_pipeline(random)}
        self._world.clients.mutate(random.uniform(0, 1), Put, wire.PutScheduleRequest(**self._put))

        # Some schedules live long enough after the faults for checks/promptness.py to apply to them.
        self._deletes_at = random.choice(
            [random.uniform(4, FAULT_PERIOD_SECONDS), FAULT_PERIOD_SECONDS + 2, 18]
        )
        self._act()

    def _act(self):
        world = self._world
        if schedule := world.stored.schedules.get(_NAME):
            if world.timeline.now > self._deletes_at:
                world.clients.mutate(0, Delete, wire.DeleteScheduleRequest(name=_NAME))
            elif world.timeline.now < FAULT_PERIOD_SECONDS:
                self._change(schedule)
        world.timeline.after(self._random.uniform(0.3, 1.5), self._act)

    def _change(self, schedule):
        choice, mutate = self._random.random(), self._world.clients.mutate
        if schedule.paused and choice > 0.5:
            mutate(0, Resume, wire.ResumeScheduleRequest(name=_NAME))
        elif choice < 0.1:
            mutate(0, Pause, wire.PauseScheduleRequest(name=_NAME))
        elif choice < 0.2:
            mutate(0, Trigger, wire.TriggerScheduleRequest(name=_NAME))
        elif choice < 0.33:
            end = round(self._world.servers[0].clock + self._random.uniform(-3, 2))
            span = {"start": {"seconds": end - self._random.randint(1, 4)}, "end": {"seconds": end}}
            mutate(0, Backfill, wire.BackfillScheduleRequest(name=_NAME, **span))
        elif choice < 0.4:
            # Put the same schedule again, as an application does at each deployment. This must change nothing.
            mutate(0, Put, wire.PutScheduleRequest(**self._put))
