"""Starts servers with the worker under test, and controls that worker's blocking handlers through files."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lib.conformance.assertions import WAIT_SECONDS, eventually
from lib.environment import ROOT
from lib.processes import Process, Server, Worker, wait_until
from lib.proxy import BreakRule, Proxy
from perdure import Client, Pipeline, Run

WORKER_ID = "under-test"
LISTED_QUEUES = ("first", "second")
SHORT_LEASE = 2
_LONG_LEASE = 30


class NoWorker(Exception):
    """The program never asks for work, so no check could pass."""


class Hold:
    """Controls one handler that blocks, such as `hold`.

    The handler and the check tell each other what has happened by creating files in a folder, as
    docs/reference/conformance.md describes.
    """

    def __init__(self, parent: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=parent))

    def input(self, **fields: Any) -> dict[str, Any]:
        return {"folder": str(self._folder), **fields}

    def has_started(self, attempt: int = 1) -> bool:
        return (self._folder / f"started-{attempt}").exists()

    def await_start(self, attempt: int = 1) -> None:
        eventually(lambda: self.has_started(attempt), f"attempt {attempt} to start")

    def release(self, attempt: int = 1) -> None:
        (self._folder / f"go-{attempt}").touch()

    def finish(self, attempt: int = 1) -> None:
        self.release(attempt)
        eventually((self._folder / f"finished-{attempt}").exists, f"attempt {attempt} to finish")

    def reason(self, attempt: int = 1) -> str:
        """Return the reason that the handler was given for its cancellation, or "" if it has not been cancelled."""
        path = self._folder / f"stopped-{attempt}"
        return path.read_text().strip() if path.exists() else ""

    def await_reason(self, attempt: int = 1, seconds: float = WAIT_SECONDS) -> str:
        return eventually(
            lambda: self.reason(attempt), f"the cancellation to reach attempt {attempt}", seconds
        )


class _HttpServer(Server):
    """A server that also keeps its HTTP port across restarts."""

    def start(self) -> None:
        super().start()
        assert self.url is not None
        self.http_address = self.url.partition("://")[2]
        self._flags += ("--http", self.http_address)


class Harness(ExitStack):
    """A server, a client and the worker under test.

    The worker reaches the server through a proxy, which a check can silence or cut. With `over_http`, the proxy
    leads to the server's HTTP port.
    """

    def __init__(self, command: Sequence[str], over_http: bool) -> None:
        super().__init__()
        self._command, self.over_http = command, over_http
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="perdure-conformance-")))
        self.db = f"sqlite:///{self.folder}/perdure.db"
        self.blob_folder = self.folder / "blobs"
        self.worker: Process | None = None
        self._counterpart: Worker | None = None

    def serve(self, *flags: object, **access: Any) -> None:
        flags += ("--blobs", self.blob_folder)
        server = _HttpServer(self.db, *flags) if self.over_http else Server(self.db, "--http", "off", *flags)
        self.server = self.enter_context(server)
        # The server's address for the worker under test, behind the proxy.
        self.worker_target = server.http_address if isinstance(server, _HttpServer) else server.address
        self.proxy = self.enter_context(Proxy(self.worker_target))
        self.client = self.enter_context(
            Client(self.server.address, **{"api_key": "", "tls": False, **access})
        )

    def start_worker(self, **settings: object) -> Process:
        settings = {
            "address": self.proxy.address,
            "worker_id": WORKER_ID,
            "queues": " ".join(LISTED_QUEUES),
            "slots": 50,
            "drain_seconds": 30,
            **settings,
        }
        variables = {f"PERDURE_{name.upper()}": str(value) for name, value in settings.items()}
        self.worker = worker = self.enter_context(Process(*self._command, env=variables))

        try:
            wait_until(lambda: self.client.workers() or not worker.alive, "the worker to ask for work")
        except TimeoutError as error:
            raise NoWorker(f"{str(error).capitalize()}. It printed:\n{worker.output}") from None
        if not worker.alive:
            raise NoWorker(f"The worker exited with {worker.wait()}. It printed:\n{worker.output}")
        return worker

    def start_counterpart(self) -> None:
        """Start the Python worker whose workflow and entity a client calls, unless it is running."""
        if self._counterpart is None:
            worker = Worker("lib.conformance.counterpart:app", self.server.address, cwd=ROOT / "tools")
            self._counterpart = self.enter_context(worker)

    def run(
        self, handler: str, input: Any = None, values: Mapping[str, Any] | None = None, **options: Any
    ) -> Run[Any]:
        return self.client.start(Pipeline(handler, values=values).stage(handler, handler, input, **options))

    def hold(self) -> Hold:
        return Hold(self.folder)

    def holding(self, **fields: Any) -> tuple[Run[Any], Hold]:
        """Start a run of the handler `hold`, and wait until the handler has begun."""
        hold = self.hold()
        run = self.run("hold", hold.input(**fields))
        hold.await_start()
        return run, hold

    @contextmanager
    def losing_replies(self, marker: str) -> Iterator[None]:
        """Lose the reply to each request that contains `marker`, until the block ends and two more were sent."""
        self.proxy.break_rule = rule = BreakRule(marker.encode(), delivered=True)
        try:
            yield
            before = rule.matches
            eventually(lambda: rule.matches >= before + 2, "the request to be repeated")
        finally:
            self.proxy.break_rule = None


class HarnessPool(ExitStack):
    """Gives each check a harness. Checks share a harness where they can, since starting one takes a second or two."""

    def __init__(self, command: Sequence[str], over_http: bool) -> None:
        super().__init__()
        self._command, self._over_http = command, over_http
        self._shared: dict[float, Harness] = {}
        self._dedicated: list[Harness] = []
        self._in_use: list[Harness] = []
        self.callback(self.clean_up, discard_shared=True)

    @property
    def shared(self) -> Harness:
        return self._get_shared(_LONG_LEASE)

    @property
    def with_short_leases(self) -> Harness:
        return self._get_shared(SHORT_LEASE)

    def dedicated(self, lease_seconds: float = _LONG_LEASE, **settings: object) -> Harness:
        harness = self.empty()
        harness.serve("--lease-seconds", lease_seconds)
        harness.start_worker(**settings)
        return harness

    def empty(self) -> Harness:
        """Return a harness in which the check starts the server and the worker itself."""
        self._dedicated.append(harness := Harness(self._command, self._over_http))
        self._in_use.append(harness)
        return harness

    def worker_output(self) -> str:
        return "".join(harness.worker.output for harness in dict.fromkeys(self._in_use) if harness.worker)

    def clean_up(self, *, discard_shared: bool) -> None:
        """Close the harnesses of the check that has just ended.

        A failed check may have left its worker in any state, so pass `discard_shared` to close the shared
        harnesses too.
        """
        if discard_shared:
            self._dedicated += self._shared.values()
            self._shared = {}
        while self._dedicated:
            self._dedicated.pop().close()
        self._in_use = []

    def _get_shared(self, lease_seconds: float) -> Harness:
        if lease_seconds not in self._shared:
            self._shared[lease_seconds] = self.dedicated(lease_seconds)
            self._dedicated.pop()
        self._in_use.append(self._shared[lease_seconds])
        return self._shared[lease_seconds]
