"""The Jinja environment. It escapes HTML in all that a template prints, and spells out invisible characters."""

import secrets
import shlex
import zlib
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from perdure._shared.enums import StageStatus
from perdure_server.masking.masker import REDACTED
from perdure_server.web.dashboard import formats
from perdure_server.web.dashboard.drawing import waterfall
from perdure_server.web.dashboard.payload_blobs import blobs_in
from perdure_server.wording import UNPRINTABLE, counted, duration, run_title, shortened, spelled_out


def _visible(value: Any) -> Any:
    if not isinstance(value, str) or isinstance(value, Markup):
        return "" if value is None else value
    return UNPRINTABLE.sub(spelled_out, value)


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    ago=formats.ago,
    blobs=blobs_in,
    byte_size=formats.byte_size,
    clock=formats.clock,
    counted=counted,
    dollars=formats.dollars,
    duration=duration,
    enum=formats.enum_name,
    iso=formats.iso,
    local_clock=formats.local_clock,
    number="{:,}".format,
    pretty=formats.pretty_json,
    run_title=run_title,
    seconds=formats.seconds,
    sentence=formats.sentence,
    settings=formats.settings,
    shell_word=shlex.quote,
    short=shortened,
    spans=waterfall.spans_of,
    timing=formats.timing,
    without_middle=formats.without_middle,
    words=formats.words,
)
# A key in which a secret is masked finds nothing, so pages make no link of it.
TEMPLATES.tests.update(masked=lambda text: REDACTED in text)
TEMPLATES.globals.update(
    new_request_id=lambda: secrets.token_hex(16),
    stage_statuses=list(StageStatus),
    # A checksum of the static files. It is part of their URLs, so that browsers reload them after an upgrade.
    static_version=sum(
        zlib.crc32(file.read_bytes()) for file in files(__package__).joinpath("static").iterdir()
    ),
)
