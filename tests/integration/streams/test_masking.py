"""A viewer reads no secret in a stream, however the secret is spread over chunks."""

import json
from random import Random
from urllib.parse import quote

import pytest

from lib.processes import wait_until
from perdure import workflow
from perdure.v1.stream_service_pb2 import ReadStreamRequest
from perdure_server.masking import streams
from tests.support.raw import stage

SECRET = "sk-live/4f9a+77e1c0"


class Watched:
    """A run with a secret and two running stages, and a reader of its masked stream."""

    def __init__(self, server, secret=SECRET):
        self.raw, self.cursor = server.raw, ""
        stages = (stage(name, depends_on=[]) for name in "ab")
        self.run_id = self.raw.start(*stages, secrets_json={"key": json.dumps(secret)}).run_id
        self.tasks = self.raw.ready()

    def emit(self, *values, by="a", **notes):
        chunks = [{"value_json": json.dumps(each)} for each in values]
        self.raw.heartbeat(self.tasks[by], chunks=chunks, **notes)

    def retry(self):
        self.raw.report(self.tasks["a"], released={})
        self.tasks["a"] = self.raw.lease()

    def finish(self):
        for task in self.tasks.values():
            self.raw.succeed(task)

    def read(self, **fields):
        request = ReadStreamRequest(run_id=self.run_id, **{"masked": True} | fields)
        return self.raw.streams.ReadStream(request)

    def more(self, **fields):
        reply = self.read(cursor=self.cursor, **fields)
        self.cursor = reply.cursor
        return values(reply)


@pytest.fixture
def after_a_pause(monkeypatch):
    """Makes every chunk count as old. The virtual clock can't be moved on while a stage is running."""
    monkeypatch.setattr(streams, "HOLD_SECONDS", 0)


def values(reply):
    return [json.loads(each.value_json) for each in reply.chunks]


