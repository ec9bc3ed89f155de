"""Changes to stages that follow from which workers are connected. See `rerouting.py` for when they are made."""

from collections.abc import Callable, Iterable, Sequence

from perdure._shared.enums import StageStatus
from perdure_server.core.attempts import leases
from perdure_server.core.graph import routing, specs
from perdure_server.core.model.route import parse
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.rerun import reruns
from perdure_server.engine.commands.base import Acknowledged
from perdure_server.engine.parts import Part
from perdure_server.engine.transaction import Transaction

Change = Callable[[Run, Stage, Transaction], None]


def try_other_code(run: Run, stage: Stage, txn: Transaction) -> None:
    """Make a STALLED workflow READY at once, if a worker is connected on whose code it has not stalled."""
    if stage.status is not StageStatus.STALLED:
        return
    route, origin = parse(routing.first_route(stage)), specs.read(stage.spec).origin
    workers = txn.workers(run.app)
    if any(
        worker.serves(route)
        and not routing.narrower_route(run, stage, route, origin, worker, lambda: workers)
        for worker in workers
    ):
        leases.offer_again(run, stage, txn.ctx, to_misfits=False)


def widen(run: Run, stage: Stage, txn: Transaction) -> None:
    leases.offer_again(run, stage, txn.ctx, to_misfits=True)


def give_up(run: Run, stage: Stage, txn: Transaction) -> None:
    leases.fail_for_gone_worker(run, stage, txn.ctx)
    reruns.finish_pending_rerun(run, txn.ctx)


class Reroute(Acknowledged):
    """Makes one of the changes above to those of the stages that still have this route. A STALLED one has none."""

    def __init__(self, app: str, change: Change, route: str, stages: Iterable[tuple[str, int]]) -> None:
        super().__init__(app)
        self._parts = [_Rerouting(app, change, route, *each) for each in stages]

    def parts(self) -> Sequence[Part]:
        return self._parts


class _Rerouting(Part):
    def __init__(self, app: str, change: Change, route: str, run_id: str, position: int) -> None:
        self.app, self.run_ids = app, (run_id,)
        self._change, self._route, self._position = change, route, position

    def decide(self, txn: Transaction) -> None:
        run = txn.find(self.app, self.run_ids[0])
        if run is not None and (stage := run.stages.get(self._position)) and stage.route == self._route:
            self._change(run, stage, txn)
