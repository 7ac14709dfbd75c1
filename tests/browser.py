"""Headless Chromium, for heavy tests. scripts/heavy.sh installs it."""

import shutil
from contextlib import contextmanager

from selenium import webdriver

from tests.waiting import wait_until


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


class Tab:
    """labq's page in a browser. It redraws itself, so each step finds its element anew, and waits for it."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, url):
        self.driver.get("about:blank")
        self.driver.get(url)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)", selector)

    def wait(self, condition, what):
        try:
            return wait_until(condition, what, 120)
        except AssertionError as error:
            raise AssertionError(f"{error}. The page says: {self.run('return document.body.innerText')}") from None

    def find(self, selector, text=""):
        script = """const [selector, text] = arguments;
            return [...document.querySelectorAll(selector)].find(it => it.textContent.includes(text) && !it.disabled)"""
        return self.wait(lambda: self.run(script, selector, text), f"{selector} with {text!r}")

    def click(self, selector, text=""):
        self.find(selector, text).click()

    def column(self, number, table="points"):
        return self.texts(f"#{table} td:nth-child({number})")

    def charts(self):
        """What each chart of curves is drawing."""
        script = """return [...document.querySelectorAll('.plot')].map(node => node.plot.chart)
            .map(({name, x, y, lines}) => ({name, x, y, lines}))"""
        return {chart["name"]: chart for chart in self.run(script)}

    @contextmanager
    def phone(self):
        size = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        try:
            self.wait(lambda: self.run("return document.documentElement.scrollWidth") <= 390, "the page to fit a phone")
            yield
        finally:
            self.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
