"""Works out which commands would move a run on."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from perdure import RunStatus, StageStatus
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure.v1.outline_service_pb2 import StageOutline
from perdure_server.cli.outline_reader import Outline, status_of

_MOST_STEPS = 6
_MOST_URGENT_FIRST = [
    StageStatus.STALLED,
    StageStatus.READY,
    StageStatus.WAITING_FOR_APPROVAL,
    StageStatus.WAITING_FOR_SIGNAL,
    StageStatus.RETRY_SCHEDULED,
]


class Step(NamedTuple):
    command: str
    purpose: str


@dataclass(frozen=True)
class Commands:
    """Writes commands that can be pasted into the shell that this one came from."""

    run_name: str
    address: str

    @classmethod
    def about(cls, run_id: str, typed_name: str, address: str) -> "Commands":
        """A key is easier to read than an id. The start of an id may not stay unique."""
        return cls(run_id if run_id.startswith(typed_name) else typed_name, address)

    def on_run(self, verb: str, *arguments: str, flags: str = "") -> str:
        return self.on_server(verb, self.run_name, *arguments, flags=flags)

    def on_server(self, verb: str, *arguments: str, flags: str = "") -> str:
        if self.address != os.environ.get("PERDURE_ADDRESS", DEFAULT_ADDRESS):
            flags = f"{flags} --address {shlex.quote(self.address)}".strip()

        looks_like_a_flag = any(argument.startswith("-") for argument in arguments)
        words = [flags, "--", shlex.join(arguments)] if looks_like_a_flag else [shlex.join(arguments), flags]
        return " ".join(filter(None, ["perdure", verb, *words]))


def next_steps(outline: Outline, commands: Commands) -> list[Step]:
    """The likeliest first. There are none for a run that needs nobody."""
    unique: dict[str, Step] = {}
    for step in _steps(outline, commands):
        unique.setdefault(step.command, step)
    return list(unique.values())[:_MOST_STEPS]


def needs_attention(stage: StageOutline) -> bool:
    status = status_of(stage)
    if status is StageStatus.READY:
        return stage.unserved or stage.held
    return status is StageStatus.FAILED or status in _MOST_URGENT_FIRST


def _steps(outline: Outline, commands: Commands) -> Iterator[Step]:
    run = outline.run
    if run.status is RunStatus.CANCELLED:
        yield Step(commands.on_run("rerun"), "take it up where it was cancelled")
        return

    if run.status is RunStatus.PAUSED:
        yield Step(commands.on_run("resume"), "let it go on")
    if run.status is RunStatus.CANCELLING:
        yield Step(commands.on_run("cancel", flags="--force"), "end it now, without compensating")
    elif run.failed_stage:
        yield from _after_failure(outline, run.failed_stage, commands)

    for status in _MOST_URGENT_FIRST:
        for stage in outline.stages:
            if status_of(stage) is status:
                yield from _for_waiting(stage, commands)


def _after_failure(outline: Outline, name: str, commands: Commands) -> Iterator[Step]:
    yield Step(commands.on_run("rerun"), "try what failed again (--dry-run previews)")
    failed = next((stage for stage in outline.stages if stage.name == name), None)
    if failed is not None and not failed.workflow:
        yield Step(commands.on_run("skip", name), "or go on without it")
    if failed is None or failed.handler:
        yield Step(commands.on_run("logs"), "read what it logged")


def _for_waiting(stage: StageOutline, commands: Commands) -> Iterator[Step]:
    match status_of(stage):
        case StageStatus.STALLED:
            yield Step(commands.on_server("replay", "MODULE:APP"), "find code that fits, and deploy that")
            yield Step(commands.on_run("rerun", stage.name), "or start it afresh, repeating its steps")
        case StageStatus.READY if stage.held:
            yield Step(commands.on_server("policy list"), "see the policy that holds it")
        case StageStatus.READY if stage.unserved:
            yield Step(commands.on_server("worker", "MODULE:APP"), f"start a worker for {stage.handler!r}")
            yield Step(commands.on_server("workers"), "see what is served now")
        case StageStatus.WAITING_FOR_APPROVAL:
            yield Step(commands.on_run("approve", stage.name), "let it go on")
            yield Step(commands.on_run("reject", stage.name, flags="--reason TEXT"), "or fail it")
        case StageStatus.WAITING_FOR_SIGNAL:
            yield Step(commands.on_run("signal", stage.signal), "send it, with any JSON payload after")
        case StageStatus.RETRY_SCHEDULED:
            yield Step(
                commands.on_run("logs", flags=f"--stage={shlex.quote(stage.name)}"), "see why it fails"
            )
            if not stage.in_workflow:
                yield Step(commands.on_run("rerun", stage.name), "try it again now")
