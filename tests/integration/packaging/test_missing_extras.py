import json
import shlex
import sys
from importlib.metadata import PackageNotFoundError, PathDistribution

import pytest

from perdure._shared import extras
from tests.integration.packaging.installing import PINNED, Environment, run

METADATA = """\
Metadata-Version: 2.4
Name: perdure
Version: 0.1.0
Requires-Dist: grpcio>=1
Requires-Dist: opentelemetry-api>=1; extra == 'otel'
Requires-Dist: psycopg[binary]>=3; extra == 'postgres'
Requires-Dist: old>=1; (python_version < '3.12') and extra == 'postgres'
"""
REQUIREMENTS = ["psycopg[binary]>=3", "old>=1; (python_version < '3.12')"]
PIP = [sys.executable, "-m", "pip", "install"]
GIT = {"vcs": "git", "commit_id": "abc123", "requested_revision": "main"}


def command_in(message):
    return shlex.split(message.partition(" extra: ")[2])


@pytest.fixture
def advice(tmp_path, monkeypatch):
    """Gives a function that returns the install command which Perdure suggests, given its direct_url.json."""
    monkeypatch.setattr(extras, "distribution", lambda _: PathDistribution(tmp_path))
    (tmp_path / "METADATA").write_text(METADATA)

    def given(origin):
        if origin is not None:
            (tmp_path / "direct_url.json").write_text(
                origin if isinstance(origin, str) else json.dumps(origin)
            )
        return command_in(extras.missing_extra("postgres", needed_by="PostgreSQL"))

    return given


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "https://example.com/p.whl", "archive_info": {}}, "https://example.com/p.whl"),
        ({"url": "https://example.com/p.git", "vcs_info": GIT}, "git+https://example.com/p.git@abc123"),
        ({"url": "ssh://git@example.com/p.git", "vcs_info": GIT}, "git+ssh://git@example.com/p.git@abc123"),
        (
            {"url": "https://example.com/all.git", "vcs_info": GIT, "subdirectory": "vendor/p"},
            "git+https://example.com/all.git@abc123#subdirectory=vendor/p",
        ),
    ],
)
def test_a_copy_from_a_url_is_sent_back_to_it(advice, origin, source):
    assert advice(origin) == [*PIP, f"perdure[postgres] @ {source}"]


def test_a_copy_from_a_folder_is_sent_back_to_it_and_an_editable_one_stays_so(advice, tmp_path):
    folder = tmp_path / "Ann's clone"
    folder.mkdir()
    url = folder.as_uri()

    assert advice({"url": url, "dir_info": {}}) == [*PIP, f"perdure[postgres] @ {url}"]
    assert advice({"url": url, "dir_info": {"editable": True}}) == [*PIP, "--editable", f"{folder}[postgres]"]


@pytest.mark.parametrize(
    "origin",
    [
        pytest.param(None, id="not recorded"),
        pytest.param("{", id="damaged"),
        pytest.param({"url": "file:///no/such/p.whl", "archive_info": {}}, id="deleted"),
        pytest.param({"url": "https://ann:hunter2@example.com/p.git", "vcs_info": GIT}, id="password"),
        pytest.param({"url": "https://git:hunter2@example.com/p.git", "vcs_info": GIT}, id="git's password"),
        pytest.param({"url": "https://hunter2@example.com/p.git", "vcs_info": GIT}, id="token"),
        pytest.param({"url": "https://example.com/p.whl?token=hunter2", "archive_info": {}}, id="signed"),
    ],
)
def test_without_a_source_to_show_the_extras_own_requirements_are_named(advice, origin):
    assert advice(origin) == [*PIP, *REQUIREMENTS]


def test_a_copy_that_was_never_installed_is_pointed_to_its_pyproject(monkeypatch):
    def not_found(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(extras, "distribution", not_found)

    assert extras.missing_extra("otel", needed_by="Tracing").endswith("pyproject.toml")


@pytest.mark.slow
def test_the_command_that_a_server_gives_lets_it_use_postgresql(repository, postgres, tmp_path):
    source = f"git+{repository.as_uri()}"
    installed = Environment(tmp_path / "venv").create(source, *PINNED)
    db = postgres.new_database()

    refused = run(installed.perdure, "server", "--db", db, "--listen", "127.0.0.1:0", cwd=tmp_path, expect=1)
    (error,) = refused.stderr.splitlines()
    assert "PostgreSQL needs the postgres extra: " in error
    assert command_in(error)[-1].startswith(f"perdure[postgres] @ {source}@")

    run(*command_in(error), *PINNED, cwd=tmp_path)
    with installed.server("--db", db, cwd=tmp_path):
        pass


@pytest.mark.slow
def test_the_command_that_a_worker_gives_lets_its_app_trace(wheel, tmp_path):
    installed = Environment(tmp_path / "venv").create(wheel, *PINNED)
    (tmp_path / "traced.py").write_text("from opentelemetry import trace\n")

    refused = run(installed.perdure, "worker", "traced:app", cwd=tmp_path, expect=1)
    (error,) = refused.stderr.splitlines()
    assert "Tracing needs the otel extra: " in error
    assert command_in(error)[-1] == f"perdure[otel] @ {wheel.as_uri()}"

    run(*command_in(error), *PINNED, cwd=tmp_path)
    run(installed.python, "traced.py", cwd=tmp_path)


@pytest.mark.slow
def test_an_agent_without_its_extra_is_told_the_command(from_the_wheel, tmp_path):
    for first_line in ("import pydantic_ai", "import perdure.agents"):
        (tmp_path / "desk.py").write_text(first_line)
        refused = run(from_the_wheel.perdure, "worker", "desk:app", cwd=tmp_path, expect=1)
        assert refused.stderr.count("An agent needs the agents extra: ") == 1
