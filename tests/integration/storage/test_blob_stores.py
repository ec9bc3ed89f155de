"""Bad uploads, damaged parts, and stores that are full, unreachable or not shared."""

import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from lib.processes import wait_until
from perdure import App, Blob, Client, Conflict, DataLoss, InvalidRequest, NotFound, Unavailable, embedded
from perdure._shared.errors import Overloaded
from perdure.v1 import blob_service_pb2 as wire
from perdure.v1.blob_service_pb2_grpc import BlobServiceStub
from perdure_server.store.blobs.blob_store import open_store
from tests.support.blobs import MIB, content, digest_of, stored_blobs, wait_for_blobs
from tests.support.calls import admin_key
from tests.support.cluster import execute, on_postgresql, on_sqlite, perdure
from tests.support.raw import refused

DATA = content(2 * MIB + 5)
PARTS = [DATA[:MIB], DATA[MIB : 2 * MIB], DATA[2 * MIB :]]

app = App()
app.handler(lambda: "fine", name="plain")


def upload(stubs, parts, data=DATA):
    """Upload the parts as they are, through the stubs in turn."""
    begun = stubs[0].BeginBlob(wire.BeginBlobRequest(digest=digest_of(data), size=len(data), holder="test"))
    for index, part in enumerate(parts):
        stubs[index % len(stubs)].WriteBlobPart(
            wire.WriteBlobPartRequest(upload_id=begun.upload_id, index=index, data=part)
        )
    return wire.FinishBlobRequest(upload_id=begun.upload_id, wait_seconds=60)


@pytest.fixture
def stub(with_blobs):
    return BlobServiceStub(with_blobs.raw.channel)


@pytest.mark.parametrize("parts", [PARTS[:2], [PARTS[1], PARTS[0], PARTS[2]]], ids=["cut short", "altered"])
def test_a_bad_upload_is_refused_and_leaves_nothing(stub, store, db, parts):
    finish = upload([stub], parts)
    with refused("INVALID_ARGUMENT", "cut short or altered"):
        stub.FinishBlob(finish)
    with refused("NOT_FOUND"):
        stub.ReadBlobPart(wire.ReadBlobPartRequest(digest=digest_of(DATA)))
    wait_for_blobs(store, 0)
    wait_until(lambda: not execute(db, "SELECT id FROM perdure_blobs"))


@on_sqlite
def test_requests_that_make_no_sense_are_refused(stub):
    for fields, words in [
        ({"size": 5 * 2**30 + 1}, "5 GiB"),
        ({"size": -1}, "negative"),
        ({"digest": "../../etc"}, "64 lowercase hex"),
        ({"holder": ""}, "holder"),
        ({"hold_seconds": float("nan")}, "hold_seconds"),
    ]:
        with refused("INVALID_ARGUMENT", words):
            stub.BeginBlob(
                wire.BeginBlobRequest(**{"digest": digest_of(DATA), "size": 1, "holder": "test", **fields})
            )

    upload_id = upload([stub], []).upload_id
    for index, data in [(3, b""), (-1, b""), (0, b"short")]:
        with refused("INVALID_ARGUMENT", f"{len(DATA)} bytes"):
            stub.WriteBlobPart(wire.WriteBlobPartRequest(upload_id=upload_id, index=index, data=data))
    with refused("NOT_FOUND"):
        stub.WriteBlobPart(wire.WriteBlobPartRequest(upload_id="../\0", data=b"x"))


@on_sqlite
@pytest.mark.parametrize(
    ("changed", "words"),
    [(DATA[::-1], "altered"), (DATA[:-1], "cut short"), (None, "no longer")],
    ids=["altered", "short", "gone"],
)
def test_a_file_that_changes_before_it_is_sent_is_refused(with_blobs, store, tmp_path, changed, words):
    (path := tmp_path / "scan").write_bytes(DATA + words.encode())
    blob = Blob.of(path)
    path.unlink() if changed is None else path.write_bytes(changed + words.encode())
    with pytest.raises(InvalidRequest, match=words):
        with_blobs.client.start("unserved", blob)
    assert with_blobs.client.runs() == []
    wait_for_blobs(store, 0)


