"""One fault that is injected into one node, and the number of running handlers that it hit."""

import threading
import time
from math import inf
from random import Random

from lib.chaos.deployment import Deployment, Node
from lib.chaos.ledger import Reader


class Injection:
    def __init__(
        self,
        node: Node,
        number: int,
        deployment: Deployment,
        ledger: Reader,
        random: Random,
        stopped: threading.Event,
    ) -> None:
        self.node = node
        # Counts the injections of this kind of fault, from 1.
        self.number = number
        self.deployment = deployment
        self.random = random
        self.began_at, self.ended_at = time.time(), inf
        self.is_active = threading.Event()
        self.handlers_hit = 0

        self._ledger = ledger
        self._stopped = stopped
        self._pids = {worker.process.pid for worker in deployment.workers_depending_on(node)}

    @property
    def is_over(self) -> bool:
        return self.ended_at < inf

    def mark_active(self) -> None:
        """Record that the fault has taken effect, and count the handlers that it hits.

        Those are the handlers that the ledger shows as running, on the workers that depend on the faulty node.
        """
        self.handlers_hit = self._ledger.in_flight(self._pids)
        self.is_active.set()

    def count_only_if(self, took_effect: object) -> None:
        if not took_effect:
            self.handlers_hit = 0

    def wait_between(self, shortest: float, longest: float) -> None:
        """Wait for a random number of seconds in this range, or until the injector is stopped."""
        self._stopped.wait(self.random.uniform(shortest, longest))
