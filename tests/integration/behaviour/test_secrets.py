import json
from secrets import token_hex

import pytest
from pydantic import SecretStr, TypeAdapter

from lib.processes import wait_until
from perdure import Conflict, Context, Failure, Pipeline, Retry, RunFailed
from tests.support.cluster import stage_when
from tests.support.raw import stage

SECRET = 'hunter2 "é\\x"'


def everything_shown(cluster, run):
    listed = [each for each in cluster.client.runs(limit=20) if each.id == run.id]
    commands = [("show", run.id), ("show", run.id, "--json"), ("logs", run.id)]
    return repr([run.view(), run.logs(), listed]) + "".join(cluster.cli(*words).stdout for words in commands)


@pytest.mark.slow
def test_handlers_read_secrets_in_the_clear_and_every_view_masks_them(cluster):
    @cluster.handler
    def leak(given: dict, ctx: Context):
        token = ctx.values["token"]
        ctx.log.info("plain %s, as JSON %s, by repr %r", token, json.dumps(token), token)
        ctx.values["copy"] = {f"key {token}": [f"Bearer {token}"]}
        ctx.save_progress(token)
        return {"same": token == given["token"], "body": json.dumps({"t": token})}

    @cluster.handler
    def fail(ctx: Context):
        raise Failure(f"refused {ctx.values['token']}", details={"sent": ctx.values["token"]})

    pipeline = Pipeline("p", secrets={"token": SECRET}, labels={"auth": SECRET})
    run = cluster.start(pipeline.stage("leak", leak, {"token": SECRET}).stage("fail", fail))
    with pytest.raises(RunFailed, match=r"refused \[REDACTED\]") as caught:
        run.result(10)

    view = run.view()
    assert view.values == {"token": "[REDACTED]", "copy": {"key [REDACTED]": ["Bearer [REDACTED]"]}}
    assert view.stages["leak"].output == {"same": True, "body": '{"t": "[REDACTED]"}'}
    assert run.logs()[0].message == "plain [REDACTED], as JSON \"[REDACTED]\", by repr '[REDACTED]'"
    assert "hunter2" not in everything_shown(cluster, run) + repr(vars(caught.value))


def test_the_result_is_never_altered(cluster):
    @cluster.handler
    def reveal(ctx: Context):
        return ctx.values["token"]

    run = cluster.start(reveal, secrets={"token": SECRET})
    assert run.result(10) == SECRET
    assert run.view().stages["reveal"].output == "[REDACTED]"


def test_a_key_stays_secret_and_former_values_stay_masked(cluster):
    @cluster.handler
    def rotate(ctx: Context):
        old, ctx.values["token"] = ctx.values["token"], "second-value"
        ctx.values["nested"]["keys"].append("added-in-place")
        ctx.log.info("%s became %s, with %s", old, ctx.values["token"], ctx.values["nested"])
        del ctx.values["dropped"]

    @cluster.handler
    def set_again(ctx: Context):
        assert "dropped" not in ctx.values
        ctx.values["dropped"] = "third-value"
        return "third-value, once dropped-value"

    secrets = {"token": "first-value", "nested": {"keys": ["inner-value"]}, "dropped": "dropped-value"}
    run = cluster.start(Pipeline("p", secrets=secrets).stage("a", rotate).stage("b", set_again))

    view = run.wait(10)
    assert view.values == dict.fromkeys(secrets, "[REDACTED]")
    assert view.stages["b"].output == "[REDACTED], once [REDACTED]"
    assert (
        run.logs()[0].message == "[REDACTED] became [REDACTED], with {'keys': ['[REDACTED]', '[REDACTED]']}"
    )


@pytest.mark.slow
def test_a_secret_is_masked_while_its_attempt_runs_and_after_it_is_killed(cluster):
    worker = cluster.worker_process()
    run = cluster.start("learns_a_secret", "hunter2-learnt")

    assert [line.message for line in wait_until(run.logs)] == ["got [REDACTED]"]
    worker.kill()
    assert run.view().stages["learns_a_secret"].input == "[REDACTED]"
    assert "hunter2" not in everything_shown(cluster, run) + worker.output


def test_a_secret_of_a_failed_attempt_is_masked_though_it_never_joins_the_context(cluster):
    @cluster.handler(retry=Retry(max_retries=1, interval=0))
    def crash(ctx: Context):
        ctx.set_secret("token", token := f"hunter2-{ctx.attempt}")
        raise RuntimeError(token)

    view = cluster.finish(crash)
    assert view.values == {}
    assert [each.error.message for each in view.stages["crash"].attempts] == ["RuntimeError: [REDACTED]"] * 2


