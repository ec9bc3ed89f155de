import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import httpx
import pytest

from lib.processes import wait_until
from tests.support.blobs import MIB, content, damage, digest_of, reference_to, stored_blobs

_seeds = count(1)


def new_content(size):
    return content(size, next(_seeds))


def path_of(data):
    return f"/api/blobs/{digest_of(data)}"


@pytest.fixture
def operator(guarded, guarded_server):
    guarded.headers.update(guarded.as_role("operator"))
    yield guarded
    assert "Traceback" not in guarded_server.output
    assert "ASGI" not in guarded_server.output


@pytest.fixture
def new_folders(guarded_server):
    """Gives a function that returns the folders that the test has added to the blob store."""
    before = set(stored_blobs(guarded_server.store))
    return lambda: set(stored_blobs(guarded_server.store)) - before


@contextmanager
def begun(server, method, path, length=0, key=None):
    """Send only the headers of a request, and give the connection."""
    url = httpx.URL(server.url)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.settimeout(60)
        connection.connect((url.host, url.port))
        connection.sendall(
            f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n"
            f"Authorization: Bearer {key or server.keys['operator']}\r\n\r\n".encode()
        )
        yield connection


@pytest.mark.parametrize("size", [0, 5, MIB, 2 * MIB + 1])
def test_a_blob_goes_up_and_comes_down_as_a_file_that_cannot_run(operator, size):
    data = new_content(size)
    for _ in range(2):
        assert operator.put(path_of(data), content=data).json() == reference_to(data)
    assert operator.admin.blobs.get(digest_of(data)).read() == data

    reply = operator.get(path_of(data))
    assert (reply.content, reply.headers["content-length"]) == (data, str(size))
    assert reply.headers["content-type"] == "application/octet-stream"
    assert reply.headers["content-disposition"].startswith("attachment;")
    assert reply.headers["x-content-type-options"] == "nosniff"
    assert reply.headers["content-security-policy"].startswith("sandbox;")
    assert operator.head(path_of(data)).headers["content-length"] == str(size)


def test_only_a_strong_enough_key_of_the_same_application_reaches_a_blob(guarded):
    path = path_of(data := new_content(10))
    assert guarded.put(path, content=data).status_code == 401
    assert guarded.put(path, content=data, headers=guarded.as_role("viewer")).status_code == 403
    assert guarded.put(path, content=data, headers=guarded.as_role("worker")).status_code == 200

    expected = {"viewer": 403, "other": 404, "worker": 200, "operator": 200, "admin": 200}
    assert {
        role: guarded.get(path, headers=guarded.as_role(role)).status_code for role in expected
    } == expected
    assert guarded.get(path).status_code == 401


def test_a_bad_request_gets_its_status_and_a_reason(operator, guarded_server, new_folders):
    path = path_of(data := new_content(10))
    for reply, status, reason in [
        (operator.put("/api/blobs/md5:0", content=data), 400, "64 lowercase hex"),
        (operator.get("/api/blobs/md5:0"), 400, "64 lowercase hex"),
        (operator.put(path, content=data, params={"keep": 0}), 400, "from 1 to 2592000"),
        (operator.put(path, content=data, params={"kep": 1}), 400, "it takes keep"),
        (operator.put(path, content=data, headers={"Content-Encoding": "gzip"}), 400, "compressed"),
        (operator.put(path, content=iter([data])), 411, "Content-Length"),
        (operator.post(path, content=data), 405, "GET, HEAD, PUT"),
        (operator.get(path), 404, "there is no blob"),
    ]:
        assert (reply.status_code, reason in reply.json()["message"]) == (status, True), reply.text

    with begun(guarded_server, "PUT", path, 5 * 1024 * MIB + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert not new_folders()


def test_a_body_that_is_cut_short_or_has_another_digest_leaves_nothing(operator, guarded_server, new_folders):
    path = path_of(data := new_content(2 * MIB))
    with begun(guarded_server, "PUT", path, len(data)) as connection:
        connection.sendall(data[:-1])
        wait_until(new_folders, "the first part to be stored")

    assert digest_of(data[::-1]) in operator.put(path, content=data[::-1]).json()["message"]
    wait_until(lambda: not new_folders(), "both uploads to be deleted")
    assert operator.get(path).status_code == 404


def test_another_body_is_refused_even_if_the_digest_is_of_a_stored_blob(operator):
    operator.put(path := path_of(data := new_content(10)), content=data)
    assert operator.put(path, content=data[::-1]).status_code == 400
    assert operator.get(path).content == data


def test_keep_counts_from_the_end_of_the_upload(operator, guarded_server, new_folders):
    slow, quick = new_content(MIB + 1), new_content(10)
    with begun(guarded_server, "PUT", f"{path_of(slow)}?keep=1", len(slow)) as connection:
        connection.sendall(slow[:-1])
        wait_until(new_folders, "the first part to be stored")
        assert operator.put(path_of(quick), content=quick, params={"keep": 1}).status_code == 200
        wait_until(lambda: operator.head(path_of(quick)).status_code == 404, "the later blob to expire")

        connection.sendall(slow[-1:])
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_more_uploads_than_the_server_runs_at_once_all_succeed(operator):
    blobs = [new_content(MIB + 1) for _ in range(6)] * 2
    with ThreadPoolExecutor(len(blobs)) as pool:
        replies = pool.map(lambda data: operator.put(path_of(data), content=data).json(), blobs)
        assert list(replies) == list(map(reference_to, blobs))


def test_a_damaged_part_breaks_the_connection_or_is_data_loss(operator, guarded_server):
    operator.put(path := path_of(data := new_content(2 * MIB + 1)), content=data)
    damage(guarded_server.store, 2)
    with pytest.raises(httpx.TransportError):
        operator.get(path)

    damage(guarded_server.store, 0)
    rpc = operator.post("/perdure.v1.BlobService/ReadBlobPart", json={"digest": digest_of(data)})
    for reply in (operator.get(path), rpc):
        assert (reply.status_code, reply.json()["code"]) == (500, "data_loss")

    operator.put(path, content=data)
    assert operator.get(path).content == data


def test_a_download_ends_when_its_reader_leaves_or_its_key_is_revoked(operator, guarded_server):
    operator.put(path := path_of(data := new_content(16 * MIB)), content=data)
    # These are more than may run at once, so each must have given up its turn.
    for _ in range(9):
        with begun(guarded_server, "GET", path) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"

    made = operator.admin.keys.create("operator")
    with begun(guarded_server, "GET", path, key=made.key) as connection, connection.makefile("rb") as reply:
        assert reply.read(12) == b"HTTP/1.1 200"
        operator.admin.keys.revoke(made.id)
        # A server that had read ahead of its client would have the whole blob by now.
        assert len(reply.read()) < len(data)


def test_the_openapi_document_has_the_routes(guarded):
    paths = guarded.get("/api/openapi.json").json()["paths"]
    assert paths["/api/blobs/{digest}"].keys() == {"parameters", "get", "head", "put"}
