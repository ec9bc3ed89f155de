"""The manual is true: its code runs as pasted, its links hold, and its references are complete."""

import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import get_type_hints

import griffe
import pytest
from typer.main import get_command

import perdure
import perdure.agents
import perdure.testing
from lib.manual.api import AsCalled
from lib.processes import Process, Server, Worker, free_port
from perdure._client.drivers import SubClient
from perdure_server.cli.command_tree import cli

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
API_PAGES = sorted((DOCS / "reference" / "python").glob("*.md"))
TUTORIAL = DOCS / "start" / "tutorial.md"

FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def blocks_of(page, language):
    return [block for kind, block in FENCED.findall(page.read_text()) if kind == language]


BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    if page != TUTORIAL
    for number, block in enumerate(blocks_of(page, "python"), 1)
}


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
@pytest.mark.slow
def test_a_python_block_prints_what_it_says(block, tmp_path):
    (tmp_path / "example.py").write_text(block)
    finished = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )

    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout.splitlines() == re.findall(r"# prints: (.*)", block) != []


def test_the_readmes_first_screen_has_the_two_commands_and_a_whole_workflow():
    screen = "\n".join((ROOT / "README.md").read_text().splitlines()[:45])
    shown = "tools/demo", "tools/check", "@app.workflow", BLOCKS["README.md-1"]
    assert [each for each in shown if each not in screen] == []


@pytest.mark.skipif(shutil.which("systemd-analyze") is None, reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    [unit] = blocks_of(DOCS / "operate" / "operations.md", "ini")
    file = tmp_path / "perdure.service"
    file.write_text(unit.replace("/opt/perdure/bin", str(Path(sys.executable).parent)))
    verified = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)

    assert (verified.returncode, file.name in verified.stderr) == (0, False), verified.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", FENCED.sub("", page.read_text()))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def pages_listed_in(page):
    links = re.findall(r"^\| \[.*?\]\((.*?)\)", page.read_text(), re.MULTILINE)
    return sorted(page.parent / link for link in links if (page.parent / link).is_relative_to(DOCS))


