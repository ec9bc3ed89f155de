"""What clients ask of schedules."""

from typing import Any

from perdure._shared import limits
from perdure._shared.errors import NotFound
from perdure.v1 import schedule_service_pb2 as wire
from perdure_server.core.decision import STAGE_COST
from perdure_server.core.schedules import ticking, timing
from perdure_server.core.schedules.ticking import Schedule
from perdure_server.engine.commands.base import Command, Mutation, Reply
from perdure_server.engine.parts import cost_of_stages
from perdure_server.engine.schedules.tick_store import changing
from perdure_server.engine.transaction import Step
from perdure_server.store.queries import purging
from perdure_server.store.queries import schedules as stored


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

    def cost(self, step: Step) -> int:
        return self.size + cost_of_stages(self.request.pipeline.stages)

    def apply(self, step: Step) -> wire.PutScheduleResponse:
        existing = step.schedules.get((self.app, self.request.name))
        schedule = ticking.put(self.app, self.request, existing, step.moment)
        step.write_now(
            stored.write_of_pipeline(self.app, schedule.name, self.request.pipeline.SerializeToString())
        )
        with changing(step, schedule):
            return self.reply_type(schedule=ticking.view(schedule))


class Pause(ScheduleMutation[wire.PauseScheduleResponse]):
    reply_type = wire.PauseScheduleResponse

    def apply(self, step: Step) -> None:
        with changing(step, schedule := self.schedule(step)):
            ticking.set_paused(schedule, True, step.moment)


class Resume(ScheduleMutation[wire.ResumeScheduleResponse]):
    reply_type = wire.ResumeScheduleResponse

    def apply(self, step: Step) -> None:
        with changing(step, schedule := self.schedule(step)):
            ticking.set_paused(schedule, False, step.moment)


class Trigger(ScheduleMutation[wire.TriggerScheduleResponse]):
    reply_type = wire.TriggerScheduleResponse

    def cost(self, step: Step) -> int:
        schedule = step.schedules.get((self.app, self.request.name))
        return schedule.pipeline_cost if schedule else 0

    def apply(self, step: Step) -> wire.TriggerScheduleResponse:
        with changing(step, schedule := self.schedule(step)) as ledger:
            return self.reply_type(run_id=ticking.trigger(schedule, ledger, step.moment))


class Backfill(ScheduleMutation[wire.BackfillScheduleResponse]):
    reply_type = wire.BackfillScheduleResponse

    def cost(self, step: Step) -> int:
        """Working out its times is what takes long, so it is taken to have as many as it may."""
        return ticking.MOST_BACKFILLED * STAGE_COST

    def apply(self, step: Step) -> wire.BackfillScheduleResponse:
        start = timing.seconds_of(self.request.start, "start")
        end = timing.seconds_of(self.request.end, "end")
        with changing(step, schedule := self.schedule(step)) as ledger:
            return self.reply_type(queued=ticking.backfill(schedule, start, end, ledger, step.moment))


class Delete(ScheduleMutation[wire.DeleteScheduleResponse]):
    reply_type = wire.DeleteScheduleResponse

    def apply(self, step: Step) -> None:
        schedule = self.schedule(step)
        stored.delete(step.connection, schedule.app, schedule.name)
        del step.schedules[schedule.app, schedule.name]


class DeletePastTicks(Command[bool]):
    """Deletes some of the ticks of a schedule that is about to be deleted. The answer is whether few are left."""

    def __init__(self, app: str, request: wire.DeleteScheduleRequest) -> None:
        super().__init__(app)
        limits.check_name(request.name, "name")
        limits.check_text(request.request_id, "request_id")
        self.request_id = request.request_id
        self.schedule_key = self._key = (app, request.name)

    def decide(self, step: Step) -> None:
        # A repeated request must not touch a schedule that has been made since under the same name.
        is_repeat = step.receipt(self.app, self.request_id) is not None
        self._was_all = is_repeat or purging.ticks_of_schedule(step.connection, *self._key)

    def answer(self, step: Step) -> bool:
        return self._was_all
