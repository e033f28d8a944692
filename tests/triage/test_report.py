"""The HTML report in a real browser, held against the Parquet files as any reader sees them."""

import json
import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from tests.cli.commands import eventually, rows, run_command
from tests.cli.sample import kernel_options
from tests.triage.browser import Page, start_chromium
from tests.triage.faulty import HOSTILE
from tests.verify import pairs

pytestmark = pytest.mark.slow

STATUSES = ("passed", "failed", "unsupported", "inconclusive")
FAILING = {"error", "edge", "accuracy", "known", "fixed", "failed"}
HERE = ("--no-ray", "--workers", 1, "--out", "o")
FUNCTIONS = ("tail", "on_nan", "raises", "in_bfloat16", "overruns", "correct")


def label(row):
    return row["kernel"] + f" as {row['op']}" * (row["backend"] == "user")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`all.html` has two backends and the user's kernels, with a known and a fixed finding."""
    home = tmp_path_factory.mktemp("report")
    shutil.copy(Path(__file__).with_name("faulty.py"), home)

    def ulpfuzz(*words, status):
        result = run_command(*words, cwd=home)
        assert result.status in status, result.stderr
        return result

    run = ("run", *HERE, "--seed", 1)
    ulpfuzz(
        *run,
        "--backend",
        "torch,onednn",
        "--ops",
        "gelu,asinh,sign",
        "--cases",
        2700,
        status=(0, 1),
    )
    own = kernel_options(*FUNCTIONS, file="faulty.py")
    ulpfuzz(*run, *own, "--direction", "forward", "--cases", 900, status=[1])
    swept = kernel_options("correct", "in_bfloat16", file="faulty.py")
    ulpfuzz("sweep", *HERE, *swept, "--dtypes", "bf16", "--direction", "forward", status=[1])
    for finding in ids_of(home, "raises"):
        ulpfuzz("accept", "o", finding, "--reason", HOSTILE[:40], status=[0])
    (home / "fixed").touch()
    for finding in ids_of(home, "on_nan"):
        ulpfuzz("replay", "o", finding, "--save", status=[0])
    ulpfuzz("report", "o", "--html", "all.html", status=[0])
    (home / "triage.json").write_text(ulpfuzz("triage", "o", "--json", status=[0]).stdout)
    return home


def ids_of(home, function):
    return sorted(
        {r["finding"] for r in rows(home / "o", "failures") if r["kernel"].endswith(function)}
    )


@pytest.fixture(scope="module")
def findings(home):
    return json.loads((home / "triage.json").read_text())


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture
def page(chromium, home):
    """No test may meet an error in a script, or a request for anything but the file."""
    yield Page(chromium, home)
    assert [entry for entry in chromium.get_log("browser") if entry["level"] == "SEVERE"] == []
    events = [json.loads(entry["message"])["message"] for entry in chromium.get_log("performance")]
    sent = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
    urls = {each["request"]["url"] for each in sent if each["documentURL"].startswith("file:")}
    assert {url for url in urls if not re.match(r"data:|blob:|file:.*\.html", url)} == set()


def number(text):
    return int(text.replace(",", "") or 0)


def stored_cells(folder):
    cells = defaultdict(Counter)
    for row in rows(folder, "coverage"):
        cells[label(row), row["direction"], row["dtype"]].update({s: row[s] for s in STATUSES})
    for row in rows(folder, "sweeps"):
        cell = cells[label(row), row["direction"], row["dtype"]]
        cell.update(swept=row["judged"], wrong=row["error"] + row["edge"] + row["accuracy"])
    return cells


