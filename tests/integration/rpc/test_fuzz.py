"""No request, however odd, causes an internal error or harms another application.

Each request starts as a valid one, so that it gets past the first checks, and then has some fields spoilt.
"""

import math
from contextlib import ExitStack
from functools import cache
from random import Random
from typing import NamedTuple

import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lib.processes import Server
from tests.support.calls import METHODS, Caller, Things, admin_key, request_for
from tests.support.cluster import on_postgresql

REFUSALS = {"INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION", "PERMISSION_DENIED"}

DEEPEST_PATH = 6
LONGEST_WAIT = 0.05


class Real(NamedTuple):
    """A placeholder for a real value, such as a run's id. It is replaced by the attribute `name` of `Things`."""

    name: str


REAL = [
    Real(name) for name in ("open_run", "ended_run", "workflow_run", "lease_token", "turn_token", "schedule")
]
# A name with the most bytes that a name can have, chosen at random so that it does not compress.
WIDEST_NAME = "".join(map(chr, Random(0).sample(range(0x20000, 0x2A000), 255)))

TEXTS = [
    *(
        "",
        " ",
        "\0",
        "a\0b",
        "\n",
        "\x7f",
        "\u202e",
        "\ufeff",
        "\uffff",
        "\U0010ffff",
        "İ",
        "%s",
        "{0}",
        "'",
        "\\",
    ),
    *(
        "x" * 256,
        "x" * 70_000,
        WIDEST_NAME,
        "work",
        "signoff",
        "more",
        "go",
        "password",
        "work#2",
        "a.0.b",
        ".",
    ),
]
JSON = [
    *("null", "{}", "[]", '"text"', "-0", "9" * 5_000, "1e999", "NaN", "-Infinity", "{", "[1,]", "1 2"),
    *('"\\u0000"', '"\\ud800"', '{"\\ud800": 1}', '{"a": 1, "a": 2}'),
    *("[" * depth + "]" * depth for depth in (100, 101, 50_000)),
]
TOKENS = ["0", "1", "-1", "1.5", "1:1", "0.0.0", "²", "٣", "~", "9" * 10, "9" * 19, "9" * 5_000, "f" * 26]
TIMING = ["* * * * *", "0 0 31 2 *", "*/0 * * * *", "0 0 L * 5#9", "@never", "Pacific/Apia", "Europe", "a//b"]

INTEGERS = [0, 1, -1, 2, 99, 10_001, 2**31 - 1, -(2**31)]
# The first and last seconds that a timestamp may have, and their neighbours.
SECONDS = [-62_135_596_801, -62_135_596_800, 253_402_300_799, 253_402_300_800]
FLOATS = [math.nan, math.inf, -math.inf, 0.0, -0.0, -1.0, 5e-324, 1e-9, 0.5, 1.0, 3e9, 1e12, 1e19, 1.7e308]


def texts(name):
    fitting = {"json": JSON, "token": TOKENS, "cron": TIMING, "timezone": TIMING, "id": REAL}
    likely = next((values for ending, values in fitting.items() if name.endswith(ending)), TEXTS)
    return st.sampled_from(likely) | st.sampled_from([*TEXTS, *REAL]) | st.text(max_size=8)


def values(field, name):
    match field.cpp_type:
        case Field.CPPTYPE_STRING if field.type == Field.TYPE_BYTES:
            return st.sampled_from([b"", bytes(2**20), bytes(2**20 + 1)]) | st.binary(max_size=8)
        case Field.CPPTYPE_STRING:
            return texts(name)
        case Field.CPPTYPE_DOUBLE:
            return st.sampled_from(FLOATS)
        case Field.CPPTYPE_INT64:
            return st.sampled_from([*INTEGERS, *SECONDS, 2**63 - 1, -(2**63)])
        case Field.CPPTYPE_INT32:
            return st.sampled_from(INTEGERS)
        case Field.CPPTYPE_UINT32:
            return st.sampled_from([0, 1, 2**32 - 1])
        case Field.CPPTYPE_ENUM:
            return st.sampled_from([*field.enum_type.values_by_number, 99, -1])
        case Field.CPPTYPE_BOOL:
            return st.booleans()
    raise NotImplementedError(f"there are no values for {field.full_name}")


