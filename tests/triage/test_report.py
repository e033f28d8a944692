"""The HTML report, in a real browser."""

import json
import shutil

import pytest

from tests.cli.commands import require, require_library
from tests.triage.faulty import HOSTILE

pytestmark = pytest.mark.slow


@pytest.fixture
def browser(tmp_path):
    require("chromium", "chromedriver")
    require_library("selenium")
    from selenium.webdriver import Chrome, ChromeOptions, ChromeService

    options = ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for switch in (
        *("--headless", "--no-sandbox", "--window-size=1280,1000", "--remote-debugging-pipe"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        f"--user-data-dir={tmp_path / 'profile'}",
    ):
        options.add_argument(switch)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with Chrome(options, ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_it_sorts_filters_and_draws_without_errors_or_a_network(cli, found, browser, tmp_path):
    cli(
        "run",
        "--no-ray",
        "--workers",
        1,
        "--ops",
        "sinh",
        "--cases",
        800,
        "--seed",
        1,
        "--out",
        "torch",
    )
    assert cli("report", "old", "torch", "--html", "report.html").status == 0
    browser.get_log("performance")
    browser.get(page := (tmp_path / "report.html").as_uri())

    def every(selector):
        return browser.find_elements("css selector", selector)

    def column(number):
        return [c.text for c in every(f"#findings tbody:not([hidden]) .row td:nth-child({number})")]

    total = len(json.loads(cli("triage", "old", "torch", "--json").stdout))
    assert (len(column(1)), column(1)[0].lower()) == (total, "error")
    for descending in (False, True):
        every("#findings th button")[4].click()
        sizes = list(map(int, column(5)))
        assert sizes == sorted(sizes, reverse=descending) != sorted(sizes, reverse=not descending)
    every("#search")[0].send_keys("TAIL")
    assert set(column(3)) == {"faulty.py:tail"}
    every(f'[data-id="{found["tail"]}"] .row button')[0].click()
    assert every(f'[data-id="{found["tail"]}"] .map .heatmaplayer image')
    every("#search")[0].send_keys("\b" * 4)
    every("#severity")[0].send_keys("edge")
    assert 0 < len(column(1)) < total and {s.lower() for s in column(1)} == {"edge"}

    assert HOSTILE[:40] in every(f'[data-id="{found["raises"]}"]')[0].get_attribute("textContent")
    assert not every("img")
    assert {"error", "clean", "not asked for"} <= {
        c.get_attribute("data-state") for c in every("#grid .cell")
    }
    next(c for c in every("#grid .cell") if "sinh" in c.get_attribute("data-target")).click()
    for drawn in (
        "#curve .scatterlayer path",
        "#histogram .bars path",
        "#timeline .scatterlayer path",
    ):
        assert every(drawn), drawn
    assert "all 2^16" in every("#sweeps")[0].text

    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
    fetched = {each["request"]["url"] for each in sent if each["documentURL"] == page}
    assert {url for url in fetched if not url.startswith("data:")} == {page}
