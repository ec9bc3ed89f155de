import fcntl
import os
import shutil
import sys

import pytest

from tests.integration.packaging.installing import PINNED, ROOT, Environment, run

NOT_SOURCE = shutil.ignore_patterns(".git", ".venv", ".bench", ".*_cache", ".hypothesis", "node_modules")

# Stray files that a developer's checkout may hold. Neither the wheel nor the sdist may include them.
LITTER = [
    ".bench/results.json",
    ".env",
    "perdure.db",
    "docs/perdure.db-wal",
    "sdk/go/litter.go",
    "sdk/node/litter.ts",
    "sdk/node/node_modules/left-pad/index.js",
    "sdk/perdure/__pycache__/_app.cpython-311.pyc",
    "server/perdure_server/perdure.db",
    "server/perdure_server/web/dashboard/node_modules/left-pad/index.js",
]


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Gives a folder that is filled once, however many processes the tests are spread over."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def folder_filled_by(fill, name):
        folder, done = shared / f"packaging-{name}", shared / f"packaging-{name}.done"
        with open(shared / f"packaging-{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                fill(folder)
                done.touch()
        return folder

    return folder_filled_by


@pytest.fixture(scope="session")
def repository(once):
    """A copy of the working tree, committed to a new repository, with the files of LITTER added afterwards."""

    def copy(folder):
        shutil.copytree(ROOT, folder, ignore=NOT_SOURCE, symlinks=True)
        author = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
        run("git", "init", cwd=folder)
        run("git", "add", ".", cwd=folder)
        run("git", *author, "commit", "--message", "The working tree", cwd=folder)

        for name in LITTER:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("litter")

    return once(copy, "repository")


@pytest.fixture(scope="session")
def built(once, repository):
    # With both flags, uv builds the wheel from the source and not from the sdist.
    return once(lambda out: run("uv", "build", "--sdist", "--wheel", "-o", out, cwd=repository), "built")


@pytest.fixture(scope="session")
def wheel(built):
    return next(built.glob("*.whl"))


@pytest.fixture(scope="session")
def sdist(built):
    return next(built.glob("*.tar.gz"))


@pytest.fixture(scope="session")
def environment(once):
    def shared(name, *requirements, python=sys.executable):
        return Environment(
            once(lambda folder: Environment(folder).create(*requirements, python=python), name)
        )

    return shared


@pytest.fixture(scope="session")
def from_the_wheel(environment, wheel):
    return environment("wheel", wheel, *PINNED)


@pytest.fixture(scope="session")
def from_a_git_url(environment, repository):
    return environment("git", f"git+{repository.as_uri()}", *PINNED)


@pytest.fixture(scope="session")
def lowest_versions(environment, repository, wheel):
    python = sys.executable if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
    if python is None:
        pytest.skip("Python 3.11 is not installed")

    # "lowest-direct" applies only to direct requirements, so the project's dependencies are given directly too.
    direct = ("--requirements", repository / "pyproject.toml", "--all-extras")
    return environment("lowest", wheel, *direct, "--resolution", "lowest-direct", python=python)


@pytest.fixture(scope="session")
def newest_python(environment, wheel):
    python = os.environ.get("NEWEST_PYTHON") or pytest.skip("NEWEST_PYTHON does not name an interpreter")
    return environment("newest", f"{wheel}[agents,otel,postgres]", *PINNED, python=python)
