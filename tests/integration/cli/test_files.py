import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lib.processes import Server
from perdure import Client, InvalidRequest, Pipeline, Poll, Retry, Stage
from perdure._definitions.stage import stage_messages
from perdure_server.cli.command_tree import cli
from perdure_server.cli.pipeline_file import check_pipeline, read_pipeline, read_stages

DOCS = (Path(__file__).parents[3] / "docs" / "reference" / "files.md").read_text()
EXAMPLE = re.search(r"```yaml\n(.*?)```", DOCS, re.DOTALL)[1]

# The start of a pipeline file. Text that is appended to it begins at line 5, column 5.
STAGE = "name: p\nstages:\n  - name: café 😀\n    handler: h\n    "

EVERYTHING = """\
name: café
labels: {shop: Zürich}
values: {limit: 5}
secrets: {token: hunter2}
result: work
stages:
  - name: work
    handler: h
    input:
      note: |
        crème
        brûlée
    depends_on: []
    run_if_failed: true
    continue_on_failure: true
    timeout: 30
    progress_timeout: 2.5
    priority: -1
    labels: {team: a}
    retry: {max_retries: 4, interval: 2, backoff: linear, max_interval: 9, jitter: false, on: [TIMEOUT]}
    poll: {path: a.0, equals: 200, interval: 3, timeout: 60, min_attempts: 2}
  - {name: review, approval: {message: Ship it?, timeout: 5}, depends_on: [work]}
  - {name: payment, wait_for_signal: {signal: paid, timeout: 6}, run_if_failed: true}
  - {name: nap, sleep: 0, labels: {team: b}}
  - {name: told, handler: h, event: true}
  - name: signoff
    approval:
"""
EVERYTHING_IN_PYTHON = (
    Pipeline(
        "café", labels={"shop": "Zürich"}, values={"limit": 5}, secrets={"token": "hunter2"}, result="work"
    )
    .stage(
        "work",
        "h",
        {"note": "crème\nbrûlée\n"},
        depends_on=[],
        run_if_failed=True,
        continue_on_failure=True,
        timeout=30,
        progress_timeout=2.5,
        priority=-1,
        labels={"team": "a"},
        retry=Retry(4, 2, "linear", 9, False, ["TIMEOUT"]),
        poll=Poll("a.0", 200, 3, 60, 2),
    )
    .approval("review", "Ship it?", timeout=5, depends_on=["work"])
    .wait_for_signal("payment", signal="paid", timeout=6, run_if_failed=True)
    .sleep("nap", 0, labels={"team": "b"})
    .event("told", "h")
    .approval("signoff")
)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def to_file(text, name="p.yaml", encoding="utf-8", newline="\n"):
        Path(name).write_text(text, encoding, newline=newline)
        return Path(name)

    return to_file


def refusal(path):
    with pytest.raises(InvalidRequest) as caught:
        check_pipeline(read_pipeline(path))
    return str(caught.value)


def first_input(path):
    return read_pipeline(path)._message.stages[0].input_json


def many_stages(count):
    return "name: p\nstages:\n" + "".join(
        f"  - {{name: s{n}, handler: h, input: [{n}]}}\n" for n in range(count)
    )


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_every_kind_and_option_means_what_it_does_in_python_however_it_is_saved(write, encoding, newline):
    path = write(EVERYTHING, encoding=encoding, newline=newline)
    assert read_pipeline(path)._message == EVERYTHING_IN_PYTHON._message

    path = write(STAGE + "retry: {intervall: 1}", encoding=encoding, newline=newline)
    assert refusal(path).startswith("p.yaml:5:13: ")