def is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def fields_of(message):
    """Return the message's fields. A Struct is treated as having none, since no request needs its map of messages."""
    return [] if message.full_name == "google.protobuf.Struct" else message.fields


@cache
def edits(message, depth=DEEPEST_PATH):
    """Generate edits of a message. An edit is a path of field names, and the value to put there."""

    def at(field):
        if is_map(field):
            value = st.tuples(texts(""), values(field.message_type.fields_by_name["value"], field.name))
        elif field.message_type is None:
            value = values(field, field.name)
        elif depth and fields_of(field.message_type):
            return edits(field.message_type, depth - 1).map(lambda edit: (field.name, *edit))
        else:
            value = st.none()
        return st.tuples(st.just(field.name), value)

    return st.one_of(map(at, message.fields))


def spoil(message, edit, things):
    def real(value):
        return getattr(things, value.name) if isinstance(value, Real) else value

    name, *rest = edit
    field, present = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)

    if is_map(field):
        key, value = rest[0]
        present[real(key)] = real(value)
    elif field.message_type is not None:
        part = (present[0] if present else present.add()) if field.is_repeated else present
        part.SetInParent()
        if len(rest) > 1:
            spoil(part, rest, things)
    elif field.is_repeated:
        present.append(real(rest[0]))
    else:
        setattr(message, name, real(rest[0]))


class Target(ExitStack):
    """A server with two applications. One is fuzzed, and the other has a run in flight."""

    def __init__(self, db, blobs):
        super().__init__()
        self.server = self.enter_context(Server(db, "--lease-seconds", 3600, "--blobs", blobs))
        with Caller(self.server.address) as keyless:
            key = keyless("CreateKey", role="ROLE_ADMIN", app="fuzzed").key

        self.caller = self.enter_context(Caller(self.server.address, key))
        self.bystander = self.enter_context(Caller(self.server.address, admin_key(db, "bystander")))

    def send(self, method, request, way=Caller.unary):
        may_wait = not getattr(request, "wait_seconds", 0) <= LONGEST_WAIT
        may_wait |= (
            method == "Lease" and not isinstance(request, bytes) and not request.HasField("wait_seconds")
        )
        answer = way(self.caller, method, request, LONGEST_WAIT if may_wait else 30)

        allowed = {"OK", *REFUSALS, *(["DEADLINE_EXCEEDED"] if may_wait else [])}
        assert answer.code in allowed, (
            f"{method}: {answer.code}: {answer.message}\n{self.server.output[-3000:]}"
        )
        return answer.response

    def follow_up(self, things):
        """Check that whatever the server accepted can also be leased, failed and shown. Then remove it."""
        for kind in ("ready", "leased", "workflow"):
            offer = things.offer(f"{kind}-{things.name}", workflow=kind == "workflow")
            for task in self.caller("Lease", **offer).tasks:
                self.caller("ReportResults", results=[{"lease_token": task.lease_token, "failure": {}}])

        for run_id in things.run_ids:
            for method in ("GetRun", "GetHistory", "ListLogs", "GetResult"):
                self.send(method, request_for(method, run_id=run_id))

        for schedule in self.caller("ListSchedules").schedules:
            self.send("GetSchedule", request_for("GetSchedule", name=schedule.name, upcoming=3))
            self.caller("DeleteSchedule", name=schedule.name)
        for view in self.caller("ListPolicies").policies:
            self.caller("DeletePolicy", name=view.policy.name)


@pytest.fixture(scope="module")
def running(new_db, tmp_path_factory):
    with Target(new_db(), tmp_path_factory.mktemp("blobs")) as made:
        yield made


@pytest.fixture
def target(running):
    bystander, printed = running.bystander, len(running.server.output)
    things = Things(bystander)
    finish = things.request("ReportResults")
    (run_id,) = things.run_ids
    before = bystander("GetRun", run_id=run_id)

    yield running

    assert "Traceback" not in running.server.output[printed:]
    assert bystander("GetRun", run_id=run_id) == before
    assert "VERDICT_ACCEPTED" in str(bystander.unary("ReportResults", finish))
    assert "RUN_STATUS_COMPLETED" in str(bystander("GetResult", run_id=run_id))