def test_an_upload_whose_client_has_died_is_dropped(with_blobs, stub, store, db):
    upload([stub], PARTS[:1])
    assert stored_blobs(store)
    execute(db, "UPDATE perdure_blobs SET expires_at = expires_at - 3600")
    wait_for_blobs(store, 0)


@on_sqlite
@pytest.mark.parametrize("damage", ["flipped", "swapped", "truncated", "deleted"])
def test_a_damaged_part_is_never_served_and_a_new_upload_repairs_it(with_blobs, store, damage):
    other = with_blobs.client.blobs.put(Blob.of(b"other"))
    blob = with_blobs.client.blobs.put(Blob.of(DATA))
    part = stored_blobs(store)[1] / "1"
    stored = part.read_bytes()
    part.unlink()
    if damage != "deleted":
        flipped = stored[:99] + bytes([stored[99] ^ 1]) + stored[100:]
        part.write_bytes(
            {"flipped": flipped, "swapped": part.with_name("0").read_bytes(), "truncated": stored[:5]}[damage]
        )

    with pytest.raises(DataLoss, match=f"part 1 of blob {blob.digest}"):
        blob.read()
    assert other.read() == b"other"
    with_blobs.client.blobs.put(Blob.of(DATA))
    assert blob.read() == DATA
    wait_for_blobs(store, 2)


@pytest.mark.slow
def test_another_applications_blob_is_not_found(db, serve, store):
    keys = [admin_key(db, app) for app in ("mine", "theirs")]
    address = serve("--blobs", store).address
    with Client(address, api_key=keys[0]) as mine, Client(address, api_key=keys[1]) as theirs:
        blob = mine.blobs.put(Blob.of(b"private"))
        with pytest.raises(NotFound):
            theirs.blobs.get(blob.digest)
        with pytest.raises(NotFound):
            theirs.start("unserved", blob)
        theirs.blobs.put(Blob.of(b"private"))
        assert len(stored_blobs(store)) == 2


@on_postgresql
def test_servers_without_a_shared_store_say_so_when_a_blob_is_first_used(serve, store, tmp_path):
    with pytest.raises(Conflict, match=r"no blob store.*--blobs"):
        serve().client.start("unserved", Blob.of(b"x"))

    blob = serve("--blobs", store).client.blobs.put(Blob.of(b"x"))
    apart = serve("--blobs", tmp_path / "apart").client
    for use in (lambda: apart.blobs.put(Blob.of(b"y")), lambda: apart.blobs.get(blob.digest)):
        with pytest.raises(Conflict, match="the same --blobs"):
            use()


def test_a_server_that_is_started_without_its_store_splits_no_blobs_off(tmp_path):
    with embedded(app, db := f"sqlite:///{tmp_path}/perdure.db", blobs=tmp_path / "store") as client:
        client.blobs.put(Blob.of(b"x"))
    with embedded(app, db) as client, pytest.raises(Conflict, match="the same --blobs as before"):
        client.blobs.put(Blob.of(b"y"))


@on_postgresql
def test_an_upload_may_go_through_several_servers(serve, store):
    clusters = [serve("--blobs", store) for _ in range(2)]
    stubs = [BlobServiceStub(each.raw.channel) for each in clusters]
    finish = upload(stubs, PARTS)
    clusters[0].server.kill()
    assert stubs[1].FinishBlob(finish).stored
    assert clusters[1].client.blobs.get(digest_of(DATA)).read() == DATA


