"""Run a graph of stages on two worker processes, and check that each ran once and in order.

    python examples/graph.py examples/graph.json

The file is a JSON object of the form {"stage": ["dependency", ...]}.
"""

import argparse
import asyncio
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from perdure import App, Client, InvalidRequest, PerdureError, Pipeline, RunView, StageStatus

Graph = dict[str, list[str]]

WORKERS = ("worker-1", "worker-2")
SLOTS_PER_WORKER = 8
PAUSE_SECONDS = 0.05

app = App()


@app.handler
async def graph_stage() -> None:
    """Real work goes here. Add a `ctx: Context` parameter, and `ctx.stage` says which stage this is."""
    await asyncio.sleep(0.02)


class BadGraph(Exception):
    pass


def read_graph(path: Path) -> Graph:
    """Read the file and check its shape. The server itself refuses unknown dependencies and cycles."""
    try:
        graph = json.loads(path.read_bytes(), object_pairs_hook=without_duplicates)
    except OSError as error:
        raise BadGraph(error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise BadGraph(f"not JSON: {error}") from None

    if not isinstance(graph, dict):
        raise BadGraph('expected an object of the form {"stage": ["dependency", ...]}')
    for stage, dependencies in graph.items():
        if not (isinstance(dependencies, list) and all(isinstance(name, str) for name in dependencies)):
            raise BadGraph(f"the dependencies of {stage!r} must be a list of stage names")
    return graph


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise BadGraph(f"duplicate key {key!r}")
    return dict(pairs)


class Cluster(ExitStack):
    """Runs `perdure` commands as child processes, and stops them in reverse order when the block ends."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._logs: dict[subprocess.Popen[bytes], Path] = {}

    def start_server(self, db: str) -> str:
        """Start a server, wait until it listens, and return its address."""
        log = self._start("server", "server", "--db", db, "--listen", "127.0.0.1:0", "--http", "off")
        while not (listening := re.search(r"listening on (\S+),", log.read_text())):
            self.pause()
        return listening[1]

    def start_workers(self, client: Client) -> None:
        """Start the workers, and wait until all of them ask for work, so that no worker has a head start."""
        script = Path(__file__).resolve()
        for name in WORKERS:
            flags = ["--address", client.address, "--worker-id", name, "--slots", str(SLOTS_PER_WORKER)]
            self._start(name, "worker", f"{script.stem}:app", *flags, cwd=script.parent)

        while not {worker.id for worker in client.workers()}.issuperset(WORKERS):
            self.pause()

    def pause(self) -> None:
        """Sleep briefly. Exit if a child process has died, so that this script never waits for a dead process."""
        time.sleep(PAUSE_SECONDS)
        for child, log in self._logs.items():
            if child.poll() is not None:
                sys.exit(f"{log.stem} ended with status {child.returncode}:\n{log.read_text().strip()}")

    def _start(self, name: str, *arguments: str, cwd: Path | None = None) -> Path:
        log = self._folder / f"{name}.log"
        with log.open("wb") as output:
            # A child in its own session does not get Ctrl-C, so the server is still there to cancel the run.
            command = [sys.executable, "-m", "perdure", *arguments]
            child = subprocess.Popen(command, cwd=cwd, stdout=output, stderr=output, start_new_session=True)

        self.callback(child.wait)
        self.callback(child.terminate)
        self._logs[child] = log
        return log


def run_graph(graph: Graph, db: str | None) -> RunView:
    labels = {"graph": uuid.uuid4().hex}
    pipeline = Pipeline("graph", labels=labels)
    for stage, dependencies in graph.items():
        pipeline.stage(stage, graph_stage, depends_on=dependencies)

    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        address = cluster.start_server(db or f"sqlite:///{folder}/graph.db")
        client = cluster.enter_context(Client(address))
        cluster.start_workers(client)

        run = client.start(pipeline)
        try:
            show_progress(client, labels, cluster)
        except SystemExit:
            # Cancel the run, or the next workers on this database would go on with it.
            with suppress(PerdureError):
                run.cancel()
            raise
        return run.view()


def show_progress(client: Client, labels: dict[str, str], cluster: Cluster) -> None:
    """Show a progress bar until the run ends. It reads the run's summary, whose cost does not grow with the stages."""
    columns = ("Stages", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task("", total=None)
        while True:
            [run] = client.runs(labels=labels)
            progress.update(bar, total=run.stage_count, completed=run.stage_count - run.open_stage_count)
            if run.is_terminal:
                return
            cluster.pause()


def violations(graph: Graph, view: RunView) -> Iterator[str]:
    """Yield a sentence for each stage that did not run exactly once, after its dependencies.

    All the times come from the server's clock, so they can be compared.
    """
    for name, dependencies in graph.items():
        stage = view.stages[name]
        if stage.status is not StageStatus.COMPLETED:
            yield f"{name!r} ended {stage.status}"
        elif len(stage.attempts) != 1:
            yield f"{name!r} ran {len(stage.attempts)} times"
        else:
            for dependency in dependencies:
                ended_at = view.stages[dependency].ended_at
                if ended_at is None or stage.attempts[0].started_at < ended_at:
                    yield f"{name!r} started before {dependency!r} had ended"


def print_summary(view: RunView) -> None:
    assert view.ended_at is not None
    seconds = (view.ended_at - view.created_at).total_seconds()
    stages = "1 stage" if view.stage_count == 1 else f"{view.stage_count} stages"
    print(f"{stages} in {seconds:.2f} s, each exactly once and only after its dependencies")

    counts = Counter(stage.attempts[0].worker for stage in view.stages.values())
    for worker in sorted({*WORKERS, *counts}):
        print(f"  {worker} ran {counts[worker]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--db", metavar="URL", help="sqlite:///... or postgresql://... (default: temporary)")
    arguments = parser.parse_args()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))

    try:
        graph = read_graph(arguments.file)
        view = run_graph(graph, arguments.db)
    except (BadGraph, InvalidRequest) as error:
        sys.exit(f"{arguments.file}: {error}")
    except PerdureError as error:
        sys.exit(str(error))

    if found := list(violations(graph, view)):
        sys.exit("\n".join(found))
    print_summary(view)


if __name__ == "__main__":
    main()
