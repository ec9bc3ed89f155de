"""What is known of the transfers once the faults have stopped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lib.chaos.bank.accounts import KEYS, OVERDRAWN, Account, Order, transfer
from perdure import AsyncClient, RunStatus, RunView, StageView


@dataclass(frozen=True)
class Bank:
    orders: Sequence[Order] = ()
    accounts: Mapping[str, Account] = field(default_factory=dict)
    # The calls of the accounts, and the runs of the workflow `transfer`.
    runs: Mapping[str, RunView] = field(default_factory=dict)

    def calls_of(self, key: str) -> list[RunView]:
        return [run for run in self.runs.values() if run.key == key]

    def transfers(self) -> list[RunView]:
        """Return the runs that the callers started."""
        return [run for run in self.runs.values() if run.method in (None, "", "pay")]


async def read_bank(client: AsyncClient, orders: Sequence[Order], views: dict[str, RunView]) -> Bank:
    """Read the accounts, and move the bank's runs out of `views`."""
    own = [run.id for run in views.values() if run.name in (Account.__name__, transfer.name)]
    accounts = {key: await client.entity(Account, key).state() for key in KEYS}
    return Bank(orders, accounts, {run_id: views.pop(run_id) for run_id in own})


def main_stage(run: RunView) -> StageView:
    return next(iter(run.stages.values()))


def transfer_of(run: RunView) -> str:
    return str(main_stage(run).input["id"])


def outcome_of(run: RunView) -> str | None:
    """Return what a transfer's callers should be told, or None if the run did not end in one of the expected ways."""
    if run.status is RunStatus.COMPLETED:
        return str(main_stage(run).output)
    is_overdrawn = run.status is RunStatus.FAILED and run.error is not None and OVERDRAWN in run.error.message
    return OVERDRAWN if is_overdrawn else None
