"""The examples at the end of each command's help."""

import typer

# Each command's examples, by the command's name without `perdure`. A test checks that every example parses.
_EXAMPLES = {
    "": ["runs --status running", "show order-42", "approve order-42 review", "show --help"],
    "dev": ["dev", "dev shop:app"],
    "server": ["server", "server --db postgresql://perdure@db/perdure --retention 30d"],
    "worker": ["worker shop:app", "worker shop:app --address perdure.internal:7420 --slots 20"],
    "replay": ["replay shop:app"],
    "runs": [
        "runs --status failed --since 1h",
        "runs --name order --label shop=eu --json",
        "runs --key acct-7",
    ],
    "show": ["show order-42", "show 065f1c0e2a9b --all", "show order-42 --json --exit-status"],
    "watch": ["watch order-42"],
    "stream": ["stream order-42", "stream order-42 answer", "stream order-42 --json --after 120"],
    "logs": ["logs order-42 --follow", "logs order-42 --stage charge --tail 20", "logs --level warning"],
    "workers": ["workers"],
    "versions": ["versions"],
    "history": ["history order-42 > order-42.json"],
    "start": [
        "start order.yaml --idempotency-key order-42",
        "start sync.yaml --key acct-7 --if-open queue",
        """start session.yaml --key u-1 --signal click --payload '{"page": 3}'""",
        "start reindex.yaml --key tenant-1 --debounce 10s --debounce-longest 1m",
        "start order.yaml --wait",
        "start order.yaml --check",
    ],
    "schema": ["schema > pipeline.schema.json"],
    "signal": ["""signal order-42 payment '{"cents": 1999}' --id payment-7"""],
    "call": ["""call basket-7 add '{"sku": "tea"}' --id request-9 --timeout 1m"""],
    "approve": [
        "approve order-42 review --comment 'Checked with the customer'",
        "approve order-42 review --began-at 2030-01-02T15:41:18.204913Z",
    ],
    "reject": ["reject order-42 review --reason 'Over the limit'"],
    "url": ["url order-42 --signal payment", "url order-42 --stream output --expires-in 1h"],
    "cancel": ["cancel order-42", "cancel order-42 --force", "cancel --name import --label tenant=acme"],
    "pause": ["pause order-42"],
    "resume": ["resume order-42"],
    "rerun": [
        "rerun order-42",
        "rerun order-42 charge --dry-run",
        "rerun --failed-handler charge --since 2h",
        "rerun --status failed --yes --json",
    ],
    "skip": ["skip order-42 notify"],
    "append": ["append order-42 more-stages.yaml"],
    "delete": ["delete order-42"],
    "entity": ["entity list Cart", "entity show Cart c-7"],
    "entity list": ["entity list", "entity list Cart --prefix eu/"],
    "entity show": ["entity show Cart c-7", "entity show Cart c-7 --json"],
    "entity call": ["""entity call Cart c-7 add '{"sku": "tea"}' --id request-9"""],
    "entity send": ["entity send Cart c-7 expire --delay 1h"],
    "entity delete": ["entity delete Cart c-7"],
    "schedule": ["schedule put nightly report.yaml --cron @daily", "schedule list"],
    "schedule put": [
        "schedule put nightly report.yaml --cron '30 2 * * *' --timezone Europe/Berlin",
        "schedule put sync sync.yaml --every 300 --overlap queue",
    ],
    "schedule list": ["schedule list"],
    "schedule show": ["schedule show nightly --limit 5"],
    "schedule upcoming": ["schedule upcoming nightly --count 3"],
    "schedule pause": ["schedule pause nightly"],
    "schedule resume": ["schedule resume nightly"],
    "schedule trigger": ["schedule trigger nightly"],
    "schedule backfill": ["schedule backfill nightly 2030-01-01T00:00Z 2030-01-08T00:00Z"],
    "schedule delete": ["schedule delete nightly"],
    "blob": ["blob put scan.pdf", "blob get sha256:9f86d081... scan.pdf"],
    "blob put": ["blob put scan.pdf", "blob put - --keep 7d"],
    "blob get": ["blob get sha256:9f86d081... scan.pdf", "blob get sha256:9f86d081... - > scan.pdf"],
    "policy": ["policy put partner --handler send --concurrency 5", "policy list"],
    "policy put": [
        "policy put partner --handler send --rate 10/1s --per-label customer",
        "policy put flaky --handler charge --breaker 5 --cooldown 2m",
        "policy put imports --pipeline import --open-runs 2 --per-label tenant",
    ],
    "policy list": ["policy list"],
    "policy delete": ["policy delete partner"],
    "webhook": ["webhook put pushes --verify github --start build", "webhook deliveries pushes"],
    "webhook put": [
        "webhook put pushes --verify github --start build --secret-env GITHUB_SECRET",
        "webhook put paid --verify stripe --start order --key data.object.id --signal paid --secret-file s.txt",
    ],
    "webhook list": ["webhook list"],
    "webhook deliveries": ["webhook deliveries pushes"],
    "webhook delete": ["webhook delete pushes"],
    "key": ["key create --role admin", "key list"],
    "key create": ["key create --role worker --name 'shop workers'", "key create --db sqlite:///perdure.db"],
    "key list": ["key list"],
    "key revoke": ["key revoke 5f1c0e2a9b7d4c36"],
    "db": ["db backup monday.db"],
    "db migrate": ["db migrate --db postgresql://perdure@db/perdure"],
    "db backup": ["db backup monday.db --db sqlite:///perdure.db"],
    "db show": ["db show 0663fd164f0db459947ffbf6f0 --db sqlite:///perdure.db"],
    "db rekey": ["db rekey --db sqlite:///perdure.db --encryption-key-file perdure.key"],
    "db restore": ["db restore monday.db --db sqlite:///restored.db"],
}


def add_examples(group: typer.Typer, path: str = "") -> None:
    group.info.epilog = _epilog(path)
    for command in group.registered_commands:
        assert command.callback is not None
        command.epilog = _epilog(f"{path} {command.name or command.callback.__name__}")
    for member in group.registered_groups:
        assert member.typer_instance is not None
        add_examples(member.typer_instance, f"{path} {member.name}")


def _epilog(path: str) -> str | None:
    lines = [f"$ perdure {example}" for example in _EXAMPLES.get(path.strip(), [])]
    return "\n".join(["Examples:", *lines]) if lines else None
