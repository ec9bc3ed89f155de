"""Views of policies, and of what they are holding back."""

from collections import Counter
from collections.abc import Callable

import sqlalchemy as sa

from perdure import _limits as limits
from perdure.v1 import policy_service_pb2 as wire
from perdure_server.core.policies import Policy, split_gate
from perdure_server.store import bulk, tables
from perdure_server.store import policies as stored
from perdure_server.views.common import Look, fitting

_stage = tables.stages.c


def list_policies(look: Look, request: wire.ListPoliciesRequest) -> wire.ListPoliciesResponse:
    limits.check_text(request.page_token, "page_token")
    found = [data for _, name, data in stored.load(look.connection, look.app) if name > request.page_token]

    held: Counter[str] = Counter()
    at_gates = sa.select(_stage.gate, sa.func.count()).where(
        _stage.app == look.app, _stage.gate > "", _stage.ready_at.is_not(None)
    )
    for gate, count in look.connection.execute(at_gates.group_by(_stage.gate)):
        held[split_gate(gate)[0]] += count

    views = (_view(look, wire.Policy.FromString(data), held) for data in found)
    response = wire.ListPoliciesResponse(policies=fitting(views))
    if len(response.policies) < len(found):
        response.next_page_token = response.policies[-1].policy.name
    return response


def _view(look: Look, message: wire.Policy, held: Counter[str]) -> wire.PolicyView:
    policy, gates = Policy(message), stored.gates_of_policy(look.connection, look.app, message.name)
    return wire.PolicyView(
        policy=message,
        held=held[message.name],
        running=sum(len(gate.leases) for gate in gates) if policy.concurrency else 0,
        breaker_open=any(gate.is_tripped(policy) for gate in gates),
    )


def why_shut(look: Look, gate_name: str, show_time: Callable[[float], str]) -> str | None:
    """None if the gate has room."""
    definitions = bulk.select(look.connection, tables.policies, [(look.app, split_gate(gate_name)[0])])
    gates = stored.gates(look.connection, [(look.app, gate_name)])
    policy = Policy(wire.Policy.FromString(definitions[0][2])) if definitions else None
    if policy is None or not gates or gates[0].room(policy, look.now):
        return None

    gate = gates[0]
    if gate.is_tripped(policy):
        probe = (
            "a probe is running"
            if any(gate.leases.values())
            else f"a probe goes at {show_time(gate.cools_at(policy))}"
        )
        return f"its breaker is open after {gate.failures} failures in a row; {probe}"
    if policy.rate is not None and gate.start_count >= policy.rate.most:
        until = show_time(gate.starts[0][0] + policy.rate.per)
        return f"its rate of {policy.rate.most} in {policy.rate.per:g} s is used up until {until}"
    full = f"{len(gate.leases)} running, and its concurrency is {policy.concurrency}"
    for handler, _ in gate.stopping.values():
        return f"{full}; an attempt of handler {handler!r} was told to stop, and has not yet"
    return full