def test_a_secret_that_a_limit_cuts_in_two_is_masked(cluster):
    @cluster.handler
    def ramble(ctx: Context):
        ctx.log.info("x" * (16 * 1024 - 20) + ctx.values["token"])

    run = cluster.start(ramble, secrets={"token": "hunter2-" + "s" * 40})
    run.result(10)
    assert run.logs()[0].message.endswith("xx[REDACTED] [cut]")


def test_short_secrets_are_masked_by_key_alone_and_json_stays_exact(cluster):
    text = '{"pin": 48151623, "big": 123456789012345678901234567890.5, "abc": "\\u0068unter2\\ud800"}'
    secrets = {"short": '"abc"', "pin": '"48151623"', "word": '"hunter2"'}
    run = cluster.client.get_run(cluster.raw.start(stage("a", input_json=text), secrets_json=secrets).run_id)

    shown = stage_when(run, "a", "READY").input
    assert shown == {"pin": "[REDACTED]", "big": 123456789012345678901234567890.5, "abc": "[REDACTED]\ud800"}
    assert run.view().values["short"] == "[REDACTED]"
    assert cluster.raw.lease().input_json == text


@pytest.mark.slow
def test_a_view_that_masking_makes_larger_still_fits_in_replies(cluster):
    run = cluster.start("h", "abcd" * 500_000, values={"v": "abcd" * 250_000}, secrets={"s": "abcd"})
    view = run.view()
    assert view.stages["h"].input == "[REDACTED]" * 500_000
    assert view.values["v"] == "[REDACTED]" * 250_000


def test_a_deleted_secrets_key_is_secret_when_set_again_by_an_attempt_that_crashes(cluster):
    @cluster.handler
    def drop(ctx: Context):
        del ctx.values["token"]

    @cluster.handler
    def set_and_crash(ctx: Context):
        ctx.values["token"] = token = "hunter" + "2-again"
        ctx.log.info("got %s", token)
        raise RuntimeError(token)

    run = cluster.start(Pipeline("p", secrets={"token": "first"}).stage("a", drop).stage("b", set_and_crash))
    assert run.wait(10).error.message == "RuntimeError: [REDACTED]"
    assert run.logs()[0].message == "got [REDACTED]"


def test_a_secret_is_masked_as_bytes_in_nested_json_and_when_pydantic_shortens_it(cluster):
    @cluster.handler
    def leak(ctx: Context):
        token = ctx.values["token"]
        ctx.log.info("%r %s", token.encode(), json.dumps(json.dumps(token)))
        TypeAdapter(int).validate_python(token)

    run = cluster.start(leak, secrets={"token": SecretStr(SECRET + "s" * 80)})
    assert "valid integer" in run.wait(10).error.message
    assert "hunter2" not in repr([run.view(), run.logs()])


def test_a_secret_that_cannot_be_encoded_fails_its_stage_and_is_still_masked(cluster):
    @cluster.handler
    def knot(ctx: Context):
        ctx.set_secret("s", secret := {"key": "hunter" + "2"})
        secret["self"] = secret
        secret["other"] = "hunter" + "3"
        ctx.log.info("%s", secret["other"])

    run = cluster.start(knot)
    assert run.wait(10).error.code == "VALIDATION_ERROR"
    assert run.logs()[0].message == "[REDACTED]"


def test_the_password_of_a_secret_url_is_masked_by_itself(cluster):
    @cluster.handler
    def connect():
        raise ConnectionError("password 'hunter@2' was refused for user 'shop'")

    view = cluster.finish(connect, secrets={"dsn": "postgresql://shop:hunter%402@db.example/shop"})
    assert view.error.message == "ConnectionError: password '[REDACTED]' was refused for user 'shop'"


@pytest.mark.parametrize(
    ("count", "parts", "length"), [(4, 1, 900_000), (1, 30_000, 12)], ids=["long", "many"]
)
def test_a_run_with_too_many_secrets_to_mask_goes_on_and_its_views_show_no_text(timed, count, parts, length):
    @timed.app.handler
    def rotate(ctx: Context) -> str:
        ctx.set_secret("tokens", tokens := [token_hex(length // 2) for _ in range(parts)])
        ctx.log.info("got %s", tokens[-1][:12])
        return tokens[-1][:12]

    @timed.app.workflow
    async def main() -> list[str]:
        return [await rotate() for _ in range(count)]

    run = timed.start(main)
    pieces = run.result(30)
    view, withheld = run.view(), "[REDACTED: the run has too many secrets to mask]"
    assert view.stages["main"].output == withheld
    assert {line.message for line in run.logs()} == {withheld}
    assert not any(piece in repr(view) for piece in pieces)

    with pytest.raises(Conflict, match="too many secrets to mask its history"):
        run.history()
    assert pieces[0] in str(run.history(unmasked=True))
