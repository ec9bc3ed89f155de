"""A server that needs keys spends nothing on a caller without one, and never stops needing them."""

import asyncio
from contextlib import ExitStack

import pytest

from lib.processes import Server, wait_until
from perdure import AsyncClient, Unauthorized
from tests.support.calls import Caller, admin_key
from tests.support.cluster import execute, perdure
from tests.support.raw import refused
from tests.support.web import get

REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
LIST_SERVICES = b"\x3a\x00"


@pytest.fixture(scope="module")
def protected(tmp_path_factory):
    with Server(f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db") as server:
        with Caller(server.address) as first:
            server.key = first("CreateKey", role="ROLE_ADMIN").key
        yield server
        assert "Traceback" not in server.output


def code_of(server, key):
    with Caller(server.address, key) as caller:
        return caller.unary("ListRuns", b"").code


@pytest.mark.parametrize("path", ["BatchService/Exchange", "RunService/StartRun"])
@pytest.mark.parametrize(("key", "why"), [(None, "needs an API key"), ("pdk_wrong", "not one of")])
def test_a_caller_without_a_good_key_is_refused_before_it_has_sent_a_message(
    protected, unending, path, key, why
):
    with Caller(protected.address, key) as caller, refused("UNAUTHENTICATED", why):
        call = caller.channel.stream_stream(f"/perdure.v1.{path}")
        next(call(unending(), metadata=caller.metadata, timeout=30))


def test_every_call_of_an_async_client_without_a_key_is_unauthorized(protected):
    async def start_many():
        async with AsyncClient(protected.address) as client:
            return await asyncio.gather(*(client.start("h") for _ in range(100)), return_exceptions=True)

    assert {type(outcome) for outcome in asyncio.run(start_many())} == {Unauthorized}


def test_callers_without_a_key_get_few_reflection_streams_and_take_none_from_others(protected, unending):
    with ExitStack() as stack:

        def reflect(key=None, request=LIST_SERVICES):
            caller = stack.enter_context(Caller(protected.address, key))
            call = caller.channel.stream_stream(REFLECTION)(unending(request), metadata=caller.metadata)
            stack.callback(call.cancel)
            return next(call)

        assert b"RunService" in reflect()
        assert b"RunService" in reflect()
        with refused("RESOURCE_EXHAUSTED", "reflection streams with no key"):
            reflect()
        assert b"RunService" in reflect(protected.key)
        with refused("INVALID_ARGUMENT", "over the limit of 4096 bytes"):
            reflect(protected.key, LIST_SERVICES * 5_000)


def test_a_server_behind_a_proxy_needs_keys_even_on_loopback(tmp_path):
    db = f"sqlite:///{tmp_path}/perdure.db"
    ended = perdure("server", "--db", db, "--listen", "127.0.0.1:0", "--http", "off", "--behind-tls-proxy")

    assert ended.returncode != 0
    assert "--behind-tls-proxy needs keys (make one with `perdure key create --db URL`)" in ended.stderr


@pytest.mark.slow
def test_a_server_stays_closed_when_its_database_goes_back_to_before_its_first_key(db):
    key = admin_key(db, "default")
    with Server(db, "--behind-tls-proxy") as server, Caller(server.address) as keyless:
        assert code_of(server, key) == "OK"
        execute(db, "DELETE FROM perdure_keys")
        wait_until(lambda: code_of(server, key) == "UNAUTHENTICATED")

        for way in (keyless.unary, keyless.streamed):
            answer = way("ListKeys", b"")
            assert answer.code == "UNAUTHENTICATED"
            assert "perdure key create --db" in answer.message
        assert (get(server, "/").status, get(server, "/metrics").status) == (303, 401)
        assert code_of(server, admin_key(db, "default")) == "OK"


def test_a_key_is_not_trusted_when_the_database_has_as_many_other_keys(own_cluster, db):
    server = own_cluster().server
    with Caller(server.address) as first:
        key = first("CreateKey", role="ROLE_ADMIN").key
    assert code_of(server, key) == "OK"

    execute(db, "UPDATE perdure_keys SET id = 'another', digest = 'another', created_at = created_at + 1")
    wait_until(lambda: code_of(server, key) == "UNAUTHENTICATED")
