import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.integration.packaging.installing import run

pytestmark = pytest.mark.slow


def committed(repository, *paths):
    return set(run("git", "ls-files", *paths, cwd=repository).stdout.splitlines())


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_wheel_holds_both_packages_and_the_contract_and_nothing_else(wheel, repository):
    sources = committed(repository, "proto/perdure", "sdk/perdure", "server/perdure_server")
    held = {name for name in contents(wheel) if ".dist-info/" not in name}

    assert held == {name.partition("/")[2] for name in sources}
    assert held >= {
        "perdure/py.typed",
        "perdure/v1/run.proto",
        "perdure/v1/run_pb2.py",
        "perdure/v1/run_pb2.pyi",
        "perdure/v1/run_service_pb2_grpc.py",
        "perdure_server/py.typed",
        "perdure_server/store/migrations/versions/0001_initial.py",
        "perdure_server/web/dashboard/static/base.css",
        "perdure_server/web/dashboard/templates/run.html",
    }


def test_the_sdist_holds_the_sources_and_the_docs_and_nothing_else(sdist, repository):
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}

    sources = committed(repository, "docs", "proto", "sdk/perdure", "server/perdure_server")
    assert held == sources | {".gitignore", "CHANGELOG.md", "PKG-INFO", "README.md", "pyproject.toml"}


def test_the_sdist_builds_the_same_wheel(sdist, wheel, tmp_path):
    run("uv", "build", "--wheel", sdist, "--out-dir", tmp_path, cwd=tmp_path)

    assert contents(tmp_path / wheel.name) == contents(wheel)


def test_the_installed_contract_compiles_from_where_the_docs_say_it_is(from_the_wheel, tmp_path):
    where = "import pathlib, perdure; print(pathlib.Path(perdure.__file__).parents[1])"
    root = Path(run(from_the_wheel.python, "-c", where, cwd=tmp_path).stdout.strip())
    protos = list(root.glob("perdure/v1/*.proto"))

    run(sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", "--python_out=.", *protos, cwd=tmp_path)

    assert root.is_relative_to(from_the_wheel.folder)
    assert (tmp_path / "perdure/v1/worker_service_pb2.py").exists()