def test_the_first_screen_has_the_stored_numbers(page, home, findings):
    page.open()
    errors = [f for f in findings if (f["severity"], f["status"]) == ("error", "new")]
    kernels = len({f["kernel"] for f in errors})
    assert (
        page.one("h1").text == f"{len(errors)} new errors on ordinary inputs, in {kernels} kernels"
    )
    coverage = rows(home / "o", "coverage")
    assert list(map(number, page.texts("#cases dd"))) == [
        sum(r[s] for r in coverage) for s in STATUSES
    ]
    assert f"{sum(row['cases'] for row in coverage):,} cases" in page.texts(".panel h2")
    assert coverage[0]["accelerator"] in page.one("#setting").text
    assert (
        f"torch {dict(rows(home / 'o', 'runs')[0]['libraries'])['torch']}"
        in page.one("#setting").text
    )
    kinds, causes = page.texts("#causes thead th")[1:], page.texts("#causes tbody th a")
    counts = map(number, page.texts("#causes tbody td"))
    shown = Counter({(cause, kind): next(counts) for cause in causes for kind in kinds})
    assert +shown == Counter(
        (f["cause"], f["severity" if f["status"] == "new" else "status"]) for f in findings
    )
    assert (causes[0], kinds[-2:]) == ("memory", ["known", "fixed"])
    assert "torch.sign backward" in " ".join(page.texts("#thin li"))
    assert page.one("#thin h2").rect["y"] < 700


def test_a_cell_counts_judged_cases_and_is_green_only_if_nothing_failed(page, home, findings):
    page.open()
    stored, cells = (
        stored_cells(home / "o"),
        {tuple(key): rest for key, *rest in page.probe("cells")},
    )
    assert stored.keys() <= cells.keys()
    green = page.script(
        "return getComputedStyle(arguments[0]).backgroundColor",
        page.one(".legend [data-state=clean]"),
    )
    severities = defaultdict(set)
    for f in findings:
        for dtype, severity in f["severities"].items():
            severities[label(f), f["direction"], dtype].add(
                severity if f["status"] == "new" else f["status"]
            )
    for key, (state, text, tip, colour) in cells.items():
        own = stored[key]
        judged, has_failed = (
            own["passed"] + own["failed"],
            own["failed"] + own["wrong"] + len(severities[key]),
        )
        assert f"; {judged:,} judged of {sum(own[s] for s in STATUSES):,} case" in tip, key
        assert judged >= 1000 or text == (str(judged) if judged or not own["swept"] else "swept"), (
            key
        )
        assert (state in FAILING) == bool(has_failed), key
        assert (colour == green) == (not has_failed and judged + own["swept"] >= 20), key
        assert state == "error" or "error" not in severities[key], key
    states = {
        function: cells[f"faulty.py:{function} as abs", "forward", "float32"][0]
        for function in FUNCTIONS
    }
    assert list(states.values()) == ["error", "fixed", "known", "clean", "error", "clean"]
    assert {"torch", "onednn"} < {name.partition(".")[0] for name, _, _ in cells}
    assert not [key for key in cells if key[1] == "backward" and "float" not in key[2]]


def test_a_damaged_file_leaves_no_cell_green(page, home, cli, tmp_path):
    shutil.copytree(home / "o", tmp_path / "o")
    file = max((tmp_path / "o/coverage").iterdir(), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[:-100])
    assert cli("report", "o", "--html", home / "damaged.html").status == 2
    file.unlink()
    page.open(file="damaged.html")
    assert page.one("h1").text.endswith("1 damaged file")
    assert file.name in page.one("#damage").text
    assert not {"clean", "few"} & {state for _, state, *_ in page.probe("cells")}
    assert number(page.texts("#cases dd")[0]) == sum(
        r["passed"] for r in rows(tmp_path / "o", "coverage")
    )


def test_the_filter_takes_dtypes_directions_and_causes_as_whole_words(page, home, findings):
    dtypes = {f["finding"]: set(f["severities"]) for f in findings}
    for row in rows(home / "o", "sightings"):
        dtypes.get(row["finding"], set()).add(row["fingerprint"].split()[-1])
    assert {"bfloat16"} in dtypes.values()
    page.open("all=1")
    for typed, admits in {
        "float16": lambda f: "float16" in dtypes[f["finding"]],
        "BF16": lambda f: "bfloat16" in dtypes[f["finding"]],
        "backward": lambda f: f["direction"] == "backward",
        "asinh float32": lambda f: f["op"] == "asinh" and "float32" in dtypes[f["finding"]],
        "memory": lambda f: f["cause"] == "memory",
        "known": lambda f: f["status"] == "known",
        "overflow": lambda f: "overflow" in f["cause"],
        "TAIL": lambda f: f["kernel"].endswith("tail"),
    }.items():
        page.one("[name=q]").clear()
        page.one("[name=q]").send_keys(typed)
        assert page.listed() == [f["finding"] for f in findings if admits(f)] != [], typed
    page.one("#finding-list .title a").click()
    assert page.one("#view h1").is_displayed()


