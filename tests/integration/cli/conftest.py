from uuid import uuid4

import pytest
from typer.testing import CliRunner

from perdure_server.cli.command_tree import cli


@pytest.fixture
def invoke(cluster):
    """Gives a function that runs a `perdure` command in this process against the server, and checks its exit code."""

    def run(*words, code=0, input=None):
        env = {"PERDURE_ADDRESS": cluster.address, "FORCE_COLOR": None}
        result = CliRunner().invoke(cli, list(map(str, words)), input=input, env=env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def key():
    """An idempotency key that no other test has."""
    return f"order-{uuid4().hex[:8]}"
