"""The commands with which clients control an existing run, such as cancel, signal, approve and rerun."""

from typing import Any

from perdure.v1 import run_service_pb2 as wire
from perdure_server.core import hints
from perdure_server.core.coordination import admission, entity_calls
from perdure_server.core.costs import STAGE_COST
from perdure_server.core.model.run import Run
from perdure_server.core.rerun import reruns, skipping
from perdure_server.core.runs import control, staleness
from perdure_server.core.waits import approvals, signal_delivery
from perdure_server.engine.commands.base import Mutation, Reply
from perdure_server.engine.coordination.store import Store
from perdure_server.engine.parts import cost_of_stages
from perdure_server.engine.transaction import Transaction


class RunMutation(Mutation[Reply]):
    """A mutation of the run that the request's `run_id` names."""

    def __init__(self, app: str, request: Any) -> None:
        super().__init__(app, request)
        self.run_ids = [request.run_id]

    def cost(self, txn: Transaction) -> int:
        run = txn.find(self.app, self.request.run_id)
        return self.size + self.cost_in(run) if run else 0

    def cost_in(self, run: Run) -> int:
        """Return the expected cost of applying the command to this run, not counting the request's own bytes."""
        return 0

    def run(self, txn: Transaction) -> Run:
        """Return the run, or raise `NotFound`. An ended run comes without its stages."""
        return txn.get(self.app, self.request.run_id)

    def run_with_stages(self, txn: Transaction) -> Run:
        return txn.with_stages(self.run(txn))

    def run_unless_stale(self, txn: Transaction) -> Run:
        """Return the run. Refuse if the request has a `seen_version`, and the run has ended or restarted since then."""
        run = self.run(txn)
        if self.request.HasField("seen_version"):
            staleness.check_run(run, self.request.seen_version)
        return run


class ChangesOpenStages(RunMutation[Reply]):
    """A mutation that may change every open stage of the run."""

    def cost_in(self, run: Run) -> int:
        return run.open_count * STAGE_COST


class RewindsRun(RunMutation[Reply]):
    """A mutation that can reset stages, after which the state of the run's whole graph is computed again."""

    def cost_in(self, run: Run) -> int:
        admission.require_followed_up(run)
        return run.size + run.stage_count * STAGE_COST // 2

    def run_to_rewind(self, txn: Transaction) -> Run:
        admission.require_followed_up(run := self.run(txn))
        return txn.with_stages(run)


class Cancel(ChangesOpenStages[wire.CancelRunResponse]):
    reply_type = wire.CancelRunResponse

    def apply(self, txn: Transaction) -> wire.CancelRunResponse:
        control.cancel(run := self.run_unless_stale(txn), txn.ctx, force=self.request.force)
        return self.reply_type(status=f"RUN_STATUS_{run.status}")


class Signal(RunMutation[wire.SignalRunResponse]):
    reply_type = wire.SignalRunResponse

    def apply(self, txn: Transaction) -> wire.SignalRunResponse:
        request = self.request
        payload = hints.attach(request.payload_json, request.payload_hints)
        result = signal_delivery.send_signal(
            self.run(txn), request.name, payload, request.id, Store(txn), txn.ctx
        )
        return self.reply_type(result=f"SIGNAL_RESULT_{result}")


class ApprovalDecision(RunMutation[Reply]):
    """A mutation that approves or rejects a stage."""

    def cost_in(self, run: Run) -> int:
        return run.size if run.status.is_terminal else 0

    def decide_stage(self, txn: Transaction, comment: str, *, approved: bool) -> Reply:
        run, request = self.run_with_stages(txn), self.request
        if request.HasField("began_at"):
            seen = request.began_at.seconds * 1_000_000 + request.began_at.nanos // 1000
            approvals.refuse_if_rerun_since(run, request.stage, seen)
        is_recorded = approvals.decide(run, request.stage, request.by, comment, txn.ctx, approved=approved)
        fields: dict[str, Any] = {"already_decided": not is_recorded}
        return self.reply_type(**fields)


class Approve(ApprovalDecision[wire.ApproveStageResponse]):
    reply_type = wire.ApproveStageResponse

    def apply(self, txn: Transaction) -> wire.ApproveStageResponse:
        return self.decide_stage(txn, self.request.comment, approved=True)


class Reject(ApprovalDecision[wire.RejectStageResponse]):
    reply_type = wire.RejectStageResponse

    def apply(self, txn: Transaction) -> wire.RejectStageResponse:
        return self.decide_stage(txn, self.request.reason, approved=False)


class Pause(ChangesOpenStages[wire.PauseRunResponse]):
    reply_type = wire.PauseRunResponse

    def apply(self, txn: Transaction) -> None:
        control.pause(self.run(txn), txn.ctx)


class Resume(ChangesOpenStages[wire.ResumeRunResponse]):
    reply_type = wire.ResumeRunResponse

    def apply(self, txn: Transaction) -> None:
        with staleness.recording_restart(run := self.run_unless_stale(txn)):
            control.resume(run, txn.ctx)


class Rerun(RewindsRun[wire.RerunStageResponse]):
    reply_type = wire.RerunStageResponse

    def apply(self, txn: Transaction) -> None:
        run, request = self.run_to_rewind(txn), self.request
        if request.HasField("seen_version"):
            staleness.check_rerun(run, request.stage, request.seen_version, force=request.force)
        with staleness.recording_restart(run), entity_calls.rerunning(run, Store(txn), txn.ctx):
            reruns.rerun(run, request.stage, txn.ctx, force=request.force)


class Skip(RewindsRun[wire.SkipStageResponse]):
    reply_type = wire.SkipStageResponse

    def apply(self, txn: Transaction) -> None:
        run, request = self.run_to_rewind(txn), self.request
        if request.HasField("seen_version"):
            staleness.check_stage(run, request.stage, request.seen_version)
        with staleness.recording_restart(run):
            skipping.skip(run, request.stage, txn.ctx)


class Extend(RunMutation[wire.ExtendRunResponse]):
    reply_type = wire.ExtendRunResponse

    def cost_in(self, run: Run) -> int:
        return cost_of_stages(self.request.stages)

    def apply(self, txn: Transaction) -> None:
        control.extend(self.run(txn), self.request.stages, txn.ctx)


class Delete(RunMutation[wire.DeleteRunResponse]):
    reply_type = wire.DeleteRunResponse

    # The transaction that has deleted the run without loading it.
    _deleted_in: Transaction | None = None

    def handle_damaged_run(self, txn: Transaction, run_id: str) -> None:
        if not txn.delete_if_damaged(self.app, run_id):
            super().handle_damaged_run(txn, run_id)
        self._deleted_in = txn

    def apply(self, txn: Transaction) -> None:
        if self._deleted_in is not txn:
            admission.require_followed_up(run := self.run_unless_stale(txn))
            control.delete(run, txn.ctx)
