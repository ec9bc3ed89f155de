"""`client.policies`: retries, timeouts and limits that the server enforces on matching stages."""

import builtins
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from perdure._client.drivers import (
    AsyncDriver,
    BlockingDriver,
    Call,
    CallSequence,
    SubClient,
    operation,
    pages,
)
from perdure._client.request_ids import request_id
from perdure._client.wire_enums import name_of
from perdure._definitions.arguments import Duration, seconds, sendable_labels, whole_number
from perdure._definitions.options import Retry
from perdure._definitions.stage import HandlerOrName, handler_name
from perdure._definitions.stage_options import message_fields
from perdure._shared import validation
from perdure._shared.errors import InvalidRequest, NotFound
from perdure.v1 import pipeline_pb2
from perdure.v1 import policy_service_pb2 as wire


@dataclass(frozen=True)
class Rate:
    """A rate limit: at most `count` attempts begin in any period of length `per`."""

    count: int
    per: Duration = 1


@dataclass(frozen=True)
class Breaker:
    """A circuit breaker, which opens after `failures` retryable failures in a row, and then holds stages back.

    After `cooldown`, one attempt is let through. Its success closes the breaker, and its failure opens it again.
    """

    failures: int = 5
    cooldown: Duration = 30


@dataclass(frozen=True)
class Policy:
    """Rules that the server enforces on every stage that matches the given `handler`, `pipeline` and `labels`.

    - `retry` replaces the stage's own `Retry`.
    - `timeout` applies if it is shorter than the stage's own and than those of other policies.
    - `concurrency`, `rate` and `breaker` hold stages back. They count all the matching stages together or, with
      `per_label`, count separately for each value of that label.
    - `open_runs` is the most matching runs that may be under way at once. It counts as those three do.
    """

    name: str
    _: KW_ONLY
    handler: HandlerOrName | None = None
    pipeline: str | None = None
    labels: Mapping[str, str] | None = None
    retry: Retry | None = None
    timeout: Duration | None = None
    concurrency: int | None = None
    rate: Rate | None = None
    breaker: Breaker | None = None
    per_label: str | None = None
    open_runs: int | None = None


@dataclass(frozen=True, kw_only=True)
class PolicyView(Policy):
    """A policy and its present state.

    `held` counts the stages that the policy is holding back, and `running` the attempts that count against its
    concurrency. `runs_waiting` and `runs_under_way` are the same for `open_runs`. `may_hold_more` says that `held`
    may be too low, because only 1,000 stages are checked against policies that match by pipeline or label.
    """

    held: int
    running: int
    breaker_open: bool
    runs_under_way: int = 0
    runs_waiting: int = 0
    may_hold_more: bool = False


class BasePolicies(SubClient):
    """What `Policies` and `AsyncPolicies` share."""

    @operation
    def put(self, policy: Policy) -> CallSequence[None]:
        """Create or replace the policy with this name. When this returns, the policy is in force on every server."""
        yield Call("PutPolicy", wire.PutPolicyRequest(policy=_message(policy), request_id=request_id()))

    @operation
    def list(self) -> CallSequence[builtins.list[PolicyView]]:
        """Return every policy, in order of name."""
        return (yield from _all())

    @operation
    def get(self, name: str) -> CallSequence[PolicyView]:
        """Return the policy with this name. Raise `NotFound` if there is no such policy."""
        for policy in (yield from _all()):
            if policy.name == name:
                return policy
        raise NotFound(f"there is no policy {name!r}")

    @operation
    def delete(self, name: str) -> CallSequence[None]:
        """Remove a policy, and release the stages that it holds back."""
        validation.check_name(name, "name")
        yield Call("DeletePolicy", wire.DeletePolicyRequest(name=name, request_id=request_id()))


class Policies(BasePolicies, BlockingDriver):
    """A client's policies."""


class AsyncPolicies(BasePolicies, AsyncDriver):
    """`Policies` whose methods are awaited."""


def _all() -> CallSequence[list[PolicyView]]:
    return [
        _view(each) for each in (yield from pages("ListPolicies", wire.ListPoliciesRequest(), "policies"))
    ]


def _message(policy: Policy) -> wire.Policy:
    if not isinstance(policy, Policy):
        raise InvalidRequest(f"expected a Policy(name, ...), not a {type(policy).__name__}")

    validation.check_name(policy.name, "name")
    for field in ("pipeline", "per_label"):
        if getattr(policy, field) is not None:
            validation.check_name(getattr(policy, field), field)

    options = message_fields({"timeout": policy.timeout, "retry": policy.retry})
    return wire.Policy(
        name=policy.name,
        handler=None if policy.handler is None else handler_name(policy.handler),
        pipeline=policy.pipeline,
        labels=sendable_labels(policy.labels),
        concurrency=None if policy.concurrency is None else whole_number(policy.concurrency, "concurrency"),
        rate=None if policy.rate is None else _rate(policy.rate),
        breaker=None if policy.breaker is None else _breaker(policy.breaker),
        per_label=policy.per_label,
        open_runs=None if policy.open_runs is None else whole_number(policy.open_runs, "open_runs"),
        **options,
    )


def _rate(rate: Rate) -> wire.Rate:
    if not isinstance(rate, Rate):
        raise InvalidRequest(f"rate must be a Rate, such as Rate(10, per=1), not {type(rate).__name__}")
    return wire.Rate(count=whole_number(rate.count, "rate.count"), per_seconds=seconds(rate.per, "rate.per"))


def _breaker(breaker: Breaker) -> wire.Breaker:
    if not isinstance(breaker, Breaker):
        raise InvalidRequest(
            f"breaker must be a Breaker, such as Breaker(failures=5), not {type(breaker).__name__}"
        )
    return wire.Breaker(
        failures=whole_number(breaker.failures, "breaker.failures"),
        cooldown_seconds=seconds(breaker.cooldown, "breaker.cooldown"),
    )


def _view(view: wire.PolicyView) -> PolicyView:
    policy, rate, breaker = view.policy, view.policy.rate, view.policy.breaker
    return PolicyView(
        policy.name,
        handler=policy.handler or None,
        pipeline=policy.pipeline or None,
        labels=dict(policy.labels) or None,
        retry=_retry(policy.retry) if policy.HasField("retry") else None,
        timeout=policy.timeout_seconds or None,
        concurrency=policy.concurrency or None,
        rate=Rate(rate.count, **_given(rate, per="per_seconds")) if policy.HasField("rate") else None,
        breaker=Breaker(**_given(breaker, failures="failures", cooldown="cooldown_seconds"))
        if policy.HasField("breaker")
        else None,
        per_label=policy.per_label or None,
        held=view.held,
        running=view.running,
        breaker_open=view.breaker_open,
        open_runs=policy.open_runs or None,
        runs_under_way=view.runs_under_way,
        runs_waiting=view.runs_waiting,
        may_hold_more=view.may_hold_more,
    )


def _retry(retry: pipeline_pb2.Retry) -> Retry:
    given = _given(
        retry,
        max_retries="max_retries",
        interval="interval_seconds",
        max_interval="max_interval_seconds",
        jitter="jitter",
    )
    if retry.backoff:
        given["backoff"] = name_of(pipeline_pb2.Backoff, retry.backoff).lower()
    return Retry(**given, on=retry.on or None)


def _given(message: Any, **fields: str) -> dict[str, Any]:
    """Return the message's set fields as keyword arguments. `fields` maps each keyword to its field's name.

    An unset field is left out, because the Python class has the same default as the server.
    """
    return {name: getattr(message, field) for name, field in fields.items() if message.HasField(field)}
