import shlex
import socket
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from perdure_server.cli.command_tree import cli

ROOT = get_command(cli)


def paths(command=ROOT, path=()):
    yield path
    for name, member in getattr(command, "commands", {}).items():
        yield from paths(member, (*path, name))


def parse(words):
    """Parse a command line without running the command. Raise if the usage is wrong."""
    command, words = ROOT, words[: words.index(">")] if ">" in words else words
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    if words != ["--help"]:
        command.make_context("perdure", words)


def completions(line, **env):
    words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" ")), "_PERDURE_COMPLETE": "complete_bash"}
    result = CliRunner().invoke(cli, env=words | env, prog_name="perdure", catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout.split()


@pytest.mark.parametrize("path", list(paths()), ids=" ".join)
def test_every_commands_help_has_an_example_of_it_that_parses(path, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 120)
    monkeypatch.setattr("typer.rich_utils.FORCE_TERMINAL", False)
    shown = CliRunner().invoke(cli, [*path, "--help"]).stdout
    examples = [shlex.split(line)[2:] for line in shown.splitlines() if line.strip().startswith("$ perdure ")]

    assert examples
    for words in examples:
        assert tuple(words[: len(path)]) == path
        parse(words)


def test_the_manual_names_every_command():
    manual = (Path(__file__).parents[3] / "docs" / "reference" / "cli.md").read_text()
    assert [name for name in ROOT.commands if f"`perdure {name}" not in manual] == []


def test_the_shell_is_offered_commands_statuses_and_harmless_run_names(cluster, key):
    run = cluster.start("nobody", idempotency_key=key)
    cluster.start("nobody", idempotency_key=f"{key}$(reboot)")

    assert completions("perdure rer") == ["rerun"]
    assert completions("perdure runs --status cance") == ["cancelling", "cancelled"]
    assert completions(f"perdure show {key[:-2]}", PERDURE_ADDRESS=cluster.address) == [key]
    assert completions(f"perdure logs --address {cluster.address} {run.id[:20]}") == [run.id]


def test_completion_is_silent_without_a_server():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert completions("perdure show 0", PERDURE_ADDRESS=f"127.0.0.1:{reserved.getsockname()[1]}") == []
