"""A viewer reads no secret in a stream, however the secret is spread over chunks."""

import json
from random import Random
from urllib.parse import quote

import pytest

from lib.processes import wait_until
from perdure.v1.stream_service_pb2 import ReadStreamRequest
from tests.support.raw import stage

SECRET = "sk-live/4f9a+77e1c0"


class Watched:
    """A run with a secret and two running stages, and a reader of its masked stream."""

    def __init__(self, server, secret=SECRET):
        self.raw, self.cursor = server.raw, ""
        stages = (stage(name, depends_on=[]) for name in "ab")
        self.run_id = self.raw.start(*stages, secrets_json={"key": json.dumps(secret)}).run_id
        self.tasks = self.raw.ready()

    def emit(self, *values, by="a"):
        self.raw.heartbeat(self.tasks[by], chunks=[{"value_json": json.dumps(each)} for each in values])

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
    watched.raw.report(watched.tasks["a"], released={})
    watched.tasks["a"] = watched.raw.lease()
    watched.emit(SECRET[5:])
    watched.finish()
    assert "".join(watched.more()) == "[REDACTED]"


def test_text_that_may_begin_a_secret_is_held_back_only_briefly(cluster):
    watched = Watched(cluster)
    watched.emit("plain text.", "waiting for jobs")
    assert watched.more() == ["plain text."]
    assert wait_until(lambda: watched.more(wait_seconds=60)) == ["waiting for jobs"]

    watched.emit(f" {SECRET[:8]}")
    assert wait_until(lambda: watched.more(wait_seconds=60)) == [" [REDACTED]"]
    watched.emit(f"{SECRET[8:]}.")
    assert watched.more() == ["."]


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
