import pytest

from lib.processes import Server
from perdure import Client, Pipeline, Unauthorized
from tests.support.calls import admin_key
from tests.support.cluster import execute, perdure
from tests.support.web import get, post

CHANGES = [
    "cancel",
    "pause",
    "resume",
    "rerun",
    "signal",
    "skip?stage=0",
    "approve?stage=0",
    "reject?stage=0",
]


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    with Server(f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db") as server:
        with Client(server.address) as anyone:
            server.key = anyone.keys.create("admin").key
        with Client(server.address, api_key=server.key) as server.admin:
            server.run = server.admin.start(Pipeline("private").approval("ok"))
            yield server


def signed_in(server, key):
    cookie = post(server, "/sign-in", key=key).headers["set-cookie"]
    return {"Cookie": cookie.partition(";")[0], "Origin": server.url}


def test_nothing_is_shown_or_done_without_a_key(keyed):
    run = f"/runs/{keyed.run.id}"
    pages = [
        "/",
        "/waiting",
        "/workers",
        "/policies",
        "/schedules",
        "/webhooks",
        "/logs",
        run,
        f"{run}/stages/0/input",
    ]
    replies = [*(get(keyed, path) for path in pages), *(post(keyed, f"{run}/{each}") for each in CHANGES)]

    assert {(each.status, each.headers["location"].partition("?")[0]) for each in replies} == {
        (303, "/sign-in")
    }
    assert keyed.run.view().status == "RUNNING"


def test_a_viewer_is_refused_every_change(keyed):
    viewer = signed_in(keyed, keyed.admin.keys.create("viewer").key)
    paths = [f"/runs/{keyed.run.id}/{each}" for each in CHANGES]
    paths += [
        "/all/cancel",
        "/all/rerun",
        *(f"/schedule/{each}?name=s" for each in ("trigger", "pause", "resume")),
    ]

    assert get(keyed, "/", viewer).run_ids == [keyed.run.id]
    assert {post(keyed, path, viewer, ids=keyed.run.id).status for path in paths} == {403}


def test_another_application_sees_and_touches_none_of_it(keyed):
    other = signed_in(
        keyed, perdure("key", "create", "--db", keyed.db, "--app", "other", "--role", "admin").stdout
    )
    run = f"/runs/{keyed.run.id}"

    assert ["private" in get(keyed, path, other).html for path in ("/", "/waiting")] == [False, False]
    assert {get(keyed, path, other).status for path in (run, f"{run}/stages/0", f"{run}/context")} == {404}
    assert {post(keyed, f"{run}/{each}", other, name="s").status for each in CHANGES} == {404}
    assert "Cancelled 0 runs" in post(keyed, "/all/cancel", other, ids=keyed.run.id).text


def test_the_cookie_is_neither_a_key_nor_in_the_database(keyed):
    name, _, ticket = signed_in(keyed, keyed.key)["Cookie"].partition("=")
    with Client(keyed.address, api_key=ticket) as client, pytest.raises(Unauthorized):
        client.runs()

    for (digest,) in execute(keyed.db, "SELECT digest FROM perdure_keys"):
        assert get(keyed, "/", {"Cookie": f"{name}={digest}"}).status == 303


def test_signing_in_leads_only_to_this_site(keyed):
    targets = [
        "/workers",
        "//elsewhere.test",
        "/%5Celsewhere.test",
        "/%09/elsewhere.test",
        "https://elsewhere.test",
    ]
    found = [post(keyed, f"/sign-in?next={each}", key=keyed.key).headers["location"] for each in targets]
    assert found == ["/workers", "/", "/", "/", "/"]


@pytest.mark.parametrize(
    "origin",
    [{}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}],
    ids=str,
)
def test_a_post_that_does_not_say_it_comes_from_the_dashboard_is_refused(keyed, origin):
    headers = {"Cookie": signed_in(keyed, keyed.key)["Cookie"], **origin}
    assert post(keyed, f"/runs/{keyed.run.id}/cancel", headers).status == 403
    assert post(keyed, "/sign-in", headers, key=keyed.key).status == 403


@pytest.mark.slow
def test_a_foreign_host_is_served_only_with_keys_and_tls(keyed, tmp_path):
    named = {"Host": "perdure.example", "Origin": "https://perdure.example"}
    for host in ("perdure.example", "localhost.example", "127.0.0.1.example", "["):
        assert get(keyed, "/sign-in", {"Host": host}).status == 403

    key = admin_key(f"sqlite:///{tmp_path}/db", "default")
    with Server(f"sqlite:///{tmp_path}/db", "--behind-tls-proxy") as server:
        assert get(server, "/", named).headers["location"] == "/sign-in"
        reply = post(server, "/sign-in", named, key=key)
        assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(reply.headers["set-cookie"].split("; "))


def test_no_page_may_be_framed_or_cached_and_a_huge_form_is_refused(keyed):
    headers = get(keyed, "/sign-in").headers
    assert ("frame-ancestors 'none'" in headers["content-security-policy"], headers["cache-control"]) == (
        True,
        "no-store",
    )
    assert post(keyed, "/sign-in", key="k" * 20_000).status == 413
