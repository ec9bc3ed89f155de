"""A simulated operator, who approves, reruns, skips, pauses and deletes runs, and unblocks them all after the faults.

A run may have changed by the time that the operator's request arrives, so many requests are refused.
"""

from itertools import count

from perdure.v1 import run_service_pb2 as wire
from perdure_server.engine.commands.control_commands import (
    Approve,
    Delete,
    Pause,
    Reject,
    Rerun,
    Resume,
    Signal,
    Skip,
)
from tests.simulation import workload
from tests.simulation.faults.injector import FAULT_PERIOD_SECONDS


class Operator:
    def __init__(self, world):
        self._world = world
        self._random = world.random
        self._numbers = count()

    @property
    def is_done(self):
        world = self._world
        return not world.features or (
            world.timeline.now > FAULT_PERIOD_SECONDS and not world.stored.open_runs()
        )

    def start(self):
        if self._world.features:
            self._act()

    def _act(self):
        world = self._world
        for run in world.stored.runs.values():
            stages = list(world.stored.present_stages(run.id).values())
            for stage in stages:
                if stage.status == "WAITING_FOR_APPROVAL" and self._random.random() < 0.4:
                    self._decide(run, stage)
            if world.timeline.now < FAULT_PERIOD_SECONDS:
                # If the operator changed most transfers and messages, few would be left for the strictest checks.
                if run.name.startswith(("run", "scheduled")) or self._random.random() < 0.4:
                    self._intervene(run, stages)
            elif not run.status.is_terminal:
                self._unblock(run, stages)
        world.timeline.after(self._random.uniform(0.2, 1), self._act)

    def _decide(self, run, stage):
        """Approve or reject the stage.

        Sometimes send two decisions, as when two people decide at about the same time.
        """
        for _ in range(self._random.choice([1, 1, 2])):
            fields = {"run_id": run.id, "stage": stage.name, "by": f"person{next(self._numbers)}"}
            if self._random.random() < 0.6:
                self._send(Approve, wire.ApproveStageRequest(**fields))
            else:
                self._send(Reject, wire.RejectStageRequest(reason="no", **fields))

    def _intervene(self, run, stages):
        random = self._random
        has_gone_wrong = run.status in ("FAILED", "CANCELLED")
        failed = [stage for stage in stages if stage.status == "FAILED"]

        if self._decides_on("reruns", 0.3 if has_gone_wrong else 0.08):
            name = "" if has_gone_wrong and random.random() < 0.5 else random.choice(stages).name
            request = wire.RerunStageRequest(run_id=run.id, stage=name, force=random.random() < 0.4)
            self._send(Rerun, request, lambda _: self._world.clients.wait_for(run.id))
        if self._decides_on("skips", 0.3 if failed else 0.08):
            self._send(Skip, wire.SkipStageRequest(run_id=run.id, stage=random.choice(failed or stages).name))
        if self._decides_on("pauses", 0.4 if run.paused else 0.15):
            if run.paused:
                self._send(Resume, wire.ResumeRunRequest(run_id=run.id))
            elif not run.status.is_terminal:
                self._send(Pause, wire.PauseRunRequest(run_id=run.id))
        if self._decides_on("deletes", 0.2 if run.status.is_terminal else 0.05):
            self._send(Delete, wire.DeleteRunRequest(run_id=run.id))

    def _unblock(self, run, stages):
        if run.paused:
            self._send(Resume, wire.ResumeRunRequest(run_id=run.id))
        if any(
            each.status == "WAITING_FOR_SIGNAL" and each.kind.signal == workload.SIGNAL for each in stages
        ):
            payload = f'"extra{next(self._numbers)}"'
            self._send(
                Signal, wire.SignalRunRequest(run_id=run.id, name=workload.SIGNAL, payload_json=payload)
            )

    def _decides_on(self, feature, chance):
        return feature in self._world.features and self._random.random() < chance

    def _send(self, kind, request, on_answer=None):
        self._world.clients.mutate(self._random.uniform(0, 0.3), kind, request, on_answer)
