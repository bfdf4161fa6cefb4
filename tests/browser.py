import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def open_page(url, **options):
    """In the system's Chromium, which can look up no host. `page.errors` gathers the page's own."""
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1280, "height": 1000}, **options)
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.goto(url)
        yield page
        browser.close()
