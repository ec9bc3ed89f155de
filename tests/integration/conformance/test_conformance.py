import subprocess
import sys
from pathlib import Path

import pytest

from lib.conformance.cli import CHECKS
from lib.environment import ROOT
from lib.languages import LANGUAGES, conformance_worker, missing_program
from lib.processes import PERDURE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def conformance(*words):
    command = [sys.executable, ROOT / "tools" / "conformance", *words]
    return subprocess.run(command, cwd=ROOT / "tools", capture_output=True, text=True)


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_worker_of_each_language_passes(language):
    if lacking := missing_program(language):
        pytest.skip(f"{lacking} is not installed")

    finished = conformance(*conformance_worker(language))
    assert finished.stdout.endswith(f"All {len(CHECKS)} checks passed.\n"), finished.stdout + finished.stderr
    assert finished.returncode == 0


@pytest.mark.parametrize(
    ("fault", "check", "complaint"),
    [
        ("skips-renewal", "renewal", "how its attempts have ended so far"),
        ("ignores-cancel", "cancel", "the cancellation to reach attempt 1"),
        ("rewrites-context", "untouched-context", "'by': 'the start'"),
        ("keeps-a-void-result", "lease-loss", "the attempt that counted"),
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
