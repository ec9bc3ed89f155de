"""What a run's page holds of its streams, and of its agents' cost."""

import json
import random
from uuid import uuid4

import pytest

from perdure import Context, Pipeline, Retry, Stage
from tests.support.web import get

SECRET = "hunter2-hunter2"
CUT = "This is only the end of the stream."


class Emitters:
    """A run whose stages are all under way, and emit and fail as a test tells them."""

    def __init__(self, cluster, *names, **options):
        self._cluster, self._raw, self._handler = cluster, cluster.raw, uuid4().hex
        stages = [Stage(name, self._handler, depends_on=[], retry=Retry(50, 0.001)) for name in names]
        self.run = cluster.start(Pipeline("p", **options).add(*stages))
        self._tasks = self._raw.ready(self._handler)

    def emit(self, stage, *values, stream="", **notes):
        chunks = [{"stream": stream, "value_json": json.dumps(value)} for value in values]
        self._raw.heartbeat(self._tasks[stage], chunks=chunks, **notes)

    def retry(self, stage):
        self._raw.fail(self._tasks[stage], retryable=True)
        self._tasks[stage] = self._raw.lease(self._handler)

    def page(self, **parameters):
        return get(self._cluster.server, f"/runs/{self.run.id}", **parameters)

    def shown(self, **parameters):
        """The text of the page's card of streams."""
        page = self.page(**parameters)
        card = page.html.partition('id="streams"')[2].partition("</section>")[0].partition(">")[2]
        return page._replace(html=f"<main{card}").text


def test_the_page_shows_each_stream_as_text_without_what_was_withdrawn(cluster):
    run = Emitters(cluster, "a", "b")
    assert run.shown() == ""

    run.emit("a", "It is ", "rain")
    run.emit("b", "<b>", "\x1b[2J", {"tool": "<i>"}, "</b>")
    run.emit("a", 7, stream="counts")
    assert run.shown() == r'Streams counts output a It is rain b <b>\x1b[2J {"tool": "<i>"} </b>'
    assert (
        get(cluster.server, run.page().link(">counts<").removesuffix("#streams")).text.count("output a 7")
        == 1
    )

    run.retry("a")
    run.emit("a", "It is sunny.")
    assert run.shown() == r'Streams counts output b <b>\x1b[2J {"tool": "<i>"} </b> a It is sunny.'
    assert "Nothing to show" in run.shown(stream="counts")
    assert run.page(stream="\0").status == 400


def test_a_long_stream_shows_its_end_and_says_so(cluster):
    run = Emitters(cluster, "a", "b")
    run.emit("a", *(f"{number} " for number in range(2_000)))
    assert run.shown().split()[3:] == list(map(str, range(2_000)))

    run.emit("a", "2000")
    assert run.shown().startswith("Streams output a 1 2 3 ")
    assert f"1999 2000 {CUT} perdure stream {run.run.id} output prints" in run.shown()

    for stream, value in (("text", "x" * 250_000 + "end"), ("json", ["x" * 250_000, "end"])):
        run.emit("b", value, value, stream=stream)
        shown = run.shown(stream=stream)
        assert (20_000 < len(shown) < 20_200, "end" in shown.partition(CUT)[0], CUT in shown) == (True,) * 3


def test_a_secret_is_masked_across_chunks_a_withdrawn_stretch_and_the_start_of_what_is_shown(cluster):
    run = Emitters(cluster, "a", secrets={"token": SECRET})
    run.emit("a", "The token is ", "hun", "ter2", progress_json="1")
    run.emit("a", *["void"] * 100)
    run.retry("a")
    run.emit("a", "-hunter2", ".")
    assert run.shown() == "Streams output a The token is [REDACTED]."

    run.emit("a", *"." * 1_998)
    assert (CUT in run.shown(), "hunter" in run.shown()) == (True, False)
    run.emit("a", "x" * 99 + SECRET + "." * 19_992)
    assert (CUT in run.shown(), "ter2" in run.shown()) == (True, False)


def test_what_stands_is_shown_past_more_withdrawn_chunks_than_a_page_would_read(cluster):
    run = Emitters(cluster, "a", "b")
    run.emit("b", "before")
    for _ in range(3):
        run.emit("a", *["void"] * 4_000)
        run.emit("b", " among")
    run.retry("a")
    run.emit("a", "after")
    assert run.shown() == "Streams output b before among among among a after"


def test_the_page_agrees_with_a_reader_whatever_was_saved_and_withdrawn(cluster):
    run, chance = Emitters(cluster, "a", "b", "c"), random.Random(1)
    for turn in range(30):
        stage, notes = chance.choice("abc"), chance.choice([{}, {}, {"progress_json": str(turn)}])
        run.emit(stage, *(f"{turn}.{number} " for number in range(chance.choice([1, 40]))), **notes)
        if chance.random() < 0.5:
            run.retry(stage)
    run.run.cancel(force=True)

    words = [word for word in run.shown().split() if "." in word]
    assert len(words) > 40
    assert words == [chunk.value.strip() for chunk in run.run.stream()]


@pytest.mark.parametrize("secrets", [{}, {"token": SECRET}], ids=["plain", "with a secret"])
def test_the_page_gives_up_on_a_long_withdrawn_stretch_among_many_stages(cluster, secrets):
    names = [f"s{number}" for number in range(51)]
    run = Emitters(cluster, *names, secrets=secrets)
    for name in names:
        run.emit(name, "early")
    run.emit("s0", *["void"] * 10_001)
    run.retry("s0")
    run.emit("s0", "late.")

    expected = "The stream can't be shown here just now." if secrets else f"s0 late. {CUT}"
    assert run.shown().startswith(f"Streams output {expected} perdure stream")


def test_an_agents_cost_is_shown_beside_its_tokens(cluster):
    def save_usage(cost, ctx: Context):
        usage = {"input_tokens": 100, "output_tokens": 7, "tool_calls": 0}
        ctx.save_progress(usage if cost is None else usage | {"cost": cost})

    costs = {"desk": [0.0012, 1.5], "free": [None], "mixed": [0.00002, "unknown"]}
    pipeline = Pipeline("p")
    for agent, amounts in costs.items():
        cluster.handler(name=f"{agent}.model")(save_usage)
        for number, amount in enumerate(amounts):
            pipeline = pipeline.stage(f"{agent}{number}", f"{agent}.model", amount)

    page = get(cluster.server, f"/runs/{cluster.finish(pipeline).id}").text
    assert (
        "Output tokens Cost desk 2 0 200 14 $1.50 free 1 0 100 7 mixed 2 0 200 14 at least <$0.0001" in page
    )
    assert ("desk0 107 tokens, $0.0012" in page, "free0 107 tokens Completed" in page) == (True, True)