def test_the_json_schema_has_the_keys_that_the_manual_lists():
    schema = json.loads(CliRunner().invoke(cli, ["schema"]).stdout)
    stage = schema["properties"]["stages"]["items"]
    rows = re.findall(
        r"^\| (.*) \| (`.*) \|$", DOCS.partition("## Keys")[2].partition("\n## ")[0], re.MULTILINE
    )
    listed = {place: set(re.findall(r"`(\w+)`", keys)) for place, keys in rows}

    assert listed.pop("The file") == set(schema["properties"])
    any_stage = listed.pop("Any stage") | listed.pop("A stage's kind (pick one)")
    assert any_stage | listed.pop("A stage with a `handler`") == set(stage["properties"])
    assert {place.strip("`").title().replace("_", ""): keys for place, keys in listed.items()} == {
        name: set(model["properties"]) for name, model in schema["$defs"].items()
    }


def test_a_wait_that_is_added_to_the_sdk_can_be_used_in_files(write):
    path = write("[{name: a, nap: {minutes: 2}, run_if_failed: true}]")
    program = f"""
import pathlib
from perdure import Stage

def nap(cls, name: str, *, minutes: int = 1, run_if_failed: bool = False):
    return cls.sleep(name, 60 * minutes, run_if_failed=run_if_failed)

Stage.nap = classmethod(nap)
from perdure_server.cli.pipeline_file import read_stages
[stage] = read_stages(pathlib.Path("{path}"))
assert stage._message == Stage.sleep("a", 120, run_if_failed=True)._message
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("name", "encoding"), [("p.json", "utf-8-sig"), ("p.json", "utf-16"), ("p.yaml", "utf-8"), ("p", "utf-8")]
)
def test_json_is_read_as_json_whatever_the_file_is_called(write, name, encoding):
    payload = {"😀": "\0\u2028/", "<<": {"big": 2**80}, "small": 1e-7}
    listed = [
        {"name": "a", "handler": "h", "input": payload, "timeout": None, "retry": {"on": "TIMEOUT"}},
        {"name": "b", "approval": None},
    ]
    path = write(json.dumps(listed, indent="\t"), name, encoding, "\r\n")

    expected = [Stage("a", "h", payload, retry=Retry(on=["TIMEOUT"])), Stage.approval("b")]
    assert stage_messages(read_stages(path)) == stage_messages(expected)


@pytest.mark.parametrize(
    "text",
    ["NO", "on", "yes", "y", "12:30", "2030-01-31", "2030-01-31T10:00:00Z", "1_000", "0b11", "=", "1.2.3"],
)
def test_what_yaml_once_converted_stays_a_string(write, text):
    assert json.loads(first_input(write(f"{STAGE}input: {{{text}: {text}}}"))) == {text: text}


@pytest.mark.parametrize(
    ("text", "as_json"),
    [
        ("[0, -5, 1e+3, 1.5e3, 25e-2, .5, 1.0, 10.05]", "[0,-5,1000.0,1500.0,0.25,0.5,1.0,10.05]"),
        ("[!!int +5, !!int 0o17, !!int 0x1F, !!float 1e3, !!float 1.10]", "[5,15,31,1000.0,1.1]"),
        ("[true, FALSE, ~, null, 'true', '007']", '[true,false,null,null,"true","007"]'),
        (str(10**30), str(10**30)),
        ("[!!str 007, !!float 1, !!int '2', ! 3]", '["007",1.0,2,"3"]'),
        ("[&a {x: 1}, *a, &a 2, *a]", '[{"x":1},{"x":1},2,2]'),
        ("[&a {x: 1, y: 1}, {y: 2, <<: [*a, {x: 3, z: 3}]}]", '[{"x":1,"y":1},{"x":1,"y":2,"z":3}]'),
        ("{'<<': 1, none: }", '{"<<":1,"none":null}'),
        ("1\t# after a tab", "1"),
        ("1\n---\n", "1"),
    ],
)
def test_values_follow_the_core_schema(write, text, as_json):
    assert first_input(write(f"%YAML 1.2\n---\n{STAGE}input: {text}")) == as_json


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("{ip: ::1, q: ?page=2}", {"ip": "::1", "q": "?page=2"}),
        ("[:a b, ?c,:d, &e :e, *e, !!str ?f]", [":a b", "?c", ":d", ":e", ":e", "?f"]),
        ("{?a: 1, :b: 2, ? c : 3}", {"?a": 1, ":b": 2, "c": 3}),
        ('{"a" :1, "b":2, "c":}', {"a": 1, "b": 2, "c": None}),
        ('{"a" :"b, ?c"}', {"a": "b, ?c"}),
        ("{a:, :b:, c: {d:}}", {"a": None, ":b": None, "c": {"d": None}}),
        ("[&a.b 1, &a/b 2, &a_b 3, &é 4, &a:b 5, *a.b, *a/b, *a_b, *é, *a:b]", [1, 2, 3, 4, 5] * 2),
        ("[!!map &base.retry {x: 1}, {<<: *base.retry}]", [{"x": 1}, {"x": 1}]),
        ("\n      &a.b k: &c.d\n        - *a.b\n      l: *c.d", {"k": ["k"], "l": ["k"]}),
        (r'{"\ud83d\ude00": &a "\uD83D\uDE00 \\\ud83d\ude00\n :b"}', {"😀": "😀 \\😀\n :b"}),
        (r"""['\ud83d\ude00', \ud83d\ude00, "\\ud83d\\ude00"]""", [r"\ud83d\ude00"] * 3),
        ("\n\t\n      -\t1\n \t \t\n\t# A comment.\n      -\t\t2\t\n\t", [1, 2]),
    ],
)
def test_yaml_that_libyaml_alone_would_refuse_is_read(write, text, value):
    assert json.loads(first_input(write(f"{STAGE}input: {text}"))) == value


@pytest.mark.parametrize("form", ["{}", "'{}'", '"{}"', "|-\n      {}", ">-\n      {}\n    # *a.b ?c"])
def test_text_that_only_looks_like_syntax_is_unchanged(write, form):
    text = "rm *.txt &a.b ?c ::1 {d:, e:} -\tf &é"
    assert json.loads(first_input(write(f"{STAGE}input: {form.format(text)}"))) == text


@pytest.mark.parametrize(
    "place", ["input: [N]", "poll: {path: a, equals: N}", "\nvalues: {a: N}", "\nsecrets: {a: N}"]
)
@pytest.mark.parametrize(
    ("number", "cause"),
    [
        ("+4712345678", "a plus sign"),
        ("+1.5", "a plus sign"),
        ("3.10", "a trailing zero"),
        ("1234e56", "an 'e' between digits"),
        ("0x52908400", "0x or 0o"),
        ("0o644", "0x or 0o"),
        ("20300131.123456789012", "would lose digits"),
    ],
)
def test_a_number_that_would_lose_its_form_is_refused(write, place, number, cause):
    message = refusal(write(STAGE + place.replace("N", number)))
    assert cause in message
    assert number not in message


def test_an_option_that_takes_only_numbers_takes_them_in_any_form(write):
    path = write("- {name: a, handler: h, priority: +5, timeout: 1e3, retry: {interval: 0.50}}")
    expected = Stage("a", "h", priority=5, timeout=1000, retry=Retry(interval=0.5))
    assert stage_messages(read_stages(path)) == stage_messages([expected])


def test_very_deep_nesting_is_refused_without_being_scanned_to_its_end(write):
    assert re.search("nested deeper|nesting depth", refusal(write(f"{STAGE}input: {'[' * 500_000}::1")))


@pytest.mark.parametrize("on", [["Timeout"], ["timeout", "TIMEOUT"], ["card_declined", "ConnectionError"]])
def test_a_retry_takes_class_names_and_codes_of_your_own(write, on):
    assert read_pipeline(write(f"{STAGE}retry: {{on: {on}}}"))._message.stages[0].retry.on == on


def test_tabs_in_a_block_of_text_are_kept(write):
    path = write(f"{STAGE}input: |\n      a\t\n      \t\n      \t# b\n")
    assert json.loads(first_input(path)) == "a\t\n\t\n\t# b\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depend_on: []", "5:5: stages[0]: unknown key 'depend_on'; did you mean 'depends_on'?"),
        (
            "retry: {maxRetries: 1}",
            "5:13: stages[0].retry: unknown key 'maxRetries'; did you mean 'max_retries'?",
        ),
        ("poll: {zzz: 1}", "5:12: stages[0].poll: unknown key 'zzz'; the keys here are path, equals,"),
        ("handler: i", "5:5: stages[0]: the key 'handler' is given twice"),
        ("retry: 3", "5:12: stages[0].retry: expected a mapping, such as {max_retries: 3}, not a number"),
        (
            "retry: {backoff: Linear}",
            "5:22: stages[0].retry.backoff: expected fixed, linear or exponential; did",
        ),
        ("run_if_failed: no", "5:20: stages[0].run_if_failed: expected true or false, not a string"),
        ("timeout: 30s", "5:14: stages[0].timeout: expected a number of seconds"),
        (
            "depends_on: [a, 2]",
            "5:21: stages[0].depends_on[1]: expected a string, not a number; put it in quotes",
        ),
        ("labels: {v: 1.10}", "5:17: stages[0].labels.v: expected a string"),
        ("sleep: 1", "4:5: stages[0]: 'handler' does not go with 'sleep'"),
        ("event: true\n    input: 1", "6:5: stages[0]: an event takes no input"),
        ("\n  - {name: b, approval: {}, timeout: 5}", "6:29: stages[1]: 'timeout' goes inside 'approval'"),
        ("\n  - {name: b}", "6:5: stages[1]: a stage needs one of handler, approval,"),
        ("\n  - {nmae: b}", "6:6: stages[1]: unknown key 'nmae'; did you mean 'name'?"),
        ("\n  - {name: b, aproval: {}}", "6:15: stages[1]: unknown key 'aproval'; did you mean 'approval'?"),
        ("\n  - {name: , sleep: 1}", "6:5: stages[1]: 'name' needs a value"),
        (
            "\n  - {name: b, sleep: }",
            "6:22: stages[1].sleep: expected a number of seconds, such as 90, not null",
        ),
        ("priority: high\n    timeout: long", "5:15: stages[0].priority: expected a whole number"),
        ("retry: {on: [TIMEOUT, 500]}", "5:27: stages[0].retry.on[1]: expected a string"),
        ("retry: {on: [timeout]}", "5:18: stages[0].retry.on[0]: codes must match exactly; write TIMEOUT"),
        ("retry: {on: ' LEASE_LOST.'}", "5:17: stages[0].retry.on[0]: codes must match exactly; write LEASE"),
        ("retry:\n      on: TIMEOUT, LEASE_LOST", "6:11: stages[0].retry.on[0]: several codes go in a list"),
        ("input: &a {tries: 1}\n    retry: *a", "6:12: stages[0].retry: unknown key 'tries'"),
        ("input: {zip: 007}", "5:18: stages[0].input.zip: a number with a leading zero is ambiguous"),
        ("input: [1, .nan]", "5:16: stages[0].input[1]: JSON can't hold this number"),
        ("input: 1e999", "5:12: stages[0].input: JSON can't hold this number"),
        ("input: " + "9" * 5000, "5:12: stages[0].input: the integer has too many digits"),
        ("input: {200: ok}", "5:13: stages[0].input: a key must be a string; put it in quotes"),
        ("input: !!binary aGk=", "5:12: stages[0].input: '!' begins a tag"),
        ("input: !!set {a: 1}", "5:12: stages[0].input: '!' begins a tag"),
        ("input: {note: Hello, world}", "5:26: stages[0].input: read as a key with no value"),
        ("input: {id:42}", "5:13: stages[0].input: read as a key with no value"),
        ("input: #fff", "5:12: stages[0]: '#' begins a comment"),
        ("input:\n      id:\xa042", "6:7: stages[0].input: a no-break or wide space"),
        ("input: a\u2028b", "5:13: a control character must be an escape"),
        ("input: &a [*a]", "5:16: stages[0].input[0]: the alias is inside its own anchor"),
        (r'input: [&a.b ::1, "\ud83d\ude00", 007]', "5:39: stages[0].input[2]: a number with a leading"),
        ("input: [&a.b 1, *a/b]", "5:21: stages[0].input[1]: '*' begins an alias, but no such anchor"),
        ("input: *.txt", "5:12: stages[0].input: '*' begins an alias, but no such anchor"),
        (r'input: "\ud83d"', "5:15: not valid YAML: found invalid Unicode character escape code; an escape"),
        ("input: {drive: C:}", "5:21: not valid YAML: found unexpected ':'; put text that ends with ':'"),
        ("input: [C:, D]", "5:14: not valid YAML: found unexpected ':'; put text that ends with ':'"),
        ("input: " + "[" * 500, "5:112: stages[0].input[0][0]"),
        ("input: 1\n\ttimeout: 1", "6:1: not valid YAML: a tab can't indent"),
        ("input: 'open\n\n", "7:1: not valid YAML: found unexpected end of stream, while scanning a quoted"),
        ("input: 1\n---\nname: q", "6:1: a second document begins here"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_in_yaml_is_refused_with_its_place(write, text, message):
    assert refusal(write(STAGE + text)).startswith(f"p.yaml:{message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '"retry": {"intervall": 1}',
            "3:11: stages[1].retry: unknown key 'intervall'; did you mean 'interval'?",
        ),
        ('"retry": 3', "3:10: stages[1].retry: expected a mapping"),
        ('"depends_on": ["a", 2]', "3:21: stages[1].depends_on[1]: expected a string"),
        ('"n\\u0061me": "c"', "3:1: stages[1]: the key 'name' is given twice"),
        ('"input": [[], {"x": NaN}]', "3:21: stages[1].input[1].x: JSON can't hold this number"),
        ('"\\ud800": 1', "3:1: stages[1]: unknown key '\\ud800'"),
        ('"labels": {"\\ud800": 1}', "3:11: stages[1].labels["),
        ('"input": [1,]', "3:12: not valid JSON: "),
        ('"input": \u201ca\u201d', "3:10: not valid JSON: a string needs straight double quotes"),
        ('"input":\xa01', "3:9: not valid JSON: this is a no-break or wide space"),
        ("// note", "3:1: not valid JSON: it has no comments"),
    ],
)
def test_a_mistake_in_json_is_refused_with_its_place(write, text, message):
    first = '{"name": "p", "stages": [{"name": "é\\":[{", "sleep": 1},\n{"name": "b", "handler": "h",\n'
    assert refusal(write(first + text + "}]}", "p.json")).startswith(f"p.json:{message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "p.yaml is empty"),
        ("# To do.\n", "p.yaml:1:1: expected a mapping with name and stages, not null"),
        ("\n```yaml\nname: p\n```\n", "p.yaml:2:1: this is a Markdown code fence"),
        ("name: p", "p.yaml:1:1: 'stages' is missing"),
        ("%YAML 1.1\n---\nname: p", "p.yaml:1:1: only YAML 1.2 is read"),
        ("name: p\nresult: é", "p.yaml:2: this is not UTF-8 text"),
    ],
)
def test_a_file_that_holds_no_pipeline_says_why(write, text, message):
    assert refusal(write(text, encoding="latin-1")).startswith(message)


@pytest.mark.parametrize(
    "secrets",
    [
        "hunter2",
        "[hunter2]",
        "{token:hunter2}",
        "{token: a,hunter2}",
        "{token: *hunter2}",
        "{token: &hunter2 }",
        "{token: !hunter2 }",
        "{token: !!int hunter2}",
        "{token: @hunter2}",
        '{token: "\\qhunter2"}',
        "{token: hunter2, token: hunter2}",
        "{token: [hunter2, .nan]}",
        "\n  token: #hunter2",
        "\n  token: hunter2: x",
        "\ntoken: hunter2",
    ],
)
def test_no_error_shows_a_secret(write, secrets):
    assert "hunter2" not in refusal(write(f"{STAGE}\nsecrets: {secrets}\n"))


@pytest.mark.parametrize("level", ["[{0}, {0}, {0}, {0}]", "{{a: {0}, b: {0}, <<: {0}}}"])
def test_an_alias_bomb_is_refused_without_being_expanded(write, level):
    levels = "".join(f"      - &a{n + 1} {level.format(f'*a{n}')}\n" for n in range(40))
    assert "stages[0].input: aliases expand this far past" in refusal(
        write(f"{STAGE}input:\n      - &a0 {{x: y}}\n{levels}")
    )


def test_aliases_that_are_each_small_enough_cannot_add_up_past_a_request(write):
    others = "".join(f"  - {{name: s{n}, handler: h, input: *big}}\n" for n in range(1000))
    assert "aliases expand the file past" in refusal(write(f"{STAGE}input: &big {'x' * 2**20}\n{others}"))


def test_a_file_past_the_limit_is_refused_without_being_parsed(write):
    path = write(STAGE + "input: [" + "0," * 2**24)
    assert "over the limit of 33554432 bytes (32 MiB)" in refusal(path)

    with path.open("ab") as file:
        file.truncate(2**30)
    assert "far over a request's limit of 32 MiB" in refusal(path)
    path.unlink()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depends_on: [b]\n  - {name: b, sleep: 1}", "depends_on makes a cycle"),
        ("depends_on: [nowhere]", "depends_on names no stage 'nowhere'"),
        ("\n  - {name: café 😀, sleep: 1}", "the name is already taken"),
        ("\nresult: nowhere", "result names no stage 'nowhere'"),
        ("poll: {interval: 600}", "poll.timeout (300) is below poll.interval (600)"),
        ("input: " + "x" * 2**21, "over the limit of 2097152 bytes"),
        ("\nvalues: {a: &a " + "x" * 2**19 + ", b: *a}", "the context is"),
    ],
    ids=lambda text: text[:24],
)
def test_a_check_refuses_what_a_server_would(write, text, message):
    assert message in refusal(write(STAGE + text))


def test_the_documented_example_passes_the_check_and_its_misspelling_is_refused_as_shown(write):
    checked = CliRunner().invoke(cli, ["start", str(write(EXAMPLE)), "--check"])
    assert checked.exit_code == 0, checked.output

    misspelt = write(EXAMPLE.replace("max_retries", "max_retrys"), "order.yaml")
    assert f"perdure: {refusal(misspelt)}\n" in DOCS


def test_libraries_are_loaded_only_when_they_are_needed(write):
    program = f"""
import sys, pathlib
from perdure_server.cli.pipeline_file import check_pipeline, read_pipeline
print(sorted(sys.modules.keys() & {{"yaml", "watchfiles", "sqlalchemy", "pydantic"}}))
check_pipeline(read_pipeline(pathlib.Path("{write(EXAMPLE)}")))
print(sorted(sys.modules.keys() & {{"yaml", "watchfiles", "sqlalchemy"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n['yaml']\n"


@pytest.mark.slow
def test_the_largest_pipeline_loads_and_starts(write, tmp_path):
    pipeline = read_pipeline(write(many_stages(100_000)))
    with Server(f"sqlite:///{tmp_path}/a.db") as server, Client(server.address, timeout=120) as client:
        client.start(pipeline)
        assert [run.stage_count for run in client.runs()] == [100_000]
    assert "100001 stages are over the limit of 100000" in refusal(write(many_stages(100_001)))
