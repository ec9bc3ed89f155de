"""The flags that select runs, which `runs`, `rerun` and `cancel` share, and the request that they stand for."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any

import typer

from perdure import InvalidRequest, RunStatus
from perdure._definitions.arguments import sendable_labels
from perdure._shared import validation
from perdure.v1.run_service_pb2 import ListRunsRequest
from perdure_server.cli import completion
from perdure_server.cli.option_values import parse_labels, parse_past_time
from perdure_server.cli.run_statuses import OPEN

_STATUS_HINTS = {
    "STALLED": "; for runs with a stalled workflow, give --stalled",
    "QUEUED": "; a run that is listed as QUEUED has the status RUNNING",
}


def _option(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Filters", **settings)


@dataclass(frozen=True)
class RunFilters:
    """The filters as they were typed. Each field is a flag, and is None if the flag was not given."""

    status: Annotated[
        list[str] | None,
        _option("Only with this status, or `open`. Can be repeated.", autocompletion=completion.statuses),
    ] = None
    name: Annotated[str | None, _option("Only runs of this pipeline or entity.")] = None
    key: Annotated[str | None, _option("Only runs with this key.")] = None
    label: Annotated[
        list[str] | None, _option("Only with this label. Can be repeated.", metavar="KEY=VALUE")
    ] = None
    schedule: Annotated[str | None, _option("Only runs that this schedule started.")] = None
    since: Annotated[
        str | None, _option("Only runs started since, as in 1h or 2030-01-02T03:04.", metavar="TIME")
    ] = None
    until: Annotated[str | None, _option("Only runs started before.", metavar="TIME")] = None
    failed_handler: Annotated[str | None, _option("Only runs that failed in this handler.")] = None
    failed_wait: Annotated[
        bool | None, _option("Only runs that failed in a wait, such as an approval.", "--failed-wait")
    ] = None
    failed_code: Annotated[str | None, _option("Only runs that failed with this error code.")] = None
    failed_step: Annotated[
        str | None, _option("Only runs whose error came from a step with this handler.")
    ] = None
    failed_type: Annotated[
        str | None, _option("Only runs that failed with this exception, as in KeyError.")
    ] = None
    failed_place: Annotated[
        str | None, _option("Only runs whose exception was raised here, as in shop.py:charge.")
    ] = None
    stalled: Annotated[bool | None, _option("Only runs that have a stalled workflow.", "--stalled")] = None

    def given(self) -> dict[str, Any]:
        """Return the value of each filter that was given, by its flag."""
        return {
            f"--{name.replace('_', '-')}": value for name, value in vars(self).items() if value is not None
        }

    def statuses(self) -> list[RunStatus]:
        names = [name.upper() for name in self.status or []]
        for name in names:
            if name not in (*RunStatus, "OPEN"):
                hint = _STATUS_HINTS.get(name, "")
                raise InvalidRequest(
                    f"status must be one of {', '.join(RunStatus)} or OPEN, not {name!r}{hint}"
                )
        return [each for each in RunStatus if each in names or (each in OPEN and "OPEN" in names)]

    def request(self) -> ListRunsRequest:
        if self.failed_wait and self.failed_handler:
            raise typer.BadParameter("a wait has no handler, so give --failed-wait or --failed-handler")
        if self.key is not None:
            validation.check_name(self.key, "key")
        for flag, value in self.given().items():
            if isinstance(value, str):
                validation.check_text(value, flag)

        return ListRunsRequest(
            statuses=[f"RUN_STATUS_{status}" for status in self.statuses()],
            name=self.name,
            key=self.key,
            labels=sendable_labels(parse_labels(self.label)),
            schedule=self.schedule,
            created_after=parse_past_time(self.since, "--since"),
            created_before=parse_past_time(self.until, "--until"),
            failed_handler="" if self.failed_wait else self.failed_handler or None,
            failed_code=self.failed_code,
            failed_step=self.failed_step,
            failed_type=self.failed_type,
            failed_place=self.failed_place,
            stalled=self.stalled,
        )


def with_run_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of `RunFilters`, and pass it their values as its argument `filters`."""
    flags = inspect.signature(RunFilters).parameters
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "filters"]
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *flags.values())]

    @wraps(command)
    def with_flags(**values: Any) -> None:
        filters = RunFilters(**{name: values.pop(name) for name in flags})
        command(filters=filters, **values)

    # Typer finds a command's flags in its signature and its annotations.
    vars(with_flags)["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags
