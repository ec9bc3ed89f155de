"""Checks a webhook's definition, and turns the body of a verified delivery into the pipeline to start."""

import re
from typing import Any

from perdure._shared import truncation, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1 import web_service_pb2 as wire
from perdure_server.core import hints, json_paths

_NAME = re.compile("[A-Za-z0-9_-]+")
_SECRET_BYTES = 4096


def check(webhook: wire.Webhook) -> None:
    """Raise `InvalidRequest` if the definition is invalid. The message never contains the secret."""
    validation.check_name(webhook.name, "the webhook's name")
    if not _NAME.fullmatch(webhook.name):
        raise InvalidRequest(
            "the webhook's name is part of its address, so it may have only letters, digits, - and _"
        )
    if not webhook.verify:
        raise InvalidRequest("verify must be standard, stripe, github, slack or hmac")
    if not webhook.secret.strip():
        raise InvalidRequest("secret must not be blank")
    validation.check_size(truncation.size_of(webhook.secret), _SECRET_BYTES, "secret")

    validation.check_name(webhook.start, "start")
    if webhook.key:
        validation.check_path(webhook.key, "key")
    validation.check_key_options(_pipeline(webhook, webhook.key, "null"))
    for option in ("signature_header", "id_header"):
        if header := getattr(webhook, option):
            if webhook.verify != wire.SIGNATURE_SCHEME_HMAC:
                raise InvalidRequest(
                    f"{option} goes only with verify='hmac', since other schemes fix their headers"
                )
            if len(header) > 100 or not _NAME.fullmatch(header):
                raise InvalidRequest(f"{option} must be the name of a header, such as X-Signature")


def pipeline_for(webhook: wire.Webhook, body_json: str, body: Any) -> pipeline_pb2.Pipeline:
    """`body` is the decoded JSON, in which numbers are strings."""
    return _pipeline(webhook, _key_in(body, webhook.key) if webhook.key else "", body_json)


def plain_pipeline(webhook: str, start: str, key: str, body_json: str) -> pipeline_pb2.Pipeline:
    """Return a delivery's pipeline without its signal and its `if_open`."""
    pipeline = pipeline_pb2.Pipeline(name=start, key=key, labels={"webhook": webhook})
    pipeline.stages.add(name=start, handler=start, input_json=body_json, input_hints=hints.of(body_json))
    return pipeline


def _pipeline(webhook: wire.Webhook, key: str, body_json: str) -> pipeline_pb2.Pipeline:
    pipeline = plain_pipeline(webhook.name, webhook.start, key, body_json)
    pipeline.if_open = webhook.if_open
    if webhook.signal:
        pipeline.signal.name, pipeline.signal.payload_json = webhook.signal, body_json
    elif key:
        pipeline.if_open = webhook.if_open or pipeline_pb2.IF_OPEN_QUEUE
    return pipeline


def _key_in(body: Any, path: str) -> str:
    try:
        value = json_paths.follow(body, path)
    except LookupError as error:
        raise InvalidRequest(
            f"the webhook's key is {path!r}, but the body has no {error.args[0]!r}"
        ) from None
    if not isinstance(value, str):
        kind = {dict: "an object", list: "a list", bool: "true or false"}.get(type(value), "null")
        raise InvalidRequest(
            f"the webhook's key is {path!r}, which must be a string or a number, and is {kind}"
        )
    validation.check_name(value, f"the key at {path!r}")
    return str(value)
