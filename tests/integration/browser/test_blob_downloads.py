import pytest
from playwright.sync_api import expect

from perdure import Blob

pytestmark = pytest.mark.slow

SCRIPT = b"<!doctype html><script>alert(1)</script>"


def test_a_blob_of_html_is_saved_and_never_shown(site, page):
    run = site.start("nobody", {"report": Blob.of(SCRIPT)})
    page.goto(f"/runs/{run.id}/stages/0")
    expect(page.locator(".blobs li")).to_contain_text(f"{len(SCRIPT)} bytes")

    with page.expect_download() as saving:
        page.get_by_role("link", name="Download").click()

    assert saving.value.path().read_bytes() == SCRIPT
    site.raw.succeed(site.raw.lease("nobody"))
    expect(page.locator("h1")).to_contain_text("Completed")
