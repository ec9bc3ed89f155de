"""The `perdure policy` commands, which manage the limits and rules that the server applies to runs."""

from typing import Annotated, Any

import typer

from perdure import Breaker, Client, InvalidRequest, Policy, PolicyView, Rate, Retry
from perdure._definitions.arguments import optional_seconds, seconds
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.option_values import parse_duration, parse_labels
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, AsJson, Labels, Timeout
from perdure_server.cli.render.output import escaped, print_json, print_lines, table
from perdure_server.wording import policy_settings

commands = typer.Typer(help="Set retries, timeouts and limits on the server.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The policy's name.")]


def _time(text: str) -> Any:
    return typer.Option(metavar="TIME", help=text)


@commands.command()
def put(
    name: Name,
    handler: Annotated[str | None, typer.Option(help="Only this handler.")] = None,
    pipeline: Annotated[str | None, typer.Option(help="Only runs of this name.")] = None,
    labels: Labels = None,
    open_runs: Annotated[
        int | None, typer.Option(help="The most runs under way at once. The others wait for their turn.")
    ] = None,
    concurrency: Annotated[int | None, typer.Option(help="The most attempts at once.")] = None,
    rate: Annotated[str | None, typer.Option(metavar="COUNT/TIME", help="As in 10/1s or 500/h.")] = None,
    breaker: Annotated[
        int | None,
        typer.Option(metavar="FAILURES", help="Open the breaker after this many failures in a row."),
    ] = None,
    cooldown: Annotated[str | None, _time("How long the breaker stays open. By default 30s.")] = None,
    per_label: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="Apply the limits separately to each value of this label."),
    ] = None,
    max_retries: Annotated[int | None, typer.Option(help="Override the stages' own retry option.")] = None,
    retry_interval: Annotated[
        str | None, _time("The first delay, with --max-retries. By default 1s.")
    ] = None,
    timeout: Annotated[str | None, _time("The longest that an attempt may take.")] = None,
    address: Address = DEFAULT_ADDRESS,
) -> None:
    """Create or replace a policy. It is in force by the time the command ends."""
    if cooldown is not None and breaker is None:
        raise InvalidRequest("--cooldown needs --breaker")
    if retry_interval is not None and max_retries is None:
        raise InvalidRequest("--retry-interval needs --max-retries")

    policy = Policy(
        name,
        handler=handler,
        pipeline=pipeline,
        labels=parse_labels(labels),
        retry=None
        if max_retries is None
        else Retry(max_retries, parse_duration(retry_interval or "1", "--retry-interval")),
        timeout=parse_duration(timeout, "--timeout"),
        concurrency=concurrency,
        rate=None if rate is None else _rate(rate),
        breaker=None if breaker is None else Breaker(breaker, parse_duration(cooldown or "30", "--cooldown")),
        per_label=per_label,
        open_runs=open_runs,
    )
    with Client(address, timeout=DEFAULT_TIMEOUT) as client:
        client.policies.put(policy)
    typer.echo(escaped(f"Policy {name!r} is in force: {_limits(policy)}."))


@commands.command("list")
def list_all(
    as_json: AsJson = False, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT
) -> None:
    """List the policies, with how many stages and runs each is holding back."""
    with Client(address, timeout=timeout) as client:
        policies = client.policies.list()

    if as_json:
        print_json(policies)
    elif policies:
        print_lines(table(["NAME", "MATCHES", "RUNNING", "HELD", "RUNS", "SETS"], map(_row, policies)))
    else:
        typer.echo("No policies.", err=True)


@commands.command()
def delete(name: Name, address: Address = DEFAULT_ADDRESS, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Remove a policy, and release the stages and runs that it holds back."""
    with Client(address, timeout=timeout) as client:
        client.policies.delete(name)
    typer.echo(escaped(f"Deleted {name!r}."))


def _rate(text: str) -> Rate:
    count, _, per = (part.strip() for part in text.partition("/"))
    if not (count.isascii() and count.isdigit()):
        raise InvalidRequest(f"--rate takes COUNT/TIME, as in 10/1s or 500/h, not {text!r}")
    is_bare_unit = not per or per.isalpha()
    return Rate(int(count), per=parse_duration(f"1{per}" if is_bare_unit else per, "--rate"))


def _row(view: PolicyView) -> list[str]:
    matches = [f"{field} {value}" for field in ("handler", "pipeline") if (value := getattr(view, field))]
    matches += [f"{key}={value}" for key, value in (view.labels or {}).items()]
    running = str(view.running) if view.concurrency else "-"
    runs = f"{view.runs_under_way} under way, {view.runs_waiting} waiting" if view.open_runs else "-"
    sets = _limits(view) + (f" ({_open_breaker(view)})" if view.breaker_open else "")
    held = f"{view.held}+" if view.may_hold_more else str(view.held)
    return [view.name, ", ".join(matches) or "everything", running, held, runs, sets]


def _open_breaker(view: PolicyView) -> str:
    if view.per_label:
        return (
            f"the breaker is OPEN for at least one {view.per_label}; the dashboard's Policies page says which"
        )
    return "the breaker is OPEN"


def _limits(policy: Policy) -> str:
    rate, breaker = policy.rate, policy.breaker
    phrases = policy_settings(
        open_runs=policy.open_runs,
        concurrency=policy.concurrency,
        rate=(rate.count, seconds(rate.per, "per")) if rate else None,
        breaker=(breaker.failures, seconds(breaker.cooldown, "cooldown")) if breaker else None,
        per_label=policy.per_label,
        max_retries=policy.retry.max_retries if policy.retry else None,
        timeout=optional_seconds(policy.timeout, "timeout"),
    )
    return ", ".join(phrases)
