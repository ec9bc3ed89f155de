"""A very large blob, and servers that are killed while they store or delete one."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lib.benchmark.support.resource_usage import peak_mib
from lib.processes import Process, Server, Worker, wait_until
from perdure import Blob, Client
from tests.support.blobs import MIB, content, stored_blobs, wait_for_blobs
from tests.support.cluster import ROOT, execute


@pytest.mark.timeout(400)
def test_a_gibibyte_goes_through_three_steps_in_little_memory_and_is_deleted_despite_a_kill(tmp_path):
    db, store = f"sqlite:///{tmp_path}/perdure.db", tmp_path / "perdure.db.blobs"
    with (tmp_path / "video").open("wb") as file:
        file.truncate(1024 * MIB)

    with (
        Server(db) as server,
        Worker("tests.support.blob_app:app", server.address, cwd=ROOT) as worker,
        Process(
            sys.executable, "-m", "tests.support.blob_app", server.address, file.name, cwd=ROOT
        ) as caller,
        Client(server.address) as client,
    ):
        wait_until(lambda: "done" in caller.output or not caller.alive, "the run", 300)
        assert caller.alive, caller.output
        assert max(map(peak_mib, (server, worker, caller))) * MIB < 300e6

        blobs = stored_blobs(store)
        client.get_run(caller.output.split()[-1]).delete()
        wait_until(
            lambda: not all((blob / str(part)).exists() for blob in blobs for part in range(0, 1024, 64))
        )
        server.kill()
        assert execute(db, "SELECT 1 FROM perdure_blobs"), "the kill came only after the deletion"

        server.start()
        wait_for_blobs(store, 0)
        wait_until(lambda: not execute(db, "SELECT 1 FROM perdure_blobs"))


def test_an_upload_and_a_download_go_on_when_the_server_is_killed(db, tmp_path):
    store, data = tmp_path / "blobs", content(64 * MIB)
    with (
        Server(db, "--blobs", store) as server,
        Client(server.address, timeout=60) as client,
        ThreadPoolExecutor() as threads,
    ):
        uploading = threads.submit(client.blobs.put, Blob.of(data))
        wait_until(lambda: list(store.glob("*/3")))
        server.kill()
        assert not uploading.done()
        server.start()

        with uploading.result().open() as file:
            first = file.read(5 * MIB)
            server.kill()
            server.start()
            assert first + file.read() == data
    assert len(stored_blobs(store)) == 1
