"""A kernel that runs out of memory, on no case in particular."""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fuzzer.triage.out_of_memory import is_out_of_memory
from tests.cli.commands import rows
from tests.cli.sample import NARROW

pytestmark = pytest.mark.slow

RUN = ("run", "--no-ray", "--workers", 1, *NARROW, "--out", "o", "--junit", "j.xml")
VERSION_1 = Path(__file__).parents[1] / "formats/v1/campaign"

LEAKING = """
import os, time
from pathlib import Path

met, deaths = set(), Path(__file__).with_name("deaths")

def f(x):
    '''As a cache without a bound: repeating one call never fills it.'''
    met.add((x.shape, x.flatten()[:64].float().contiguous().numpy().tobytes()))
    if len(met) > {room} and deaths.stat().st_size < {times}:
        with deaths.open("a") as log:
            log.write("x")
        {end}
    return x.abs()
"""
OVER_THE_LIMIT = "held = b'x' * 2**29; time.sleep(3600)"
REFUSED = "x.new_zeros(2**60)"


@pytest.fixture
def leaking(tmp_path):
    def options(times, end=REFUSED, room=12):
        (tmp_path / "deaths").touch()
        (tmp_path / "k.py").write_text(LEAKING.format(times=times, end=end, room=room))
        return "--kernel", "abs=k.py:f", "--worker-memory", "512MiB", "--timeout", "5m"

    return options


def verdict_of(cli, folder):
    assert cli("report", folder, "--html", "r.html").status == 0
    page = Path("r.html").read_text()
    return *re.search(r'<h1 class="(\w+)">(.*)</h1>', page).groups(), page


@pytest.mark.parametrize(
    ("times", "end", "status"), [(3, OVER_THE_LIMIT, 2), (3, REFUSED, 2), (2, REFUSED, 0)]
)
def test_every_output_counts_the_deaths_and_the_third_fails_the_run(
    cli, leaking, times, end, status
):
    words = f"k.py:f as abs ran out of memory {times} times"
    result = cli(*RUN, *leaking(times, end), "--cases", 300)
    assert (result.status, words in result.stdout) == (status, True)
    assert ("could not test k.py:f" in result.stderr) == bool(status)
    assert "raise --worker-memory" in result.stdout
    junit = ElementTree.parse("j.xml")
    assert words in junit.findtext(".//system-out")
    assert [words in e.get("message") for e in junit.iter("error")] == [True] * bool(status)
    listed = cli("triage", "o").stdout
    assert words in listed
    assert not re.search("^clean", listed, re.MULTILINE)
    style, verdict, page = verdict_of(cli, "o")
    assert (style, "ran out of memory" in verdict, words in page) == ("edge", True, True)
    assert 'data-state="clean" data-target' not in page


def test_a_finding_still_gives_1(cli, leaking):
    options = leaking(4)
    wrong_at_last = "return x.abs() * (1 + (deaths.stat().st_size == 4))"
    Path("k.py").write_text(Path("k.py").read_text().replace("return x.abs()", wrong_at_last))
    result = cli(*RUN, *options, "--cases", 300)
    assert (result.status, bool(re.search("out of memory [34] times", result.stdout))) == (1, True)


def test_a_resumed_run_keeps_the_count(cli, leaking):
    options = (*RUN, *leaking(3))
    assert cli(*options, "--cases", 300).status == 2
    (file,) = (path for path in Path("o/runs").iterdir() if "empty" not in path.name)
    runs = pq.read_table(file)
    unfinished = [row | {"state": "interrupted"} for row in runs.to_pylist()]
    pq.write_table(pa.Table.from_pylist(unfinished, runs.schema), file)
    result = cli(*options, "--cases", 310)
    assert "resuming" in result.stderr
    assert (result.status, "ran out of memory 3 times" in result.stdout) == (2, True)


def test_a_sweep_counts_them_too(cli, leaking):
    options = leaking(3, room=1)
    sweep = ("sweep", "--no-ray", "--workers", 1, "--dtypes", "float16", "--direction", "forward")
    result = cli(*sweep, "--device", "cpu", "--out", "o", *options)
    assert (result.status, "ran out of memory 3 times" in result.stdout) == (2, True)


def test_a_folder_of_version_1_tells_of_them(cli):
    shutil.copytree(VERSION_1, "old")
    (file,) = (path for path in Path("old/targets").iterdir() if "empty" not in path.name)
    first, *others = rows("old", "targets")
    first["unjudged"] = [("took over N,N MiB, but not on a rerun", 9)]
    pq.write_table(pa.Table.from_pylist([first, *others], pq.read_schema(file)), file)
    words = f"{first['kernel']} as {first['op']} ran out of memory 9 times"
    assert words in cli("triage", "old").stdout
    assert words in verdict_of(cli, "old")[2]


@pytest.mark.parametrize(
    ("reason", "counts"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("MemoryError: , but not on a rerun", True),
        ("SIGKILL, but not on a rerun", False),
        ("no return within N s, but not on a rerun", False),
        ("NotImplementedError: it would raise MemoryError: too large", False),
    ],
)
def test_only_a_lack_of_memory_counts(reason, counts):
    assert is_out_of_memory(reason) == counts
