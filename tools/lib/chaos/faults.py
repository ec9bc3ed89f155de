"""The kinds of fault. Each does its harm, lets it last, and mends it."""

import resource
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from lib.chaos import data_loss_faults
from lib.chaos.deployment import LEASE_SECONDS, Deployment, Node
from lib.chaos.injection import Strike
from lib.chaos.proxy_process import Relay
from lib.nginx import Nginx
from lib.proxy import Proxy, Tripwire

FULL_DISK = "A full disk is RLIMIT_FSIZE, set on the running server with prlimit and lifted again."

# Longer than PostgreSQL lets a frozen server keep its locks.
_LONG_FREEZE_SECONDS = 23
# The limit holds for the server's log too, which must go on.
_ROOM_FOR_THE_LOG = 16 * 1024
_OUTAGE = "database is unavailable"


class Kind(NamedTuple):
    name: str
    targets: Sequence[Node]
    inflict: Callable[[Strike], None]
    # It can keep a granted task from its handler for longer than the lease.
    delays_tasks: bool = False


def kinds_for(deployment: Deployment) -> list[Kind]:
    servers, workers = deployment.servers, deployment.workers
    kinds = [
        Kind("SIGKILL a server", servers, _kill),
        Kind("SIGSTOP a server", servers, _freeze_server, delays_tasks=True),
        Kind("SIGKILL a worker", workers, _kill),
        Kind("SIGSTOP a worker", workers, _freeze_worker, delays_tasks=True),
        Kind("cut connections to servers", [*servers, *workers], _cut_callers),
        Kind("silence connections to servers", [*servers, *workers], _silence_callers, delays_tasks=True),
    ]
    if proxies := list(deployment.nginx_of.values()):
        kinds += [Kind("SIGKILL nginx", proxies, _kill), Kind("reload nginx", proxies, _reload)]

    if deployment.database is None:
        kinds.append(Kind("fill the disk", servers, _fill_disk))
        if deployment.loses_data:
            kinds.append(Kind("restore a backup", servers, data_loss_faults.restore_backup))
        return kinds

    kinds += [
        Kind("crash PostgreSQL", [deployment.database], _kill),
        Kind("cut connections to PostgreSQL", servers, _cut_database),
        Kind("silence connections to PostgreSQL", servers, _silence_database, delays_tasks=True),
    ]
    if deployment.loses_data:
        kinds += [
            Kind(
                "promote a standby that was behind", [deployment.database], data_loss_faults.promote_standby
            ),
            Kind("restore a dump", [deployment.database], data_loss_faults.restore_dump),
        ]
    return kinds


def _kill(strike: Strike) -> None:
    node = strike.node
    node.is_down = True
    node.inspect()
    node.process.kill()
    strike.land()

    strike.last(0, 0.3)
    node.restart()
    node.is_down = False


def _reload(strike: Strike) -> None:
    nginx = strike.node.process
    assert isinstance(nginx, Nginx)
    nginx.reload()
    strike.land()


def _freeze_server(strike: Strike) -> None:
    if strike.deployment.database and strike.number % 10 == 0:
        _freeze(strike, _LONG_FREEZE_SECONDS, _LONG_FREEZE_SECONDS)
    else:
        _freeze(strike, 0.2, LEASE_SECONDS + 1)


def _freeze_worker(strike: Strike) -> None:
    _freeze(strike, LEASE_SECONDS - 1, LEASE_SECONDS + 3)


def _freeze(strike: Strike, shortest: float, longest: float) -> None:
    node = strike.node
    node.is_down = True
    node.process.send(signal.SIGSTOP)
    strike.land()

    strike.last(shortest, longest)
    node.process.send(signal.SIGCONT)
    node.is_down = False


def _cut_callers(strike: Strike) -> None:
    """Replies are lost first, so that callers must repeat what was already done."""
    links = _callers_links(strike)
    for link in links:
        link.dropping_replies = True
    strike.land()

    strike.last(0, 0.3)
    strike.count_only_if(sum(link.cut() for link in links))
    for link in links:
        link.dropping_replies = False


def _silence_callers(strike: Strike) -> None:
    if strike.node in strike.deployment.workers:
        _silence(strike, _callers_links(strike), LEASE_SECONDS + 0.5, LEASE_SECONDS + 2.5)
    else:
        _silence(strike, _callers_links(strike), 0.5, LEASE_SECONDS + 1)


def _cut_database(strike: Strike) -> None:
    """At the worst moment: by turns, commits never arrive, or go through with nobody told."""
    link = strike.deployment.database_links[strike.node]
    link.arm(Tripwire(b"COMMIT\0", delivered=strike.number % 2 == 0))
    strike.land()

    strike.last(0.3, 0.8)
    strike.count_only_if(link.disarm())
    link.cut()


def _silence_database(strike: Strike) -> None:
    _silence(strike, [strike.deployment.database_links[strike.node]], 0.5, LEASE_SECONDS + 1)


def _silence(strike: Strike, links: Sequence[Proxy | Relay], shortest: float, longest: float) -> None:
    with ExitStack() as silences:
        for link in links:
            silences.enter_context(link.silence())
        strike.land()

        strike.last(shortest, longest)
        if strike.number % 3 == 0:
            for link in links:
                link.cut()


def _fill_disk(strike: Strike) -> None:
    node, server = strike.node, strike.node.process
    node.is_down = True
    log = server.output
    usual = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (len(log) + _ROOM_FOR_THE_LOG, usual[1]))
    strike.land()

    strike.last(0.5, 2)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, usual)
    strike.count_only_if(_OUTAGE in server.output[len(log) :])
    node.is_down = False


def _callers_links(strike: Strike) -> Sequence[Proxy]:
    """One worker's ways to every server, or everyone's way to one server."""
    node, deployment = strike.node, strike.deployment
    return node.links if node in deployment.workers else deployment.links_to(node)
