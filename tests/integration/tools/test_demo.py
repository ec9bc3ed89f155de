import re
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from lib.environment import ROOT
from lib.processes import Process, wait_until


class Demo(Process):
    """The demo, with `folder` as its current and its temporary folder, and a record of its children."""

    def __init__(self, folder):
        self.folder = folder
        self.children = set()
        super().__init__(sys.executable, ROOT / "tools" / "demo", cwd=folder, env={"TMPDIR": str(folder)})

    def watch_until(self, condition):
        def look():
            with suppress(psutil.NoSuchProcess):
                self.children.update(psutil.Process(self.pid).children(recursive=True))
            return condition()

        wait_until(look, seconds=150)

    def finish(self):
        self.watch_until(lambda: not self.alive)
        return self.wait()

    def leftovers(self):
        return [child for child in self.children if child.is_running()] + list(self.folder.iterdir())


@pytest.fixture
def demo(tmp_path):
    with Demo(tmp_path) as demo:
        yield demo
        demo.watch_until(lambda: True)

    for child in demo.children:
        with suppress(psutil.NoSuchProcess):
            child.kill()


def test_the_run_completes_although_the_server_and_then_the_worker_are_killed(demo):
    assert demo.finish() == 0, demo.output

    story = [
        r"charge +RETRY_SCHEDULED +failed +retry 1 of 3",
        r"kill -9 \d+: the server",
        r"charge +COMPLETED",
        r"pack +RUNNING \d/6",
        r"kill -9 \d+: worker-1",
        r"pack +RUNNING \d/6 +lost, running .*worker-2",
        r"insure +COMPLETED",
        r"ship +COMPLETED",
        r"\nRun COMPLETED in [\d.]+ s: 6 stages, \d+ attempts \(1 failed, [1-9] lost to a crash\)\.\n\Z",
    ]
    assert re.search(".*".join(story), demo.output, re.DOTALL), demo.output
    assert "\x1b" not in demo.output

    killed = {int(pid) for pid in re.findall(r"kill -9 (\d+)", demo.output)}
    assert killed < {child.pid for child in demo.children}
    assert demo.leftovers() == []


@pytest.mark.parametrize(
    ("number", "moment"),
    [(signal.SIGTERM, "Starting a server"), (signal.SIGINT, "Started an order")],
    ids=["SIGTERM while the server starts", "Ctrl-C while stages run"],
)
def test_a_signal_ends_the_demo_and_leaves_nothing_behind(demo, number, moment):
    demo.watch_until(lambda: moment in demo.output and any(child.is_running() for child in demo.children))
    demo.send(number)

    assert demo.finish() == 128 + number
    assert "Traceback" not in demo.output
    assert demo.leftovers() == []