def test_the_address_holds_the_filter_the_order_and_the_open_finding(page, home, findings):
    page.open()
    page.one("#causes [href*='cause=logic&severity=error']").click()
    logic = [
        f["finding"]
        for f in findings
        if (f["cause"], f["severity"], f["status"]) == ("logic", "error", "new")
    ]
    assert page.listed() == logic
    page.one("[name=cause]").send_keys("any")
    for descending in (False, True):
        page.every("#finding-list th button")[5].click()
        sizes = list(map(number, page.texts("#finding-list td:nth-child(6)")))
        assert sizes == sorted(sizes, reverse=descending) != sorted(sizes, reverse=not descending)
    listed, (tail, *_) = page.listed(), ids_of(home, "tail")
    page.one(f"[data-id='{tail}'] .title a").click()
    page.driver.refresh()
    assert page.one("#view .facts dd").text == f"{tail}, new"
    assert page.one("#view .heatmaplayer image")
    page.one("#view nav a").click()
    assert (page.listed(), page.one("[name=severity]").get_attribute("value")) == (listed, "error")
    page.open("finding=<img src=x>")
    assert page.one("#view").text == 'This report has no finding "<img src=x>".'


def test_a_script_is_copied_and_saved_and_hostile_text_stays_text(page, home, tmp_path):
    finding = ids_of(home, "raises")[0]
    expected, send = (
        run_command("repro", "o", finding, cwd=home).stdout,
        page.driver.execute_cdp_cmd,
    )
    send("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    send(
        "Browser.grantPermissions",
        {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]},
    )
    page.open(f"finding={finding}")
    assert page.one("#view .facts").text.count(HOSTILE[:37]) == 2, "its message, and the reason"
    assert not page.every("img")
    page.one(".save[href]").click()
    saved = tmp_path / f"repro_{finding}.py"
    eventually(lambda: saved.exists() and saved.read_text(), "the download")
    page.one(".copy").click()
    assert eventually(lambda: page.one("#view [role=status]").text, "the copy") == "Copied."
    assert page.script("return navigator.clipboard.readText()") == saved.read_text() == expected


def test_a_kernel_s_view_has_its_own_numbers_and_charts_also_after_back(page, home, findings):
    def histograms():
        page.one("[data-direction=forward] .histogram .bars")
        traces = page.script("return document.querySelector('.histogram').data")
        return {trace["name"]: trace["y"] for trace in traces}

    def stored(kernel):
        own = [
            r
            for r in rows(home / "o", "coverage")
            if (r["kernel"], r["direction"]) == (kernel, "forward")
        ]
        by_dtype = {
            r["dtype"]: [o["ulp_histogram"] for o in own if o["dtype"] == r["dtype"]] for r in own
        }
        sums = {dtype: list(map(sum, zip(*each, strict=True))) for dtype, each in by_dtype.items()}
        return {dtype: counts for dtype, counts in sums.items() if any(counts)}

    page.open()
    page.one("#grid [href$='torch.asinh&direction=backward&dtype=float16']").click()
    assert page.listed(".findings") == [
        f["finding"] for f in findings if f["kernel"] == "torch.asinh"
    ]
    cell = stored_cells(home / "o")["torch.asinh", "backward", "float16"]
    assert list(map(number, page.texts("[aria-current] .number")[:5])) == [
        cell[s] for s in (*STATUSES, "swept")
    ]
    assert f"float16 all {cell['swept']:,}" in page.one(".sweeps").text
    assert histograms() == stored("torch.asinh")
    page.script("location.hash = 'kernel=torch.gelu'")
    eventually(lambda: page.texts("#view h1") == ["torch.gelu"], "the other view")
    assert histograms() == stored("torch.gelu") != stored("torch.asinh")
    page.driver.back()
    eventually(lambda: page.texts("#view h1") == ["torch.asinh"], "the first view")
    assert histograms() == stored("torch.asinh")