def test_every_page_is_listed_in_the_readme_or_in_the_python_reference():
    assert pages_listed_in(DOCS / "reference" / "python.md") == API_PAGES
    assert pages_listed_in(ROOT / "README.md") == sorted({*DOCS.rglob("*.md")} - {*API_PAGES})


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (DOCS / "develop" / "architecture.md").read_text())
    files = [
        str(path) for folder in ("sdk/perdure", "server", "tests") for path in (ROOT / folder).rglob("*.py")
    ]
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def rows_of(text):
    """Return the table rows that begin with code. Each cell becomes the list of the names that it has in backticks."""
    lines = [line for line in text.splitlines() if line.startswith("| `")]
    return [[re.findall(r"`([\w-]+)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def entries_of_the_python_reference():
    """Return the dotted name in each `::: name` line, from which the site makes an entry."""
    return [name for page in API_PAGES for name in re.findall(r"^::: (.*)", page.read_text(), re.MULTILINE)]


def test_the_python_reference_has_each_public_name_once():
    modules = perdure, perdure.testing, perdure.agents
    public = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]

    assert sorted(name for name in entries_of_the_python_reference() if "._" not in name) == sorted(public)


@pytest.mark.parametrize("client", [perdure.Client, perdure.AsyncClient])
def test_the_python_reference_has_each_group_of_a_clients_calls(client):
    properties = [each for _, each in inspect.getmembers(client) if isinstance(each, property)]
    types = [get_type_hints(each.fget)["return"] for each in properties]
    groups = {f"{each.__module__}.{each.__name__}" for each in types if issubclass(each, SubClient)}

    assert set() < groups <= set(entries_of_the_python_reference())


@pytest.fixture(scope="module")
def documented():
    """The SDK as the site's generator sees it."""
    extensions = griffe.load_extensions("dataclasses", AsCalled)
    return griffe.load("perdure", search_paths=[ROOT / "sdk"], extensions=extensions).modules_collection


def methods_of(entry):
    found = pkgutil.resolve_name(entry)
    cls = found if inspect.isclass(found) else type(found)
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if method.__module__.startswith("perdure") and not name.startswith("_"):
            yield name, method


def test_the_python_reference_shows_each_method_as_it_is_called(documented):
    for entry in entries_of_the_python_reference():
        for name, method in methods_of(entry):
            shown = documented[entry].all_members[name]
            is_async = inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
            parameters = inspect.signature(method).parameters.values()
            named = {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}

            assert shown.docstring, shown.path
            assert ("async" in shown.labels) == is_async, shown.path
            assert named <= {each.name for each in shown.parameters}, shown.path
            assert not re.search("CallSequence|Unpack", shown.signature()), shown.path


def variables_of(command):
    """Find the environment variables of a command and of its subcommands, each with its flag."""
    yield from ((option.envvar, option.opts[0]) for option in command.params if option.envvar)
    for member in getattr(command, "commands", {}).values():
        yield from variables_of(member)


def test_the_settings_reference_has_each_variable_with_its_flag_and_no_other():
    sources = "".join(path.read_text() for path in (ROOT / "sdk" / "perdure").rglob("*.py"))
    real = {name: [] for name in re.findall(r'"(PERDURE_\w+)"', sources)}
    real |= {name: [flag] for name, flag in variables_of(get_command(cli))}

    assert {
        name: flags for [name], flags, *_ in rows_of((DOCS / "reference" / "settings.md").read_text())
    } == real


@pytest.fixture
def tutorial_folder(tmp_path):
    for block in blocks_of(TUTORIAL, "python"):
        name = block.splitlines()[0].removeprefix("# ")
        (tmp_path / name).write_text(block)
    return tmp_path


def expect(command, shown, **options):
    pattern = re.compile(".*".join(map(re.escape, shown.strip().split("…"))), re.DOTALL)

    # The run has moved on by the time that a reader types `perdure show`, so repeat that command until it matches.
    deadline = time.monotonic() + (30 if command.startswith("perdure show") else 0)

    while True:
        with Process(*command.split(), **options) as process:
            assert process.wait() == 0, process.output
        if pattern.fullmatch(process.output.strip()):
            return
        assert time.monotonic() < deadline, f"{command} printed:\n{process.output}"


@pytest.mark.slow
def test_the_tutorials_commands_print_what_it_shows(tutorial_folder):
    address = f"127.0.0.1:{free_port()}"
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PERDURE_LISTEN": address,
        "PERDURE_ADDRESS": address,
        "PERDURE_HTTP": "127.0.0.1:0",
    }

    with ExitStack() as first_terminal:
        for kind, block in FENCED.findall(TUTORIAL.read_text()):
            if kind == "sh":
                first_terminal.close()  # SIGKILL, to what ran there before.
                dev = first_terminal.enter_context(Process(*block.split(), env=env, cwd=tutorial_folder))
                dev.wait_for_output(" serves ")
            elif kind == "console":
                for command, shown in re.findall(r"^\$ (.*)\n([^$]*)", block, re.MULTILINE):
                    expect(command, shown, env=env, cwd=tutorial_folder)


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="curl or jq is not installed")
@pytest.mark.slow
def test_the_curl_commands_print_what_they_say(tmp_path):
    page = DOCS / "guide" / "http.md"
    (tmp_path / "shop.py").write_text(blocks_of(page, "python")[0])
    script = "".join(blocks_of(page, "sh"))

    with (
        Server(f"sqlite:///{tmp_path}/perdure.db") as server,
        Worker("shop:app", server.address, cwd=tmp_path),
    ):
        # curl ends no body with a line break, so one is added wherever the page shows output.
        commands = re.sub("# prints: .*", "echo", script.replace("http://127.0.0.1:7421", server.url))
        with Process("bash", "-euo", "pipefail", "-c", commands, env={"no_proxy": "*"}) as shell:
            assert shell.wait() == 0, shell.output
            assert list(filter(None, shell.output.splitlines())) == re.findall("# prints: (.*)", script)