def examples(count):
    # The server keeps what it was sent, so a failure can't be shrunk by replaying it.
    return settings(max_examples=count, phases=[Phase.generate], report_multiple_bugs=False)


def spoilt_requests(method):
    request_type = METHODS[method].input_type
    # A request with no fields can't be spoilt, and is sent as it is.
    spoilings = st.lists(edits(request_type), min_size=1, max_size=3) if request_type.fields else st.just([])
    return st.tuples(st.just(method), spoilings, st.sampled_from([Caller.unary, Caller.streamed]))


def send_spoilt(target, things, method, spoilings, way):
    request = things.request(method)
    for edit in spoilings:
        spoil(request, edit, things)

    if run_id := getattr(target.send(method, request, way), "run_id", ""):
        things.run_ids.append(run_id)


@pytest.mark.slow
def test_spoilt_requests_in_a_row_are_served_or_refused(target):
    @examples(3)
    @given(st.tuples(*map(spoilt_requests, METHODS)))
    def check(requests):
        things = Things(target.caller)
        # This start must come first, or a spoilt one could take its idempotency key.
        things.request("StartRuns")
        for request in sorted(requests, key=lambda each: each[0].startswith(("Rerun", "Delete"))):
            send_spoilt(target, things, *request)
        target.follow_up(things)

    check()


# PostgreSQL refuses more values than SQLite does, such as a NUL in a text or a long name in an index.
@on_postgresql
@pytest.mark.parametrize("method", METHODS)
def test_a_spoilt_request_is_served_or_refused(target, method):
    @examples(100 if method in ("StartRun", "ReportResults", "Lease", "PutSchedule") else 10)
    @given(spoilt_requests(method))
    def check(request):
        things = Things(target.caller)
        send_spoilt(target, things, *request)
        target.follow_up(things)

    check()


@pytest.mark.slow
def test_a_spoilt_turn_of_a_workflow_is_served_or_refused(target):
    turn = METHODS["ReportResults"].input_type.fields_by_name["results"].message_type.fields_by_name["turn"]

    @examples(100)
    @given(st.lists(edits(turn.message_type), min_size=1, max_size=3))
    def check(spoilings):
        things = Things(target.caller)
        step = {"entry": 1, "stage": {"name": "step", "handler": f"ready-{things.name}"}}
        result = {"lease_token": things.turn_token, "turn": {"consumed": 1, "steps": [step]}}

        request = request_for("ReportResults", results=[result])
        for edit in spoilings:
            spoil(request.results[0].turn, edit, things)
        target.send("ReportResults", request)
        target.follow_up(things)

    check()


def test_raw_bytes_are_served_or_refused(target):
    @examples(100)
    @given(
        st.sampled_from(list(METHODS)),
        st.binary(max_size=40),
        st.sampled_from([Caller.unary, Caller.streamed]),
    )
    def check(method, data, way):
        target.send(method, data, way)

    check()


def test_bytes_that_are_no_message_of_a_stream_end_it_as_invalid(target):
    responses = target.caller.exchange([b"\xff\xff\xff"])
    assert responses.code().name == "INVALID_ARGUMENT"


def test_the_widest_names_fit_everywhere_at_once(target):
    name, caller = WIDEST_NAME, target.caller
    pipeline = {"name": name, "labels": {name: name[::-1]}, "stages": [{"name": name, "handler": name}]}
    caller("PutPolicy", policy={"name": name[1:], "handler": name, "concurrency": 1, "per_label": name})
    for number in range(2):
        caller("StartRun", pipeline=pipeline, idempotency_key=f"{number}{name[1:]}")

    try:
        offer = Things(caller).offer(name) | {"worker_id": name, "max_tasks": 2}
        assert len(caller("Lease", **offer).tasks) == 1
    finally:
        caller("DeletePolicy", name=name[1:])
