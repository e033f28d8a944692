"""How backends are found, and what two of them in one campaign say of each other."""

import importlib.util
import json

import pytest

from fuzzer.kernels import backends
from fuzzer.refs.errors import InputError
from tests.cli.commands import rows, run_command

PLUGIN = """
from fuzzer import kernel


@kernel("abs", dtypes="float32")
def off_when_long(x):
    return x.abs() + (x.numel() > 64)


KERNELS = {"relu": lambda x: x.relu(), "abs": off_when_long}
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment in which a package offers the backend `acme`."""
    site = tmp_path_factory.mktemp("site")
    (site / "acme_kernels.py").write_text(PLUGIN)
    (info := site / "acme-1.5.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.5\n")
    (info / "entry_points.txt").write_text("[ulpfuzz.backends]\nacme = acme_kernels:KERNELS\n")
    return {"PYTHONPATH": str(site)}


def test_a_package_offers_a_backend(installed, tmp_path):
    listed = run_command("ops", "--backend", "Acme", "--json", cwd=tmp_path, env=installed)
    assert sorted(op["name"] for op in json.loads(listed.stdout)) == ["abs", "relu"]


@pytest.mark.slow
def test_a_finding_says_which_other_backends_pass(installed, tmp_path):
    result = run_command(
        *("run", "--backend", "acme,torch", "--ops", "abs", "--direction", "forward"),
        *("--no-ray", "--workers", 1, "--seed", 0, "--cases", 400, "--out", "out"),
        cwd=tmp_path,
        env=installed,
    )
    assert result.status == 1, result.stderr
    assert "right in  torch.abs" in result.stdout
    for row in rows(tmp_path / "out", "failures"):
        assert (row["kernel"], row["backend"]) == ("acme.abs", "acme")
        assert (row["passes_on"], row["fails_on"]) == (["torch.abs"], [])
        assert ("acme", "1.5") in row["versions"]


def test_two_kernels_of_one_op_see_the_same_cases(cli, tmp_path):
    (tmp_path / "twins.py").write_text(
        "import pathlib, zlib\n"
        "def logged(name):\n"
        "    def relu(x):\n"
        "        values = zlib.crc32(x.float().contiguous().numpy().tobytes())\n"
        "        with pathlib.Path(__file__).with_name(name).open('a') as log:\n"
        "            print(x.dtype, x.shape, x.stride(), values, file=log)\n"
        "        return x.relu()\n"
        "    return relu\n"
        "a, b = logged('a'), logged('b')\n"
    )
    result = cli(
        *("run", "--kernel", "relu=twins.py:a", "--kernel", "relu=twins.py:b"),
        *("--direction", "forward", "--no-ray", "--workers", 1, "--seed", 0, "--cases", 200),
        *("--timeout", "1000h"),  # or a stall would make a case seem too slow
    )
    assert result.status == 0, result.stdout
    a, b = ((tmp_path / name).read_text().splitlines() for name in "ab")
    shared = min(len(a), len(b))
    assert shared >= 50
    assert a[:shared] == b[:shared]


def test_a_missing_library_gives_the_install_command(cli):
    if importlib.util.find_spec("mindspore"):
        pytest.skip("mindspore is installed")
    cli("run", "--backend", "mindspore").assert_refused("pip install mindspore")


def test_an_unknown_backend_gets_a_suggestion():
    with pytest.raises(InputError, match="onnxruntime"):
        backends.table_of("onnxruntim")
