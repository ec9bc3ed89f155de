"""The claim's tests. Weeks pass in them, on a virtual clock. Run them with `pytest examples`."""

from datetime import datetime, timedelta

import pytest

from examples.claim import Claim, Provider, app, claim_pipeline, schedule_report
from perdure import ErrorCode, RunFailed, RunStatus, StageStatus
from perdure.testing import Environment

CLAIM = Claim(id="claim-1", cents=50_000)
DAY = timedelta(days=1)


@pytest.fixture(autouse=True)
def provider(monkeypatch):
    fresh = Provider()
    monkeypatch.setattr("examples.claim.provider", fresh)
    return fresh


@pytest.fixture
def env():
    with Environment(app, start=datetime(2030, 1, 1, 9)) as env:
        yield env


@pytest.fixture
def run(env):
    return env.client.start(claim_pipeline(CLAIM))


def document_and_approve(run):
    run.signal("documents", ["photo.jpg"])
    run.approve("review", by="an adjuster")


def failure_of(run):
    with pytest.raises(RunFailed) as failed:
        run.result(timeout=30)
    return failed.value.stage, failed.value.code


def test_a_claim_waits_for_its_documents_its_review_and_its_settlement(env, run, provider):
    env.advance(13 * DAY)
    assert run.view().stages["documents"].status is StageStatus.WAITING_FOR_SIGNAL

    run.signal("documents", ["photo.jpg"])
    env.advance(4 * DAY)
    assert run.view().stages["review"].status is StageStatus.WAITING_FOR_APPROVAL
    assert provider.payments == []

    run.approve("review", by="an adjuster")
    env.advance(9 * DAY)
    assert run.view().status is RunStatus.RUNNING

    provider.settle()
    assert run.result(timeout=30)["state"] == "settled"
    assert [payment.claim for payment in provider.payments] == [CLAIM]


def test_a_payout_whose_reply_is_lost_is_made_once(env, run, provider):
    provider.replies_to_lose = 1

    document_and_approve(run)
    env.advance(DAY)

    assert len(provider.payments) == 1
    payout = run.view().stages["pay"]
    assert [attempt.outcome for attempt in payout.attempts] == ["FAILED", "SUCCEEDED"]
    assert payout.output["key"] == provider.payments[0].key


def test_a_rejected_claim_is_not_paid(run, provider):
    run.signal("documents", ["photo.jpg"])
    run.reject("review", "The policy had lapsed.")

    assert failure_of(run) == ("review", ErrorCode.BUSINESS_REJECTED)
    assert provider.payments == []


def test_a_claim_without_documents_lapses_after_two_weeks(env, run):
    filed_at = env.now

    assert failure_of(run) == ("documents", ErrorCode.TIMEOUT)
    assert run.view().ended_at == filed_at + 14 * DAY


def test_a_payment_that_never_settles_fails_the_claim(run):
    document_and_approve(run)

    assert failure_of(run) == ("settlement", ErrorCode.TIMEOUT)


def test_the_nightly_report_lists_a_payment_until_it_settles(env, run, provider):
    schedule_report(env.client)

    document_and_approve(run)
    env.advance(2 * DAY)
    provider.settle()
    env.advance(DAY)

    nights = reversed(env.client.runs(schedule="unsettled"))
    assert [env.client.get_run(night.id).result(timeout=30) for night in nights] == [
        [CLAIM.id],
        [CLAIM.id],
        [],
    ]
