"""A headless Chromium that can reach no network, and a page in it."""

import shutil
from pathlib import Path

from tests.cli.commands import eventually, require, require_library


def start_chromium(profile):
    require("chromium", "chromedriver")
    require_library("selenium")
    from selenium.webdriver import Chrome, ChromeOptions, ChromeService

    options = ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for switch in (
        *("--headless", "--no-sandbox", "--remote-debugging-pipe"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        f"--user-data-dir={profile}",
    ):
        options.add_argument(switch)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return Chrome(options, ChromeService(shutil.which("chromedriver")))


class Page:
    def __init__(self, driver, home):
        self.driver, self.home, self.script = driver, home, driver.execute_script

    def open(self, state="", file="all.html", width=1280, scheme="light"):
        send, is_phone = self.driver.execute_cdp_cmd, width < 600
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": is_phone}
        send("Emulation.setDeviceMetricsOverride", screen)
        send("Emulation.setTouchEmulationEnabled", {"enabled": is_phone})
        send(
            "Emulation.setEmulatedMedia",
            {"features": [{"name": "prefers-color-scheme", "value": scheme}]},
        )
        self.driver.get("about:blank")
        self.driver.get(f"{(self.home / file).as_uri()}#{state}")

    def probe(self, name, *arguments):
        code = Path(__file__).with_name("probes.js").read_text()
        return self.script(f"{code}; return {name}(...arguments)", *arguments)

    def every(self, selector):
        return self.driver.find_elements("css selector", selector)

    def one(self, selector):
        return eventually(lambda: self.every(selector), selector)[0]

    def texts(self, selector):
        code = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.script(code, selector)

    def listed(self, table="#finding-list"):
        return [row.get_attribute("data-id") for row in self.every(f"{table} tbody tr")]

    def press(self, *names):
        """Gives what has the focus then."""
        from selenium.webdriver import ActionChains, Keys

        ActionChains(self.driver).send_keys(*(getattr(Keys, name) for name in names)).perform()
        return self.driver.switch_to.active_element

    def tap(self, element):
        self.script("arguments[0].scrollIntoView({block: 'center'})", element)
        box = self.script("return arguments[0].getClientRects()[0]", element)
        point = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind, points in (("touchStart", [point]), ("touchEnd", [])):
            self.driver.execute_cdp_cmd(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": points}
            )
