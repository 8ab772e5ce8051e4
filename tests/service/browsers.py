"""The system's browsers, kept from every host but this one."""

import os
import shutil

import pytest
from service.conftest import until

PROGRAMS = {"chromium": ["chromium", "chromium-browser"], "firefox": ["firefox-esr", "firefox"]}
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Playwright switches off updates, telemetry and safe browsing. With these, no name resolves either.
FIREFOX_PREFS = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "browser.region.update.enabled": False,
}


def launch(playwright, name, downloads):
    path = next(filter(None, map(shutil.which, PROGRAMS[name])), None)
    if not path:
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"There is no {name} on PATH.")
    options = {"executable_path": path, "downloads_path": downloads}
    if name == "chromium":
        return playwright.chromium.launch(**options, args=CHROMIUM_FLAGS)
    # This channel drives an unpatched Firefox, over WebDriver BiDi.
    return playwright.firefox.launch(
        **options, channel="moz-firefox", firefox_user_prefs=FIREFOX_PREFS
    )


def download(page, name, downloads):
    """Press that file's button, and give the path that it was saved at."""
    button = page.get_by_role("button", name=f"Download {name}")
    if (
        page.context.browser.browser_type.name == "firefox"
    ):  # Playwright hears of no blob's download
        button.click()
        until(lambda: (downloads / name).is_file() and (downloads / name).stat().st_size)
        return downloads / name
    with page.expect_download() as started:
        button.click()
    assert started.value.suggested_filename == name
    return started.value.path()
