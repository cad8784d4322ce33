import shutil

import pytest
import tiny
from playwright.sync_api import expect, sync_playwright
from serving import serving

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
MARKUP = "<img src=x onerror=alert(1)>"
PIECES = (MARKUP, ".\n\n", "Wait, b", "?\n\n", "So c", "\n</think>", "<b>Five</b>")


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=quiet
        ).new_page()


def test_comparing_two_settings(page):
    reasoner, fetched = tiny.reasoner(*tiny.reciter(PIECES), steering=tiny.tuned()), []
    page.on("request", lambda request: fetched.append(request.url))
    with serving(reasoner, api_key="sesame") as served:
        page.goto(served.url)
        expect(page.locator("#summary")).to_contain_text("API key")
        page.fill("#key", "sesame")
        page.press("#key", "Enter")
        expect(page.locator("#setting")).to_have_text("low")
        page.press("#dial", "ArrowLeft")
        page.click("#ask")
        expect(page.locator("#summary")).to_contain_text("in this one sample")

        expect(page.locator("#steered h2")).to_have_text("Steered, effort minimal")
        expect(page.locator("#steered .text")).to_have_text([f"{MARKUP}.", "Wait, b"])
        expect(page.locator("#unsteered .text")).to_have_text([f"{MARKUP}.", "Wait, b?", "So c"])
        expect(page.locator("#unsteered .reflection .text")).to_have_text(["Wait, b?"])
        expect(page.locator("#unsteered .reading:visible")).to_have_count(2)
        expect(page.locator("#unsteered .answer")).to_have_text("<b>Five</b>")
        assert not page.locator("main img, main b").count()
        assert all(url.startswith(served.url) for url in fetched)

        page.fill("#question", "x" * 5000)
        page.click("#ask")
        expect(page.locator("#summary")).to_contain_text("the context")
        page.close()
