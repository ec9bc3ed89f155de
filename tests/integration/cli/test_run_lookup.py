import json

import pytest

from perdure import Pipeline, Stage


def shown_id(invoke, name):
    return json.loads(invoke("show", name, "--json").stdout)["id"]


@pytest.mark.slow
def test_every_command_takes_a_key_or_the_start_of_an_id(cluster, invoke, key, tmp_path):
    (more := tmp_path / "more.json").write_text('[{"name": "more", "sleep": 600}]')

    for given_key in (key, None):
        approvals = (Stage.approval(name, depends_on=[]) for name in "abc")
        run = cluster.start(Pipeline("p").add(*approvals), idempotency_key=given_key)
        name = given_key or run.id[:16]

        for command, *words in (
            ["show"],
            ["logs"],
            ["history"],
            ["signal", "go"],
            ["approve", "a"],
            ["reject", "b", "--reason", "no"],
            ["rerun"],
            ["skip", "c"],
            ["append", more],
            ["pause"],
            ["resume"],
            ["cancel"],
        ):
            invoke(command, name, *words)

        assert invoke("watch", name, code=1).stdout.endswith(f"Run {run.id} CANCELLED\n")
        assert invoke("delete", name).stdout == f"Deleted {run.id}.\n"


def test_an_ambiguous_start_lists_the_candidates_and_changes_nothing(cluster, invoke):
    runs = [cluster.start("nobody") for _ in range(2)]
    refusal = invoke("cancel", runs[0].id[:2], code=1).stderr

    assert "is ambiguous" in refusal
    assert [(run.id in refusal, run.view().status) for run in runs] == [(True, "RUNNING")] * 2


def test_text_that_is_one_runs_key_and_starts_anothers_id_is_refused(cluster, invoke):
    first = cluster.start("nobody")
    second = cluster.start("nobody", idempotency_key=first.id[:20])

    refusal = invoke("show", first.id[:20], code=1).stderr
    assert ("one run's key" in refusal, first.id in refusal, second.id in refusal) == (True, True, True)


def test_a_whole_id_names_its_run_even_if_it_is_anothers_key(cluster, invoke):
    first = cluster.start("nobody")
    second = cluster.start("nobody", idempotency_key=first.id)
    assert shown_id(invoke, first.id) == first.id

    first.cancel()
    first.delete()
    assert shown_id(invoke, first.id) == second.id


def test_an_empty_name_is_not_the_start_of_every_id(cluster, invoke):
    cluster.start("nobody")
    for command in ("cancel", "logs"):
        assert "RUN is empty" in invoke(command, "", code=1).stderr
