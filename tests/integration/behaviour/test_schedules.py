from datetime import UTC, datetime, timedelta
from importlib import resources
from zoneinfo import ZoneInfo

import pytest

from lib.processes import Server
from perdure import Client, Context, InvalidRequest, NotFound, Pipeline
from perdure.v1.schedule_service_pb2 import Timing
from tests.support.cluster import execute
from tests.support.timed import DAY, HOUR, START, at

QUICK = Pipeline("quick").stage("a", "echo")
SLOW = Pipeline("slow").sleep("a", 150)


def history(timed, name="s"):
    """Return each tick's time, in seconds from the start, with its outcome. The oldest tick comes first."""
    ticks = reversed(timed.schedules.ticks(name))
    return [((tick.scheduled_for - START).total_seconds(), tick.outcome) for tick in ticks]


def starts(timed):
    return [(run.created_at - START).total_seconds() for run in reversed(timed.client.runs(schedule="s"))]


def test_cron_starts_one_run_for_each_tick_and_tells_it_which(timed):
    @timed.handler
    def report(kind: str, ctx: Context):
        return [kind, ctx.scheduled_for.isoformat()]

    put = timed.schedules.put("s", report, "sales", cron="30 2 * * *", timezone="Europe/Berlin")
    assert (put.pipeline, put.next_at, put.overlap, put.catch_up) == (
        "report",
        at(1.5 * HOUR),
        "skip",
        "latest",
    )

    timed.advance(3 * DAY)
    assert history(timed) == [(1.5 * HOUR + day * DAY, "STARTED") for day in range(3)]
    latest = timed.client.get_run(timed.schedules.ticks("s", limit=1)[0].run_id)
    assert latest.result(10) == ["sales", "2030-01-03T01:30:00+00:00"]
    assert (latest.view().schedule, latest.view().scheduled_for) == ("s", at(1.5 * HOUR + 2 * DAY))


def test_shorthands_intervals_and_single_times(timed):
    timed.advance(10)
    timed.schedules.put("daily", QUICK, cron="@daily")
    timed.schedules.put("every", QUICK, every=10 * HOUR)
    timed.schedules.put("once", QUICK, at=datetime(2030, 1, 1, 5), timezone="Europe/Berlin")
    assert timed.schedules.upcoming("daily", 2) == [at(DAY), at(2 * DAY)]

    timed.advance(DAY)
    assert [time for name in ("daily", "every", "once") for time, _ in history(timed, name)] == [
        DAY,
        10 * HOUR + 10,
        20 * HOUR + 10,
        4 * HOUR,
    ]
    assert [(each.name, each.next_at) for each in timed.schedules.list()] == [
        ("daily", at(2 * DAY)),
        ("every", at(30 * HOUR + 10)),
        ("once", None),
    ]


@pytest.mark.parametrize(
    ("begins", "cron", "expected"),
    [
        (datetime(2030, 3, 9, 5), "30 2 * * *", ["09 02:30 EST", "10 03:00 EDT", "11 02:30 EDT"]),
        (datetime(2030, 11, 2, 4), "30 1 * * *", ["02 01:30 EDT", "03 01:30 EDT", "04 01:30 EST"]),
        (datetime(2030, 11, 3, 6, 10), "30 1 * * *", ["04 01:30 EST", "05 01:30 EST", "06 01:30 EST"]),
    ],
)
def test_a_time_of_day_fires_once_on_each_daylight_saving_day(timed, begins, cron, expected):
    timed.begins = begins.replace(tzinfo=UTC)
    timed.schedules.put("s", QUICK, cron=cron, timezone="America/New_York")
    upcoming = timed.schedules.upcoming("s", 3)
    timed.advance(3 * DAY + HOUR)

    fired = [tick.scheduled_for for tick in reversed(timed.schedules.ticks("s"))][:3]
    assert [f"{time.astimezone(ZoneInfo('America/New_York')):%d %H:%M %Z}" for time in fired] == expected
    assert upcoming == fired


