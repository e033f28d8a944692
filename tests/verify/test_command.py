"""`ulpfuzz verify`, with a sandbox for each solution."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.commands import ULPFUZZ, Command, require, require_library, rows, run_command
from tests.verify import pairs
from tests.verify.pairs import solution

pytestmark = pytest.mark.slow

BRIEF = ("--cases", 12, "--seed", 0, "--out", "out")


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)


def verdicts(result):
    return {row["solution"]: (row["verdict"], row["cause"]) for row in json.loads(result.stdout)}


def test_none_stops_the_rest_and_a_campaign_on_ray_resumes(offline, tmp_path):
    solutions = {
        "sound": pairs.SOUND,
        "crashes": solution("if x.min() < 0:\n    os.abort()\nreturn F.leaky_relu(x)"),
        "hangs": solution("time.sleep(1000)"),
        "ends": "import os; os._exit(0)",
    }
    write(tmp_path, p=pairs.LEAKY, **solutions)
    lines = (f"p.py,{name}.py\n" for name in (*solutions, "absent"))
    (tmp_path / "pairs.csv").write_text("problem,solution\n" + "".join(lines))
    given = ("verify", "--pairs", "pairs.csv", *BRIEF, "--timeout", "2s", "--json")
    options = {"cwd": tmp_path, "program": (*offline, *ULPFUZZ)}
    with Command(*given, "--workers", 1, **options) as command:
        command.says("pass sound.py")
        command.signal_group(signal.SIGTERM)
        assert command.finish().status == 130
    result = run_command(*given, "--no-ray", **options)
    assert (result.status, "resuming" in result.stderr) == (1, True), result.stderr
    assert verdicts(result) == {
        "sound.py": ("pass", ""),
        "crashes.py": ("fail", "crash"),
        "hangs.py": ("fail", "crash"),
        "ends.py": ("untested", "import"),
        "absent.py": ("untested", "file"),
    }
    stored = rows(tmp_path / "out", "solutions")
    assert sorted(row["solution"] for row in stored) == sorted(f"{name}.py" for name in solutions)
    assert len({row["campaign"] for row in stored}) == 1


def test_a_failure_replays_and_reproduces_until_it_is_fixed(cli, tmp_path):
    require_library("triton")
    write(tmp_path, p=pairs.LEAKY, s=pairs.leaky_in_triton(slope=0.1))
    result = cli("verify", "p.py", "s.py", *BRIEF, "--junit", "out.xml")
    assert result.status == 1, result.stdout
    assert "batch_size=2, dim=16" in result.stdout
    assert 'failures="1"' in (tmp_path / "out.xml").read_text()
    [[finding]] = [row["failing"] for row in rows("out", "solutions")]
    assert finding in cli("triage", "out").stdout
    assert cli("repro", "out", finding, "--out", "script.py").status == 0
    script = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (script.returncode, "Traceback" in script.stderr) == (1, False), script.stderr
    assert cli("replay", "out", finding).status == 1
    write(tmp_path, s=pairs.leaky_in_triton())
    assert subprocess.run([sys.executable, "script.py"]).returncode == 0
    assert cli("replay", "out", finding).status == 0


PRYING = """
    import socket
    open("scratch", "w").close()
    for attempt in (lambda: open({path!r}, "w"), lambda: socket.create_connection({address!r})):
        try:
            attempt()
        except OSError:
            pass
"""


@pytest.mark.parametrize("has_bubblewrap", [True, False])
def test_a_solution_has_no_network_and_only_scratch_or_else_that_is_said(tmp_path, has_bubblewrap):
    require("bwrap")
    with socket.create_server(("127.0.0.1", 0)) as server:
        prying = PRYING.format(path=str(tmp_path / "left"), address=server.getsockname())
        write(
            tmp_path, p=pairs.LEAKY, s=solution("", before=prying + "    raise SystemExit('tried')")
        )
        env = {} if has_bubblewrap else {"PATH": str(tmp_path)}
        result = run_command("verify", "p.py", "s.py", *BRIEF, cwd=tmp_path, env=env)
        server.setblocking(False)
        try:
            was_reached = not server.accept()[0].close()
        except BlockingIOError:
            was_reached = False
    assert (result.status, "tried" in result.stdout) == (2, True), result.stdout
    signs = was_reached, (tmp_path / "left").exists(), "with your rights" in result.stderr
    assert signs == (not has_bubblewrap,) * 3


def test_an_accelerator_runs_the_full_size_too(cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "toy")
    problem = pairs.problem("return x * 2", "batch_size = 4\ndim = 2**19", pairs.ROWS)
    wraps = solution("return x * (2 if x.numel() <= 2**20 else 0)")
    write(tmp_path, p=problem, sound=solution("return x + x"), wraps=wraps)
    on_toy = ("--no-ray", "--import", "toy_device", "--device", "toy", "--json")
    result = cli("verify", "p.py", "sound.py", "wraps.py", *BRIEF, *on_toy)
    assert verdicts(result) == {"sound.py": ("pass", ""), "wraps.py": ("fail", "full-size")}, (
        result.stdout
    )
    assert "the problem's own sizes" in json.loads(result.stdout)[0]["sizes"]
