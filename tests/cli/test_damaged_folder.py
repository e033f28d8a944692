"""No command passes on a folder with a damaged file, and each output names the file."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fuzzer import check
from fuzzer.store.schema import SCHEMAS
from tests.cli.commands import rows, run_command
from tests.cli.sample import NARROW, kernel_options
from tests.store.test_folder import flip_a_bit

pytestmark = pytest.mark.slow

RUN = (
    "run",
    "--no-ray",
    "--workers",
    1,
    *NARROW,
    *kernel_options("wrong", "correct"),
    "--out",
    "o",
)
COMMANDS = [
    "triage o",
    "triage sound o",
    "triage o --sweeps",
    "show o ID",
    "replay o",
    "diff o sound",
    "diff sound o",
    "diff o sound --replay",
    "accept o ID --reason why",
    "report o --html r.html",
]


@pytest.fixture(scope="module")
def _campaign(tmp_path_factory):
    home = tmp_path_factory.mktemp("campaign")
    assert run_command(*RUN, "--cases", 100, cwd=home).status == 1
    return home / "o"


@pytest.fixture
def finding(_campaign, tmp_path):
    """Puts the campaign in `o` and in `sound`."""
    for name in ("o", "sound"):
        shutil.copytree(_campaign, tmp_path / name)
    return rows(_campaign, "failures")[0]["finding"]


def file_of(table, folder="o"):
    return max(Path(folder, table).absolute().iterdir(), key=lambda path: path.stat().st_size)


def truncate(file):
    file.write_bytes(file.read_bytes()[:-20])
    return file


def lose_values(file):
    flip_a_bit(file, "expected_data")
    return file


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_does_its_work_and_names_the_file(cli, finding, command):
    file = truncate(file_of("incidents"))
    result = cli(*command.replace("ID", finding).split())
    *work, last = result.stdout.splitlines()
    assert (result.status, bool(work)) == (2, True)
    assert last.startswith(f"damaged: {file}: ")
    assert re.search(f"{re.escape(str(file))}; restore .* --out", result.stderr)


@pytest.mark.parametrize("damage", [truncate, lose_values])
@pytest.mark.parametrize("command", [*COMMANDS, "repro o ID"])
def test_no_command_passes_without_the_failures(cli, finding, command, damage):
    file = damage(file_of("failures"))
    result = cli(*command.replace("ID", finding).split())
    assert (result.status, str(file) in result.stderr) == (2, True)
    assert not re.search("^clean", result.stdout, re.MULTILINE)


@pytest.mark.parametrize("command", ["triage o --json", "diff sound o --json", "repro o ID"])
def test_output_for_programs_stays_as_it_is(cli, finding, command):
    words = command.replace("ID", finding).split()
    before = cli(*words)
    file = truncate(file_of("incidents"))
    after = cli(*words)
    assert (before.status, after.status, after.stdout) == (0, 2, before.stdout)
    assert str(file) in after.stderr


@pytest.mark.parametrize("table", SCHEMAS)
def test_damage_in_any_table_counts(cli, finding, table):
    (file := file_of(table)).write_bytes(b"")
    result = cli("triage", "o")
    assert (result.status, str(file) in result.stdout) == (2, True)


def test_a_foreign_file_is_only_skipped(cli, finding):
    pq.write_table(pa.table({"id": [1]}), "o/failures/mine.parquet")
    result = cli("triage", "o")
    assert (result.status, finding in result.stdout) == (0, True)


def test_bisect_skips_and_json_stays_a_list(cli, finding):
    truncate(file_of("failures"))
    result = cli("replay", "o", "--bisect", "--json")
    assert (result.status, json.loads(result.stdout)) == (125, [])


def test_the_page_has_a_banner_and_no_clean_verdict(cli, finding):
    file = truncate(file_of("failures"))
    file.rename(file.with_name("<b>.parquet"))
    assert cli("report", "o", "--html", "r.html").status == 2
    header = Path("r.html").read_text().partition("<section>")[0]
    assert "The results are incomplete: 1 damaged file</h1>" in header
    assert "&lt;b&gt;.parquet</code> is damaged" in header
    assert "No error" not in header


def test_a_finding_that_has_lost_its_case_is_still_listed(cli, finding):
    lose_values(file_of("failures"))
    assert finding in cli("triage", "o").stdout
    cli("report", "o", "--html", "r.html")
    assert "Its case is in a damaged file" in Path("r.html").read_text()


def test_moving_the_file_away_does_not_make_its_kernel_clean(cli, finding):
    file_of("failures").unlink()
    result = cli("triage", "o")
    assert (result.status, re.findall(r"clean: \S+:(\w+)", result.stdout)) == (0, ["correct"])
    cli("report", "o", "--html", "r.html")
    assert "failed, and no finding is stored</h1>" in Path("r.html").read_text()


@pytest.mark.parametrize("damage", [truncate, lose_values])
@pytest.mark.parametrize("cases", [100, 200])
def test_a_resumed_run_works_on_and_ends_with_2(cli, finding, damage, cases):
    runs = pq.read_table(file_of("runs"))
    unfinished = [row | {"state": "interrupted"} for row in runs.to_pylist()]
    pq.write_table(pa.Table.from_pylist(unfinished, runs.schema), file_of("runs"))
    file = damage(file_of("failures"))
    before = file.read_bytes()
    result = cli(*RUN, "--cases", cases, "--junit", "j.xml")
    assert (result.status, "resuming after 100 cases" in result.stderr) == (2, True)
    assert f"in {cases} cases" in result.stdout
    assert f"damaged: {file}" in result.stdout
    (error,) = ElementTree.parse("j.xml").iter("error")
    assert error.get("message") == f"{file} is damaged"
    assert file.read_bytes() == before


def test_check_warns_of_damage_to_its_kept_failures(tmp_path):
    factor = [2]

    def kernel(x):
        return x.abs() * factor[0]

    options = {"cases": 20, "seed": 1, "out": tmp_path, "direction": "forward"}
    with pytest.raises(AssertionError):
        check(kernel, "abs", **options)
    (folder,) = tmp_path.glob("kernel-*")
    file, factor[0] = truncate(file_of("failures", folder)), 1
    with pytest.warns(UserWarning, match=f"{re.escape(str(file))} is damaged"):
        check(kernel, "abs", **options)
