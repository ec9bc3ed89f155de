"""Updates limiters and admission queues, and what they count, after a policy was changed or deleted.

This runs once every server has read the new policy. There may be millions of limiters and of runs with waiting stages,
so each command here handles only one page of them.

The change is recorded together with the policy, and the last command deletes that record. If a crash or a restore
interrupts the commands, any server finds the record and runs them again.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from sqlalchemy import Connection

from perdure._shared.enums import StageStatus
from perdure_server.core.attempts import tokens
from perdure_server.core.coordination import admission
from perdure_server.core.costs import LINE_COST, STAGE_COST, VISIT_COST
from perdure_server.core.graph import fair_queue
from perdure_server.core.policies.limiter import Limiter
from perdure_server.core.policies.rules import split_limiter
from perdure_server.engine.commands.base import Acknowledged, Command
from perdure_server.engine.coordination.store import Store
from perdure_server.engine.parts import Part
from perdure_server.engine.transaction import Transaction
from perdure_server.store import bulk, row_format, tables
from perdure_server.store.queries import policies, run_reads

_PAGE = 500
# A server looks for interrupted changes this often, and takes a change for interrupted once it is this old.
CHECK_SECONDS, _INTERRUPTED_SECONDS = 5, 2

# A query that would take the commit loop too long. The caller of `script` runs it on a read-only connection.
Read = Callable[[Connection], Any]
Script = Generator[Command[Any] | Read, Any, None]


def script(app: str, name: str, changed_at: float) -> Script:
    """Yield, in order, the commands and reads that apply the change. The caller must send back each result."""
    running = yield lambda connection: policies.running_stages(connection, app)
    for start in range(0, len(running), _PAGE):
        yield CountRunningAttempts(app, name, running[start : start + _PAGE])

    after = ""
    while after := (yield PruneLimiters(app, name, after)):
        pass

    held = yield lambda connection: policies.held_runs(connection, app, name)
    for start in range(0, len(held), _PAGE):
        yield ReleaseHeldStages(app, name, held[start : start + _PAGE])
    counted = yield lambda connection: policies.runs_under_limit(connection, app, name)
    for start in range(0, len(counted), _PAGE):
        yield UpdateAdmission(app, counted[start : start + _PAGE])

    yield FinishChange(app, name, changed_at)


def interrupted(now: float) -> Script:
    """Yield, as `script` does, what applies every change that was interrupted."""
    for change in (
        yield lambda connection: policies.unfinished_changes(connection, now - _INTERRUPTED_SECONDS)
    ):
        yield from script(*change)


class CountRunningAttempts(Acknowledged):
    """Adds running attempts to those of the policy's limiters that now apply to them."""

    def __init__(self, app: str, name: str, stage_keys: Sequence[tuple[str, int]]) -> None:
        super().__init__(app)
        self._name, self._stage_keys = name, stage_keys

    def decide(self, txn: Transaction) -> None:
        running: dict[str, list[str]] = {}
        for limiter_name, attempt_name in _live_leases(txn, self._name, self._stage_keys):
            running.setdefault(limiter_name, []).append(attempt_name)
        for limiter in _take(txn, self.app, list(running)):
            limiter.reconcile(
                txn.ctx.policies.of_limiter(self.app, limiter.name), [*limiter.leases, *running[limiter.name]]
            )


class PruneLimiters(Command[str]):
    """Updates one page of a policy's limiters, dropping the leases and counters that the new policy does not use.

    The answer is the `after` of the next page, or an empty string after the last page.
    """

    def __init__(self, app: str, name: str, after: str) -> None:
        super().__init__(app)
        self._name, self._after = name, after

    def decide(self, txn: Transaction) -> None:
        names = policies.limiter_names(txn.connection, self.app, self._name, self._after, _PAGE)
        limiters = _take(txn, self.app, names)
        stage_keys = {
            tokens.stage_key_of(attempt_name) for limiter in limiters for attempt_name in limiter.leases
        }
        live = set(_live_leases(txn, self._name, sorted(stage_keys)))
        for limiter in limiters:
            kept = [attempt_name for attempt_name in limiter.leases if (limiter.name, attempt_name) in live]
            limiter.reconcile(txn.ctx.policies.of_limiter(self.app, limiter.name), kept)
        self._next = names[-1] if len(names) == _PAGE else ""

    def answer(self, txn: Transaction) -> str:
        return self._next


class _ReleaseInRun(Part):
    def __init__(self, app: str, name: str, run_id: str) -> None:
        self.app, self.run_ids, self._name = app, [run_id], name

    def cost(self, txn: Transaction) -> int:
        run = txn.find(self.app, self.run_ids[0])
        return run.stage_count * VISIT_COST if run else 0

    def decide(self, txn: Transaction) -> None:
        if (run := txn.find(self.app, self.run_ids[0])) is None:
            return
        for stage in run.stages.values():
            is_held = stage.limiter and split_limiter(stage.limiter)[0] == self._name
            if is_held and stage.limiter not in txn.ctx.policies.effective(run, stage).limiters:
                fair_queue.move_to_limiter(run, stage, "", txn.ctx)


class ReleaseHeldStages(Acknowledged):
    """Returns stages to their routes' queues if they are held at a limiter that no longer applies to them."""

    def __init__(self, app: str, name: str, run_ids: Sequence[str]) -> None:
        super().__init__(app)
        self._parts = [_ReleaseInRun(app, name, run_id) for run_id in run_ids]

    def parts(self) -> Sequence[Part]:
        return self._parts


class _UpdateAdmissionOfRun(Part):
    def __init__(self, app: str, run_id: str) -> None:
        self.app, self.run_ids = app, [run_id]

    def decide(self, txn: Transaction) -> None:
        if run := txn.find(self.app, self.run_ids[0]):
            admission.apply_policy_change(run, Store(txn), txn.ctx)


class UpdateAdmission(Acknowledged):
    """Gives runs the slots and the places in queues that the present `open_runs` limits call for."""

    def __init__(self, app: str, run_ids: Sequence[str]) -> None:
        super().__init__(app)
        self._parts = [_UpdateAdmissionOfRun(app, run_id) for run_id in run_ids]

    def parts(self) -> Sequence[Part]:
        return self._parts


class FinishChange(Acknowledged):
    def __init__(self, app: str, name: str, changed_at: float) -> None:
        super().__init__(app)
        self._name, self._changed_at = name, changed_at

    def decide(self, txn: Transaction) -> None:
        policies.finish_change(txn.connection, self.app, self._name, self._changed_at)


def _take(txn: Transaction, app: str, names: Sequence[str]) -> list[Limiter]:
    txn.spend(len(names) * LINE_COST)
    return txn.limiters.take_all([(app, name) for name in names])


def _live_leases(
    txn: Transaction, policy_name: str, stage_keys: Sequence[tuple[str, int]]
) -> Iterator[tuple[str, str]]:
    """Yield a limiter's name and an attempt's name for each of these stages that runs under this policy's limits."""
    txn.spend(len(stage_keys) * STAGE_COST)
    runs = {run.id: run for run in run_reads.runs(txn.connection, {run_id for run_id, _ in stage_keys})}
    for row in bulk.select_undamaged(txn.connection, tables.stages, stage_keys):
        run, stage = runs.get(row[0]), row_format.to_stage(row)
        if run is not None and stage.status is StageStatus.RUNNING:
            for limiter_name, policy in txn.ctx.policies.effective(run, stage).limiters.items():
                if policy.name == policy_name:
                    yield limiter_name, tokens.attempt_name(run.id, stage.position, stage.attempt_count)
