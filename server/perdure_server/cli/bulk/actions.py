"""What can be done to many runs, and which runs each action is for."""

from typing import Any, NamedTuple

import typer

from perdure import RunStatus
from perdure.v1 import run_service_pb2 as wire
from perdure_server.cli.run_filters import RunFilters
from perdure_server.cli.run_statuses import OPEN


class Action(NamedTuple):
    verb: str
    past_tense: str
    method: str
    request_type: Any
    applies_to: list[RunStatus]
    # The statuses that are selected if the filters name none.
    by_default: list[RunStatus]
    # Whether the action puts a run at the back of its key's queue, so that a key's runs must get it oldest first.
    keeps_order: bool = False

    def selection(self, filters: RunFilters) -> wire.ListRunsRequest:
        """Return the request for the runs to act on, or refuse filters that can't be what the user meant."""
        for flag, value in filters.given().items():
            # An unset shell variable gives an empty value, which the server would take to mean every run.
            if value == "":
                raise typer.BadParameter(f"{flag} is empty")

        statuses = filters.statuses() or self.by_default
        if unfit := [status for status in statuses if status not in self.applies_to]:
            raise typer.BadParameter(
                f"with filters, {self.verb} is for runs that are {' or '.join(self.applies_to)}, not {unfit[0]}"
            )

        request = filters.request()
        if any(flag.startswith("--failed") for flag in filters.given()) and RunStatus.FAILED not in statuses:
            raise typer.BadParameter(f"the --failed filters match no run that is {' or '.join(statuses)}")
        del request.statuses[:]
        request.MergeFrom(wire.ListRunsRequest(statuses=[f"RUN_STATUS_{status}" for status in statuses]))
        return request


CANCEL = Action("cancel", "Cancelled", "CancelRun", wire.CancelRunRequest, OPEN, OPEN)
RERUN = Action(
    "rerun",
    "Reran",
    "RerunStage",
    wire.RerunStageRequest,
    [RunStatus.FAILED, RunStatus.CANCELLED],
    [RunStatus.FAILED],
    keeps_order=True,
)