def split(text, random):
    cuts = sorted(random.choices(range(len(text)), k=random.choice([1, 4, 40])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("written", [SECRET, quote(SECRET, safe="")])
def test_a_live_reader_gets_no_part_of_a_secret_however_it_is_split(timed, written):
    for seed in range(6):
        watched, got = Watched(timed), []
        for piece in split(f"say {written} and so on, s{written}", Random(seed)):
            watched.emit(piece)
            got += watched.more()
        watched.finish()
        assert (
            "".join(got + watched.more())
            == "".join(values(watched.read()))
            == "say [REDACTED] and so on, s[REDACTED]"
        )
        assert written in "".join(values(watched.read(masked=False)))


def test_a_reader_that_begins_inside_a_secret_gets_none_of_the_rest(timed):
    watched = Watched(timed)
    watched.emit(*SECRET, "!")
    watched.finish()
    assert {"".join(values(watched.read(after=after))) for after in range(1, len(SECRET))} == {"!"}


def test_a_secret_is_found_under_one_key_of_objects_and_among_the_chunks_of_other_stages(timed):
    watched = Watched(timed)
    for letter in SECRET:
        watched.emit({"kind": "text", "delta": letter}, letter)
        watched.emit(*["noise "] * 30, by="b")
    watched.finish()
    got = [each for each in values(watched.read()) if each != "noise "]
    assert "".join(each["delta"] for each in got[::2]) == "".join(got[1::2]) == "[REDACTED]"


def test_a_secret_is_found_across_two_stages_and_across_withdrawn_chunks(timed):
    watched = Watched(timed)
    watched.emit(SECRET[:5], by="b")
    watched.emit("withdrawn")
    watched.retry()
    watched.emit(SECRET[5:])
    watched.finish()
    assert "".join(watched.more()) == "[REDACTED]"


@pytest.mark.parametrize("length", [1, 3, 8])
def test_the_beginning_of_a_secret_is_held_back_however_long_the_pause(timed, after_a_pause, length):
    watched = Watched(timed)
    watched.emit("plain text.", f" {SECRET[:length]}")
    assert watched.more() == ["plain text."]
    watched.emit("noise", by="b")
    assert watched.more() == []
    watched.emit(f"{SECRET[length:]}.")
    assert watched.more() == [" [REDACTED]", "noise", "."]


def test_text_that_was_held_back_arrives_when_the_stream_goes_on_or_ends(timed):
    watched = Watched(timed)
    watched.emit("waiting for jobs")
    assert watched.more() == []
    watched.emit(" and for tasks")
    assert watched.more() == ["waiting for jobs"]
    watched.finish()
    assert watched.more() == [" and for tasks"]


@pytest.mark.parametrize("length", [2, 8])
@pytest.mark.parametrize("unsaved", [None, "a wrong turn"])
def test_a_secret_that_a_retry_finishes_from_saved_progress_does_not_show(
    timed, after_a_pause, length, unsaved
):
    watched = Watched(timed)
    watched.emit(SECRET[:length], progress_json="1")
    watched.emit(unsaved or SECRET[length : length + 1])
    got = watched.more()
    watched.retry()
    got += watched.more()
    watched.emit(SECRET[length:], ".")
    assert got + watched.more() == ["[REDACTED]", "", "."]


def test_a_secret_whose_end_was_withdrawn_stays_masked(timed):
    watched = Watched(timed)
    watched.emit(SECRET[:-1], progress_json="1")
    watched.emit(SECRET[-1])
    assert watched.more() == ["[REDACTED]", ""]
    watched.retry()
    watched.emit("Something else.")
    watched.finish()
    assert values(watched.read()) == ["[REDACTED]", "Something else."]


def test_a_long_beginning_is_held_back_while_another_stage_may_withdraw_what_follows_it(timed, after_a_pause):
    watched = Watched(timed)
    watched.emit(SECRET[:8], by="b")
    watched.raw.succeed(watched.tasks["b"])
    watched.emit("a wrong turn")
    assert watched.more() == []
    watched.retry()
    watched.emit(SECRET[8:])
    assert watched.more() == ["[REDACTED]", ""]


def test_a_waiting_reader_gets_held_text_once_progress_covers_what_follows_it(cluster):
    watched = Watched(cluster)
    watched.emit("two jobs", progress_json="1")
    watched.emit(" are done.")
    assert watched.more() == []
    watched.emit(progress_json="2")
    assert wait_until(lambda: watched.more(wait_seconds=60)) == ["two jobs", " are done."]


def test_a_message_of_a_workflow_does_not_keep_the_answer_to_it_waiting(timed):
    @timed.app.workflow
    async def chat():
        workflow.emit({"said": "thanks"})
        workflow.emit("You are welcome.")
        await workflow.wait_for_signal("more")

    request = ReadStreamRequest(run_id=timed.start(chat, secrets={"key": SECRET}).id, masked=True)
    timed.advance(5)
    assert values(timed.raw.streams.ReadStream(request)) == [{"said": "thanks"}, "You are welcome."]


@pytest.mark.parametrize("completes", [False, True])
def test_a_run_that_ends_inside_a_secret_shows_none_of_it(timed, completes):
    watched = Watched(timed)
    watched.emit(SECRET[:-1])
    if completes:
        watched.finish()
    else:
        timed.client.get_run(watched.run_id).cancel()
    assert (values(reply := watched.read()), reply.ended) == (["[REDACTED]"], True)


def test_a_secret_number_and_a_secret_key_are_masked(timed):
    watched = Watched(timed, {"pin": 48151623, "word": SECRET})
    watched.emit(48151623, {SECRET: 1}, "4815", "1623")
    watched.finish()
    assert watched.more() == ["[REDACTED]", {"[REDACTED]": 1}, "[REDACTED]", ""]


def test_a_string_after_a_nested_object_is_under_the_outer_key(timed):
    watched = Watched(timed)
    watched.emit({"d": [{"m": 1}, SECRET[:3]]}, {"d": [SECRET[3:]]})
    watched.finish()
    assert watched.more() == [{"d": [{"m": 1}, "[REDACTED]"]}, {"d": [""]}]
