"""Headless Chromium, for heavy tests. scripts/heavy.sh installs it."""

import shutil
from contextlib import contextmanager

from selenium import webdriver


@contextmanager
def chromium(width=1400, height=1000):
    """A Selenium driver. `get_log("browser")` has the page's console."""
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert browser and driver, "chromium and chromedriver are not on PATH: run scripts/heavy.sh"
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["headless=new", "no-sandbox", "disable-dev-shm-usage", "disable-gpu", "no-proxy-server"]
    # No name resolves, so neither a page nor the browser's own services can leave this host.
    flags += [f"window-size={width},{height}", "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session
