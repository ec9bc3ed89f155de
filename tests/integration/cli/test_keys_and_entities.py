"""The commands for keys, calls, limits on open runs and entities."""

import json
import re
import shlex
from dataclasses import dataclass, field

import pytest

from perdure import Failure, Pipeline, workflow
from tests.support.cluster import stage_when


@pytest.fixture
def file(tmp_path, key):
    """A pipeline that waits for the signal "go"."""
    path = tmp_path / "job.json"
    path.write_text(json.dumps({"name": f"job-{key}", "stages": [{"name": "go", "wait_for_signal": {}}]}))
    return path


def facts(shown):
    return dict(re.findall(r"^(\w[\w ]*?)  +(.*)$", shown.split("\n\n")[1], re.MULTILINE))


def test_a_key_finds_its_current_run_and_shows_who_waits_behind_whom(cluster, invoke, file, key):
    key = f"{key} /?<b>'\"$(x)"
    first, second = (
        invoke("start", file, "--key", key, "--if-open", "queue").stdout.strip() for _ in range(2)
    )
    assert f"has an open run, {first}" in invoke("start", file, "--key", key, code=1).stderr
    assert [line.split()[0] for line in invoke("runs", "--key", key).stdout.splitlines() if key in line] == [
        second,
        first,
    ]

    shown = invoke("show", key).stdout
    assert [facts(shown)[name] for name in ("Run", "Key", "Behind it")] == [first, key, second]
    assert facts(invoke("show", second).stdout)["Waits behind"] == first
    # The key will pass to the next run, so a suggested command has the id.
    assert f"perdure signal {first} go" in shown

    invoke("signal", key, "go")
    stage_when(cluster.client.get_run(second), "go", "WAITING_FOR_SIGNAL")
    joined = invoke("start", file, "--key", key, "--signal", "go", "--payload", "7", "--wait")
    assert (joined.stdout, "got the signal" in joined.stderr) == ("7\n", True)
    assert facts(invoke("show", key).stdout)["Run"] == second

    other = cluster.start("nobody", key=key)
    refusal = invoke("cancel", key, code=1).stderr
    assert ("several names" in refusal, other.id in refusal, second in refusal) == (True, True, True)


def test_debounced_starts_share_a_run(cluster, invoke, file, key):
    words = ["start", file, "--key", key, "--debounce", "1h", "--debounce-count", 2]
    [run_id] = {invoke(*words).stdout.strip() for _ in range(2)}
    stage_when(cluster.client.get_run(run_id), "go", "WAITING_FOR_SIGNAL")


def test_bad_input_is_refused_without_a_server(invoke, file):
    for line, message in {
        "start FILE --if-open use": "--if-open needs --key",
        "start FILE --key k --payload 1": "--payload needs --signal",
        "start FILE --key k --debounce soon": "--debounce takes seconds",
        "start FILE --key k --debounce 5 --signal go": "signal does not go with debounce",
        "call k add {": "the payload is not valid JSON",
        "entity call Cart k add tea": "the input is not valid JSON",
        "entity show entity:Cart k": "the entity's is 'Cart'",
        "entity list --prefix a": "--prefix needs",
    }.items():
        words = [file if word == "FILE" else word for word in line.split()]
        assert message in invoke(*words, "--address", "not an address", code=1).stderr


def test_a_call_prints_its_reply_or_says_how_to_get_it_later(cluster, invoke, key):
    @cluster.app.workflow
    async def doubler() -> None:
        while True:
            message = await workflow.receive("double", int)
            if message.payload < 0:
                message.refuse(Failure("too low", code="LOW"))
            else:
                message.reply(2 * message.payload)

    run = cluster.client.start(doubler, key=key)
    flag = invoke("call", key, "double", 4, "--timeout", 0, code=1).stderr.split()[-1]
    assert facts(invoke("show", key).stdout)["Unread signals"] == "1 (call double)"

    cluster.serve()
    assert invoke("call", run.id, "double", 4, flag).stdout == "8\n"
    assert "refused with LOW: too low" in invoke("call", key, "double", "--", -1, code=1).stderr


def test_a_policy_shows_its_open_runs(cluster, invoke, key):
    assert "1 open run" in invoke("policy", "put", key, "--pipeline", key, "--open-runs", 1).stdout
    cluster.callback(cluster.client.policies.delete, key)
    cluster.client.start_many([Pipeline(key).sleep("z", 600)] * 3)
    assert "1 under way, 2 waiting" in invoke("policy", "list").stdout


def test_an_entity_is_called_listed_shown_and_deleted(cluster, invoke, key):
    name, key = f"Cart-{key}", f"-eu/{key} '?"

    @cluster.app.entity(name=name)
    @dataclass
    class Cart:
        items: list[str] = field(default_factory=list)

        async def add(self, item: str) -> int:
            self.items.append(item)
            return len(self.items)

        async def hold(self) -> None:
            await workflow.wait_for_signal("go")

    def entity(command, *words, flags=(), code=0):
        return invoke("entity", command, *flags, "--", name, key, *words, code=code)

    assert "no state and no calls" in entity("show", code=1).stderr
    assert f"No worker serves entity {name!r}" in entity("send", "add", '"tea"').stderr
    cluster.serve()
    assert [entity("call", "add", '"jam"', flags=["--id", "a"]).stdout for _ in range(2)] == ["2\n"] * 2
    assert "has no method 'ad'" in entity("call", "ad", code=1).stderr
    assert key in invoke("entity", "list", name, "--prefix=-eu/").stdout
    assert f"{name}.add" in invoke("runs", f"--key={key}").stdout

    holding = entity("send", "hold").stdout.strip()
    hint = entity("delete", flags=["--timeout", 0], code=1).stderr
    shown = invoke(*shlex.split(hint.partition("it: perdure ")[2])).stdout
    state, queue, recent = re.split("\n(?:Queue|Recent calls)\n", shown)
    assert '"jam"' in state
    assert [line.split()[1] for line in queue.splitlines()[1:]] == ["hold", "(delete)"]
    assert [line.split()[1] for line in recent.splitlines()[1:]] == ["ad", "add", "add"]

    deletion = json.loads(entity("show", flags=["--json"]).stdout)["queue"][1]["id"]
    invoke("signal", holding, "go")
    cluster.client.get_run(deletion).wait(60)
    assert json.loads(entity("show", flags=["--json"]).stdout)["state"] is None
    assert "has no state" in entity("delete", code=1).stderr
