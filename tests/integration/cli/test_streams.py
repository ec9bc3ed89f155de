import json
import signal

import httpx

from lib.processes import PERDURE, Process, wait_until
from perdure import Pipeline, Retry, Stage
from tests.integration.cli.terminal import Terminal
from tests.support.streams import chunks_of


def emitted(*values, stream=""):
    return [{"stream": stream, "value_json": json.dumps(value)} for value in values]


def finished(cluster, key, chunks):
    run = cluster.start(key, idempotency_key=key)
    cluster.raw.succeed(cluster.raw.lease(key), notes={"chunks": chunks})
    return run


def test_strings_run_on_and_other_values_get_a_line_of_json(cluster, invoke, key):
    chunks = emitted("Let me ", "look.", {"tool": "wétter"}, 7, "It is\tsunny.\r", "\nBye")
    run = finished(cluster, key, chunks + emitted("aside", stream="notes"))

    result = invoke("stream", key)
    assert (result.stdout, result.stderr) == ('Let me look.\n{"tool": "wétter"}\n7\nIt is\tsunny.\nBye\n', "")
    assert invoke("stream", run.id, "notes").stdout == "aside\n"
    assert invoke("stream", key, "--after", 7).output == ""
    assert list(map(json.loads, invoke("stream", key, "--json", "--after", 5).stdout.splitlines())) == [
        {"offset": 6, "value": "\nBye", "stage": key, "is_reset": False}
    ]


def test_control_characters_are_spelled_out_even_if_a_sequence_is_split(cluster, invoke, key):
    value = {"\x1b[2J": "\x9b\x7f\u202e"}
    finished(cluster, key, emitted("\x1b", "[2J", "\x9b31m\x07", "true\r", "false\b\u202e", value))

    text, line = invoke("stream", key).stdout.splitlines()
    assert text == r"\x1b[2J\x9b31m\x07true\rfalse\x08\u202e"
    assert (line.isprintable(), json.loads(line)) == (True, value)
    assert all(map(str.isprintable, invoke("stream", key, "--json").stdout.split("\n")))


def test_a_reset_is_announced_between_the_withdrawn_text_and_its_replacement(cluster, invoke, key):
    stages = [Stage(name, key, depends_on=[], retry=Retry(1, 0.001)) for name in ("answer", "other")]
    run = cluster.start(Pipeline("p").add(*stages))
    tasks = cluster.raw.ready(key)
    cluster.raw.heartbeat(tasks["answer"], chunks=emitted("It ", "is \x1b"))
    cluster.raw.succeed(tasks["other"], notes={"chunks": emitted("(meanwhile)")})

    with Terminal("stream", run.id, "--address", cluster.address, columns=120) as terminal:
        terminal.wait_for("(meanwhile)")
        cluster.raw.fail(tasks["answer"], retryable=True)
        cluster.raw.succeed(cluster.raw.lease(key), notes={"chunks": emitted("It is sunny.")})
        assert terminal.wait() == 0
        assert "\x1b" not in terminal.raw
        assert terminal.lines == [
            r"It is \x1b(meanwhile)",
            r"[perdure: stage 'answer' runs again, which withdraws its last 7 characters, from 'It is \x1b' on]",
            "It is sunny.",
        ]

    assert invoke("stream", run.id).stdout == "(meanwhile)It is sunny.\n"
    assert invoke("stream", run.id, "--after", 3).stdout.splitlines() == [
        "[perdure: stage 'answer' runs again, which withdraws its output from offset 1 on]",
        "It is sunny.",
    ]
    reset = json.loads(invoke("stream", run.id, "--after", 3, "--json").stdout.splitlines()[0])
    assert reset == {"offset": 4, "value": 1, "stage": "answer", "is_reset": True}
    assert invoke("stream", run.id, "--after", 99).stdout.splitlines() == [
        "[perdure: the database has gone back, or --after is past the end, "
        "so everything above is withdrawn, and the stream begins again]",
        "(meanwhile)It is sunny.",
    ]


def test_a_run_that_did_not_complete_gives_exit_code_1_and_says_why(cluster, invoke, key):
    run = cluster.start(Pipeline("p").stage("a", key, retry=None))
    cluster.raw.report(
        cluster.raw.lease(key), failure={"message": "broke"}, notes={"chunks": emitted("Half")}
    )

    result = invoke("stream", run.id, code=1)
    assert (result.stdout, result.stderr.split()[0], "broke" in result.stderr) == ("Half\n", "FAILED", True)
    assert "there is no run" in invoke("stream", key, code=1).stderr
    invoke("stream", run.id, "--after", -1, code=2)


def test_the_other_streams_are_named_by_show_and_when_a_stream_is_empty(cluster, invoke, key):
    silent = finished(cluster, f"{key}-silent", [])
    assert invoke("stream", silent.id).output == "Stream 'output' is empty.\n"
    assert "Streams" not in invoke("show", silent.id).stdout

    finished(cluster, key, emitted(1, stream="answer") + emitted(2, stream="notes"))
    result = invoke("stream", key, "--json")
    assert (result.stdout, result.stderr) == (
        "",
        "Stream 'output' is empty. The run's streams are: answer, notes\n",
    )
    assert f"Streams answer, notes (perdure stream {key} answer)" in " ".join(
        invoke("show", key).stdout.split()
    )


def test_a_stream_that_stays_empty_is_explained_and_still_followed_until_ctrl_c(cluster, key):
    run = cluster.start(key)
    cluster.raw.heartbeat(task := cluster.raw.lease(key), chunks=emitted(1, stream="notes"))

    with Process(*PERDURE, "stream", run.id, "--address", cluster.address) as following:
        following.wait_for_output("Stream 'output' is empty so far. The run's streams are: notes\n")
        cluster.raw.heartbeat(task, chunks=emitted("at last"))
        following.wait_for_output("at last")
        following.send(signal.SIGINT)
        assert (following.wait(), following.output.splitlines()[1:]) == (130, ["at last"])


def test_a_signed_address_sends_its_signal_or_follows_its_stream(cluster, invoke, key):
    run = cluster.start(Pipeline("p").stage("a", key).wait_for_signal("paid"), idempotency_key=key)
    cluster.raw.succeed(cluster.raw.lease(key), notes={"chunks": emitted("hello")})

    def url(*flags):
        return invoke("url", key, *flags).stdout.removesuffix("\n")

    assert httpx.post(url("--signal", "paid", "--expires-in", "1h"), json=5, trust_env=False).is_success
    assert run.wait(60).stages["paid"].output == 5
    events = httpx.get(url("--stream", "output"), trust_env=False).text.splitlines()
    assert [chunk.value for chunk in chunks_of(events)] == ["hello"]

    brief = url("--stream", "output", "--expires-in", "0.001")
    wait_until(lambda: httpx.get(brief, trust_env=False).status_code == 403)
    invoke("url", key, code=2)
    invoke("url", key, "--signal", "paid", "--stream", "output", code=2)
    assert "--expires-in takes" in invoke("url", key, "--signal", "a", "--expires-in", "soon", code=1).stderr
