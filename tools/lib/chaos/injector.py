"""Injects faults, several at a time, until each kind has hit running handlers often enough."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from random import Random
from typing import Self

from lib.chaos.deployment import Deployment, Node
from lib.chaos.faults import Kind, kinds_for
from lib.chaos.injection import Injection
from lib.chaos.ledger import Reader

# Each kind of fault is injected about once in this time.
_ROUND_SECONDS = 11
# The estimate of the time left is multiplied by this, since some faults hit nothing or wait for a target.
_SLACK = 1.3
_MOST_AT_ONCE = 4
# The faults are paced by the progress of the runs, but may get this many hits ahead.
_HEAD_START_HITS = 15


class FaultInjector:
    """Injects faults from a thread for the length of an `async with` block.

    The seed sets the faults' order, targets and lengths, but which targets have work at a given moment depends on the
    machine's timing.
    """

    def __init__(
        self,
        deployment: Deployment,
        ledger: Reader,
        seed: int,
        least_hits: int,
        share_done: Callable[[], float],
    ) -> None:
        self.kinds = kinds_for(deployment)
        self.injections: dict[str, list[Injection]] = {kind.name: [] for kind in self.kinds}
        self.least_hits = least_hits

        self._deployment = deployment
        self._ledger = ledger
        self._share_done = share_done
        self._random = Random(seed)
        self._gap = _ROUND_SECONDS / len(self.kinds)
        self._stopped = threading.Event()
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE + 1)
        self._tasks: list[Future[None]] = []

    def hits(self, kind: Kind) -> list[Injection]:
        return [injection for injection in self.injections[kind.name] if injection.handlers_hit]

    def shortfalls(self) -> list[str]:
        counts = {kind.name: len(self.hits(kind)) for kind in self.kinds}
        return [f"{name}: only {count}" for name, count in counts.items() if count < self.least_hits]

    def seconds_left(self) -> float:
        """Estimate how long it will take until every kind of fault has hit often enough."""
        # Count only faults that are over. An active fault may still turn out to have had no effect, as when no write
        # fails while the disk is full.
        counts = (sum(injection.is_over for injection in self.hits(kind)) for kind in self.kinds)
        missing = sum(max(self.least_hits - count, 0) for count in counts)
        return missing * self._gap * _SLACK

    def delays(self) -> list[tuple[float, float]]:
        """Return the spans of time in which a fault may have delayed a task on its way to a handler."""
        delaying = [kind for kind in self.kinds if kind.delays_tasks]
        return [(each.began_at, each.ended_at) for kind in delaying for each in self.injections[kind.name]]

    async def __aenter__(self) -> Self:
        self._tasks.append(self._threads.submit(self._inject_until_stopped))
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stop injecting, and wait until every fault is undone.

        The callers' event loop must keep running meanwhile. Otherwise an answer that was sent before a restore
        would be written to the ledger long after the restore, and the checks would not count it as lost with the
        data.
        """
        self._stopped.set()
        await asyncio.to_thread(self._join)

    def _join(self) -> None:
        self._tasks[0].exception()
        self._threads.shutdown()
        for task in self._tasks:
            task.result()

    def _inject_until_stopped(self) -> None:
        while not self._stopped.wait(self._random.uniform(0, 2 * self._gap)):
            random = Random(self._random.getrandbits(64))
            kinds = random.sample(self.kinds, len(self.kinds))
            while not self._inject_one_of(kinds, random) and not self._stopped.wait(0.05):
                pass

    def _inject_one_of(self, kinds: list[Kind], random: Random) -> bool:
        """Inject one fault if that is possible now, and return whether one was injected.

        Among the kinds that have a target with running handlers, choose the kind with the fewest hits. Skip a kind
        that is more than two hits ahead of another.
        """
        in_force = sum(not each.is_over for injections in self.injections.values() for each in injections)
        if in_force >= _MOST_AT_ONCE or self._is_ahead_of_the_work() or not self.shortfalls():
            return False

        hits = {kind.name: len(self.hits(kind)) for kind in kinds}
        for kind in sorted(kinds, key=lambda kind: hits[kind.name]):
            if hits[kind.name] > min(hits.values()) + 2:
                break
            if targets := [node for node in kind.targets if self._is_useful_target(kind, node)]:
                self._inject(kind, random.choice(targets), random)
                return True
        return False

    def _is_ahead_of_the_work(self) -> bool:
        """Return whether the share of the required hits that is done is ahead of the share of the runs that is done.

        On a slow machine, faults at full pace would leave no time for any run to finish.
        """
        earned = self._share_done() * self.least_hits * len(self.kinds) + _HEAD_START_HITS
        return sum(min(len(self.hits(kind)), self.least_hits) for kind in self.kinds) > earned

    def _is_useful_target(self, kind: Kind, node: Node) -> bool:
        if node.is_down or any(each.node is node and not each.is_over for each in self.injections[kind.name]):
            return False
        return (
            self._ledger.in_flight({each.process.pid for each in self._deployment.workers_depending_on(node)})
            > 0
        )

    def _inject(self, kind: Kind, node: Node, random: Random) -> None:
        injections = self.injections[kind.name]
        injection = Injection(
            node, len(injections) + 1, self._deployment, self._ledger, random, self._stopped
        )
        injections.append(injection)

        def apply() -> None:
            try:
                kind.apply(injection)
            finally:
                injection.ended_at = time.time()
                injection.is_active.set()
                self._log(kind, injection)

        self._tasks.append(self._threads.submit(apply))
        # Wait until the fault is active. Before that, the next injection could not tell that this node is down.
        injection.is_active.wait()

    def _log(self, kind: Kind, injection: Injection) -> None:
        began = datetime.fromtimestamp(injection.began_at).time().isoformat("milliseconds")
        seconds = injection.ended_at - injection.began_at
        with (injection.node.folder / "faults.log").open("a") as log:
            log.write(
                f"{began} {kind.name} ({injection.node.name}) for {seconds:.1f} s, hit {injection.handlers_hit}\n"
            )
