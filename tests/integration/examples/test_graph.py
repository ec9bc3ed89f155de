import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta

import pytest

import perdure
from examples import graph
from lib.environment import ROOT

SCRIPT = ROOT / "examples" / "graph.py"
SAMPLE = ROOT / "examples" / "graph.json"


def run_script(*arguments, script=SCRIPT):
    return subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, timeout=120)


def stages_by_worker(done, total):
    assert done.returncode == 0, done.stderr
    assert re.match(rf"{total} stages in [\d.]+ s, each exactly once", done.stdout)
    counts = [int(count) for count in re.findall(r"worker-\d ran (\d+)", done.stdout)]
    assert sum(counts) == total
    return counts


@pytest.mark.slow
def test_two_workers_share_a_wide_graph(db, tmp_path):
    middle = {f"part-{number}": ["split"] for number in range(200)}
    file = tmp_path / "wide.json"
    file.write_text(json.dumps({"join": list(middle), **middle, "split": []}))

    first, second = stages_by_worker(run_script(file, "--db", db), total=202)

    assert first > 0
    assert second > 0


@pytest.mark.slow
def test_a_copy_of_the_script_runs_the_sample_saved_with_a_bom_and_crlf(tmp_path):
    script = shutil.copy(SCRIPT, tmp_path / "my_graph.py")
    file = tmp_path / "windows.json"
    file.write_text(SAMPLE.read_text(), encoding="utf-8-sig", newline="\r\n")

    stages_by_worker(run_script(file, script=script), total=len(json.loads(SAMPLE.read_text())))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(None, "No such file", id="missing"),
        pytest.param(b'{"a": [],}', "not JSON.*line 1", id="not JSON"),
        pytest.param(b'{"caf\xe9": []}', "not JSON.*utf-8", id="not Unicode"),
        pytest.param(b'["a"]', "expected an object", id="not an object"),
        pytest.param(b'{"a": [], "b": "a"}', "'b' must be a list", id="not a list"),
        pytest.param(b'{"a": [1]}', "'a' must be a list of stage names", id="not a name"),
        pytest.param(b'{"a": [], "a": []}', "duplicate key 'a'", id="duplicate"),
        pytest.param(b'{"a": ["ghost"]}', "'a'.*'ghost'", id="unknown dependency"),
        pytest.param(b'{"a": ["b"], "b": ["a"]}', "cycle.*'a'.*'b'", id="cycle"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, content, cause):
    file = tmp_path / "bad.json"
    if content is not None:
        file.write_bytes(content)

    done = run_script(file)

    assert (done.returncode, done.stdout) == (1, "")
    [message] = done.stderr.splitlines()
    assert re.match(f"{re.escape(str(file))}: .*{cause}", message)


def test_a_server_that_cannot_start_says_why():
    done = run_script(SAMPLE, "--db", "nonsense")

    assert done.returncode == 1
    assert "server ended" in done.stderr
    assert "sqlite:///" in done.stderr


def test_the_check_catches_a_stage_that_ran_twice_too_early_or_not_to_its_end(tmp_path):
    with perdure.embedded(graph.app, f"sqlite:///{tmp_path}/db") as client:
        pipeline = perdure.Pipeline("two").stage("a", graph.graph_stage).stage("b", graph.graph_stage)
        view = client.start(pipeline).wait(timeout=60)

    def violations_if_b_had(**changes):
        stages = {**view.stages, "b": replace(view.stages["b"], **changes)}
        return list(graph.violations({"a": [], "b": ["a"]}, replace(view, stages=stages)))

    [attempt] = view.stages["b"].attempts
    early = replace(attempt, started_at=view.stages["a"].ended_at - timedelta(milliseconds=1))

    assert violations_if_b_had() == []
    assert violations_if_b_had(attempts=[attempt, attempt]) == ["'b' ran 2 times"]
    assert violations_if_b_had(attempts=[early]) == ["'b' started before 'a' had ended"]
    assert violations_if_b_had(status=perdure.StageStatus.FAILED) == ["'b' ended FAILED"]
