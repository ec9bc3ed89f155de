"""The graph of a run, read back from its picture."""

import asyncio
import html
import re
from random import Random

import pytest

from lib.processes import Server, wait_until
from perdure import Context, Pipeline, Stage
from tests.support.cluster import stage_when
from tests.support.web import get


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with Server(f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db") as server:
        yield server


def columns(cluster, run):
    """The captions of the boxes, from left to right."""
    found = {}
    picture = get(cluster.server, f"/runs/{run.id}").html
    for x, title in re.findall(r'transform="translate\((\d+) .*?<title>(.*?):', picture, re.DOTALL):
        found.setdefault(int(x), set()).add(html.unescape(title))
    return [found[x] for x in sorted(found)]


def test_appended_stages_stand_between_their_appender_and_what_waits_for_it(cluster):
    @cluster.handler
    def split(ctx: Context):
        ctx.append(
            Stage("a", "nobody", depends_on=[]), Stage("b", "nobody", depends_on=[]), Stage("c", "nobody")
        )

    run = cluster.start(Pipeline("p").stage("split", split).sleep("join", 0))
    wait_until(lambda: len(run.view().stages) == 5)
    assert columns(cluster, run) == [{"split"}, {"a", "b"}, {"c"}, {"join"}]


def test_steps_follow_the_outcomes_that_their_workflow_had_seen(cluster):
    @cluster.handler
    def step():
        pass

    @cluster.app.workflow
    async def flow():
        await step()
        await asyncio.gather(step(), step())
        await step()

    run = cluster.start(flow)
    run.wait(60)
    assert columns(cluster, run) == [{"flow"}, {"step"}, {"step#2", "step#3"}, {"step#4"}]


def test_a_wide_fan_shares_a_box_that_lists_its_stages(cluster):
    lanes = [Stage(f"{kind}-{n}", "h", depends_on=["start"]) for kind in ("left", "right") for n in range(30)]
    run = cluster.start(Pipeline("p").stage("start", "h").add(*lanes).stage("end", "h"))
    assert columns(cluster, run) == [{"start"}, {"left-0 and 29 more", "right-0 and 29 more"}, {"end"}]

    listed = get(cluster.server, f"/runs/{run.id}", beside=31).html
    assert re.findall('<li id="stage-([0-9]+)"', listed) == [str(position) for position in range(31, 61)]


def test_a_long_chain_is_folded_around_where_it_stands(cluster):
    stages = [Stage.approval("signoff") if n == 40 else Stage.sleep(f"s{n}", 0) for n in range(100)]
    run = cluster.start(Pipeline("p").add(*stages))
    stage_when(run, "signoff", "WAITING_FOR_APPROVAL")

    titles = ["s0", "s1 and 37 more", "s39", "signoff", "s41", "s42 and 56 more", "s99"]
    assert columns(cluster, run) == [{title} for title in titles]


@pytest.mark.parametrize("seed", range(10))
def test_in_any_small_graph_each_stage_is_right_of_what_it_depends_on(cluster, seed):
    random = Random(seed)
    needs = {f"s{n}": [f"s{m}" for m in range(n) if random.random() < 0.15] for n in range(20)}
    listed = random.sample(sorted(needs), len(needs))
    run = cluster.start(Pipeline("p").add(*(Stage(name, "h", depends_on=needs[name]) for name in listed)))

    place = {name: index for index, column in enumerate(columns(cluster, run)) for name in column}
    assert place.keys() == needs.keys()
    assert all(place[earlier] < place[name] for name in needs for earlier in needs[name])
