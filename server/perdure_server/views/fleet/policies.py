"""Serves ListPolicies: each policy, with the numbers of stages that it lets run and holds back."""

from collections.abc import Iterator

import sqlalchemy as sa

from perdure._shared import validation
from perdure.v1 import policy_service_pb2 as wire
from perdure_server.core.policies.limiter import Limiter
from perdure_server.core.policies.rules import Policy, limiters_of
from perdure_server.store import tables
from perdure_server.store.queries import coordination
from perdure_server.store.queries import policies as stored
from perdure_server.views.fleet.hold_counts import HoldCounts
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import fitting

_LIMITERS_PER_READ = 500
_limiter = tables.limiters.c


def list_policies(reader: ViewReader, request: wire.ListPoliciesRequest) -> wire.ListPoliciesResponse:
    validation.check_text(request.page_token, "page_token")
    found = [
        data for _, name, data in stored.load(reader.connection, reader.app) if name > request.page_token
    ]

    holds = HoldCounts(reader)
    views = (_view(reader, holds, wire.Policy.FromString(data)) for data in found)
    response = wire.ListPoliciesResponse(policies=fitting(views))
    if len(response.policies) < len(found):
        response.next_page_token = response.policies[-1].policy.name
    return response


def _view(reader: ViewReader, holds: HoldCounts, message: wire.Policy) -> wire.PolicyView:
    policy = Policy(message)
    view = wire.PolicyView(policy=message, held=holds.of_policy(message.name))
    view.may_hold_more = holds.may_hold_more(message.name)
    if policy.open_runs:
        queue = tables.admission_queues.c
        totals = sa.select(sa.func.sum(queue.held), sa.func.sum(queue.waiting))
        under_way, waiting = reader.connection.execute(
            totals.where(coordination.is_queue_of_policy(reader.app, message.name))
        ).one()
        view.runs_under_way, view.runs_waiting = under_way or 0, waiting or 0
    for limiter in each_limiter(reader, message.name):
        view.running += len(limiter.leases) if policy.concurrency else 0
        view.breaker_open |= limiter.is_tripped(policy)
    return view


def each_limiter(reader: ViewReader, policy_name: str) -> Iterator[Limiter]:
    """Yield a policy's limiters, reading a few at a time, since there is one for each value of its label."""
    first, end = limiters_of(policy_name)
    query = sa.select(_limiter.app, _limiter.name).where(_limiter.app == reader.app, _limiter.name < end)
    query = query.order_by(_limiter.name).limit(_LIMITERS_PER_READ)

    remaining = _limiter.name >= first
    while keys := [(app, name) for app, name in reader.connection.execute(query.where(remaining))]:
        yield from stored.limiters(reader.connection, keys)
        remaining = _limiter.name > keys[-1][1]
