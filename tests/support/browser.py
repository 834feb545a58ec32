"""Opening a report in a real browser."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!--"
PAINTED = """canvas => {
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    return pixels.some((_, at) => at % 4 == 0 && pixels[at + 3] == 255 && Math.abs(pixels[at] - pixels[at + 2]) > 100);
}"""


@contextmanager
def opened(path):
    if not CHROMIUM:
        pytest.skip("needs Chromium, on PATH or in CHROMIUM")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page(), []
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda it: it.url.startswith(("file:", "data:", "blob:")) or problems.append(it.url))
        page.goto(Path(path).absolute().as_uri())
        page.wait_for_timeout(100)
        yield page
        assert (problems, page.evaluate("window.ran")) == ([], None)
