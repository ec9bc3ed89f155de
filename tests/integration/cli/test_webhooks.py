import hmac
import json

import httpx
import pytest

from tests.integration.cli.terminal import Terminal

SECRET = "s3cret-ünd-mehr"


@pytest.fixture
def put(cluster, key):
    """The start of a command that puts a webhook named `key`, which is deleted after the test."""
    yield ["webhook", "put", key, "--verify", "hmac", "--start", "build"]
    if any(each.name == key for each in cluster.client.webhooks.list()):
        cluster.client.webhooks.delete(key)


def deliver(url, secret=SECRET, header="X-Signature", **headers):
    body = b'{"id": "pay-7"}'
    headers[header] = hmac.digest(secret.encode(), body, "sha256").hex()
    return httpx.post(url.strip(), content=body, headers=headers, trust_env=False)


def test_a_webhook_is_put_listed_with_its_deliveries_and_deleted(cluster, invoke, key, put):
    flags = [
        "--key",
        "id",
        "--signal",
        "paid",
        "--if-open",
        "use",
        "--signature-header",
        "Sig",
        "--id-header",
        "Id",
    ]
    url = invoke(*put, *flags, input=SECRET).stdout.strip()
    assert invoke("webhook", "deliveries", key).stderr == "No deliveries.\n"
    run_id = deliver(url, header="Sig", Id="first").json()["run_id"]
    assert deliver(url, "wrong", header="Sig").status_code == 401

    listed, as_json = invoke("webhook", "list").stdout, invoke("webhook", "list", "--json").stdout
    assert f"{key} hmac build, key id, signal paid, if open use {url}" in " ".join(listed.split())
    assert [each["url"] for each in json.loads(as_json) if each["name"] == key] == [url]
    assert "s3cret" not in url + listed + as_json

    _, refused, accepted = invoke("webhook", "deliveries", key).stdout.splitlines()
    assert (refused.split()[2], "signature" in refused) == ("REFUSED", True)
    assert accepted.split()[2:] == ["ACCEPTED", "first", run_id]
    found = json.loads(invoke("webhook", "deliveries", key, "--json").stdout)
    assert [(each["outcome"], each["run_id"]) for each in found] == [("REFUSED", None), ("ACCEPTED", run_id)]

    assert invoke("webhook", "delete", key).stdout == f"Deleted {key!r}.\n"
    assert deliver(url).status_code == 404
    assert "there is no webhook" in invoke("webhook", "deliveries", key, code=1).stderr


def test_a_delivery_whose_parameters_were_not_used_says_so(invoke, key, put):
    url = invoke(*put, input=SECRET).stdout.strip()
    run_id = deliver(f"{url}?shop=eu").json()["run_id"]
    assert f"{run_id}: no signature covers" in invoke("webhook", "deliveries", key).stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_secret_comes_from_a_file_or_a_pipe_as_editors_write_it(invoke, put, tmp_path, encoding):
    (file := tmp_path / "secret").write_bytes(data := f"{SECRET}\r\n".encode(encoding))
    assert deliver(invoke(*put, "--secret-file", file).stdout).status_code == 200
    assert deliver(invoke(*put, "--secret-file", "-", input=data).stdout).status_code == 200


def test_the_secret_comes_from_a_variable(invoke, put, monkeypatch):
    monkeypatch.setenv("SHOP_SECRET", SECRET)
    assert deliver(invoke(*put, "--secret-env", "SHOP_SECRET").stdout).status_code == 200


def test_a_terminal_asks_for_the_secret_and_does_not_show_it(cluster, put):
    with Terminal(*put, "--address", cluster.address) as terminal:
        terminal.wait_for("Secret:")
        terminal.type(SECRET + "\n")
        assert terminal.wait() == 0
        assert "s3cret" not in terminal.raw
        assert deliver(terminal.lines[-1]).status_code == 200


@pytest.mark.parametrize(
    ("flags", "given", "code", "message"),
    [
        ([], "\n", 1, "standard input has no secret"),
        ([], b"s3cret\xff", 1, "not UTF-8"),
        ([], "s3cret\nsecond line", 1, "line break"),
        ([], "s3cret" * 20_000, 1, "too long"),
        (["--secret-env", SECRET], None, 1, "not set"),
        (["--secret-file", SECRET], None, 1, "No such file"),
        (["--secret-env", "A", "--secret-file", "b"], None, 2, "either"),
        ([f"--secret={SECRET}"], None, 2, "No such option"),
    ],
    ids=["empty", "binary", "two lines", "long", "as a variable", "as a file", "both", "as a flag"],
)
def test_a_secret_given_wrongly_is_refused_and_not_repeated(invoke, put, flags, given, code, message):
    output = invoke(*put, *flags, input=given, code=code).output
    assert (message in output, "s3cret" in output) == (True, False)
