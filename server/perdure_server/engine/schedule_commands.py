"""What clients ask of schedules."""

from typing import Any

from perdure import _limits as limits
from perdure._errors import NotFound
from perdure.v1 import schedule_service_pb2 as wire
from perdure_server.core import schedules, timing
from perdure_server.core.schedules import Schedule
from perdure_server.engine.commands import Mutation, Reply
from perdure_server.engine.scheduler import changing
from perdure_server.engine.step import Step
from perdure_server.store import schedules as stored


class ScheduleMutation(Mutation[Reply]):
    def __init__(self, app: str, request: Any) -> None:
        super().__init__(app, request)
        limits.check_name(request.name, "name")
        self.schedule_key = (app, request.name)

    def schedule(self, step: Step) -> Schedule:
        if (self.app, self.request.name) not in step.schedules:
            raise NotFound(f"there is no schedule {self.request.name!r}")
        return step.schedules[self.app, self.request.name]


class Put(ScheduleMutation[wire.PutScheduleResponse]):
    reply_type = wire.PutScheduleResponse

    def apply(self, step: Step) -> wire.PutScheduleResponse:
        existing = step.schedules.get((self.app, self.request.name))
        schedule = schedules.put(self.app, self.request, existing, step.moment)
        with changing(step, schedule):
            return self.reply_type(schedule=schedules.view(schedule))


class Pause(ScheduleMutation[wire.PauseScheduleResponse]):
    reply_type = wire.PauseScheduleResponse

    def apply(self, step: Step) -> None:
        with changing(step, schedule := self.schedule(step)):
            schedules.set_paused(schedule, True, step.moment)


class Resume(ScheduleMutation[wire.ResumeScheduleResponse]):
    reply_type = wire.ResumeScheduleResponse

    def apply(self, step: Step) -> None:
        with changing(step, schedule := self.schedule(step)):
            schedules.set_paused(schedule, False, step.moment)


class Trigger(ScheduleMutation[wire.TriggerScheduleResponse]):
    reply_type = wire.TriggerScheduleResponse

    def apply(self, step: Step) -> wire.TriggerScheduleResponse:
        with changing(step, schedule := self.schedule(step)) as ledger:
            return self.reply_type(run_id=schedules.trigger(schedule, ledger, step.moment))


class Backfill(ScheduleMutation[wire.BackfillScheduleResponse]):
    reply_type = wire.BackfillScheduleResponse

    def apply(self, step: Step) -> wire.BackfillScheduleResponse:
        start = timing.seconds_of(self.request.start, "start")
        end = timing.seconds_of(self.request.end, "end")
        with changing(step, schedule := self.schedule(step)) as ledger:
            return self.reply_type(queued=schedules.backfill(schedule, start, end, ledger, step.moment))


class Delete(ScheduleMutation[wire.DeleteScheduleResponse]):
    reply_type = wire.DeleteScheduleResponse

    def apply(self, step: Step) -> None:
        schedule = self.schedule(step)
        stored.delete(step.connection, schedule.app, schedule.name)
        del step.schedules[schedule.app, schedule.name]
