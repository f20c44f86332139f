"""Headless Chromium, and what every page of this project must satisfy in it."""

import contextlib
import os
import shutil
from collections.abc import AsyncIterator

import pytest
from playwright.async_api import Page, async_playwright

# Markup, a direction override and a terminal escape, none of which may act.
HOSTILE = '"><img src=x onerror=alert(1)><script>alert(2)</script>\u202e\x1b[2J'
HOSTILE_SHOWN = '"><img src=x onerror=alert(1)><script>alert(2)</script>\\u202e\\x1b[2J'


@contextlib.asynccontextmanager
async def open_page(own: str, password: str | None = None) -> AsyncIterator[Page]:
    """Fails if the page asks for anything that does not start with `own`, or logs an error."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        if os.environ.get("CI"):
            pytest.fail("Chromium is not installed, and CI must test the pages")
        pytest.skip("Chromium is not installed, so the pages were not tested in a browser")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        login = {"username": "", "password": password} if password else None
        page = await browser.new_page(http_credentials=login)
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        yield page
        await browser.close()
    assert asked
    assert [url for url in asked if not url.startswith(own)] == []
    assert errors == []


async def is_inert(page: Page) -> bool:
    text = await page.locator("body").text_content()
    return not (await page.locator("script, img").count() or {"\u202e", "\x1b"} & set(text))


async def fits_a_phone(page: Page) -> bool:
    await page.set_viewport_size({"width": 390, "height": 800})
    return await page.evaluate("document.documentElement.scrollWidth") <= 390
