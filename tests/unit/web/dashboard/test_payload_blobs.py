import json

import pytest

from perdure_server.web.dashboard.payload_blobs import blobs_in
from tests.support.blobs import reference_to

REFERENCE = reference_to(b"scan")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_blob_is_found_at_any_depth_with_its_key(indent):
    turned = dict(reversed(REFERENCE.items()))
    value = {"scan": REFERENCE, "pages": [turned], 'a"b': REFERENCE, "k" * 100: REFERENCE}
    found = blobs_in(json.dumps(value, indent=indent), 4)
    assert found == ([(REFERENCE["$blob"], 4, key) for key in ("scan", "", "", "")], False)


@pytest.mark.parametrize(
    "value",
    [
        json.dumps(REFERENCE),
        REFERENCE | {"more": 1},
        REFERENCE | {"size": -1},
        REFERENCE | {"size": 1.5},
        REFERENCE | {"size": 6 * 2**30},
        REFERENCE | {"$blob": "sha256:../"},
    ],
)
def test_what_only_resembles_a_reference_is_not_listed(value):
    assert blobs_in(json.dumps(value), 10) == ([], False)
