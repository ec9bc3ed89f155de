from itertools import product
from random import Random

import pytest

import perdure
from perdure import App, Pipeline
from perdure_server.views.runs import listing


@pytest.mark.parametrize("most_looked_at", [3, 5_000])
@pytest.mark.slow
def test_every_mix_of_filters_lists_exactly_the_runs_that_match_newest_first(db, monkeypatch, most_looked_at):
    monkeypatch.setattr(listing, "_MOST_RUNS_SCANNED", most_looked_at)
    random, made = Random(1), []

    with perdure.embedded(App(), db) as client:
        for _ in range(40):
            name, status = random.choice("pq"), random.choice(["RUNNING", "PAUSED", "CANCELLED"])
            labels = {key: random.choice("01") for key in "ab"}
            run = client.start(Pipeline(name, labels=labels).stage("s", "h"))
            if status != "RUNNING":
                run.pause()
            if status == "CANCELLED":
                run.cancel()
            made.insert(0, (run.id, name, status, labels))

        all_statuses = [None, ["PAUSED"], ["RUNNING", "CANCELLED"], ["FAILED"]]
        for name, statuses, labels in product(
            [None, "p"], all_statuses, [{}, {"a": "0"}, {"a": "1", "b": "0"}]
        ):
            expected = [
                run_id
                for run_id, its_name, status, its_labels in made
                if name in (None, its_name)
                and status in (statuses or [status])
                and labels.items() <= its_labels.items()
            ]
            for limit in (None, 2):
                listed = client.runs(name=name, status=statuses, labels=labels, limit=limit)
                assert [run.id for run in listed] == expected[:limit], (name, statuses, labels)


def test_runs_are_listed_by_the_start_of_their_id_and_by_when_they_started(cluster):
    views = [cluster.start(Pipeline("by time").stage("s", "h")).view() for _ in range(20)]
    ids = [view.id for view in reversed(views)]

    for index, view in enumerate(reversed(views)):
        after = cluster.client.runs(name="by time", created_after=view.created_at)
        before = cluster.client.runs(created_after=views[0].created_at, created_before=view.created_at)
        assert ([run.id for run in after], [run.id for run in before]) == (ids[: index + 1], ids[index + 1 :])
        assert [run.id for run in cluster.client.runs(id_prefix=view.id[:16])] == [view.id]