@on_sqlite
def test_a_store_that_cannot_be_written_fails_only_blobs(with_blobs, store):
    with_blobs.serve(app)
    kept = with_blobs.client.blobs.put(Blob.of(b"kept"))
    # No file of the server's may grow to the size of a whole part, which is enough for the database's log.
    resource.prlimit(with_blobs.server.pid, resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))
    with (
        Client(with_blobs.address, timeout=0.5) as hurried,
        pytest.raises(Unavailable, match=r"blob store.*too large"),
    ):
        hurried.start("plain", Blob.of(DATA))
    resource.prlimit(with_blobs.server.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert (with_blobs.client.start("plain").result(60), kept.read()) == ("fine", b"kept")
    wait_for_blobs(store, 1)


def test_a_blob_that_would_fill_the_disk_is_refused(tmp_path, monkeypatch):

    monkeypatch.setattr(shutil, "disk_usage", lambda _: (100 * 2**30, 0, 513 * MIB))
    with embedded(app, f"sqlite:///{tmp_path}/perdure.db", listen="127.0.0.1:0") as client:
        with (
            Client(client.address, timeout=0.3) as hurried,
            pytest.raises(Unavailable, match="disk is too full"),
        ):
            hurried.start("plain", Blob.of(DATA))
        assert client.blobs.put(Blob.of(b"small")).read() == b"small"


@pytest.mark.parametrize("location", ["gs://bucket", "s3://", "s3://key:secret@bucket"])
def test_a_store_that_makes_no_sense_is_refused_at_the_start(tmp_path, location):
    ended = perdure(
        "server", "--db", f"sqlite:///{tmp_path}/perdure.db", "--listen", "127.0.0.1:0", "--blobs", location
    )
    assert (ended.returncode, "s3://BUCKET/PREFIX" in ended.stderr, "secret@" in ended.stderr) == (
        1,
        True,
        False,
    )


@pytest.mark.slow
def test_s3_keeps_blobs_and_an_outage_delays_only_them(serve, s3, request):
    from obstore.store import S3Store

    prefix = request.node.callspec.id
    cluster = serve("--blobs", f"s3://scans/{prefix}", env=s3.env)
    cluster.serve(app)
    bucket = S3Store("scans", prefix=prefix, config=s3.env, client_options={"allow_http": True})
    run = cluster.client.start("unserved", Blob.of(DATA))
    blob = cluster.client.blobs.get(digest_of(DATA))
    assert blob.read() == DATA
    assert len(bucket.list().collect()) == len(PARTS) + 1

    s3.process.send(signal.SIGSTOP)
    with ThreadPoolExecutor(40) as threads:
        try:
            reads = [threads.submit(blob.read) for _ in range(20)]
            writes = [
                threads.submit(cluster.client.blobs.put, Blob.of(content(2 * MIB, each + 1)), keep=1)
                for each in range(5)
            ]
            assert [cluster.client.start("plain").result(60) for _ in range(20)] == ["fine"] * 20
            assert not any(each.done() for each in reads + writes)
        finally:
            s3.process.send(signal.SIGCONT)
        assert all(each.result() == DATA for each in reads)
        assert all(each.exception() is None for each in writes)

    run.cancel()
    run.delete()
    wait_until(lambda: [each["path"] for each in bucket.list().collect()] == ["store-id"])


@pytest.mark.slow
@on_sqlite
@pytest.mark.parametrize(
    ("bucket", "env", "words"),
    [
        ("scans", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
        ("typo", {}, "bucket does not exist"),
    ],
)
def test_a_wrong_s3_setting_is_named(serve, s3, bucket, env, words):
    address = serve("--blobs", f"s3://{bucket}", env=s3.env | env).address
    with Client(address, timeout=1) as hurried, pytest.raises(Unavailable, match=words):
        hurried.blobs.put(Blob.of(b"x"))


@pytest.mark.parametrize("kind", ["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def test_servers_that_first_use_a_store_at_once_agree_on_its_id(kind, tmp_path, request, monkeypatch):
    if kind == "bucket":
        for name, value in request.getfixturevalue("s3").env.items():
            monkeypatch.setenv(name, value)
    together = threading.Barrier(8)

    def name_it(store):
        def stored_id():
            # A client repeats a call that found the id half written.
            with suppress(Overloaded):
                return store.id

        together.wait()
        return wait_until(stored_id)

    with ThreadPoolExecutor(8) as threads:
        for number in range(10):
            location = f"s3://scans/named-{number}" if kind == "bucket" else str(tmp_path / str(number))
            stores = [open_store(location, None) for _ in range(8)]
            assert set(threads.map(name_it, stores)) == {stores[0].stored_id()}
