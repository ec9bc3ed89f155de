"""Says for which values of a policy's label its breakers are open."""

from itertools import islice
from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import RunStatus
from perdure_server.core.policies.rules import Policy, split_limiter
from perdure_server.masking.masker import Masker
from perdure_server.store import tables
from perdure_server.store.errors import Damaged
from perdure_server.views.fleet.held_stages import Excerpt
from perdure_server.views.fleet.policies import each_limiter
from perdure_server.views.reader import ViewReader

_stage, _label = tables.stages.c, tables.labels.c


class OpenBreakers(NamedTuple):
    # A value is None if no run can be found that has it, since only a run knows which secrets to mask in it.
    label_values: list[str | None]
    has_more: bool


def open_breakers(reader: ViewReader, excerpt: Excerpt) -> dict[str, OpenBreakers]:
    """Return the open breakers of each policy that has one for each value of a label, by the policy's name."""
    found = {}
    for policy in reader.limiting_policies:
        if policy.breaker and policy.per_label and excerpt.policy in ("", policy.name):
            tripped = (each.name for each in each_limiter(reader, policy.name) if each.is_tripped(policy))
            names = list(islice(tripped, excerpt.offset, excerpt.offset + excerpt.size + 1))
            values = [_masked_value(reader, policy, name) for name in names[: excerpt.size]]
            found[policy.name] = OpenBreakers(values, len(names) > excerpt.size)
    return found


def _masked_value(reader: ViewReader, policy: Policy, limiter: str) -> str | None:
    if not (value := split_limiter(limiter)[1]):
        return value

    held = sa.select(_stage.run_id).where(
        _stage.app == reader.app, _stage.limiter == limiter, _stage.ready_at.is_not(None)
    )
    labelled = sa.select(_label.owner_id).where(
        _label.app == reader.app,
        _label.kind.in_([status.value for status in RunStatus]),
        _label.key == policy.per_label,
        _label.value == value,
    )
    run_id = reader.connection.scalar(held.limit(1)) or reader.connection.scalar(labelled.limit(1))
    try:
        return Masker.of_run(reader.connection, run_id).text(value) if run_id else None
    except Damaged:
        return None
