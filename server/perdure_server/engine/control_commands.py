"""What clients ask to be done to a run that exists."""

from collections.abc import Iterable

from perdure import _limits as limits
from perdure._enums import SignalResult
from perdure.v1 import run_service_pb2 as wire
from perdure_server.core import answers, control, hints, repair, staleness
from perdure_server.core.model import Run
from perdure_server.engine.commands import Mutation, Reply
from perdure_server.engine.step import Step


class RunMutation(Mutation[Reply]):
    def run_ids(self) -> Iterable[str]:
        return [self.request.run_id]

    def run(self, step: Step) -> Run:
        """With its stages only if it is open."""
        return step.get(self.app, self.request.run_id)

    def whole_run(self, step: Step) -> Run:
        return step.whole(self.run(step))

    def run_as_seen(self, step: Step) -> Run:
        """Refuses if the caller has named a version, and the run has ended or restarted since that."""
        run = self.run(step)
        if self.request.HasField("seen_version"):
            staleness.check_run(run, self.request.seen_version)
        return run


class Cancel(RunMutation[wire.CancelRunResponse]):
    reply_type = wire.CancelRunResponse

    def apply(self, step: Step) -> wire.CancelRunResponse:
        control.cancel(run := self.run_as_seen(step), step.moment, force=self.request.force)
        return self.reply_type(status=f"RUN_STATUS_{run.status}")


class Signal(RunMutation[wire.SignalRunResponse]):
    reply_type = wire.SignalRunResponse

    def apply(self, step: Step) -> wire.SignalRunResponse:
        request = self.request
        limits.check_name(request.name, "the signal's name")
        limits.check_text(request.id, "id")

        run = self.run(step)
        if request.id and step.has_signal(run, request.name, request.id):
            result = SignalResult.DUPLICATE
        else:
            payload = hints.attach(request.payload_json, request.payload_hints)
            result = answers.signal(run, request.name, payload, request.id, step.moment)
            step.note_signal(run, request.name, request.id)
        return self.reply_type(result=f"SIGNAL_RESULT_{result}")


class Decision(RunMutation[Reply]):
    def decide_stage(self, step: Step, comment: str, *, approved: bool) -> None:
        run, request = self.whole_run(step), self.request
        if request.HasField("began_at"):
            seen = request.began_at.seconds * 1_000_000 + request.began_at.nanos // 1000
            answers.refuse_if_asked_anew(run, request.stage, seen)
        answers.decide(run, request.stage, request.by, comment, step.moment, approved=approved)


class Approve(Decision[wire.ApproveStageResponse]):
    reply_type = wire.ApproveStageResponse

    def apply(self, step: Step) -> None:
        self.decide_stage(step, self.request.comment, approved=True)


class Reject(Decision[wire.RejectStageResponse]):
    reply_type = wire.RejectStageResponse

    def apply(self, step: Step) -> None:
        self.decide_stage(step, self.request.reason, approved=False)


class Pause(RunMutation[wire.PauseRunResponse]):
    reply_type = wire.PauseRunResponse

    def apply(self, step: Step) -> None:
        control.pause(self.run(step), step.moment)


class Resume(RunMutation[wire.ResumeRunResponse]):
    reply_type = wire.ResumeRunResponse

    def apply(self, step: Step) -> None:
        with staleness.noting_restart(run := self.run_as_seen(step)):
            control.resume(run, step.moment)


class Rerun(RunMutation[wire.RerunStageResponse]):
    reply_type = wire.RerunStageResponse

    def apply(self, step: Step) -> None:
        run, request = self.whole_run(step), self.request
        if request.HasField("seen_version"):
            staleness.check_rerun(run, request.stage, request.seen_version, force=request.force)
        with staleness.noting_restart(run):
            repair.rerun(run, request.stage, step.moment, force=request.force)


class Skip(RunMutation[wire.SkipStageResponse]):
    reply_type = wire.SkipStageResponse

    def apply(self, step: Step) -> None:
        run, request = self.whole_run(step), self.request
        if request.HasField("seen_version"):
            staleness.check_stage(run, request.stage, request.seen_version)
        with staleness.noting_restart(run):
            repair.skip(run, request.stage, step.moment)


class Extend(RunMutation[wire.ExtendRunResponse]):
    reply_type = wire.ExtendRunResponse

    def apply(self, step: Step) -> None:
        control.extend(self.run(step), self.request.stages, step.moment)


class Delete(RunMutation[wire.DeleteRunResponse]):
    reply_type = wire.DeleteRunResponse

    def apply(self, step: Step) -> None:
        control.delete(self.run_as_seen(step), step.moment)
