import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from perdure import Client
from tests.integration.packaging.installing import ROOT, run
from tests.support.web import get

pytestmark = pytest.mark.slow

DASHBOARD = ROOT / "server" / "perdure_server" / "web" / "dashboard"
PIPELINE = """
name: tip
stages:
  - {name: pay, handler: charge, input: 250}
"""


@pytest.fixture(params=["from_the_wheel", "from_a_git_url", "lowest_versions", "newest_python"])
def installed(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def project(tmp_path):
    shutil.copy(Path(__file__).with_name("shop.py"), tmp_path)
    (tmp_path / "tip.yaml").write_text(PIPELINE)
    return tmp_path


def test_a_workflow_runs_embedded(installed, project):
    finished = run(installed.python, "shop.py", cwd=project)

    assert (finished.stdout, finished.stderr) == ("['paid 1999', 'paid 500']\n", "")


def test_the_command_runs_a_workflow_and_a_file_and_serves_the_dashboard(installed, project):
    with installed.server(cwd=project) as server, installed.worker("shop:app", server, cwd=project):
        with Client(server.address) as client:
            order = client.start("order", [1999, 500])
            assert order.result(timeout=60) == ["paid 1999", "paid 500"]

        tip = run(installed.perdure, "start", "tip.yaml", "--wait", "--address", server.address, cwd=project)
        assert json.loads(tip.stdout) == "paid 250"

        page = get(server, f"/runs/{order.id}")
        assert page.status == 200
        assert "charge" in page.text

        linked = set(re.findall(r'"/(static/[\w.]+)', page.html))
        assert {Path(name).suffix for name in linked} == {".css", ".js", ".svg"}
        for name in linked:
            assert get(server, f"/{name}").html == (DASHBOARD / name).read_text()


@pytest.mark.parametrize("installed", ["lowest_versions", "newest_python"], indirect=True)
def test_the_extras_work(installed, project, postgres):
    lines = [
        "import opentelemetry.trace, pydantic_ai",
        "from shop import app",
        "app.agent(pydantic_ai.Agent('test'), name='desk')",
    ]
    (project / "traced.py").write_text("\n".join(lines))

    with (
        installed.server("--db", postgres.new_database(), cwd=project) as server,
        installed.worker("traced:app", server, cwd=project),
        Client(server.address) as client,
    ):
        assert client.start("order", [1]).result(timeout=60) == ["paid 1"]
        assert client.start("desk", "hello").result(timeout=60) == "success (no tool calls)"


def test_every_requirement_has_a_floor_that_can_be_installed(lowest_versions):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [declared["dependencies"], *declared["optional-dependencies"].values()]
    requirements = [Requirement(line) for group in groups for line in group]
    versions = lowest_versions.versions()

    floors = {
        requirement.name: [
            Version(bound.version) for bound in requirement.specifier if bound.operator == ">="
        ]
        for requirement in requirements
    }
    assert floors == {name: [Version(versions[name])] for name in floors}
