"""Every RPC, by itself and on a stream, against every kind of caller."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import pytest

from lib.processes import Server, wait_until
from perdure.v1.batch_service_pb2 import ExchangeRequest
from perdure_server.store import tables
from tests.support.calls import METHODS, PRIVATE, SECRET, Caller, Things, admin_key, request_for
from tests.support.cluster import execute
from tests.support.raw import refused

ROLES = ["viewer", "worker", "operator", "admin"]

ADMIN = {"admin"}
WORK = {"worker", "admin"}
OPERATE = {"operator", "admin"}
VIEW = {"viewer", "operator", "admin"}

# For each RPC: the roles that may call it, and the status that an admin of another application gets for a request
# that names this application's things.
EXPECTED = {
    "Lease": (WORK, "OK"),
    "Heartbeat": (WORK, "OK"),
    "ReportResults": (WORK, "OK"),
    "AppendStages": (WORK, "FAILED_PRECONDITION"),
    "ReadTask": (WORK, "FAILED_PRECONDITION"),
    "CheckIdempotencyKeys": (WORK, "OK"),
    "GetRun": (VIEW, "NOT_FOUND"),
    "GetOutline": (VIEW, "NOT_FOUND"),
    "ReadStage": (VIEW, "NOT_FOUND"),
    "GetHistory": (VIEW, "NOT_FOUND"),
    "ListRuns": (VIEW, "OK"),
    "WaitRun": (VIEW, "NOT_FOUND"),
    "ListWorkers": (VIEW, "OK"),
    "ListVersions": (VIEW, "OK"),
    "GetServerInfo": (VIEW | WORK, "OK"),
    "GetResult": (OPERATE, "NOT_FOUND"),
    "StartRun": (OPERATE, "OK"),
    "StartRuns": (OPERATE, "OK"),
    "RelayOutbox": (WORK, "OK"),
    "CancelRun": (OPERATE, "NOT_FOUND"),
    "SignalRun": (OPERATE, "NOT_FOUND"),
    "CallRun": (OPERATE, "NOT_FOUND"),
    "GetCurrentRun": (VIEW, "OK"),
    "GetEntity": (VIEW, "OK"),
    "ListEntities": (VIEW, "OK"),
    "ApproveStage": (OPERATE, "NOT_FOUND"),
    "RejectStage": (OPERATE, "NOT_FOUND"),
    "PauseRun": (OPERATE, "NOT_FOUND"),
    "ResumeRun": (OPERATE, "NOT_FOUND"),
    "PreviewRerun": (VIEW, "NOT_FOUND"),
    "RerunStage": (OPERATE, "NOT_FOUND"),
    "SkipStage": (OPERATE, "NOT_FOUND"),
    "ExtendRun": (OPERATE, "NOT_FOUND"),
    "DeleteRun": (OPERATE, "NOT_FOUND"),
    "WriteLog": (OPERATE | WORK, "OK"),
    "ListLogs": (VIEW | WORK, "NOT_FOUND"),
    "ReadStream": (VIEW, "NOT_FOUND"),
    "ListStreams": (VIEW, "NOT_FOUND"),
    "ReadBlobPart": (OPERATE | WORK, "NOT_FOUND"),
    "WriteBlobPart": (OPERATE | WORK, "NOT_FOUND"),
    "FinishBlob": (OPERATE | WORK, "NOT_FOUND"),
    "CancelBlob": (OPERATE | WORK, "OK"),
    "ReleaseBlobs": (OPERATE | WORK, "OK"),
    "SignUrl": (VIEW | WORK, "NOT_FOUND"),
    "ListWebhooks": (VIEW, "OK"),
    "ListDeliveries": (VIEW, "NOT_FOUND"),
    "DeleteWebhook": (ADMIN, "NOT_FOUND"),
    "GetSchedule": (VIEW, "NOT_FOUND"),
    "ListSchedules": (VIEW, "OK"),
    "ListTicks": (VIEW, "NOT_FOUND"),
    "PauseSchedule": (OPERATE, "NOT_FOUND"),
    "ResumeSchedule": (OPERATE, "NOT_FOUND"),
    "TriggerSchedule": (OPERATE, "NOT_FOUND"),
    "BackfillSchedule": (OPERATE, "NOT_FOUND"),
    "DeleteSchedule": (OPERATE, "NOT_FOUND"),
    "ListPolicies": (VIEW, "OK"),
    "DeletePolicy": (ADMIN, "NOT_FOUND"),
    "ListKeys": (ADMIN, "OK"),
    "CreateKey": (ADMIN, "OK"),
    "RevokeKey": (ADMIN, "NOT_FOUND"),
    # These RPCs come last, because they create things in the caller's own application under the same names.
    "BeginBlob": (OPERATE | WORK, "OK"),
    "CallEntity": (OPERATE, "OK"),
    "PutWebhook": (ADMIN, "OK"),
    "PutSchedule": (OPERATE, "OK"),
    "PutPolicy": (ADMIN, "OK"),
}

both_ways = pytest.mark.parametrize("way", [Caller.unary, Caller.streamed], ids=["unary", "streamed"])


class KeyedServer(ExitStack):
    """A server whose first key is an admin's."""

    def __init__(self, db, *flags):
        super().__init__()
        self.db = db
        self.server = self.enter_context(Server(db, *flags))
        self.admin = self.caller(self.caller()("CreateKey", role="ROLE_ADMIN", app="shop").key)

    def caller(self, key=None):
        return self.enter_context(Caller(self.server.address, key))

    def new_key(self, role):
        return self.admin("CreateKey", role=f"ROLE_{role.upper()}")


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    with KeyedServer(f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db") as made:
        yield made
        assert "Traceback" not in made.server.output


@pytest.fixture(scope="module")
def callers(keyed):
    with ThreadPoolExecutor() as pool:
        *keys, revoked = pool.map(keyed.new_key, [*ROLES, "admin"])
    keyed.admin("RevokeKey", id=revoked.view.id)

    return {role: keyed.caller(made.key) for role, made in zip(ROLES, keys, strict=True)} | {
        "missing": keyed.caller(),
        "wrong": keyed.caller(unused_key()),
        "revoked": keyed.caller(revoked.key),
    }


@pytest.fixture(scope="module")
def two_applications(new_db, tmp_path_factory):
    """A server, and the admin of a second application on it."""
    with KeyedServer(new_db(), "--blobs", tmp_path_factory.mktemp("blobs")) as made:
        yield made, made.caller(admin_key(made.db, "other"))
        assert "Traceback" not in made.server.output


def unused_key():
    return f"pdk_{secrets.token_hex(32)}"


def all_that_shows(things):
    owner = things.owner
    return [
        *(owner("GetRun", run_id=run_id) for run_id in things.run_ids),
        *(owner(method) for method in ("ListRuns", "ListSchedules", "ListPolicies", "ListKeys")),
        *(list(owner("ListLogs", labels=labels).entries) for labels in ({}, things.used_log)),
        owner("ListTicks", name=things.schedule),
        owner("ReadBlobPart", digest=things.blob["digest"]),
    ]


def code_of(caller, method="ListRuns", **fields):
    return caller.unary(method, request_for(method, **fields)).code


def test_every_rpc_has_its_expectations():
    assert EXPECTED.keys() == METHODS.keys()


def test_a_missing_wrong_or_revoked_key_is_unauthenticated_and_changes_nothing(keyed, callers):
    things = Things(keyed.admin)
    requests = {method: things.request(method) for method in METHODS}
    before = all_that_shows(things)

    for kind, why in {"missing": "needs an API key", "wrong": "not one of", "revoked": "revoked"}.items():
        for method, request in requests.items():
            for answer in (callers[kind].unary(method, request), callers[kind].streamed(method, request)):
                assert answer.code == "UNAUTHENTICATED", (kind, method)
                assert why in answer.message

    assert all_that_shows(things) == before


def test_a_role_that_is_too_weak_is_denied_and_changes_nothing(keyed, callers):
    things = Things(keyed.admin)
    requests = {method: things.request(method) for method in METHODS}
    before = all_that_shows(things)

    for method, request in requests.items():
        for role in set(ROLES) - EXPECTED[method][0]:
            for answer in (callers[role].unary(method, request), callers[role].streamed(method, request)):
                assert answer.code == "PERMISSION_DENIED", (role, method)
                assert f"this one is {role}" in answer.message

    assert all_that_shows(things) == before


@both_ways
@pytest.mark.slow
def test_a_role_that_is_strong_enough_is_served(keyed, callers, way):
    def call(role, method):
        return way(callers[role], method, Things(keyed.admin).request(method))

    with ThreadPoolExecutor(8) as pool:
        calls = {
            (role, method): pool.submit(call, role, method)
            for method in METHODS
            for role in EXPECTED[method][0]
        }

    assert {which: each.result() for which, each in calls.items() if each.result().code != "OK"} == {}


@both_ways
def test_a_viewer_sees_no_secret_and_gets_no_unmasked_history(keyed, callers, way):
    things = Things(keyed.admin)
    for method in METHODS:
        if "viewer" in EXPECTED[method][0]:
            assert SECRET not in str(way(callers["viewer"], method, things.request(method))), method

    unmasked = request_for("GetHistory", run_id=things.workflow_run, unmasked=True)
    assert way(callers["viewer"], "GetHistory", unmasked).code == "PERMISSION_DENIED"
    assert SECRET in str(way(callers["operator"], "GetHistory", unmasked))
    assert SECRET in str(way(callers["operator"], "GetResult", things.request("GetResult")))

    unmasked = request_for("GetEntity", entity=things.entity, unmasked=True)
    assert way(callers["viewer"], "GetEntity", unmasked).code == "PERMISSION_DENIED"
    assert SECRET in str(way(callers["operator"], "GetEntity", unmasked))


@pytest.mark.slow
def test_keys_stay_required_after_all_are_revoked(tmp_path):
    with KeyedServer(f"sqlite:///{tmp_path}/perdure.db") as keyed:
        (only,) = keyed.admin("ListKeys").keys
        keyed.admin("RevokeKey", id=only.id)

        def check():
            assert code_of(keyed.caller(keyed.admin.key)) == "UNAUTHENTICATED"
            assert code_of(keyed.caller()) == "UNAUTHENTICATED"
            assert code_of(keyed.caller(), "CreateKey", role="ROLE_ADMIN") == "UNAUTHENTICATED"

        check()
        keyed.server.kill()
        keyed.server.start()
        check()


@both_ways
def test_a_revoked_key_s_waiting_lease_gets_no_task_and_another_worker_does(keyed, way):
    admin, things, made = keyed.admin, Things(keyed.admin), keyed.new_key("worker")
    offer = things.offer(things.name) | {"wait_seconds": 20}

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(way, keyed.caller(made.key), "Lease", request_for("Lease", **offer))
        wait_until(lambda: things.name in str(admin("ListWorkers")), "the worker to wait")
        admin("RevokeKey", id=made.view.id)
        run_id = admin("StartRun", pipeline=things.pipeline(things.name)).run_id

        assert waiting.result().code == "UNAUTHENTICATED"

    # The wait is far shorter than a lease, so this fails if the task went to the request with the revoked key.
    (task,) = admin("Lease", **offer | {"session_id": "another", "wait_seconds": 5}).tasks
    assert task.run_id == run_id


def test_a_stream_that_is_open_stops_serving_a_key_once_it_is_revoked(keyed):
    made, outgoing = keyed.new_key("viewer"), SimpleQueue()
    responses = keyed.caller(made.key).exchange(iter(outgoing.get, None))

    def call(number):
        outgoing.put(ExchangeRequest(calls=[{"id": number, "method": "ListWorkers"}]))
        return next(responses).answers[0]

    try:
        assert not call(1).code
        keyed.admin("RevokeKey", id=made.view.id)
        with refused("UNAUTHENTICATED", "revoked"):
            call(2)
    finally:
        outgoing.put(None)


@pytest.mark.slow
def test_a_key_made_or_revoked_on_one_server_holds_on_another_when_the_call_returns(postgres):
    db = postgres.new_database()
    with Server(db) as second, Caller(second.address) as keyless:
        assert code_of(keyless) == "OK"

        with KeyedServer(db) as first:
            assert code_of(keyless) == "UNAUTHENTICATED"

            made = first.new_key("viewer")
            with Caller(second.address, made.key) as viewer:
                assert code_of(viewer) == "OK"
                first.admin("RevokeKey", id=made.view.id)
                assert code_of(viewer) == "UNAUTHENTICATED"


def test_a_repeated_create_key_makes_one_key(keyed):
    chosen = {"role": "ROLE_VIEWER", "name": "chosen", "key": unused_key(), "request_id": "chosen"}
    first, again = (keyed.admin("CreateKey", **chosen) for _ in range(2))

    assert first == again
    assert again.key == chosen["key"]
    assert code_of(keyed.admin, "CreateKey", **chosen | {"role": "ROLE_ADMIN"}) == "ALREADY_EXISTS"
    assert code_of(keyed.admin, "CreateKey", **chosen | {"request_id": "another"}) == "ALREADY_EXISTS"
    assert [key for key in keyed.admin("ListKeys").keys if key.name == "chosen"] == [first.view]


def test_a_key_that_the_server_drew_is_not_told_to_a_repeat(keyed):
    first, again = (keyed.admin("CreateKey", role="ROLE_VIEWER", request_id="drawn") for _ in range(2))

    assert again.view == first.view
    assert not again.key
    assert code_of(keyed.caller(first.key)) == "OK"


@both_ways
def test_another_application_sees_nothing_and_changes_nothing(two_applications, way):
    keyed, stranger = two_applications
    things = Things(keyed.admin)
    requests = {method: things.request(method) for method in EXPECTED}
    before = all_that_shows(things)

    answers = {method: way(stranger, method, request) for method, request in requests.items()}

    assert {method: answer.code for method, answer in answers.items()} == {
        method: code for method, (_, code) in EXPECTED.items()
    }
    for method, answer in answers.items():
        assert PRIVATE not in str(answer), method
        assert not [each for each in (*things.run_ids, things.key_id) if each in str(answer.response)], method

    assert not answers["Lease"].response.tasks
    assert not answers["ListRuns"].response.runs
    assert not answers["Heartbeat"].response.leases[0].held
    assert "VERDICT_FENCED" in str(answers["ReportResults"].response)
    assert not answers["StartRuns"].response.answers[0].started.existed
    # An answer with no upload would tell the stranger that the owner has this blob.
    assert answers["BeginBlob"].response.upload_id
    assert PRIVATE not in str([stranger("ListRuns"), stranger("ListLogs", labels=things.used_log)])

    assert all_that_shows(things) == before
    assert "VERDICT_ACCEPTED" in str(keyed.admin.unary("ReportResults", requests["ReportResults"]))
    assert keyed.admin.unary("FinishBlob", requests["FinishBlob"]).response.stored


def test_another_application_s_run_is_refused_in_the_same_words_as_none(two_applications):
    keyed, stranger = two_applications
    run_id = Things(keyed.admin).open_run
    unknown = run_id[:-4] + ("0000" if run_id[-4:] != "0000" else "1111")

    for method, descriptor in METHODS.items():
        if "run_id" in descriptor.input_type.fields_by_name:
            theirs, none = (
                stranger.unary(method, request_for(method, run_id=each)) for each in (run_id, unknown)
            )
            assert str(theirs).replace(run_id, unknown) == str(none), method


def test_a_request_id_or_idempotency_key_of_another_application_is_free(two_applications):
    keyed, stranger = two_applications
    things = Things(keyed.admin)

    started = stranger("StartRun", **things.used_start | {"pipeline": things.pipeline("another")})

    assert not started.existed
    assert started.run_id not in things.run_ids
    assert keyed.admin("StartRun", **things.used_start).run_id == things.run_ids[0]


def test_another_application_s_policy_holds_nothing_back(two_applications):
    keyed, stranger = two_applications
    things = Things(keyed.admin)
    stranger("PutPolicy", policy={"name": "one", "handler": things.name, "concurrency": 1})

    for _ in range(2):
        keyed.admin("StartRun", pipeline=things.pipeline(things.name))

    assert len(keyed.admin("Lease", **things.offer(things.name), max_tasks=2).tasks) == 2


def test_an_admin_makes_no_key_for_another_application(two_applications):
    _, stranger = two_applications
    assert code_of(stranger, "CreateKey", role="ROLE_ADMIN", app="shop") == "PERMISSION_DENIED"


def test_no_key_is_stored_or_printed(two_applications):
    keyed, stranger = two_applications
    chosen, wrong = unused_key(), unused_key()
    keyed.admin("CreateKey", role="ROLE_VIEWER", key=chosen, request_id="chosen")
    drawn = keyed.admin("CreateKey", role="ROLE_VIEWER", request_id="drawn").key

    shown = [
        keyed.admin("ListKeys"),
        keyed.caller(wrong).unary("ListRuns", b""),
        keyed.admin.unary("RevokeKey", request_for("RevokeKey", id=chosen)),
        keyed.admin.unary("CreateKey", request_for("CreateKey", role="ROLE_VIEWER", key=chosen)),
        keyed.admin.unary("CreateKey", request_for("CreateKey", role="ROLE_VIEWER", key=f"{chosen}!")),
        keyed.server.output,
        *(
            execute(keyed.db, f"SELECT * FROM {table.fullname}")
            for table in tables.keys.metadata.sorted_tables
        ),
    ]
    # A row's own repr cuts long values short.
    text = str([[*map(tuple, each)] if isinstance(each, list) else each for each in shown])
    if keyed.db.startswith("sqlite:///"):
        file = Path(keyed.db.removeprefix("sqlite:///"))
        text += "".join(each.read_text("latin-1") for each in file.parent.glob(f"{file.name}*"))

    for key in (keyed.admin.key, stranger.key, chosen, drawn, wrong):
        assert key[-32:] not in text