def test_an_unchanged_put_changes_nothing_and_a_changed_one_takes_over(timed):
    first = timed.schedules.put("s", QUICK, every=60)
    timed.advance(50)
    assert timed.schedules.put("s", QUICK, every=60) == first
    assert timed.schedules.put("s", SLOW, every=60).next_at == at(60)

    timed.advance(20)
    assert [run.name for run in timed.client.runs()] == ["slow"]
    assert timed.schedules.put("s", SLOW, every=100).next_at == at(170)

    timed.schedules.put("once", QUICK, at=at(80))
    timed.advance(20)
    timed.schedules.put("once", QUICK, at=at(80))
    timed.advance()
    assert history(timed, "once") == [(80, "STARTED")]


@pytest.mark.parametrize(
    ("overlap", "outcomes", "started", "first_run"),
    [
        ("skip", ["STARTED", "SKIPPED", "SKIPPED", "STARTED"], [60, 240], "COMPLETED"),
        ("queue", ["STARTED", "STARTED", "QUEUED", "QUEUED"], [60, 210], "COMPLETED"),
        ("replace", ["STARTED"] * 4, [60, 120, 180, 240], "CANCELLED"),
        ("allow", ["STARTED"] * 4, [60, 120, 180, 240], "COMPLETED"),
    ],
)
def test_overlap_decides_what_a_tick_does_while_a_run_is_open(timed, overlap, outcomes, started, first_run):
    timed.schedules.put("s", SLOW, every=60, overlap=overlap)
    timed.advance(250)

    assert [outcome for _, outcome in history(timed)] == outcomes
    assert (starts(timed), timed.client.runs()[-1].status) == (started, first_run)
    assert timed.schedules.get("s").queued_ticks == outcomes.count("QUEUED")
    if overlap == "skip":
        assert timed.schedules.ticks("s")[1].reason == f"run {timed.client.runs()[-1].id} was still open"


@pytest.mark.parametrize(
    ("catch_up", "outcomes", "started"),
    [
        ("latest", ["SKIPPED", "SKIPPED", "STARTED"], [3500]),
        ("none", ["SKIPPED"] * 3, []),
        ("all", ["STARTED"] * 3, [3500, 3650, 3800]),
    ],
)
def test_catch_up_decides_which_ticks_count_after_downtime(timed, catch_up, outcomes, started):
    timed.schedules.put("s", SLOW, every=1000, catch_up=catch_up)
    timed.restart(after=3500)
    timed.advance(499)
    assert (history(timed), starts(timed)) == (list(zip([1000, 2000, 3000], outcomes, strict=True)), started)

    timed.advance(1)
    assert history(timed)[-1] == (4000, "STARTED")


def test_a_year_of_missed_seconds_is_recorded_briefly(timed):
    timed.schedules.put("s", QUICK, every=1)
    timed.restart(after=365 * DAY)

    started, summary, *others = timed.schedules.ticks("s")
    assert (started.scheduled_for, started.outcome, len(others)) == (at(365 * DAY), "STARTED", 99)
    assert (
        summary.reason == "it was missed while the server was away, as were all until 2031-01-01 00:00:00 UTC"
    )


def test_all_of_a_long_downtime_is_caught_up_in_order(timed):
    timed.schedules.put("s", Pipeline("p").sleep("a", 0), cron="* * * * *", catch_up="all")
    timed.restart(after=250 * 60)

    assert history(timed) == [(60 * n, "STARTED") for n in range(1, 251)]
    assert [run.scheduled_for for run in reversed(timed.client.runs())] == [at(60 * n) for n in range(1, 251)]


