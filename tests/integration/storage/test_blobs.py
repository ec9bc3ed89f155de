"""Blobs in every kind of payload, and how they are read."""

import asyncio
import io
import json
import os
import zipfile
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest
from pydantic import BaseModel

from lib.processes import wait_until
from perdure import (
    App,
    AsyncClient,
    Blob,
    Context,
    HistoryMismatch,
    InvalidRequest,
    NotFound,
    Pipeline,
    RunFailed,
    Stage,
    embedded,
    workflow,
)
from perdure.testing import Environment, replay
from tests.support.blobs import MIB, content, digest_of, stored_blobs

CONSTANT = Blob.of(b"made at import")


class Scan(BaseModel):
    pages: list[Blob]
    cover: Blob | None = None
    extra: Any = None


@dataclass
class Parcel:
    label: Blob | str
    notes: dict[str, Any]


app = App()


@app.handler
def reverse(blob: Blob) -> Blob:
    return Blob.of(blob.read()[::-1])


@app.handler
async def measure(blob: Blob) -> int:
    return len(await asyncio.to_thread(blob.read))


@app.handler(process=True)
def double(blob: Blob) -> Blob:
    return Blob.of(blob.read() * 2)


@app.workflow
async def there_and_back(blob: Blob) -> tuple[Blob, int]:
    back = await reverse(await reverse(blob))
    return back, await measure(back)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with embedded(app, f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db") as made:
        yield made


@pytest.mark.parametrize("size", [0, 1, MIB - 1, MIB, MIB + 1, 5 * MIB + 7])
def test_a_blob_of_any_size_goes_through_a_workflow(client, size):
    data = content(size)
    back, measured = client.start(there_and_back, Blob.of(data)).result(60)
    assert (back.size, measured, back.digest) == (size, size, digest_of(data))
    assert back.read() == data


def test_a_handler_in_a_process_reads_and_makes_blobs(client):
    data = content(3 * MIB)
    assert client.start(double, Blob.of(data)).result(60).read() == data * 2


def test_a_blob_is_made_of_a_path_of_bytes_or_of_the_rest_of_a_file(tmp_path):
    (path := tmp_path / "scan é.bin").write_bytes(data := content(2 * MIB))
    reading, writing = os.pipe()
    os.write(writing, data[:100])
    os.close(writing)
    with path.open("rb") as file:
        file.seek(5)
        rest, piped = Blob.of(file), Blob.of(f"/dev/fd/{reading}")
    os.close(reading)

    assert Blob.of(path) == Blob.of(str(path)) == Blob.of(bytearray(data)) == Blob.of(io.BytesIO(data))
    assert (rest.read(), piped.read()) == (data[5:], data[:100])


@pytest.mark.parametrize(
    ("given", "words"), [(io.StringIO("text"), "binary mode"), (7, "not int"), (None, "not NoneType")]
)
def test_what_is_no_content_is_refused(given, words):
    with pytest.raises(InvalidRequest, match=words):
        Blob.of(given)


def test_a_file_over_the_limit_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(5 * 2**30 + 1)
    with pytest.raises(InvalidRequest, match="5 GiB"):
        Blob.of(tmp_path / "huge")


def test_the_error_for_a_large_payload_points_to_blob(client):
    with pytest.raises(InvalidRequest, match=r"2 MiB.*Blob"):
        client.start("anything", "x" * 3 * MIB)


def test_bytes_in_place_of_a_blob_are_refused_with_advice(client):
    with pytest.raises(RunFailed, match=r"Blob\.of"):
        client.start("reverse", "some bytes").result(60)


def test_a_blob_does_not_depend_on_another_file_with_the_same_content(client, tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(b"twins")
    kept, other = Blob.of(tmp_path / "a"), Blob.of(tmp_path / "b")
    (tmp_path / "b").unlink()
    assert (kept.read(), client.start(measure, kept).result(60), kept) == (b"twins", 5, other)


def test_slips_are_named(client):
    stored = client.blobs.put(Blob.of(b"abc"))
    assert client.blobs.put(Blob.of(stored), keep=60).read() == b"abc"
    for slip, words in [
        (lambda: Blob.of("Dear customer " * 100), r"text\.encode"),
        (lambda: Blob(b"abc"), r"Blob\.of"),
        (lambda: stored.open("r"), "TextIOWrapper"),
        (lambda: client.start("any", {stored: 1}), "can't be a key"),
        (lambda: client.blobs.put(stored, keep=31 * 86400), "30 days"),
        (lambda: client.start(measure, Blob(stored.digest, 4)).result(60), "does not have the size 4"),
    ]:
        with pytest.raises((InvalidRequest, RunFailed, TypeError, FileNotFoundError), match=words):
            slip()


def test_an_open_blob_can_seek(client):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for number in range(3):
            writer.writestr(str(number), content(MIB, number))
    stored = client.blobs.put(Blob.of(archive.getvalue()))
    with client.blobs.get(stored.digest).open() as file, zipfile.ZipFile(file) as reader:
        assert reader.read("1") == content(MIB, 1)


def test_a_blob_arrives_as_a_blob_whatever_the_annotation():
    app, a, b = App(), Blob.of(b"a"), Blob.of(b"b")

    @app.handler
    def typed(scan: Scan) -> Scan:
        assert (scan.pages[0].read(), scan.extra["deep"][0].read()) == (b"a", b"b")
        return scan

    @app.handler
    def mixed(parcel: Parcel) -> Parcel:
        assert (parcel.label.read(), parcel.notes["n"].read()) == (b"a", b"b")
        return parcel

    @app.handler
    def untyped(given):
        return [given["x"][0].read().decode(), Blob.of(b"c")]

    @app.handler
    def loosely(given: dict[str, Any]) -> str:
        return given["x"].read().decode()

    with Environment(app) as env:
        scan, parcel = Scan(pages=[a, b], cover=b, extra={"deep": [b]}), Parcel(a, {"n": b})
        assert env.client.start(typed, scan).result() == scan
        assert env.client.start(mixed, parcel).result() == parcel
        assert env.client.start(typed, {"pages": [a], "extra": {"deep": [b]}}).result().pages == [a]
        text, made = env.client.start(untyped, {"x": [a]}).result()
        assert (text, made.read()) == ("a", b"c")
        assert env.client.start(loosely, {"x": b}).result() == "b"


def test_text_that_looks_like_a_reference_stays_text():
    app = App()
    app.handler(lambda given: given, name="echo")
    text = json.dumps({"$blob": digest_of(b"never uploaded"), "size": 14})
    with Environment(app) as env:
        assert env.client.start("echo", [text, {"$blob": "mine"}]).result() == [text, {"$blob": "mine"}]


def test_blobs_travel_in_signals_calls_context_chunks_and_spawned_stages():
    app = App()

    @app.handler
    def first(ctx: Context):
        ctx.emit(Blob.of(b"chunk"))
        ctx.values["later"] = Blob.of(ctx.values["given"].read() + b"!")
        ctx.spawn(Stage("spawned", read, Blob.of(b"spawned")))
        return CONSTANT

    @app.handler
    def read(blob: Blob) -> str:
        return blob.read().decode()

    @app.handler
    def last(ctx: Context):
        blobs = [ctx.values["later"], ctx.outputs["first"], ctx.outputs["wait"]]
        with ThreadPoolExecutor() as threads:
            return [each.decode() for each in threads.map(Blob.read, blobs)]

    @app.workflow
    async def answering() -> None:
        message = await workflow.receive("ask", Blob)
        message.reply(await read(message.payload))

    with Environment(app) as env:
        # Nothing else keeps the blob in `values` alive.
        pipeline = Pipeline("all", values={"given": Blob.of(b"value")}, result="last").stage("first", first)
        run = env.client.start(
            pipeline.wait_for_signal("wait").stage("last", last, depends_on=["first", "wait"])
        )
        run.signal("wait", Blob.of(b"signal"))
        assert run.result() == ["value!", "made at import", "signal"]
        assert [chunk.value.read() for chunk in run.stream()] == [b"chunk"]
        assert run.view().stages["spawned"].output == "spawned"
        assert env.client.start(answering).call("ask", Blob.of(b"call")) == "call"


def test_workflow_code_may_pass_a_blob_on_but_not_read_or_make_one():
    app = App()

    @app.workflow
    async def uses(given: tuple[str, Blob]) -> Any:
        what, blob = given
        return {
            "size": lambda: blob.size,
            "read": blob.read,
            "of": lambda: Blob.of(b"x"),
            "local": lambda: CONSTANT,
        }[what]()

    with Environment(app) as env:
        assert env.client.start(uses, ("size", Blob.of(b"abc"))).result() == 3
        for what in ("read", "of", "local"):
            with pytest.raises(RunFailed, match="do that in an @app"):
                env.client.start(uses, (what, Blob.of(b"abc"))).result()


def test_a_handler_may_delete_the_file_of_a_blob_that_it_has_made(tmp_path):
    app = App()

    @app.handler
    def render() -> Blob:
        (path := tmp_path / "out").write_bytes(b"rendered")
        blob = Blob.of(path)
        path.unlink()
        return blob

    with Environment(app) as env:
        assert env.client.start(render).result().read() == b"rendered"


@pytest.mark.slow
async def test_the_async_client_uploads_and_reads(with_blobs):
    with_blobs.serve(app)
    async with AsyncClient(with_blobs.address) as client:
        run = await client.start(reverse, Blob.of(data := content(2 * MIB, 1)))
        assert (await run.result(60)).read() == data[::-1]
        with pytest.raises(NotFound, match="there is no blob"):
            await client.blobs.get(digest_of(b"unknown"))


@pytest.mark.slow
def test_a_blob_is_stored_once_however_many_runs_and_stages_get_it(with_blobs, store):
    with_blobs.serve(app)
    data = content(2 * MIB, 2)
    pipeline = Pipeline("many").add(
        *(Stage(str(each), measure, Blob.of(data), depends_on=[]) for each in range(20))
    )
    runs = [*with_blobs.client.start_many([pipeline] * 3), with_blobs.client.start(measure, Blob.of(data))]
    assert [run.result(60) for run in runs] == [len(data)] * 4
    assert len(stored_blobs(store)) == 1


class Pair(NamedTuple):
    first: Any


@dataclass(slots=True)
class Slotted:
    first: Any


class Assorted(BaseModel, extra="allow"):
    words: Counter[str]
    pair: Pair
    slotted: Slotted
    waiting: deque[Any]


def test_a_blob_arrives_in_any_container_and_changes_nothing_beside_it():
    own, blob, seen = App(), Blob.of(b"page"), []

    @own.handler
    def keep(value: Assorted) -> None:
        seen.append(value)

    sent = {"words": {"the": 2}, "pair": [blob], "slotted": {"first": blob}, "waiting": [blob], "more": blob}
    with Environment(own) as env:
        env.client.start(keep, sent).result(60)
    assert seen == [Assorted(**sent)]


def test_reading_a_list_of_blobs_in_the_context_does_not_write_it_back():
    own, first, second = App(), Blob.of(b"first"), Blob.of(b"second")

    @own.handler
    def add_page(ctx: Context) -> None:
        ctx.values["pages"].append(Blob.of(b"second"))

    @own.handler
    def count_pages(ctx: Context) -> int:
        count = len(ctx.values["pages"])
        ctx.spawn(Stage("add", add_page))
        wait_until(lambda: env.client.get_run(ctx.run_id).view().values["pages"][1:])
        return count

    with Environment(own) as env:
        view = env.client.start(count_pages, values={"pages": [first]}).wait(60)
    assert [each["$blob"] for each in view.values["pages"]] == [first.digest, second.digest]


def test_a_replay_that_gives_a_step_another_blob_is_a_mismatch():
    own, chosen = App(), [0]
    own.include(app)

    @own.workflow
    async def measure_one(blobs: list[Blob]) -> int:
        return await measure(blobs[chosen[0]])

    with Environment(own) as env:
        run = env.client.start(measure_one, [Blob.of(b"one"), Blob.of(b"two")])
        assert run.result(60) == 3
        history = run.history()
    chosen[0] = 1
    with pytest.raises(HistoryMismatch, match=r"its input\.\$blob was"):
        replay(own, history)
