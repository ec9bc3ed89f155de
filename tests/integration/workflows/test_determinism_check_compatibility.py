"""The determinism check works beside mocks, libraries that change the clock, and unknown interpreters.

The check is set up once in a process, so each test has a process of its own.
"""

import json
import subprocess
import sys
from textwrap import dedent

import pytest

from perdure import App
from perdure.testing import Environment

pytestmark = pytest.mark.slow

PRELUDE = """
import json, sys

def stalls(body):
    from perdure import App, HistoryMismatch
    from perdure.testing import replay

    app = App()

    @app.workflow
    async def main():
        body()

    try:
        replay(app, json.loads(sys.argv[1]))
    except HistoryMismatch:
        return True
    return False
"""


@pytest.fixture(scope="module")
def history():
    app = App()

    @app.workflow
    async def main(): ...

    with Environment(app) as env:
        run = env.client.start(main)
        run.result(10)
        return run.history()


@pytest.fixture
def run(history, tmp_path):
    def run(program):
        command = [sys.executable, "-c", PRELUDE + dedent(program), json.dumps(history)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def test_mocks_stay_as_they_are_and_the_real_functions_are_checked_once_they_are_back(run):
    run("""
        import datetime, os, subprocess, time
        from unittest.mock import patch

        with patch("time.sleep"), patch("subprocess.Popen"), patch("os.kill") as kill:
            with patch("datetime.datetime", wraps=datetime.datetime):
                import perdure
            assert not stalls(lambda: (time.sleep(1), subprocess.Popen("true"), os.kill(0, 0)))
            assert os.kill is kill

        assert stalls(lambda: time.sleep(0)) and stalls(lambda: subprocess.Popen("true"))
        assert stalls(lambda: os.kill(os.getpid(), 0)) and stalls(datetime.datetime.now)
    """)


def test_time_machine_finds_the_real_functions_while_workflow_code_runs(run, tmp_path):
    """A fake replaces time-machine's C module, which modifies the function that it finds in `time.time`."""
    (tmp_path / "_time_machine.py").write_text("import time\npatch = lambda: time.time.__self__\n")
    run("""
        import _time_machine, time

        found = []
        assert stalls(lambda: (found.append(_time_machine.patch()), time.time()))
        assert found == [time]
    """)


def test_a_date_that_dateutil_would_complete_with_todays_stalls(run, tmp_path):
    """A fake replaces dateutil, which reads the clock whatever text it parses."""
    package = tmp_path / "dateutil" / "parser"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "__init__.py").write_text("from ._parser import parser")
    (package / "_parser.py").write_text(
        dedent("""
        from datetime import datetime

        class parser:
            def parse(self, timestr, default=None):
                parts = dict(zip(["day", "month", "year"], map(int, timestr.split("."))))
                return (default or datetime.now()).replace(**parts).date()
        """)
    )
    run("""
        from datetime import datetime
        from dateutil.parser import parser

        assert stalls(lambda: parser().parse("1.2"))
        assert not stalls(lambda: parser().parse("1.2.2030"))
        assert not stalls(lambda: parser().parse("1.2", default=datetime(2030, 1, 1)))
    """)


def test_an_interpreter_that_lacks_what_the_check_needs_is_left_alone(run):
    log = run("""
        import ctypes, logging, random, subprocess, time

        class Api(ctypes.PyDLL):
            def __getitem__(self, name):
                if name == "PyObject_Vectorcall":
                    raise AttributeError(name)
                return super().__getitem__(name)

        ctypes.pythonapi = Api(None)
        logging.basicConfig()
        assert not stalls(lambda: (time.time(), random.random()))
        assert stalls(lambda: subprocess.Popen("true"))
    """)
    assert "is not checked" in log
