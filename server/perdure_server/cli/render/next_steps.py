"""Turns the actions that the server suggests for a run into commands. See views/waiting/actions.py."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure.v1 import outline_service_pb2 as wire
from perdure_server.cli.outline_reader import Outline

_MOST_SUGGESTIONS = 6


class Suggestion(NamedTuple):
    command: str
    purpose: str


@dataclass(frozen=True)
class Commands:
    """Writes commands about one run, which the user can paste into the same shell."""

    run_name: str
    address: str

    def on_run(self, verb: str, *arguments: str, flags: str = "") -> str:
        return self.on_server(verb, self.run_name, *arguments, flags=flags)

    def on_server(self, verb: str, *arguments: str, flags: str = "") -> str:
        if self.address != os.environ.get("PERDURE_ADDRESS", DEFAULT_ADDRESS):
            flags = f"{flags} --address {shlex.quote(self.address)}".strip()

        looks_like_a_flag = any(argument.startswith("-") for argument in arguments)
        words = [flags, "--", shlex.join(arguments)] if looks_like_a_flag else [shlex.join(arguments), flags]
        return " ".join(filter(None, ["perdure", verb, *words]))


def next_steps(outline: Outline, commands: Commands) -> list[Suggestion]:
    """Return the first few suggestions in the server's order, with each command listed once."""
    unique: dict[str, Suggestion] = {}
    for action in outline.suggested_actions:
        for suggestion in _suggestions(action, outline, commands):
            unique.setdefault(suggestion.command, suggestion)
    return list(unique.values())[:_MOST_SUGGESTIONS]


def _suggestions(action: wire.SuggestedAction, outline: Outline, commands: Commands) -> Iterator[Suggestion]:
    """Yield the commands that carry out an action. An unknown action, from a newer server, yields nothing."""
    on_run, on_server, stage = commands.on_run, commands.on_server, action.stage
    # With this guard, a command that repeats finished work does so only once, however often it is pasted.
    once = f"--seen-version {outline.run.version}"
    match action.kind:
        case wire.ACTION_KIND_RESUME:
            yield Suggestion(on_run("resume"), "lift the pause")
        case wire.ACTION_KIND_FORCE_CANCEL:
            yield Suggestion(on_run("cancel", flags="--force"), "end it now, without compensating")
        case wire.ACTION_KIND_RERUN_CANCELLED:
            yield Suggestion(on_run("rerun"), "take it up where it was cancelled")
        case wire.ACTION_KIND_RERUN_FAILED:
            yield Suggestion(on_run("rerun"), "try what failed again (--dry-run previews)")
        case wire.ACTION_KIND_FORCE_RERUN:
            yield Suggestion(
                on_run("rerun", flags=f"--force {once}"),
                "or go on from the failure, only if its clean-up undid nothing",
            )
        case wire.ACTION_KIND_RETRY_NOW:
            yield Suggestion(on_run("rerun", stage), "try it again now")
        case wire.ACTION_KIND_RESTART_WORKFLOW if _is_stalled(stage, outline):
            yield Suggestion(
                on_run("rerun", stage, flags=once),
                "or start it afresh: its finished steps run again, with no compensation",
            )
        case wire.ACTION_KIND_RESTART_WORKFLOW:
            yield Suggestion(
                on_run("rerun", stage, flags=once), "start it afresh: its finished steps run again"
            )
        case wire.ACTION_KIND_SKIP:
            yield Suggestion(on_run("skip", stage), "or go on without it")
        case wire.ACTION_KIND_APPROVE | wire.ACTION_KIND_REJECT:
            yield _decision(action, outline, commands)
        case wire.ACTION_KIND_SEND_SIGNAL:
            yield Suggestion(
                on_run("signal", action.signal), "send it; add its JSON payload, if it takes one"
            )
        case wire.ACTION_KIND_READ_LOGS if stage:
            yield Suggestion(on_run("logs", flags=f"--stage={shlex.quote(stage)}"), "see why it fails")
        case wire.ACTION_KIND_READ_LOGS:
            yield Suggestion(on_run("logs"), "read what it logged")
        case wire.ACTION_KIND_START_WORKER:
            flags = " ".join(f"--queue={shlex.quote(queue)}" for queue in action.queues)
            yield Suggestion(
                on_server("worker", "MODULE:APP", flags=flags), f"start a worker for {action.handlers[0]!r}"
            )
            yield Suggestion(on_server("workers"), "see what is served now")
        case wire.ACTION_KIND_DEPLOY_MATCHING_CODE:
            yield Suggestion(
                on_server("replay", "MODULE:APP"),
                "deploy code that fits, and the run goes on; this checks the code",
            )
        case wire.ACTION_KIND_INSPECT_POLICY:
            yield Suggestion(on_server("policy list"), "see the policy that holds it")


def _is_stalled(stage: str, outline: Outline) -> bool:
    """The actions are asked, since the outline may leave the stage out."""
    return any(
        action.kind == wire.ACTION_KIND_DEPLOY_MATCHING_CODE and action.stage == stage
        for action in outline.suggested_actions
    )


def _decision(action: wire.SuggestedAction, outline: Outline, commands: Commands) -> Suggestion:
    """Suggest a decision that can answer only the question that the outline shows, however often it is pasted."""
    stage = next((each for each in outline.stages if each.name == action.stage), None)
    if stage is None:
        return Suggestion(commands.on_run("show", flags="--all"), "see every approval, and how to decide it")

    guard = f"--began-at {stage.began_at.ToJsonString()}"
    if action.kind == wire.ACTION_KIND_APPROVE:
        return Suggestion(commands.on_run("approve", stage.name, flags=guard), "let it go on")
    return Suggestion(commands.on_run("reject", stage.name, flags=f"{guard} --reason TEXT"), "or fail it")
