"""Sessions of the dashboard, on every server of a database."""

import re
from contextlib import ExitStack

import pytest

from lib.processes import Server
from perdure import Client, Pipeline
from tests.integration.web.test_sign_in import signed_in
from tests.support.calls import admin_key
from tests.support.cluster import execute, perdure
from tests.support.web import get, post


@pytest.fixture(scope="module")
def site(new_db):
    """Two servers on PostgreSQL. On SQLite, the one server is both."""
    db = new_db()
    with ExitStack() as stack:
        first = stack.enter_context(Server(db))
        first.key = admin_key(db, "shop")
        first.other = first if db.startswith("sqlite") else stack.enter_context(Server(db))
        first.admin = stack.enter_context(Client(first.address, api_key=first.key))
        yield first


def on_both(site, headers):
    """A browser reaches every server by one address, which is part of the cookie's name."""
    same_host = headers | {"Host": site.url.removeprefix("http://")}
    return {get(server, "/", same_host).status for server in (site, site.other)}


def test_signing_out_ends_that_session_on_every_server_and_no_other(site):
    laptop, phone = signed_in(site, site.key), signed_in(site, site.key)
    assert laptop != phone
    assert on_both(site, laptop) == {200}

    post(site, "/sign-out", laptop)
    assert (on_both(site, laptop), on_both(site, phone)) == ({303}, {200})


def test_a_session_that_has_expired_or_lost_its_key_says_so(site):
    made = site.admin.keys.create("viewer")
    revoked, expired = signed_in(site, made.key), signed_in(site, site.key)
    site.admin.keys.revoke(made.id)
    assert on_both(site, revoked) == {303}
    assert "has been revoked" in get(site, "/sign-in", revoked).text

    execute(site.db, "UPDATE perdure_sessions SET expires_at = expires_at - 12 * 3600")
    assert on_both(site, expired) == {303}
    assert "session has ended" in get(site, "/sign-in", expired).text
    assert "again" not in get(site, "/sign-in").text


def test_a_form_is_refused_once_another_tab_has_signed_in_to_another_application(site):
    their_key = admin_key(site.db, "billing")
    with Client(site.address, api_key=their_key) as theirs:
        for client in (site.admin, theirs):
            client.schedules.put("nightly", Pipeline("p").stage("s", "unserved"), cron="@yearly")
        page = get(site, "/schedule", signed_in(site, site.key), name="nightly")
        [app] = set(re.findall('name="app" value="(.*?)"', page.html))

        refused = post(site, "/schedule/pause?name=nightly", signed_in(site, their_key), app=app)
        assert (refused.status, "since signed in to 'billing'" in refused.text) == (409, True)
        assert not theirs.schedules.get("nightly").paused


def test_links_redirects_and_the_cookie_keep_a_path_prefix(site):
    proxied = {"X-Forwarded-Prefix": "/ops/perdure/", "Origin": site.url}
    assert get(site, "/workers", proxied).headers["location"] == "/ops/perdure/sign-in?next=%2Fworkers"
    reply = post(site, "/sign-in?next=%2Fworkers", proxied, key=site.key)
    assert reply.headers["location"] == "/ops/perdure/workers"
    assert "Path=/ops/perdure;" in reply.headers["set-cookie"]

    run = site.admin.start(Pipeline(' href="/user').approval("ok"))
    headers = signed_in(site, site.key) | proxied
    for path in ("/", f"/runs/{run.id}"):
        page = get(site, path, headers)
        links = re.findall(r'(?:href|src|action)="(/[^"]*)"', page.html)
        assert links
        assert [each for each in links if not each.startswith("/ops/perdure/")] == []
        assert 'href="/user' in page.text
    assert (
        get(site, "/workers", {"X-Forwarded-Prefix": "//elsewhere"})
        .headers["location"]
        .startswith("/sign-in")
    )


@pytest.mark.slow
def test_a_restore_does_not_bring_back_a_session(tmp_path):
    db, backup = f"sqlite:///{tmp_path}/perdure.db", tmp_path / "backup.db"
    with Server(db) as server:
        headers = signed_in(server, admin_key(db, "shop")) | {"Host": server.url.removeprefix("http://")}
        assert get(server, "/", headers).status == 200
        assert perdure("db", "backup", backup, "--db", db).returncode == 0

    restored = f"sqlite:///{tmp_path}/restored.db"
    assert perdure("db", "restore", backup, "--db", restored).returncode == 0
    with Server(restored) as server:
        assert get(server, "/", headers).status == 303


@pytest.mark.parametrize("prefix", ["", "/ops"])
def test_a_form_sent_after_the_session_ended_is_said_to_be_undone_and_its_page_is_shown_again(site, prefix):
    run, headers = site.admin.start(Pipeline("p").approval("ok")), signed_in(site, site.key)
    post(site, "/sign-out", headers)

    page = f"{prefix}/runs/{run.id}?page=1"
    headers |= {"Referer": site.url + page, "X-Forwarded-Prefix": prefix}
    sign_in = post(site, f"/runs/{run.id}/approve?stage=0", headers).headers["location"].removeprefix(prefix)
    assert "nothing was done" in get(site, sign_in, headers).text
    assert post(site, sign_in, headers, key=site.key).headers["location"] == page
    assert run.view().status == "RUNNING"


def test_the_cookie_of_a_dashboard_at_a_shorter_path_does_not_sign_one_out(site):
    own = signed_in(site, site.key)["Cookie"]
    assert get(site, "/", {"Cookie": f"{own}; {own.partition('=')[0]}=another"}).status == 200
