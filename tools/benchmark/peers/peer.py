"""What the benchmark needs from another engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from benchmark.workload import Speed

# Starts an engine on empty storage, loads it for so many seconds, and stops it.
Contender = Callable[[float], Speed]


@dataclass(frozen=True)
class Peer:
    """The description is printed beside the figures: it gives versions, and any setting that was changed."""

    description: str
    modes: Mapping[str, Contender]


class PeerUnavailable(Exception):
    """This machine lacks something that the peer needs. The benchmark says so, and goes on without it."""
