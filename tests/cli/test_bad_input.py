"""Bad input gives one line and status 2, before Ray starts, and leaves nothing behind."""

import socket
import sys

import pytest

from fuzzer.model.quantities import seconds, size_in_bytes
from tests.cli.commands import LOG_IMPORTS, run_command
from tests.cli.sample import KERNELS

BAD_OPTIONS = [
    (["--ops", "sofmax"], "did you mean 'softmax'?"),
    (["--ops", "abs,nothing*"], "'nothing*'"),
    (["--ops", ","], "names nothing"),
    (["--ops", "argmax", "--direction", "backward"], "gradient"),
    (["--dtypes", "float17"], "unknown dtype 'float17'"),
    (["--device", "gpu"], "unknown device 'gpu'"),
    (["--device", "cuda:99"], "not available"),
    (["--device", "meta"], "not available"),
    (["--backend", "torhc"], "did you mean 'torch'?"),
    (["--direction", "sideways"], "forward, backward"),
    (["--fail-on", "warning"], "error, edge, accuracy"),
    (["--forms", "outt"], "'out'"),
    (["--duration", "0"], "--duration '0'"),
    (["--duration", "-5s"], "--duration '-5s'"),
    (["--duration", "1h30"], "1h30m"),
    (["--timeout", "soon"], "--timeout 'soon'"),
    (["--case-memory", "1kb"], "1MiB"),
    (["--address", "127.0.0.1:1", "--no-ray"], "leave one out"),
    (["--address", "127.0.0.1:1", "--device", "cuda:1"], "--device cuda,"),
    (["--address", "127.0.0.1"], "HOST:PORT"),
    (["--address", "127.0.0.1:port"], "HOST:PORT"),
    (["--address", " "], "HOST:PORT"),
    (["--kernel", "kernels.py"], "kernels.py does not exist"),
    (["--kernel", "abs=kernels.py"], "OP=FILE.py:FUNCTION"),
    (["--kernel", "abs=no such.py:f"], "no such.py does not exist"),
    (["--kernel", "abs=~nobody-at-all/k.py:f"], "does not exist"),
    (["--kernel", "abs=two\nlines.py:f"], r"two\nlines.py"),
    (["--kernel", f"abbs={KERNELS}:correct"], "did you mean 'abs'?"),
    (["--kernel", f"abs={KERNELS}:corect"], "did you mean 'correct'?"),
    (["--kernel", f"matmul={KERNELS}:correct"], "cannot be called as matmul("),
    (["--out", "nonsense://somewhere"], "cannot open"),
    (["--out", "/proc/ulpfuzz"], "cannot write to /proc/ulpfuzz"),
    (["--out", f"new/{'x' * 300}"], "cannot write"),
]

BAD_FILES = [
    ("def f(x:\n", "SyntaxError"),
    ("import a_module_that_is_not_there", "a_module_that_is_not_there"),
    ("raise ValueError('two\\nlines \\x1b[2J')", r"two lines \x1b[2J"),
    ("raise SystemExit(0)", "SystemExit"),
    ("import os; os._exit(0)", "exit status 0"),
    ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
    ("f = 3", "unknown function 'f'"),
]


@pytest.fixture(autouse=True)
def ray_never_starts():
    yield
    assert "ray" not in sys.modules


@pytest.mark.parametrize(("options", "words"), BAD_OPTIONS, ids=[w for _, w in BAD_OPTIONS])
def test_a_bad_option(cli, tmp_path, options, words):
    ops = [] if "--ops" in options else ["--ops", "abs"]
    cli("run", *ops, *options).assert_refused(words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("source", "words"), BAD_FILES, ids=[w for _, w in BAD_FILES])
def test_a_kernel_file_that_cannot_be_imported(cli, tmp_path, source, words):
    (tmp_path / "k.py").write_text(source)
    cli("run", "--kernel", "abs=k.py:f", "--out", "o").assert_refused("k.py", words)
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize("out", ["notes.txt", "notes.txt/below"])
def test_out_that_names_a_file(cli, tmp_path, out):
    (tmp_path / "notes.txt").write_text("mine")
    cli("run", "--ops", "abs", "--out", out).assert_refused(out, "--out")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_metrics_port_in_use(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        cli("run", "--ops", "abs", "--metrics-port", port).assert_refused(str(port), "in use")
    assert not list(tmp_path.iterdir())


def test_an_address_where_nothing_listens(cli, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        cli("run", "--ops", "abs", "--address", address).assert_refused(address, "refused")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [["triage"], ["show", "1a"], ["replay"]])
@pytest.mark.parametrize("folder", ["missing", ".", "notes.txt"])
def test_a_folder_that_holds_no_campaign(cli, tmp_path, arguments, folder):
    (tmp_path / "notes.txt").touch()
    cli(arguments[0], folder, *arguments[1:]).assert_refused("holds no campaign")


def test_no_process_of_the_command_adds_a_line_or_imports_ray(tmp_path):
    (tmp_path / "k.py").write_text("import ctypes; ctypes.string_at(0)")
    result = run_command("run", "--kernel", "abs=k.py:f", cwd=tmp_path, env=LOG_IMPORTS)
    result.assert_refused("SIGSEGV")
    assert result.imported & {"torch", "ray"} == {"torch"}


def test_amounts_are_read_as_people_type_them():
    times = ("90", "1.5m", " 1H30M", "250ms", "2 min")
    assert [seconds("--duration", text) for text in times] == [90, 90, 5400, 0.25, 120]
    sizes = ("1MiB", "4GB", "2g")
    assert [size_in_bytes("--case-memory", text) for text in sizes] == [2**20, 4 * 10**9, 2**31]