@pytest.mark.parametrize(
    ("function", "words"), [("correct", {"exact"}), ("in_bfloat16", {"exact", "infinite"})]
)
def test_exact_and_infinite_errors_are_drawn_as_such(page, function, words):
    page.open(f"kernel=faulty.py:{function} as abs")
    page.one(".curve .scatterlayer path")
    traces, axis = page.script(
        "const c = document.querySelector('.curve'); return [c.data, c.layout.yaxis]"
    )
    ticks = dict(zip(axis["tickvals"], axis["ticktext"], strict=True))
    assert {ticks[y] for trace in traces for y in trace["y"] if y is not None} == words
    assert page.texts(".histogram .ytick text")[:2] == ["1", "10"]


def test_the_keyboard_reaches_a_cell_in_a_few_keys_and_comes_back_to_it(page):
    page.open()
    stops = 0
    while not page.script("return arguments[0].closest('#grid')", page.press("TAB")):
        assert (stops := stops + 1) < 25
    cell = page.press("ARROW_DOWN", "ARROW_RIGHT", "ARROW_RIGHT")
    assert cell == page.every("#grid tbody tr:nth-child(2) .cell")[1]
    assert page.press("ENTER") == page.one("#view h1")
    page.driver.back()
    eventually(lambda: page.driver.switch_to.active_element == cell, "the focus to come back")
    assert not page.script("return arguments[0].closest('#grid')", page.press("TAB"))


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (800, "light"), (1280, "dark")])
def test_nothing_is_cut_off_or_hard_to_read(page, home, width, scheme):
    for state in ("", "kernel=torch.asinh", f"finding={ids_of(home, 'tail')[0]}"):
        page.open(state, width=width, scheme=scheme)
        page.one(".main-svg")
        assert page.script("return document.documentElement.scrollWidth") <= width
        assert page.probe("cutOff", width) == []
        paper, *contrasts = page.probe("contrasts")
        assert (paper < 0.2, min(contrasts) >= 4.5) == (scheme == "dark", True)


def test_a_finger_opens_a_cell(page):
    page.open(width=390)
    cell = page.one("#grid [href$='torch.gelu&direction=forward&dtype=float16']")
    assert min(cell.rect["width"], cell.rect["height"]) >= 24
    page.tap(cell)
    assert page.one("#view h1").text == "torch.gelu"
    assert (
        page.script(
            "return arguments[0].getBoundingClientRect().bottom", page.one("[aria-current]")
        )
        <= 800
    )


def test_a_verify_campaign_has_a_table_of_solutions(page, home, cli, tmp_path):
    files = {"p": pairs.LEAKY, "sound": pairs.SOUND, "wrong": pairs.WRONG_SLOPE, "empty": ""}
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    brief = ("--no-ray", "--cases", 12, "--seed", 0, "--out", "out")
    assert cli("verify", *(f"{name}.py" for name in files), *brief).status == 1
    assert cli("report", "out", "--html", home / "verify.html").status == 0
    page.open(file="verify.html")
    assert page.one("h1").text == "1 of 3 solutions failed; 1 could not be tested"
    stored = {row["solution"]: row for row in rows("out", "solutions")}
    order = [stored[name] for name in ("wrong.py", "empty.py", "sound.py")]
    for column, name in ((1, "verdict"), (2, "solution"), (5, "judged")):
        assert page.texts(f"#solution-list td:nth-child({column})") == [str(r[name]) for r in order]
    page.one("#solution-list .name a").click()
    assert set(order[0]["failing"]) <= set(page.listed(".findings"))
    assert sum(map(number, page.texts(".coverage [data-label=failed]"))) > 0
