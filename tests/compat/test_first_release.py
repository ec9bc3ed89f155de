"""Today's code opens what the first release stored, shows the same, and finishes it. See `record.py`."""

import json
from collections import Counter, defaultdict

import pytest

from perdure import App, Client, RunStatus, StageStatus, Unauthorized, embedded
from perdure.testing import replay
from tests.compat import receipts, stored
from tests.compat.app import CARD, SESSION, app
from tests.compat.cases import AS_RELEASED, CASES
from tests.compat.sessions import OTHERS, UPGRADED, Session, finish, plain

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.fixture(scope="module")
def recorded(new_db):
    return stored.read(stored.kind_of(new_db()))


@pytest.fixture(scope="module")
def finished(new_db, recorded):
    return finish(stored.restore(new_db()), recorded["leases"])


@pytest.fixture
def opened(db, recorded):
    with Session(stored.restore(db), UPGRADED) as session:
        yield session


def differences(then, now, path=""):
    """Yield each place where today's view, `now`, differs from the release's, `then`.

    Today's view may have more fields, and may word a wait differently.
    """
    if isinstance(then, dict) and isinstance(now, dict):
        # A stage may itself have a name such as "values".
        is_stage = path.rpartition(".")[0].endswith(".stages")
        is_data = not is_stage and path.endswith(
            (".stages", ".values", ".labels", ".input", ".output", ".payload", ".progress")
        )
        if is_data and list(then) != list(now):
            yield f"{path} had {list(then)}, and has {list(now)}"
        for key, value in then.items():
            yield from differences(value, now.get(key, "absent"), f"{path}.{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif bool(then) != bool(now) if path.endswith(".waiting_on") else then != now:
        yield f"{path} was {then!r}, and is {now!r}"


def effects_of(name, source):
    return [each for each in source["effects"] if each["case"] == name]


def done(effects):
    return Counter(each["what"] for each in effects if each["done"])


def keys_to_keep(name, recorded):
    """The release's key for each effect whose stage is stored unfinished, or was tried and then removed."""
    views = [run["view"] for run in recorded["views"]["runs"].values()]
    stages = [
        stage
        for view in views
        if (view["idempotency_key"] or OTHERS) == name
        for stage in view["stages"].values()
    ]
    unfinished = [stage["input"] for stage in stages if stage["status"] != "COMPLETED"]
    last_tries = {each["what"]: each for each in effects_of(name, recorded)}

    kept = {
        each["what"]: each["key"]
        for each in effects_of(name, recorded["finished"])
        if each["what"] in unfinished
    }
    return kept | {what: each["key"] for what, each in last_tries.items() if not each["done"]}


def test_the_recording_holds_every_status_of_the_release(recorded):
    views = [run["view"] for run in recorded["views"]["runs"].values()]
    assert {view["status"] for view in views} == set(RunStatus)
    assert {stage["status"] for view in views for stage in view["stages"].values()} == set(StageStatus)


@pytest.mark.slow
def test_the_views_show_what_they_showed(opened, recorded):
    # The policy "one at a time" holds a stage, which the release counted only once a worker had asked for it.
    assert list(differences(recorded["views"], opened.views())) == [".policies[2].held was 0, and is 1"]


def test_the_exported_histories_replay(recorded):
    for history in recorded["histories"].values():
        replay(app, history)


def test_the_stored_histories_replay_when_they_are_exported_today(opened, recorded):
    for name in recorded["histories"]:
        replay(app, opened.client.find_run(name).history())


def test_a_stored_history_tells_a_workflow_exactly_what_the_release_told_it(opened, recorded):
    for name, exported in recorded["histories"].items():
        today = opened.client.find_run(name).history()
        assert [each["records"] for each in today["workflows"]] == [
            each["records"] for each in exported["workflows"]
        ], name


def test_a_repeated_call_gets_its_first_answer_and_changes_nothing(opened, recorded):
    run = opened.client.get_run(recorded["receipts"]["run_id"])
    before = run.view()
    assert receipts.make_calls(opened.raw, recorded["receipts"]) == recorded["receipts"]
    assert run.view() == before


def test_the_same_definitions_are_recognised(opened, recorded):
    for name, case in CASES.items():
        assert opened.client.start(case.work, case.input, idempotency_key=name, **case.options).existed, name

    opened.put_schedules()
    assert list(differences(recorded["views"]["schedules"], plain(opened.client.schedules.list()))) == []


def test_api_keys_keep_their_roles(db, recorded):
    keys = recorded["api_keys"]
    with embedded(App(), stored.restore(db, with_api_keys=True), api_key=keys["admin"]) as admin:
        assert list(differences(recorded["api_key_views"], plain(admin.keys.list()))) == []

        with Client(admin.address, api_key=keys["viewer"]) as viewer:
            run = viewer.find_run("paused")
            with pytest.raises(Unauthorized):
                run.resume()
        for key in (keys["revoked"], ""):
            with Client(admin.address, api_key=key) as stranger, pytest.raises(Unauthorized):
                stranger.runs()


@pytest.mark.parametrize("name", CASES)
def test_a_run_ends_rightly_and_repeats_no_finished_step(name, recorded, finished):
    case, by_the_release = CASES[name], recorded["finished"]
    result = by_the_release["endings"][name][1] if case.result is AS_RELEASED else case.result
    assert finished["endings"][name] == [case.status, result]

    before, after = done(effects_of(name, recorded)), done(effects_of(name, finished))
    assert after == done(effects_of(name, by_the_release))
    assert sorted(before & after) == sorted(case.repeats)


@pytest.mark.parametrize("name", [*CASES, OTHERS])
def test_a_stored_stage_keeps_its_key_and_no_two_effects_share_one(name, recorded, finished):
    kept, after = keys_to_keep(name, recorded), effects_of(name, finished)
    assert [each for each in after if each["key"] != kept.get(each["what"], each["key"])] == []

    by_key = defaultdict(list)
    for each in effects_of(name, recorded) + after:
        by_key[each["key"]].append(each)
    for effects in by_key.values():
        assert len({(each["run"], each["what"]) for each in effects}) == 1, effects
        assert done(effects).total() <= 1, effects


def test_no_two_runs_share_a_key(recorded, finished):
    pairs = {(each["key"], each["run"]) for each in recorded["effects"] + finished["effects"]}
    assert len(pairs) == len(dict(pairs))


def test_schedules_and_started_runs_go_on(recorded, finished):
    def outcomes(source):
        return {
            name: [(tick["scheduled_for"], tick["outcome"]) for tick in ticks]
            for name, ticks in source["ticks"].items()
        }

    assert outcomes(finished) == outcomes(recorded["finished"])
    assert done(effects_of(OTHERS, finished)) == done(effects_of(OTHERS, recorded["finished"]))
    assert finished["open"] == []


def test_secrets_stay_masked_and_log_lines_are_not_repeated(finished):
    shown = json.dumps(finished["secrets"])
    assert CARD not in shown
    assert SESSION not in shown
    assert finished["log"] == ["reserved with [REDACTED]", "shipped"]
