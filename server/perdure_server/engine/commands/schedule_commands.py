"""The commands with which clients create, control and delete schedules."""

from typing import Any

from perdure._shared import validation
from perdure._shared.errors import NotFound
from perdure.v1 import schedule_service_pb2 as wire
from perdure_server.core.costs import STAGE_COST
from perdure_server.core.schedules import ticking, timing
from perdure_server.core.schedules.ticking import Schedule
from perdure_server.engine.commands.base import Command, Mutation, Reply
from perdure_server.engine.parts import cost_of_stages
from perdure_server.engine.schedules.tick_store import changing
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import blob_references, purging
from perdure_server.store.queries import schedules as stored


class ScheduleMutation(Mutation[Reply]):
    def __init__(self, app: str, request: Any) -> None:
        super().__init__(app, request)
        validation.check_name(request.name, "name")
        self.schedule_key = (app, request.name)

    def schedule(self, txn: Transaction) -> Schedule:
        if (self.app, self.request.name) not in txn.schedules:
            raise NotFound(f"there is no schedule {self.request.name!r}")
        return txn.schedules[self.app, self.request.name]


class Put(ScheduleMutation[wire.PutScheduleResponse]):
    reply_type = wire.PutScheduleResponse

    def cost(self, txn: Transaction) -> int:
        return self.size + cost_of_stages(self.request.pipeline.stages)

    def apply(self, txn: Transaction) -> wire.PutScheduleResponse:
        existing = txn.schedules.get((self.app, self.request.name))
        schedule = ticking.put(self.app, self.request, existing, txn.ctx)
        pipeline = self.request.pipeline.SerializeToString()
        txn.write_now(
            stored.write_of_pipeline(self.app, schedule.name, pipeline),
            blob_references.of_schedule(txn.connection, self.app, schedule.name, pipeline),
        )
        with changing(txn, schedule):
            return self.reply_type(schedule=ticking.view(schedule))


class Pause(ScheduleMutation[wire.PauseScheduleResponse]):
    reply_type = wire.PauseScheduleResponse

    def apply(self, txn: Transaction) -> None:
        with changing(txn, schedule := self.schedule(txn)):
            ticking.set_paused(schedule, True, txn.ctx)


class Resume(ScheduleMutation[wire.ResumeScheduleResponse]):
    reply_type = wire.ResumeScheduleResponse

    def apply(self, txn: Transaction) -> None:
        with changing(txn, schedule := self.schedule(txn)):
            ticking.set_paused(schedule, False, txn.ctx)


class Trigger(ScheduleMutation[wire.TriggerScheduleResponse]):
    reply_type = wire.TriggerScheduleResponse

    def cost(self, txn: Transaction) -> int:
        schedule = txn.schedules.get((self.app, self.request.name))
        return schedule.pipeline_cost if schedule else 0

    def apply(self, txn: Transaction) -> wire.TriggerScheduleResponse:
        with changing(txn, schedule := self.schedule(txn)) as tick_store:
            return self.reply_type(run_id=ticking.trigger(schedule, tick_store, txn.ctx))


class Backfill(ScheduleMutation[wire.BackfillScheduleResponse]):
    reply_type = wire.BackfillScheduleResponse

    def cost(self, txn: Transaction) -> int:
        """Assume the largest allowed backfill, because counting the ticks is itself the expensive work."""
        return ticking.MAX_BACKFILLED_TICKS * STAGE_COST

    def apply(self, txn: Transaction) -> wire.BackfillScheduleResponse:
        start = timing.seconds_of(self.request.start, "start")
        end = timing.seconds_of(self.request.end, "end")
        with changing(txn, schedule := self.schedule(txn)) as tick_store:
            return self.reply_type(queued=ticking.backfill(schedule, start, end, tick_store, txn.ctx))


class Delete(ScheduleMutation[wire.DeleteScheduleResponse]):
    reply_type = wire.DeleteScheduleResponse

    def apply(self, txn: Transaction) -> None:
        schedule = self.schedule(txn)
        txn.write_now(blob_references.of_schedule(txn.connection, self.app, self.request.name, b""))
        stored.delete(txn.connection, schedule.app, schedule.name)
        del txn.schedules[schedule.app, schedule.name]


class DeletePastTicks(Command[bool]):
    """Deletes some past ticks of a schedule that is about to be deleted.

    The answer is True once few enough ticks remain for `Delete` to remove them in one transaction.
    """

    def __init__(self, app: str, request: wire.DeleteScheduleRequest) -> None:
        super().__init__(app)
        validation.check_name(request.name, "name")
        validation.check_text(request.request_id, "request_id")
        self.request_id = request.request_id
        self.schedule_key = self._key = (app, request.name)

    def decide(self, txn: Transaction) -> None:
        # A repeated request must not touch a new schedule that has since been created with the same name.
        is_repeat = txn.receipt(self.app, self.request_id) is not None
        self._was_all = is_repeat or purging.ticks_of_schedule(txn.connection, *self._key)

    def answer(self, txn: Transaction) -> bool:
        return self._was_all
