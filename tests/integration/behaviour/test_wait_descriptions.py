"""A kind of wait describes itself, and the views need to know nothing about it."""

from perdure import Pipeline
from perdure_server.core.kinds.sleep import SleepKind


def test_text_that_any_kind_quotes_is_masked_for_the_stage_and_for_the_run(timed, monkeypatch):
    monkeypatch.setattr(
        SleepKind, "describe", lambda _kind, _run, _stage, formatter: formatter.user_text("until hunter22")
    )
    view = timed.client.start(Pipeline("p", secrets={"token": "hunter22"}).sleep("nap", 600)).view()

    assert view.stages["nap"].waiting_on == "until [REDACTED]"
    assert view.waiting_on == "stage 'nap': until [REDACTED]"
