"""No run begins while as many runs are under way as an `open_runs` limit allows.

A limit applies from the moment that its change has been carried out, until it is next changed.
"""

from perdure.v1.policy_service_pb2 import Policy
from perdure_server.store import bulk, tables
from tests.simulation.coordination.checks.change import is_under_way
from tests.simulation.timeline import require

_SETTLED = (
    f"SELECT definition FROM {tables.policies.name} "
    f"WHERE name NOT IN (SELECT name FROM {tables.policy_changes.name}) ORDER BY name"
)


def check(change, connection):
    begun = [
        run
        for run in change.commit.runs.values()
        if is_under_way(run) and not is_under_way(change.before(run.id))
    ]
    for (definition,) in bulk.execute(connection, _SETTLED, fetch=True) if begun else ():
        policy = Policy.FromString(definition)
        for group in {_group(policy, run) for run in begun if policy.open_runs} - {None}:
            counted = [
                run.id
                for run in change.stored.runs.values()
                if is_under_way(run) and _group(policy, run) == group
            ]
            require(len(counted) <= policy.open_runs, "an open_runs limit is exceeded:", policy.name, counted)
            change.tally["open_runs limits reached"] += len(counted) == policy.open_runs


def _group(policy, run):
    """Return the value of the label by which the policy counts the run, or None if the policy does not match it."""
    matches = policy.pipeline in ("", run.name) and dict(policy.labels).items() <= run.labels.items()
    return run.labels.get(policy.per_label, "") if matches else None
