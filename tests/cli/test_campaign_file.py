"""`--config`."""

import math

import pytest
import typer

from fuzzer.cli.app import app
from fuzzer.cli.campaign_file import KEYS
from fuzzer.cli.options import Given, options_from
from tests.cli.commands import rows
from tests.cli.sample import copy_kernels

CLEAN = """
ops = ["abs", "relu"]
kernel = ["abs=k.py:f"]
dtypes = ["float16"]
label = ["zone=a"]
address = "auto"
duration = "90s"
cases = 1000
huge-offsets = true
fail-on = "edge"
"""

AS_TYPED = """
# the weekend's run
[Targets]
OPS = "abs, relu"
kernels = { abs = "k.py:f" }
dtype = "FP16"
huge_offsets = "True"
[devices]
labels.zone = "a"
address = " auto "
[budget]
duration = 90
cases = 1e3
[output]
Fail_On = "EDGE"
"""

BAD = [
    ('durtion = "1h"', "unknown key 'durtion'; did you mean 'duration'?"),
    ('[budget]\ntimeot = "1h"', "did you mean 'timeout'?"),
    ('[budgets]\nduration = "1h"', "unknown key 'budgets'"),
    ('duration = "soon"', "duration 'soon' is not an amount above zero; write it like 90s"),
    ("duration = true", "duration: True is of the wrong type"),
    ("duration = 1h", "line 1"),
    ('workers = "many"', "workers: 'many' is of the wrong type; give a whole number"),
    ("workers = 0", "workers 0 is out of range; give 1 to 4,096"),
    ("ops = [1]", "ops: [1] is of the wrong type"),
    ('ops = "sofmax"', "ops: unknown op 'sofmax'; did you mean 'softmax'?"),
    ('backend = "torhc"', "backend: unknown backend 'torhc'; did you mean 'torch'?"),
    ('dtypes = "float17"', "dtypes: unknown dtype 'float17'"),
    ('device = "gpu"', "device: unknown device 'gpu'"),
    ('kernel = "abs=k.py:f"', "c.toml: kernel file"),
    ('fail-on = "eror"', "fail-on: unknown severity 'eror'; did you mean 'error'?"),
    ('address = "auto"\nlabel = "zone"', "label 'zone' has no value"),
    ('op = "abs"\nops = "relu"', "ops is given twice"),
    ("# " + "x" * 2**20, "over 1 MiB"),
]


def options(tmp_path, text, encoding="utf-8", newline=None, **flags):
    (tmp_path / "c.toml").write_text(text, encoding, newline=newline)
    return options_from(Given({"config": str(tmp_path / "c.toml"), **flags}))


def test_a_file_as_people_type_and_save_it_says_the_same(tmp_path):
    assert options(tmp_path, AS_TYPED, "utf-8-sig", "\r\n") == options(tmp_path, CLEAN)


def test_flags_override_the_file(tmp_path):
    flags = {"duration": "Forever", "huge_offsets": False, "no_ray": True, "ops": ("tanh",)}
    read = options(tmp_path, CLEAN, **flags)
    assert (read.budget.duration_s, read.budget.cases) == (math.inf, 1000)
    assert (read.settings.huge_offsets, read.address) == (False, None)
    assert (read.selection.ops, read.fail_on) == (("tanh",), "edge")


def test_every_flag_is_a_key():
    parameters = typer.main.get_command(app).commands["run"].params
    assert {parameter.opts[0][2:] for parameter in parameters} == {"config", *KEYS}


@pytest.mark.parametrize(("text", "words"), BAD, ids=[words for _, words in BAD])
def test_a_mistake_is_named_with_its_key(cli, tmp_path, text, words):
    (tmp_path / "c.toml").write_text(text)
    cli("run", "--config", "c.toml").assert_refused("c.toml", words)
    assert [path.name for path in tmp_path.iterdir()] == ["c.toml"]


def test_a_file_that_is_missing_or_not_utf_8(cli, tmp_path):
    cli("run", "--config", "c.toml").assert_refused("c.toml", "No such file")
    (tmp_path / "c.toml").write_text(CLEAN, "utf-16")
    cli("run", "--config", "c.toml").assert_refused("c.toml", "UTF-8")


def test_paths_start_from_the_file_s_folder(cli, tmp_path):
    (home := tmp_path / "campaigns").mkdir()
    copy_kernels(home)
    (home / "c.toml").write_text(
        'kernel = "abs=kernels.py:wrong"\nout = "o"\ncases = 20\nworkers = 1\nno-ray = true'
    )
    assert cli("run", "--config", "campaigns/c.toml", "--seed", 1).status == 1
    assert {row["kernel"] for row in rows(home / "o", "failures")} == {"kernels.py:wrong"}
