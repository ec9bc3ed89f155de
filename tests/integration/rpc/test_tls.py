"""TLS on both ports, and what the server asks for before it will listen beyond loopback."""

import os
import ssl
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from typing import NamedTuple

import grpc
import pytest
import trustme

from lib import processes
from lib.processes import Server
from perdure import App, AsyncClient, Client, InvalidRequest, Pipeline, Unauthorized, Unavailable, Worker
from tests.support.calls import admin_key
from tests.support.cluster import ROOT, perdure

# This address is reserved for documentation, so no machine has it. A server that wrongly accepted it still could
# not listen.
ELSEWHERE = "192.0.2.1:7420"

app = App()


@app.handler
async def double(number: int) -> int:
    return 2 * number


class Files(NamedTuple):
    authority: Path
    certificate: Path
    key: Path

    @property
    def flags(self):
        return ["--tls-cert", self.certificate, "--tls-key", self.key]


def new_files(folder):
    files = Files(*(folder / f"{name}.pem" for name in Files._fields))
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")

    authority.cert_pem.write_to_path(files.authority)
    issued.cert_chain_pems[0].write_to_path(files.certificate)
    issued.private_key_pem.write_to_path(files.key)
    return files


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return new_files(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def other_files(tmp_path_factory):
    return new_files(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def server(files, tmp_path_factory):
    with Server(f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db", *files.flags) as running:
        yield running
        assert "Traceback" not in running.output


@pytest.fixture(scope="module")
def key(server, files):
    with Client(server.address, tls=files.authority) as keyless:
        return keyless.keys.create("admin").key


@pytest.fixture
def access(server, files, key):
    return {"address": server.address, "api_key": key, "tls": files.authority}


@pytest.fixture
def variables(files, key):
    return {"PERDURE_TLS": str(files.authority), "PERDURE_API_KEY": key}


def complaint(result):
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


def refusal_to_serve(folder, *flags):
    usual = ["--db", f"sqlite:///{folder}/perdure.db", "--listen", "127.0.0.1:0", "--http", "off"]
    return complaint(perdure("server", *usual, *flags))


def get(connection, path, key=None):
    try:
        connection.request("GET", path, headers={"Authorization": f"Bearer {key}"} if key else {})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def https(server, authority):
    context = ssl.create_default_context(cafile=authority)
    return HTTPSConnection(server.url.removeprefix("https://"), context=context, timeout=30)


async def test_both_clients_and_a_worker_work_over_tls(access):
    with Client(**access) as client:
        started = client.start(double, 4)

        async with Worker(app, **access), AsyncClient(**access) as async_client:
            assert await (await async_client.start(double, 21)).result(30) == 42
            assert await (await async_client.get_run(started.id)).result(30) == 8

        assert started.result(30) == 8


def test_tls_does_not_stand_in_for_a_key(access):
    with Client(**access | {"api_key": ""}) as client, pytest.raises(Unauthorized, match="needs an API key"):
        client.workers()


@pytest.mark.slow
def test_the_command_line_takes_tls_and_its_key_from_the_environment(server, access, variables, tmp_path):
    env = variables | {"LEDGER": str(tmp_path / "ledger")}
    with (
        processes.Worker("tests.support.ledger_app:app", server.address, env=env, cwd=ROOT) as worker,
        Client(**access) as client,
    ):
        run = client.start(Pipeline("over-tls").stage("work", "unserved"))
        processes.wait_until(lambda: any(each.id.endswith(f":{worker.pid}") for each in client.workers()))
        listed = perdure("runs", "--address", server.address, env=os.environ | variables)

    assert run.id in listed.stdout
    assert access["api_key"] not in worker.output + listed.stderr


def test_the_http_port_serves_tls_and_asks_for_a_key(server, files, key):
    assert get(https(server, files.authority), "/readyz") == (200, "ok\n")
    assert get(https(server, files.authority), "/metrics")[0] == 401

    status, text = get(https(server, files.authority), "/metrics", key)
    assert status == 200
    assert "perdure_" in text


def test_the_http_port_answers_neither_plaintext_nor_a_wrong_authority(server, other_files):
    with pytest.raises(ConnectionError):
        get(HTTPConnection(server.url.removeprefix("https://"), timeout=30), "/livez")
    with pytest.raises(ssl.SSLCertVerificationError):
        get(https(server, other_files.authority), "/livez")


def test_a_wrong_authority_is_named_as_the_trouble(access, other_files):
    with (
        Client(**access | {"tls": other_files.authority}, timeout=0.5) as client,
        pytest.raises(Unavailable, match=r"(?i)certificate"),
    ):
        client.workers()


def test_the_command_says_only_its_own_line_about_a_wrong_authority(access, other_files):
    env = os.environ | {"PERDURE_TLS": str(other_files.authority)}
    finished = perdure("runs", "--address", access["address"], "--timeout", 1, env=env)

    [line] = finished.stderr.splitlines()
    assert "certificate is not trusted" in line


def test_plaintext_against_tls_is_named_as_the_likely_trouble(access):
    with Client(**access | {"tls": False}, timeout=0.5) as client, pytest.raises(Unavailable, match="TLS"):
        client.workers()


@pytest.mark.slow
def test_tls_against_plaintext_is_named_as_the_likely_trouble(files, tmp_path):
    with (
        Server(f"sqlite:///{tmp_path}/perdure.db") as plain,
        Client(plain.address, tls=files.authority, timeout=0.5) as client,
        pytest.raises(Unavailable, match="TLS"),
    ):
        client.workers()


def test_a_client_refuses_an_authority_file_that_it_cannot_use(files, tmp_path):
    with pytest.raises(InvalidRequest, match=r"missing\.pem can't be read"):
        Client("127.0.0.1:0", tls=tmp_path / "missing.pem")
    with pytest.raises(InvalidRequest, match="holds no PEM certificate"):
        Client("127.0.0.1:0", tls=files.key)


@pytest.mark.slow
def test_the_server_refuses_certificate_files_that_it_cannot_use(files, other_files, tmp_path):
    def refusal(certificate, key):
        return refusal_to_serve(tmp_path, "--tls-cert", certificate, "--tls-key", key)

    assert "give both --tls-cert and --tls-key" in refusal_to_serve(tmp_path, "--tls-cert", files.certificate)
    assert "No such file" in refusal(tmp_path / "missing.pem", files.key)
    assert "not a PEM certificate" in refusal(files.key, files.certificate)
    assert str(other_files.key) in refusal(files.certificate, other_files.key)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_the_server_stays_on_loopback_without_both_keys_and_tls(flag, files, tmp_path):
    def lacking(*flags):
        said = refusal_to_serve(tmp_path, flag, ELSEWHERE, *flags)
        assert f"refusing to listen on {ELSEWHERE}" in said
        return [each for each in ("perdure key create", "--tls-cert") if each in said]

    assert lacking() == ["perdure key create", "--tls-cert"]
    assert lacking(*files.flags) == ["perdure key create"]
    assert "--behind-tls-proxy needs keys" in refusal_to_serve(
        tmp_path, flag, ELSEWHERE, "--behind-tls-proxy"
    )

    admin_key(f"sqlite:///{tmp_path}/perdure.db", "default")
    assert lacking() == ["--tls-cert"]


class Opened(BaseException):
    """Raised in place of opening a channel, so that nothing is sent."""


@pytest.mark.parametrize(
    ("address", "options", "variables", "expected"),
    [
        (ELSEWHERE, {"api_key": "k"}, {}, "secure_channel"),
        (ELSEWHERE, {}, {"PERDURE_API_KEY": "k"}, "secure_channel"),
        (ELSEWHERE, {"api_key": "k"}, {"PERDURE_TLS": ""}, "secure_channel"),
        ("localhost.invalid:7420", {"api_key": "k"}, {}, "secure_channel"),
        (f"127.0.0.1:0,{ELSEWHERE}", {"api_key": "k"}, {}, "secure_channel"),
        (ELSEWHERE, {"api_key": "k", "tls": False}, {}, "insecure_channel"),
        (ELSEWHERE, {"api_key": "k"}, {"PERDURE_TLS": "off"}, "insecure_channel"),
        (ELSEWHERE, {}, {}, "insecure_channel"),
        ("127.0.0.1:0,[::1]:0,localhost:0", {"api_key": "k"}, {}, "insecure_channel"),
    ],
)
def test_a_key_leaves_the_machine_under_tls_by_default(address, options, variables, expected, monkeypatch):
    for name in ("PERDURE_API_KEY", "PERDURE_TLS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    for kind in ("secure_channel", "insecure_channel"):

        def stop(*_, kind=kind):
            raise Opened(kind)

        monkeypatch.setattr(grpc, kind, stop)

    with Client(address, **options) as client, pytest.raises(Opened, match=f"^{expected}$"):
        client.workers()
