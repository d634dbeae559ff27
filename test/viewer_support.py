"""A viewer server and a Chromium page for the viewer's tests."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
import uvicorn
from support import ROOT

from nucensus.viewer.catalog import Catalog
from nucensus.viewer.server import Address, configure_server

TIMEOUT_MS = 60_000


@pytest.fixture(autouse=True)
def user_directories(tmp_path, monkeypatch):
    """Keep the viewer's config and cache in a temporary directory, in the modules that import this fixture."""
    for kind in "config", "cache":
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(tmp_path / "home" / kind))
    return tmp_path / "home"


def copy_version_1_results(directory):
    """Copy the results of 0.1.0 and their inputs into ``directory``, and return the results directory."""
    inputs_directory = shutil.copytree(ROOT / "test/fixtures/v1/inputs", directory / "inputs")
    shutil.copy(ROOT / "sample/patch.png", inputs_directory / "image.png")
    shutil.copy(ROOT / "sample/patch.mha", inputs_directory / "stack.mha")
    results_directory = shutil.copytree(ROOT / "test/fixtures/v1/results", directory / "results")
    for path in results_directory.glob("*/result.json"):
        path.write_text(path.read_text().replace("/study/inputs", inputs_directory.as_posix()))
    return results_directory


@contextmanager
def run_viewer_command(results_directory, home_directory, *options, working_directory=ROOT):
    """Run ``nucensus view`` in a process of its own, and yield the URL that it prints and the process."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    environment |= {f"XDG_{kind.upper()}_HOME": str(home_directory / kind) for kind in ("config", "cache")}
    command = [sys.executable, "-m", "nucensus", "view", str(results_directory), "--no-browser", *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, cwd=working_directory
    ) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\S+", process.stdout.readline()).group(), process
        finally:
            process.send_signal(signal.SIGINT)


@contextmanager
def run_viewer_thread(results_directory):
    """Serve the viewer from this process, which saves the imports, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = Address(port=listener.getsockname()[1])
        server = uvicorn.Server(configure_server(Catalog(results_directory), address))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield address.url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def launch_chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    playwright.expect.set_options(timeout=TIMEOUT_MS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=executable, args=["--disable-gpu"])
        yield browser
        browser.close()


class ViewerPage:
    """A browser tab. ``problems`` collects script errors, policy violations and requests to other origins."""

    def __init__(self, browser, url, width=1100, height=760, **options):
        self.url, self.problems = url, []
        self.page = page = browser.new_page(viewport={"width": width, "height": height}, **options)
        page.set_default_timeout(TIMEOUT_MS)
        own_prefixes = url, "data:", "blob:"
        page.on("pageerror", lambda error: self.problems.append(error.stack))
        page.on("console", lambda message: "Content Security" in message.text and self.problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(own_prefixes) or self.problems.append(request.url))

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.page.close()
        assert not self.problems

    def open_input(self, name, fragment="", **query):
        self.page.goto(f"{self.url}view?{urlencode({'input': name} | query)}#{fragment}")
        self.wait_until_idle()

    def wait_until_idle(self):
        """Wait until the page has finished its actions, and has drawn every tile."""
        self.page.locator("#workspace[aria-busy=false]").wait_for()
        self.page.locator(".leaflet-tile:not(.leaflet-tile-loaded)").first.wait_for(state="detached")

    def get_viewport(self):
        return {key: float(value) for key, [value] in parse_qs(urlsplit(self.page.url).fragment).items()}

    def convert_to_screen(self, x, y):
        """Return the page coordinates of an input position, from the viewport in the URL."""
        box, viewport = self.page.locator("#map").bounding_box(), self.get_viewport()
        return (
            box["x"] + box["width"] / 2 + (x - viewport["x"]) * viewport["scale"],
            box["y"] + box["height"] / 2 + (y - viewport["y"]) * viewport["scale"],
        )

    def click_position(self, x, y):
        self.page.mouse.click(*self.convert_to_screen(x, y))
        self.wait_until_idle()

    def drag_lasso(self, *positions):
        self.page.mouse.move(*self.convert_to_screen(*positions[0]))
        self.page.mouse.down()
        for position in positions[1:]:
            self.page.mouse.move(*self.convert_to_screen(*position))
        self.page.mouse.up()
        self.wait_until_idle()

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        self.wait_until_idle()

    def click_button(self, name):
        self.page.get_by_role("button", name=name).click()
        self.wait_until_idle()

    def get_text(self, selector):
        return self.page.locator(selector).text_content()

    def get_counts(self):
        """Return the number of nuclei of each class, as the side panel shows it."""
        rows = self.page.locator("#class-table tbody tr").all_inner_texts()
        return {cells[0].strip(): int(cells[1].replace(",", "")) for cells in (row.split("\t") for row in rows)}