def test_pause_resume_trigger_and_delete(timed):
    schedules = timed.schedules
    schedules.put("s", SLOW, every=60, catch_up="all")
    schedules.pause("s")
    assert schedules.put("s", SLOW, every=60, catch_up="all").paused

    timed.advance(200)
    triggered = [schedules.trigger("s"), schedules.trigger("s")]
    assert (schedules.get("s").next_at, starts(timed)) == (None, [200, 200])

    schedules.resume("s")
    timed.advance(45)
    assert history(timed) == [(200, "STARTED"), (200, "STARTED"), (240, "SKIPPED")]

    schedules.delete("s")
    assert [run.wait(10).status for run in triggered] == ["COMPLETED"] * 2
    assert (schedules.list(), len(starts(timed))) == ([], 2)
    for call in (schedules.get, schedules.pause, schedules.trigger, schedules.ticks, schedules.delete):
        with pytest.raises(NotFound, match="there is no schedule 's'"):
            call("s")


@pytest.mark.parametrize("catch_up", ["latest", "all"])
def test_no_tick_starts_again_when_a_schedule_is_resumed_after_the_clock_went_back(timed, catch_up):
    timed.schedules.put("s", QUICK, every=60, catch_up=catch_up)
    timed.advance(130)
    timed.schedules.pause("s")
    timed.restart(after=-100)

    timed.schedules.resume("s")
    timed.restart(after=100)
    timed.advance(60)
    assert history(timed) == [(60, "STARTED"), (120, "STARTED"), (180, "STARTED")]
    assert starts(timed) == [60, 120, 180]


def test_backfilled_ticks_queue_and_none_runs_twice(timed):
    timed.schedules.put("s", SLOW, cron="@daily")
    timed.advance(DAY + HOUR)

    assert timed.schedules.backfill("s", at(-2 * DAY), at(9 * DAY)) == 3
    assert timed.schedules.backfill("s", at(-2 * DAY), at(9 * DAY)) == 0
    timed.schedules.pause("s")
    timed.advance(HOUR)

    assert history(timed) == [(day * DAY, "STARTED") for day in (-2, -1, 0, 1)]
    assert starts(timed) == [DAY, *(DAY + HOUR + n * 150 for n in range(3))]
    with pytest.raises(InvalidRequest, match="more ticks than the limit of 10000"):
        timed.schedules.backfill("s", at(-12_000 * DAY), at(0))
    with pytest.raises(InvalidRequest, match="end must not be before start"):
        timed.schedules.backfill("s", at(1), at(0))


def test_a_schedule_that_cannot_start_its_run_records_why_and_goes_on(timed, db):
    timed.schedules.put("s", QUICK, every=60)
    execute(db, "UPDATE perdure_schedule_pipelines SET pipeline = substr(pipeline, 1, 7)")
    timed.advance(60)
    assert timed.schedules.ticks("s")[0].reason == "stages: a pipeline needs at least one"

    timed.schedules.put("s", QUICK, every=60)
    timed.advance(60)
    assert history(timed) == [(60, "FAILED"), (120, "STARTED")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "0 0 31 2 *"}, "cron: '0 0 31 2 \\*' is refused"),
        ({"cron": "61 * * * *"}, "cron: .* Bad minute"),
        ({"cron": "*/90 * * * *"}, "the step in '\\*/90' is longer than its range.* use every"),
        ({"cron": "0 9-17/12 * * *"}, "the step in '9-17/12' is longer than its range"),
        ({"cron": "0 0 1,*/45 * *"}, "only within the day field"),
        ({"cron": "0 0 * * MON/14"}, "only within the weekday field"),
        ({"cron": "0 0 0 * * *"}, "cron needs five fields"),
        ({"cron": "@fortnightly"}, "cron needs five fields"),
        ({"cron": "@daily", "timezone": "Mars/Olympus"}, "timezone must be an IANA name"),
        ({"cron": "@daily", "timezone": "Europe"}, "timezone must be an IANA name"),
        ({"every": 0.5}, "every must be at least 1 second"),
        ({"every": 0}, "every must be"),
        ({"at": datetime(2031, 1, 1)}, "at needs a time zone"),
        ({"cron": "@daily", "every": 60}, "give one of cron, every and at"),
        ({}, "give one of cron, every and at"),
        ({"every": 60, "overlap": "merge"}, "overlap must be skip, queue, replace or allow"),
        ({"every": 60, "catch_up": "some"}, "catch_up must be"),
        ({"every": 60, "work": Pipeline("p").stage("a", "h", depends_on=["b"])}, "names no stage 'b'"),
    ],
)
def test_a_bad_schedule_is_refused_when_given_naming_the_field(cluster, options, message):
    with pytest.raises(InvalidRequest, match=message):
        cluster.client.schedules.put("refused", **{"work": QUICK, **options})
    assert "refused" not in [each.name for each in cluster.client.schedules.list()]


