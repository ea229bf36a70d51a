"""Headless Chromium from the PATH. It can resolve no name, so it reaches only loopback."""

import os
from contextlib import contextmanager

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

from tests.programs import program

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
WIDTH, HEIGHT = 1366, 768
"""What a laptop's browser shows of a page."""


class Browser:
    def __init__(self, driver):
        self.driver, self.clicks = driver, 0

    def until(self, condition):
        waiting = WebDriverWait(self.driver, 120, 0.25, [StaleElementReferenceException])
        return waiting.until(lambda _: condition())

    def all(self, xpath):
        return [found for found in self.driver.find_elements(By.XPATH, xpath) if found.is_displayed()]

    def find(self, xpath):
        return self.until(lambda: [found for found in self.all(xpath) if found.is_enabled()])[0]

    def click(self, xpath):
        self.until(lambda: self.find(xpath).click() or True)
        self.clicks += 1

    def type(self, *keys):
        self.driver.switch_to.active_element.send_keys(*keys)

    def is_on_first_screen(self, element):
        """In the window, and neither cut off nor covered."""
        script = """
            const box = [...arguments[0].getClientRects()].pop();
            return arguments[0].contains(document.elementFromPoint(box.left + 2, box.bottom - 2));"""
        return self.driver.execute_script(script, element)


@contextmanager
def chromium(folder):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium", "--version")
    options.page_load_strategy = "none"  # Each step waits for what it needs.
    # Chromium's sandbox does not start as root.
    for flag in (*FLAGS, f"--user-data-dir={folder}", *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    # With the driver's path given, Selenium downloads nothing.
    service = webdriver.ChromeService(program("chromedriver", "--version"))
    with webdriver.Chrome(options, service) as driver:
        screen = {"width": WIDTH, "height": HEIGHT, "deviceScaleFactor": 1, "mobile": False}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        yield Browser(driver)
