import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lib.conformance.checks import connections, leases, lifetime
from lib.conformance.cli import CHECKS
from lib.environment import ROOT
from lib.languages import LANGUAGES, conformance_worker, missing_program
from lib.processes import PERDURE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# These checks spend most of their time waiting, so they run beside the others.
WAITING_MODULES = {module.__name__ for module in (leases, lifetime, connections)}
WAITING = [name for name, check in CHECKS.items() if check.__module__ in WAITING_MODULES]


def conformance(*words):
    command = [sys.executable, ROOT / "tools" / "conformance", *words]
    return subprocess.run(command, cwd=ROOT / "tools", capture_output=True, text=True)


def assert_passes(checks, *words):
    halves = [name for name in checks if name in WAITING], [name for name in checks if name not in WAITING]
    with ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda half: conformance("--only", ",".join(half), *words), halves))

    for half, finished in zip(halves, runs, strict=True):
        assert finished.stdout.endswith(f"All {len(half)} checks passed.\n"), (
            finished.stdout + finished.stderr
        )
        assert finished.returncode == 0


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_worker_of_each_language_passes(language):
    if lacking := missing_program(language):
        pytest.skip(f"{lacking} is not installed")

    assert_passes(CHECKS, *conformance_worker(language))


def test_a_worker_that_uses_only_http_and_json_passes():
    # With -S, the worker can import nothing that is installed.
    worker = [sys.executable, "-S", "-m", "lib.conformance.http_worker"]
    assert_passes([name for name in CHECKS if not name.startswith("client-")], "--http", *worker)


@pytest.mark.parametrize(
    ("fault", "check", "complaint"),
    [
        ("skips-renewal", "renewal", "how its attempts have ended so far"),
        ("ignores-cancel", "cancel", "the cancellation to reach attempt 1"),
        ("rewrites-context", "untouched-context", "'by': 'the start'"),
        ("keeps-a-void-result", "lease-loss", "the attempt that counted"),
        ("misplaces-progress", "chunk-retries", "the chunks that stand"),
        ("forgets-call-ids", "client-calls", "the replies"),
    ],
)
def test_a_worker_that_breaks_one_duty_fails_that_check(fault, check, complaint):
    faulty = Path(__file__).with_name("faulty_worker.py")
    finished = conformance("--only", f"results,{check}", sys.executable, faulty, fault)

    assert (finished.returncode, finished.stderr.strip()) == (1, f"1 of 2 checks failed: {check}")
    assert complaint in finished.stdout


def test_an_output_of_the_wrong_type_fails_its_check_and_the_suite_goes_on():
    faulty = Path(__file__).with_name("faulty_worker.py")
    finished = conformance(
        "--only", "identity,large-payloads,approval", sys.executable, faulty, "drops-outputs"
    )

    assert finished.stderr.strip() == "2 of 3 checks failed: identity,large-payloads"


def test_a_worker_without_a_client_skips_the_checks_of_one():
    finished = conformance("--only", "client-calls", *PERDURE, "worker", "lib.conformance.counterpart:app")

    assert finished.returncode == 0
    assert finished.stdout.endswith("No check failed. 1 of 1 were skipped: client-calls\n")


def test_a_program_that_is_no_worker_is_told_so_with_its_output():
    finished = conformance(sys.executable, "-c", "raise SystemExit('no such module')")
    assert (finished.returncode, finished.stderr) == (
        1,
        "The worker exited with 1. It printed:\nno such module\n\n",
    )
