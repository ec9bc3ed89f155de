from contextlib import ExitStack

import pytest

from lib.environment import ROOT
from lib.languages import LANGUAGES, conformance_worker, missing_program
from lib.processes import Process


@pytest.fixture
def stack():
    with ExitStack() as made:
        yield made


@pytest.fixture(params=LANGUAGES)
def start_worker(request, stack):
    """Gives a function that starts a conformance worker. A test that uses it runs once for each language."""
    if lacking := missing_program(request.param):
        pytest.skip(f"{lacking} is not installed")
    command = conformance_worker(request.param)

    def start(address, env=None, **settings):
        settings = {"address": address, **settings}
        variables = {f"PERDURE_{name.upper()}": str(value) for name, value in settings.items()}
        return stack.enter_context(Process(*command, env=variables | (env or {}), cwd=ROOT / "tools"))

    return start
