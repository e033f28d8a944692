"""Installed from a wheel and from a git URL, the command runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.cli.commands import missing, require, rows, run_command
from tests.cli.sample import NARROW

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]

KERNEL = """
import fuzzer.cluster, fuzzer.refs
from ulpfuzz import kernel

def f(x):
    raise IndexError(f"{fuzzer.__file__} {fuzzer.refs.__file__} {fuzzer.cluster.__file__}")
"""


def call(*words, cwd=None):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A repository that holds the files that git tracks, as they are now."""
    require("git")
    if not (CHECKOUT / ".git").exists():
        missing("a git checkout")
    copy = tmp_path / "source"
    for name in call("git", "ls-files", "-z", cwd=CHECKOUT).split("\0")[:-1]:
        if os.path.lexists(CHECKOUT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name, follow_symlinks=False)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        call(*git, *words, cwd=copy)
    return copy


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_runs_on_ray(form, source, offline, tmp_path):
    environment = tmp_path / "environment"
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    requirement = f"git+{source.as_uri()}"
    if form == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the sdist
        (requirement,) = (source / "dist").glob("*.whl")
    # The heavy dependencies are this environment's. Its editable install is not reached this way.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = (environment / "bin/python", "-m", "pip", "install", "--no-index", "--no-deps")
    call(*pip, "--no-build-isolation", "--ignore-installed", requirement, cwd=tmp_path)
    shutil.rmtree(source)
    assert {path.name for path in packages.iterdir() if not path.suffix} == {"fuzzer", "ulpfuzz"}
    assert all((packages / name / "py.typed").exists() for name in ("fuzzer", "ulpfuzz"))

    (tmp_path / "k.py").write_text(KERNEL)
    options = ("--kernel", "abs=k.py:f", "--ops", "softmax", "--workers", 1, "--cases", 20)
    program = (*offline, environment / "bin/ulpfuzz")
    result = run_command("run", *options, *NARROW, "--out", "o", cwd=tmp_path, program=program)
    assert result.status == 1, result.stderr
    assert {row["op"] for row in rows(tmp_path / "o", "coverage")} == {"abs", "softmax"}
    message = next(r["message"] for r in rows(tmp_path / "o", "failures") if r["op"] == "abs")
    assert message.count(f"{packages}/fuzzer/") == 3
