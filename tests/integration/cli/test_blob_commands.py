import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import pytest

from perdure import App, Blob, Context, workflow
from tests.integration.cli.terminal import Terminal
from tests.support.blobs import MIB, content, damage, digest_of, reference_to
from tests.support.cluster import on_sqlite

# Only on SQLite does a server with the default settings have a blob store.
pytestmark = on_sqlite

app = App()


@app.handler
def echo_scan(scan: Blob, ctx: Context) -> dict:
    ctx.emit({"scan": scan})
    ctx.values["scan"] = scan
    return {"scan": scan, "text": scan.read().decode()}


@app.workflow
async def review_scan(scan: Blob) -> Blob:
    await echo_scan(scan)
    asked = await workflow.receive("swap", Blob)
    asked.reply([asked.payload, scan])
    return await workflow.wait_for_signal("scanned", Blob)


@app.entity
@dataclass
class Album:
    cover: Blob | None = None

    async def put(self, cover: Blob) -> Blob:
        self.cover = cover
        return cover


@pytest.fixture
def data():
    return content(MIB + 1, uuid4().int)


@pytest.fixture
def scan(invoke):
    """The reference that `blob put` prints."""
    return invoke("blob", "put", "-", input=b"a scan").stdout.strip()


def test_a_file_or_standard_input_goes_up_and_comes_down(invoke, tmp_path, data):
    (source := tmp_path / "source").write_bytes(data)
    printed = invoke("blob", "put", source, "--keep", "2h").stdout
    assert (json.loads(printed), printed.count("\n")) == (reference_to(data), 1)
    assert invoke("blob", "put", "-", input=data).stdout == printed

    invoke("blob", "get", digest_of(data), tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == invoke("blob", "get", printed, "-").stdout_bytes == data
    assert sorted(os.listdir(tmp_path)) == ["copy", "source"]


def test_a_download_keeps_a_link_a_file_s_mode_and_a_pipe(invoke, tmp_path, scan):
    (private := tmp_path / "private").touch(0o600)
    (link := tmp_path / "link").symlink_to(private)
    invoke("blob", "get", scan, link)
    assert (private.read_bytes(), stat.S_IMODE(private.stat().st_mode)) == (b"a scan", 0o600)

    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(pipe.read_bytes)
        invoke("blob", "get", scan, pipe)
    assert (reading.result(), pipe.is_fifo()) == (b"a scan", True)


def test_a_damaged_blob_leaves_the_target_as_it_was(cluster, invoke, tmp_path, data):
    invoke("blob", "put", "-", input=data)
    damage(Path(f"{cluster.server.db.removeprefix('sqlite:///')}.blobs"), 1)
    (tmp_path / "old").write_text("old")

    for name in ("old", "new"):
        assert "altered or damaged" in invoke("blob", "get", digest_of(data), tmp_path / name, code=1).stderr
    assert (os.listdir(tmp_path), (tmp_path / "old").read_text()) == (["old"], "old")


def test_a_mistake_gets_a_reason_and_leaves_no_file(invoke, tmp_path, scan):
    for words, reason in [
        (["put", tmp_path / "none"], "cannot read"),
        (["put", tmp_path], "cannot read"),
        (["put", "-", "--keep", "31d"], "from 1s to 30d"),
        (["put", "-", "--keep", "0"], "from 1s to 30d"),
        (["get", "nonsense", tmp_path / "copy"], "64 lowercase hex"),
        (["get", digest_of(b"never stored"), tmp_path / "copy"], "there is no blob"),
        (["get", scan, tmp_path / "none" / "copy"], "cannot write"),
        (["get", scan, tmp_path], "cannot write"),
    ]:
        assert reason in invoke("blob", *words, code=1).stderr
    assert os.listdir(tmp_path) == []


def test_a_blob_is_not_written_to_a_terminal(cluster, scan):
    with Terminal("blob", "get", scan, "-", "--address", cluster.address) as terminal:
        assert terminal.wait() == 1
        assert ("give a file, or use a pipe" in terminal.raw, "a scan" in terminal.raw) == (True, False)


def test_a_reference_in_a_file_works_and_is_printed_by_every_command(cluster, invoke, tmp_path, key, scan):
    cluster.serve(app)
    reference = json.loads(scan)
    (file := tmp_path / "scan.yaml").write_text(
        f"name: scan\nstages:\n- name: a\n  handler: echo_scan\n  input:\n"
        f"    $blob: {reference['$blob']}\n    size: {reference['size']}\n"
    )
    result = invoke("start", file, "--idempotency-key", key, "--wait").stdout
    assert json.loads(result) == {"scan": reference, "text": "a scan"}

    assert json.loads(invoke("stream", key).stdout) == {"scan": reference}
    assert json.loads(invoke("stream", key, "--json").stdout)["value"] == {"scan": reference}
    for command in ("show", "watch"):
        assert "COMPLETED" in invoke(command, key).stdout
        assert json.loads(invoke(command, key, "--json").stdout)["stages"]["a"]["input"] == reference

    invoke("schedule", "put", key, file, "--cron", "@yearly")
    for flags in ([], ["--json"]):
        assert key in invoke("schedule", "show", key, *flags).stdout
    invoke("schedule", "delete", key)


def test_a_workflow_with_blobs_is_called_exported_replayed_and_signalled(cluster, invoke, scan):
    cluster.serve(app)
    run = cluster.client.start(review_scan, Blob.of(b"first"))
    assert json.loads(invoke("call", run.id, "swap", scan).stdout) == [
        json.loads(scan),
        reference_to(b"first"),
    ]

    assert digest_of(b"first") in invoke("history", run.id).stdout
    assert "Open runs checked: 1. Would stall: 0." in invoke("replay", f"{__name__}:app").stdout
    assert json.loads(invoke("replay", f"{__name__}:app", "--json").stdout)["would_stall"] == {}
    invoke("signal", run.id, "scanned", scan)
    assert run.result(60).read() == b"a scan"


def test_an_entity_takes_returns_and_shows_a_blob(cluster, invoke, key, scan):
    cluster.serve(app)
    reference = json.loads(scan)
    assert json.loads(invoke("entity", "call", "Album", key, "put", scan).stdout) == reference
    assert reference["$blob"] in invoke("entity", "show", "Album", key).stdout
    assert json.loads(invoke("entity", "show", "Album", key, "--json").stdout)["state"] == {
        "cover": reference
    }