def test_a_single_time_never_fires_twice_and_one_in_the_past_counts_as_missed(timed):
    timed.advance(HOUR)
    for changes in ({}, {"timezone": "UTC"}, {"at": at(2 * HOUR)}, {}):
        timed.schedules.put("s", QUICK, **{"at": at(60), **changes})
        timed.advance()
    timed.schedules.put("late", QUICK, at=at(60), catch_up="none")
    timed.advance()

    assert (history(timed), len(timed.client.runs()), history(timed, "late")) == (
        [(60, "STARTED")],
        1,
        [(60, "SKIPPED")],
    )


def test_a_backfill_includes_both_ends_on_a_real_clock(own_cluster):
    schedules = own_cluster().client.schedules
    for name in map(str, range(20)):
        tick = schedules.put(name, SLOW, every=HOUR).next_at - timedelta(hours=2)
        assert schedules.backfill(name, tick, tick) == 1


def test_a_range_may_wrap_and_a_step_may_be_as_long_as_its_field(timed):
    for cron, same in [
        ("0 9 * * SAT-SUN", "0 9 * * 0,6"),
        ("0 9 * * mon-sun", "0 9 * * *"),
        ("0 9 * * 5-1,WED", "0 9 * * 0,1,3,5,6"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 9 * * FRI-TUE/2", "0 9 * * 0,2,5"),
        ("0 22-2 * * *", "0 0,1,2,22,23 * * *"),
        ("0 0 30-2 NOV-FEB *", "0 0 1,2,30,31 1,2,11,12 *"),
        ("*/60 */24 * */12 */7", "0 0 * 1 0"),
        ("*/45 * * * *", "0,45 * * * *"),
    ]:
        timed.schedules.put("one", QUICK, cron=cron)
        timed.schedules.put("other", QUICK, cron=same)
        assert timed.schedules.upcoming("one", 20) == timed.schedules.upcoming("other", 20), cron


def test_a_stored_schedule_whose_step_is_too_long_goes_on_ticking(timed, db):
    timed.schedules.put("s", QUICK, cron="@hourly")
    stored = Timing(cron="*/90 * * * *").SerializeToString().hex()
    literal = f"x'{stored}'" if db.startswith("sqlite") else f"decode('{stored}', 'hex')"
    execute(db, f"UPDATE perdure_schedules SET timing = {literal}")

    timed.restart(after=0)
    timed.advance(2 * HOUR)
    assert timed.schedules.get("s").cron == "*/90 * * * *"
    assert history(timed) == [(HOUR, "STARTED"), (2 * HOUR, "STARTED")]


@pytest.mark.parametrize(("system_version", "hour"), [("1999a", 0), ("2999a", 9)])
def test_zones_come_from_the_newer_of_the_systems_files_and_the_package(tmp_path, system_version, hour):
    # Fake a system time zone database that is wrong: in it, Tokyo is on UTC.
    (tmp_path / "Asia").mkdir()
    (tmp_path / "Asia/Tokyo").write_bytes(resources.files("tzdata").joinpath("zoneinfo", "UTC").read_bytes())
    (tmp_path / "tzdata.zi").write_text(f"# version {system_version}\n")

    with (
        Server(f"sqlite:///{tmp_path}/perdure.db", env={"PYTHONTZPATH": str(tmp_path)}) as server,
        Client(server.address) as client,
    ):
        assert client.schedules.put("s", QUICK, cron="0 9 * * *", timezone="Asia/Tokyo").next_at.hour == hour
