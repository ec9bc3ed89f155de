"""The kinds of fault. Each function applies its fault, waits for a random time, and undoes the fault."""

import resource
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from lib.chaos import data_loss_faults
from lib.chaos.deployment import LEASE_SECONDS, Deployment, Node
from lib.chaos.injection import Injection
from lib.chaos.proxy_process import ProxyProcess
from lib.nginx import Nginx
from lib.proxy import BreakRule, Proxy

FULL_DISK = "A full disk is RLIMIT_FSIZE, set on the running server with prlimit and lifted again."

# Every tenth freeze of a server on PostgreSQL lasts this long. That exceeds the 20 s after which PostgreSQL ends an
# idle transaction and frees its locks.
_LONG_FREEZE_SECONDS = 23
# A full disk is imitated by a limit on file size. That limit also applies to the server's log, so it leaves the log
# this many bytes to grow.
_ROOM_FOR_THE_LOG = 16 * 1024
_OUTAGE = "database is unavailable"


class Kind(NamedTuple):
    name: str
    targets: Sequence[Node]
    apply: Callable[[Injection], None]
    # Whether the fault can delay a leased task on its way to a handler for longer than the lease.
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


def _kill(injection: Injection) -> None:
    node = injection.node
    node.is_down = True
    node.collect_output()
    node.process.kill()
    injection.mark_active()

    injection.wait_between(0, 0.3)
    node.restart()
    node.is_down = False


def _reload(injection: Injection) -> None:
    nginx = injection.node.process
    assert isinstance(nginx, Nginx)
    nginx.reload()
    injection.mark_active()


def _freeze_server(injection: Injection) -> None:
    if injection.deployment.database and injection.number % 10 == 0:
        _freeze(injection, _LONG_FREEZE_SECONDS, _LONG_FREEZE_SECONDS)
    else:
        _freeze(injection, 0.2, LEASE_SECONDS + 1)


def _freeze_worker(injection: Injection) -> None:
    _freeze(injection, LEASE_SECONDS - 1, LEASE_SECONDS + 3)


def _freeze(injection: Injection, shortest: float, longest: float) -> None:
    node = injection.node
    node.is_down = True
    node.process.send(signal.SIGSTOP)
    injection.mark_active()

    injection.wait_between(shortest, longest)
    node.process.send(signal.SIGCONT)
    node.is_down = False


def _cut_callers(injection: Injection) -> None:
    """Drop replies for a moment and then cut the connections, so that callers retry calls that took effect."""
    links = _callers_links(injection)
    for link in links:
        link.dropping_replies = True
    injection.mark_active()

    injection.wait_between(0, 0.3)
    injection.count_only_if(sum(link.cut() for link in links))
    for link in links:
        link.dropping_replies = False


def _silence_callers(injection: Injection) -> None:
    if injection.node in injection.deployment.workers:
        _silence(injection, _callers_links(injection), LEASE_SECONDS + 0.5, LEASE_SECONDS + 2.5)
    else:
        _silence(injection, _callers_links(injection), 0.5, LEASE_SECONDS + 1)


def _cut_database(injection: Injection) -> None:
    """Cut the connections to PostgreSQL at a COMMIT.

    The injections alternate: in one the commit never arrives, and in the next it goes through and only its reply is
    lost.
    """
    link = injection.deployment.database_links[injection.node]
    link.set_break_rule(BreakRule(b"COMMIT\0", delivered=injection.number % 2 == 0))
    injection.mark_active()

    injection.wait_between(0.3, 0.8)
    injection.count_only_if(link.clear_break_rule())
    link.cut()


def _silence_database(injection: Injection) -> None:
    _silence(injection, [injection.deployment.database_links[injection.node]], 0.5, LEASE_SECONDS + 1)


def _silence(
    injection: Injection, links: Sequence[Proxy | ProxyProcess], shortest: float, longest: float
) -> None:
    with ExitStack() as silences:
        for link in links:
            silences.enter_context(link.silence())
        injection.mark_active()

        injection.wait_between(shortest, longest)
        if injection.number % 3 == 0:
            for link in links:
                link.cut()


def _fill_disk(injection: Injection) -> None:
    node, server = injection.node, injection.node.process
    node.is_down = True
    log = server.output
    usual = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (len(log) + _ROOM_FOR_THE_LOG, usual[1]))
    injection.mark_active()

    injection.wait_between(0.5, 2)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, usual)
    injection.count_only_if(_OUTAGE in server.output[len(log) :])
    node.is_down = False


def _callers_links(injection: Injection) -> Sequence[Proxy]:
    """Return a worker's proxies to every server or, if the target is a server, all proxies to that server."""
    node, deployment = injection.node, injection.deployment
    return node.links if node in deployment.workers else deployment.links_to(node)
