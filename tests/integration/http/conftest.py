import httpx
import pytest

from lib.processes import Server
from perdure import Client
from tests.support.calls import admin_key


@pytest.fixture
def http(cluster):
    with httpx.Client(base_url=cluster.server.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="session")
def guarded_server(new_db, tmp_path_factory):
    """A server that needs keys, with a key of the application "shop" for each role, and an admin's key of "other"."""
    keys = {"admin": admin_key(db := new_db(), "shop"), "other": admin_key(db, "other")}
    store = tmp_path_factory.mktemp("blobs")
    with Server(db, "--blobs", store) as server, Client(server.address, api_key=keys["admin"]) as admin:
        server.keys = keys | {role: admin.keys.create(role).key for role in ("viewer", "operator", "worker")}
        server.store = store
        yield server


@pytest.fixture
def guarded(guarded_server):
    """An HTTP client of that server, which sends no key by itself, and has an admin's `Client` as `admin`."""
    server = guarded_server
    with (
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client,
        Client(server.address, api_key=server.keys["admin"]) as client.admin,
    ):
        client.as_role = lambda role: {"Authorization": f"Bearer {server.keys[role]}"}
        yield client
